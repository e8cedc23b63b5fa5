"""A sandbox on the host's GPUs, and the workload as a job in it or on the bare GPU."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpu_kit import host
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.sandbox import enter, lifecycle, site_files
from slurm_fraction.sandbox.layout import Options, Sandbox
from slurm_fraction.sandbox.real_gpus import RealGpus

_JOB_SECONDS = 60
_UNFINISHED = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING")


def _leave_settings_alone(sandbox: Sandbox) -> None:
    with sandbox.fraction_yaml.open("a") as settings:
        settings.write("nvml_accounting: false\n")


@contextlib.contextmanager
def start(work: Path, mode: str) -> Iterator[Cluster]:
    """Only the first GPU is Slurm's, so that all jobs meet on it."""
    gpus = RealGpus(os.environ.get("GPU_KIT_DEVICE_DIR", Options.device_dir))
    options = replace(gpus.options(Options()), gpus=1, sm_gpus=int(mode == "sm"))
    directory = Path(tempfile.mkdtemp(prefix=f"sandbox-{mode}-", dir=work))
    sandbox = lifecycle.up(directory, options, edit=_leave_settings_alone, owner=os.getpid())
    try:
        yield Cluster(work, sandbox, mode, gpus.devices[0].uuid)
    finally:
        lifecycle.down(sandbox)


def events(output: str) -> dict[str, Any]:
    """All that the workload has said so far. Frameworks print beside it."""
    found: dict[str, Any] = {}
    for line in output.splitlines(keepends=True):
        if line.startswith("workload: ") and line.endswith("\n"):
            found.update(json.loads(line.partition(" ")[2]))
    return found


class Cluster:
    def __init__(self, work: Path, sandbox: Sandbox, mode: str, uuid: str) -> None:
        self._work, self._sandbox, self.mode, self.uuid = work, sandbox, mode, uuid
        self.directory = sandbox.work
        #: What the GPU's shards of 256 MiB add up to.
        self.gib = site_files.shards_per_gpu(sandbox.options.gpu_memory_mib) // 4

    def workload(self, framework: str, *arguments: object) -> list[str]:
        python = self._sandbox.python if framework == "probe" else sys.executable
        return [python, str(self._work / "workload.py"), framework, *map(str, arguments)]

    def on_bare_gpu(self, argv: Sequence[str], user: str) -> dict[str, Any]:
        env = {**host.user_environment(self._work, user), "CUDA_VISIBLE_DEVICES": self.uuid}
        env["CUDA_MPS_PIPE_DIRECTORY"] = str(self._work / "none")
        return events(self._run(argv, env, user))

    def _run(self, argv: Sequence[str], env: dict[str, str], user: str) -> str:
        reply = host.raw(argv, env, timeout=_JOB_SECONDS, cwd=self.directory, **host.identity(user))
        if reply["exit"] != 0:
            raise FractionError(f"`{shlex.join(argv)}` failed: {reply['stderr'].strip()[-2000:]}")
        return str(reply["stdout"])

    def slurm(self, *argv: str, user: str = "root") -> str:
        env = enter.environment(self._sandbox, host.user_environment(self._work, user), None)
        return self._run(argv, env, user).strip()

    def sbatch(self, gib: int, user: str, *commands: Sequence[str]) -> str:
        gres, script = f"--gres=gpu_mem:{gib}G,mode:{self.mode}", " && ".join(map(shlex.join, commands))
        return self.slurm("sbatch", "--parsable", "--no-requeue", gres, "--wrap", script, user=user)

    def output(self, job: str) -> str:
        path = self.directory / f"slurm-{job}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def state(self, job: str) -> str:
        return self.slurm("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")

    def wait_for(self, job: str, event: str) -> None:
        wait_until(
            lambda: event in events(self.output(job)) or self.state(job) not in _UNFINISHED, _JOB_SECONDS
        )
        if event not in events(self.output(job)):
            raise FractionError(f"job {job} is {self.state(job)}, and said: {self.output(job)[-2000:]}")

    def wait_ended(self, job: str) -> str:
        wait_until(lambda: self.state(job) not in _UNFINISHED, _JOB_SECONDS)
        return self.state(job)

    def record(self, job: str) -> str:
        """What sacct shows, once that is the job's final record."""
        question = ("sacct", "-nXP", f"--jobs={job}", "--format=AdminComment")
        wait_until(lambda: ";end=" in self.slurm(*question), _JOB_SECONDS / 2)
        return self.slurm(*question)
