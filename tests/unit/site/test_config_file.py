"""Reading fraction.yaml."""

import contextlib
import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_fraction.core import config_file, resources
from slurm_fraction.core.config import Config, Model, Mps, NodeGroup, Paths, PlannerSettings, SmPartition
from slurm_fraction.core.errors import FractionError

FULL = """\
version: 1
shard_size: 512M
min_size: 2G
default_unit: G
models:
  h100: &big {memory: 80G, reserve: 1G}
  h200: {<<: *big, memory: 141G}
nodes:
  - names: gpu[01-04],big
    model: h100
    driver: 580.95.05
    sm_gpus: [3, 2]
  - {names: [a, b], sm_gpus: all, share: no}
driver: 615
profiles:
  small: gpu_mem:10G, mode:sm
max_gpu_sm: 50
max_gpu_weight: 8
several_gpus: true
enforcement: hard
placement: planner
record_field: SystemComment
sample_interval: 0.25
metrics_listen: "[::1]:9835"
mps:
  timeslice: long
  force_polling: true
  sm_partitions:
    - {name: a, chunks: 4, shareable: true, max_chunks: unlimited}
planner: {order: true, max_boost: 50, interval: 5s, heartbeat: /shared/beat}
paths: {run_dir: /run/sf/%n/, slurm_bin: /opt/slurm/bin}
"""
EXPECTED = Config(
    shard_mib=512,
    min_size_mib=2048,
    default_unit="G",
    models={"h100": Model(81920, 1024), "h200": Model(144384, 1024)},
    nodes=(NodeGroup("gpu[01-04],big", "h100", 580, (2, 3)), NodeGroup("a,b", sm_gpus="all", share=False)),
    driver=615,
    profiles={"small": "gpu_mem:10G,mode:sm"},
    max_gpu_sm=50,
    max_gpu_weight=8,
    several_gpus=True,
    enforcement="hard",
    placement="planner",
    record_field="SystemComment",
    sample_interval=0.25,
    metrics_listen="[::1]:9835",
    mps=Mps("long", True, False, (SmPartition("a", 4, True, "unlimited"),)),
    planner=PlannerSettings(True, 50, 5, "/shared/beat"),
    paths=Paths(run_dir="/run/sf/%n", slurm_bin="/opt/slurm/bin"),
)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("settings") / "fraction.yaml"

    def load(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return config_file.load(path)

    return load


SAVED_AS = {
    "written": FULL,
    "crlf": FULL.replace("\n", "\r\n"),
    "bom": "\ufeff" + FULL,
    "tab-after-colon": FULL.replace(": ", ":\t"),
    "no-break-spaces": FULL.replace(" ", "\xa0"),
    "tab-indent": re.sub(r"(?m)^  (?=h[12]00|small)", "\t", FULL),
    "upper-case-keys": re.sub(r"\w+(?=: |:\n)", lambda key: key[0].upper(), FULL),
    "other-case-values": FULL.replace("hard", "HARD").replace("SystemComment", "systemcomment"),
    "latin-1-comment": b"# caf\xe9\n" + FULL.encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_key_is_read_however_the_file_was_saved(form, load):
    assert load(SAVED_AS[form]) == EXPECTED


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "models:\nnodes:\n"])
def test_no_settings_give_the_defaults(text, load):
    assert load(text) == Config()


def test_shipped_file_holds_the_defaults_and_valid_examples(load):
    text = resources.shipped("etc/fraction.yaml").read_text()
    assert load(text) == Config()
    assert load(re.sub(r"(?m)^#(?! \w)", "", text)).models["h100"] == Model(81559)


