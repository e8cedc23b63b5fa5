"""What `slurm-fraction sandbox` refuses before it starts anything."""

from __future__ import annotations

import pytest
from click.testing import CliRunner

from slurm_fraction.cli import main
from slurm_fraction.sandbox import host
from slurm_fraction.sandbox.layout import extend


def sandbox(*args):
    result = CliRunner().invoke(main, ["sandbox", *map(str, args)])
    return result.exit_code, result.output


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--nodes 0", "--nodes"),
        ("--gpus 2 --sm-gpus 3", "more than the 2 GPUs"),
        ("--gpu-memory 80", "not a size"),
        ("--gpu-memory 1M", "not between"),
        ("--bare --sm-gpus 1", "--bare has no modes"),
        ("--real-gpus --gpu-memory 80G", "--real-gpus takes no --gpu-memory"),
        ("--placement anywhere", "pools"),
    ],
)
def test_wrong_usage_makes_nothing(tmp_path, options, cause):
    status, output = sandbox("up", tmp_path / "box", *options.split())
    assert (status, cause in output) == (2, True), output
    assert not (tmp_path / "box").exists()


def test_a_directory_with_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    for target in (tmp_path, tmp_path / "thesis.tex"):
        status, output = sandbox("up", target)
        assert (status, "not an empty directory" in output) == (1, True), output
        status, output = sandbox("down", target)
        assert (status, "not a sandbox" in output) == (1, True), output
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("thesis.tex", "mine")]


@pytest.mark.parametrize("character", " #%:,ö'\n")
def test_a_path_that_slurm_would_misread_is_refused(tmp_path, character):
    status, output = sandbox("up", tmp_path / f"a{character}b")
    assert (status, repr(character) in output) == (1, True), output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": 1}'])
def test_a_damaged_state_file_is_named(tmp_path, text):
    (tmp_path / "sandbox.json").write_text(text)
    status, output = sandbox("down", tmp_path)
    assert (status, "sandbox.json is damaged" in output) == (1, True), output


def test_missing_programs_are_named_with_their_packages(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(host, "SYSTEM_PATH", str(tmp_path))
    status, output = sandbox("up", tmp_path / "box")
    assert status == 1
    assert all(word in output for word in ("munged", "mariadb-server", "make setup")), output
    assert not (tmp_path / "box").exists()


def test_search_paths_grow_at_the_front_and_only_once():
    outer = {"PATH": "/usr/bin:/box/bin", "SLURM_CONF": "/etc/slurm.conf", "HOME": "/home/a"}
    assert extend(
        outer, {"PATH": "/box/bin", "LD_PRELOAD": "/box/a.so", "SLURM_CONF": "/box/slurm.conf"}
    ) == {
        "PATH": "/box/bin:/usr/bin",
        "LD_PRELOAD": "/box/a.so",
        "SLURM_CONF": "/box/slurm.conf",
        "HOME": "/home/a",
    }
