"""A sandbox on the host's GPU, and the workload as a job in it."""

from __future__ import annotations

import contextlib
import os
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpu_kit import launch, programs
from gpu_kit.results import report
from gpu_kit.step import Step
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.sandbox import enter, lifecycle, site_files
from slurm_fraction.sandbox.layout import Options, Sandbox
from slurm_fraction.sandbox.real_gpus import RealGpus

_RECORD_SECONDS, _LAST_RECORDS_SECONDS = 30, 8
_SACCT_FIELDS = "JobID,User,State,ExitCode,Start,End,AllocTRES,Comment,AdminComment,SubmitLine"


def _leave_settings_alone(sandbox: Sandbox) -> None:
    with sandbox.fraction_yaml.open("a") as settings:
        settings.write("nvml_accounting: false\n")


@contextlib.contextmanager
def start(step: Step, name: str, mode: str) -> Iterator[Cluster]:
    """Only the first GPU is Slurm's, so that all jobs meet on it. The last result is `NAME.sacct`."""
    gpus = RealGpus(os.environ.get("GPU_KIT_DEVICE_DIR", Options.device_dir))
    options = replace(gpus.options(Options()), gpus=1, sm_gpus=int(mode == "sm"))
    directory = Path(tempfile.mkdtemp(prefix=f"sandbox-{name}-", dir=step.work))
    with contextlib.ExitStack() as stack:
        sandbox = lifecycle.up(directory, options, edit=_leave_settings_alone, owner=os.getpid())
        stack.callback(lifecycle.down, sandbox)
        cluster = Cluster(step, sandbox, mode, gpus.devices[0].uuid)
        stack.callback(cluster.report_last_state, name)
        yield cluster


class Cluster:
    def __init__(self, step: Step, sandbox: Sandbox, mode: str, uuid: str) -> None:
        #: Its deadline ends the waits for the jobs that are submitted from now on.
        self.step = step
        self._sandbox, self.mode, self.uuid = sandbox, mode, uuid
        self.directory = sandbox.work
        self._submitted: list[str] = []
        #: What the GPU's shards of 256 MiB add up to.
        self.gib = site_files.shards_per_gpu(sandbox.options.gpu_memory_mib) // 4

    def workload(self, framework: str, *arguments: object) -> list[str]:
        if framework == "probe":
            return launch.workload(self.step, framework, *arguments, python=self._sandbox.python)
        return launch.workload(self.step, framework, *arguments)

    def on_bare_gpu(self, user: str, argv: Sequence[str]) -> contextlib.closing[launch.Bare]:
        return contextlib.closing(
            launch.Bare(self.step, "bare", argv, user, {"CUDA_VISIBLE_DEVICES": self.uuid})
        )

    def ask(self, *argv: str, user: str = "root", timeout: float = 30) -> dict[str, Any]:
        env = enter.environment(self._sandbox, programs.user_environment(self.step.work, user), None)
        return programs.raw(argv, env, timeout=timeout, cwd=self.directory, **programs.identity(user))

    def slurm(self, *argv: str, user: str = "root") -> str:
        reply = self.ask(*argv, user=user)
        if reply["exit"] != 0:
            raise FractionError(f"`{shlex.join(argv)}` failed: {reply['stderr'].strip()[-2000:]}")
        return str(reply["stdout"]).strip()

    def sbatch(self, gib: int, user: str, *commands: Sequence[str]) -> Job:
        gres, script = f"--gres=gpu_mem:{gib}G,mode:{self.mode}", " && ".join(map(shlex.join, commands))
        number = self.slurm("sbatch", "--parsable", "--no-requeue", gres, "--wrap", script, user=user)
        self._submitted.append(number)
        return Job(self, number)

    def report_last_state(self, name: str) -> None:
        def sacct() -> dict[str, Any]:
            # By number, since a search by time can miss a job that has only just ended.
            jobs = [f"--jobs={','.join(self._submitted)}"] if self._submitted else []
            return self.ask("sacct", "-aDXP", *jobs, f"--format={_SACCT_FIELDS}", timeout=2)

        # slurmdbd learns of a job some seconds after slurmctld.
        seconds = self.step.within(_LAST_RECORDS_SECONDS).left()
        wait_until(lambda: sacct()["stdout"].count(";end=") >= len(self._submitted), seconds)
        reply = sacct()
        rows = reply["stdout"].splitlines()[1:]
        detail = f"sacct lists {len(rows)} jobs" if reply["exit"] == 0 else "sacct did not answer"
        shown = [self.ask("scontrol", "--details", "show", what, timeout=2) for what in ("job", "node")]
        report(f"{name}.sacct", "note", detail, replies=[reply, *shown])


class Job(launch.Launch):
    def __init__(self, cluster: Cluster, number: str) -> None:
        super().__init__(cluster.step, f"job {number}", cluster.directory / f"slurm-{number}.out")
        self._cluster, self._number = cluster, number

    def state(self) -> str:
        return self._cluster.slurm(
            "squeue", "--noheader", "--states=all", f"--jobs={self._number}", "--format=%T"
        )

    def record(self) -> str:
        """What sacct shows, once that is the job's final record."""

        def shown() -> str:
            return self._cluster.slurm("sacct", "-nXP", f"--jobs={self._number}", "--format=AdminComment")

        wait_until(lambda: ";end=" in shown(), self._step.within(_RECORD_SECONDS).left())
        return shown()

    def close(self) -> None:
        """Cancel it, unless it has ended."""
        self._cluster.ask("scancel", "--quiet", self._number, timeout=2)
