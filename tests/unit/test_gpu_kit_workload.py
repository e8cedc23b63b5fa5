"""The GPU kit's jobs on the CPU builds of PyTorch and JAX. docs/development.md says how to provide those."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PYTHON = os.environ.get("SLURM_FRACTION_FRAMEWORKS_PYTHON", sys.executable)
CHECKOUT = Path(__file__).parents[2]
ON_CPU = CHECKOUT / "tests/support/cpu_workload.py"


def run(script, framework, *arguments):
    look = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({framework!r}))"
    if subprocess.run([PYTHON, "-c", look]).returncode:
        pytest.skip(f"needs {framework}: name a Python that has it in SLURM_FRACTION_FRAMEWORKS_PYTHON")
    argv, env = [PYTHON, script, framework, *map(str, arguments)], {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(argv, env=env, capture_output=True, text=True)


def said(framework, *arguments):
    done = run(ON_CPU, framework, *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = [line for line in done.stdout.splitlines() if line.startswith("workload: ")]
    return {key: value for line in lines for key, value in json.loads(line.partition(" ")[2]).items()}


@pytest.mark.parametrize("framework", ["torch", "jax", "numpy"])
def test_a_framework_tells_its_version(framework):
    assert said(framework, "version")["version"][0].isdigit()


@pytest.mark.parametrize("framework", ["torch", "jax", "numpy"])
def test_a_framework_fills_a_limit_is_refused_and_goes_on(framework):
    facts = said(framework, "fill", 2048)
    assert (facts["works"], facts["out_of_memory"], facts["recovered"]) == (True, True, True)
    assert 1536 <= facts["held_mib"] <= 2048


@pytest.mark.parametrize("work", ["matmul", "train"])
def test_pytorch_works_in_turns(tmp_path, work):
    for turn in (0, 1, "end"):
        (tmp_path / f"go.{turn}").touch()
    facts = said("torch", "turns", work, tmp_path / "go", 2, 0.1)
    assert facts.pop("ready")
    assert sorted(facts) == ["per_second_0", "per_second_1"]
    assert min(facts.values()) > 0


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_the_kit_itself_never_falls_back_on_the_cpu(framework):
    done = run(CHECKOUT / "gpu_kit/workload.py", framework, "version")
    assert (done.returncode, done.stdout) == (1, "")
    assert "cuda" in done.stderr.lower() or "gpu" in done.stderr.splitlines()[-1]