BOMB = "a0: &a0 [x, x, x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nshardsize: 1G", ":2: unknown key 'shardsize'; did you mean 'shard_size'?"),
        (
            "models:\n  h100:\n    memroy: 80G",
            ":3: models.h100: unknown key 'memroy'; did you mean 'memory'?",
        ),
        ("driver: 580\nDriver: 615", ":2: 'driver' is given twice, first on line 1"),
        ("version: 2\nnew_key: 1", ":1: version: this release reads version 1"),
        ("shard_size: 256", "shard_size: '256' is not a size"),
        ("shard_size: 0M", "out of range"),
        ("min_size: 100M", "a CUDA context needs"),
        ("models: {t4: {memory: 2G, reserve: 2G}}", "models.t4: offers 0M after the reserve"),
        ("models: {t4: {reserve: 2G}}", "'memory' is missing"),
        ("models: [h100]", "expected 'key: value' entries"),
        ("nodes: {names: a}", "expected a list"),
        ("nodes: [{names: a, sm_gpus: 2}]", "a list of GPU indices"),
        ("nodes: [{names: 'a[1-'}]", "is not a host list"),
        ("nodes: [{names: 'a[9-1]'}]", "nodes[0].names: [9-1] is not a range"),
        ("enforcement: hadr", "did you mean 'hard'?"),
        ("driver: 12.4", "not a driver version"),
        ("max_gpu_sm: 101", "give 1 to 100"),
        ("sample_interval: .nan", "not a number of seconds"),
        ("metrics_listen: 9835", "HOST:PORT"),
        ("metrics_listen: host:99999", "port is out of range"),
        ("several_gpus: maybe", "neither true nor false"),
        ("mps: {locality_domains: true, sm_partitions: [{name: a, chunks: 1}]}", "cannot combine"),
        ("mps: {sm_partitions: [{name: a, chunks: 4, max_chunks: 2}]}", "cannot be below"),
        (
            "mps: {sm_partitions: [{name: a, chunks: 4, include_remainder: true},"
            " {name: b, chunks: 4, include_remainder: true}]}",
            "only one partition",
        ),
        ("paths: {run_dir: run/sf}", "not an absolute path"),
        ("paths: {run_dir: /run/$(reboot)}", "not an absolute path"),
        ("paths: {run_dir: /run/%n/%n}", "only once"),
        ("paths: {run_dir: /run/../etc}", "without '.' or '..'"),
        ("paths: {state_dir: /var/lib}", "a directory of its own"),
        ("profiles: {x: 'gpu_mem:1G\"..os.exit()'}", "not a list of --gres items"),
        ("models: {'a]]': {memory: 8G}}", "not a GPU type"),
        ("driver: !!python/object/apply:os.getpid []", "expected one value"),
        ("driver: 580\nmodels: {a: [}", ":2: not valid YAML"),
        ("driver: 580\n---\ndriver: 615", ":2: not valid YAML"),
        ("\n\ndriver: \x07", ":3: holds the control character"),
        ("driver: 580".encode("utf-16"), ":1: holds a NUL byte, as UTF-16 does"),
        pytest.param(BOMB, "more than 20000 values", id="alias-bomb"),
        ("mps:\n\ttimeslice: long\n  force_polling: no", "line 2 is indented with a tab"),
        ("nodes: &a [*a]", "refers to itself"),
        pytest.param("[" * 5000, "nested more than", id="deep"),
        pytest.param("#" * (1 << 20) + "\n", "larger than the limit of 1 MiB", id="large"),
    ],
)
def test_fault_is_named_with_file_and_line(text, message, load):
    with pytest.raises(FractionError, match=rf"fraction\.yaml.*{re.escape(message)}"):
        load(text)


def test_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FractionError, match="not a regular file"):
        config_file.load(tmp_path / "pipe")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(0, len(FULL)), st.integers(0, 8), st.text("{}[]:-,&*!?'\"\\\n\t #%<9.aU\x85é", max_size=6))
def test_damaged_file_is_read_or_refused_but_never_crashes(load, start, length, text):
    with contextlib.suppress(FractionError):
        assert isinstance(load(FULL[:start] + text + FULL[start + length :]), Config)
