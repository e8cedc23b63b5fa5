"""Every pattern and every reader of text that root or the planner loads takes linear time.

A match holds the interpreter's lock, so one slow pattern stops every thread. Nothing is listed here:
support/linear.py finds them in the source.
"""

import ast
import re

import pytest
from support import linear

#: In CPU seconds. Linear work on such a text takes up to 0.3, and quadratic work minutes or hours.
SIZE, LIMIT = 1 << 19, 10.0

each_module = pytest.mark.parametrize("module", linear.modules(), ids=lambda module: module.__name__)


@each_module
def test_patterns_and_readers_take_linear_time(module):
    slow = {use: linear.slow_pump(use, linear.pumps(use.pattern), SIZE, LIMIT) for use in linear.uses(module)}
    for name, read in linear.readers(module).items():
        slow[name] = linear.slow_pump(read, linear.pumps_for_readers(module), SIZE // 4, LIMIT)
    assert not {what: pump for what, pump in slow.items() if pump}


@pytest.mark.parametrize(
    ("pattern", "method"),
    [
        (r"x|CU(BLAS|DNN)_STATUS_\w*ALLOC\w*_FAILED", "findall"),
        (r"OOM when allocating tensor.*GPU", "findall"),
        (r"(?:[^,(]|\([^)]*\))+", "findall"),
        (r"limit/\d+([^\s,]*):0$", "match"),
        (r"(?m)^\d+:[^:]*freezer[^:]*:/slurm", "findall"),
        (r"(\w+ ?)+$", "fullmatch"),
        (r"\s+$", "findall"),
    ],
)
def test_a_slow_pattern_is_found(pattern, method):
    use = linear.Use(re.compile(pattern), method)
    assert linear.slow_pump(use, linear.pumps(use.pattern), SIZE, 0.3)


def test_the_search_reaches_patterns_and_readers():
    found = {module.__name__.partition(".")[2]: module for module in linear.modules()}
    assert {use.method for use in linear.uses(found["core.hostlist"])} == {"findall", "fullmatch"}
    assert any("slurmstepd" in use.pattern.pattern for use in linear.uses(found["slurm.local.steps"]))
    assert "Gres.parse(text)" in linear.readers(found["slurm.gres"])
    assert "has_features(constraint)" in linear.readers(found["planner.live.constraints"])


#: The modules that open or list files, and why no user can make that slow.
FILE_READERS = {
    "node.state.refusals": "root owns the log's directory, and it reads a limited size",
    "node.publish.retries": "only root can write to its directory",
    "nvidia.trial": "only root can enter its directory",
    "core.proc_files": "it limits the size of each read, and the wait for another user's process",
    "core.processes": "it lists /proc, and reads the kernel's counters",
    "core.text_file": "it opens only regular files of a limited size",
    "nvidia.cgroups": "it visits a limited number of cgroups",
    "nvidia.client_log": "it reads a limited part of the log, and follows no link",
    "nvidia.daemon": "it reads a limited part of each log, and follows no link",
    "slurm.local.steps": "only slurmstepd makes the cgroups that it reads",
    **dict.fromkeys(
        (
            "node.assembly",
            "node.admit.trials",
            "node.state.gpus",
            "node.health_check",
            "node.hook",
            "node.hooks.fifos",
            "node.mps.v2",
            "node.mps.v3",
            "node.publish.exclusions",
            "node.service",
            "node.state.claims",
            "node.state.gate",
            "node.state.job_links",
            "node.state.jobdir",
            "node.state.observed_runs",
            "node.state.spool",
            "planner.heartbeat",
            "planner.live.service",
            "slurm.local.slurmd",
        ),
        "only root, SlurmUser or the kernel can write its files",
    ),
}
OPENING = {
    "open",
    "read_text",
    "read_bytes",
    "listdir",
    "scandir",
    "iterdir",
    "glob",
    "rglob",
    "walk",
    "rmtree",
}


def test_a_module_that_opens_files_says_why_that_is_safe():
    opening = {
        module.__name__.partition(".")[2]
        for module in linear.modules()
        for node in linear.nodes(module)
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).rpartition(".")[2] in OPENING
        and ast.unparse(node.func) not in ("text_file.read_bytes", "Cuda().open")
    }
    assert not opening - FILE_READERS.keys()
