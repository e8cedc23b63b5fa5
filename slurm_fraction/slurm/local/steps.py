"""Which job a process or a cgroup belongs to, from facts that no user can change."""

from __future__ import annotations

import os
import re
from pathlib import Path

from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.proc_files import read_proc
from slurm_fraction.core.processes import Process
from slurm_fraction.slurm.client import SlurmClient

_SLUID = re.compile(r"s[0-9A-Z]{13}")
_STEPD_TITLE = re.compile(r"slurmstepd: \[([0-9]{1,10})\.")
_FREEZER_JOB = re.compile(r"/slurm[^/]*/uid_[0-9]+/job_([0-9]{1,10})(?:/|$)")


def _job_of_stepd(process: Process) -> int | None:
    """The job that a slurmstepd serves, or None if the process only has that name.

    A real slurmstepd runs as slurmd's user, as the agent does.
    """
    if process.name != "slurmstepd" or process.real_uid() != os.getuid():
        return None
    title = _STEPD_TITLE.match(read_proc(process.pid, "cmdline"))
    return int(title[1]) if title else None


def jobs_with_steps() -> set[int]:
    """The ids of the jobs that have a slurmstepd on this host, which may run several nodes."""
    return {job for process in Process.named("slurmstepd") if (job := _job_of_stepd(process)) is not None}


class Steps:
    """The job steps of one node."""

    def __init__(self, node: str, cgroup_root: Path, client: SlurmClient) -> None:
        self._node = node
        self._client = client
        self._root = cgroup_root
        self._sluids: dict[str, int | None] = {}
        self._scope_names = (f"{node}_slurmstepd.scope", "slurmstepd.scope")
        # The pattern starts at the root, because users can give any name to a cgroup under their own systemd
        # service.
        self._v2 = re.compile(
            rf"(?m)^0::((?:/[^/\n]+\.slice)*/(?:{re.escape(node)}_)?slurmstepd\.scope/[^/\n]+)"
        )

    def has_step(self, job_id: int) -> bool:
        """Whether a job has a step on this node, not just on this host. slurmctld is not asked."""
        if job_id not in jobs_with_steps():
            return False
        try:
            self._client.run("scontrol", "listpids", str(job_id), self._node)
        except CommandError as error:
            return not re.search("does not exist|no steps", error.output)
        return True

    def scope(self) -> Path | None:
        """The cgroup v2 directory that holds Slurm's jobs. It exists once slurmd has started."""
        for depth in ("*.slice", "*.slice/*.slice"):
            for parent in self._root.glob(depth):
                for name in self._scope_names:
                    if (parent / name).is_dir():
                        return parent / name
        return None

    def cgroup_of_job(self, scope: Path, job_id: int) -> Path | None:
        """The job's directory in the scope. It appears with the job's first step."""
        if (by_id := scope / f"job_{job_id}").is_dir():
            return by_id
        names = [name for name in os.listdir(scope) if _SLUID.fullmatch(name)]
        known = {name: self._sluids.get(name) or self._job_of_cgroup(scope / name) for name in names}
        self._sluids = known
        return next((scope / name for name, job in known.items() if job == job_id), None)

    def _job_of_cgroup(self, cgroup: Path) -> int | None:
        if match := re.fullmatch(r"job_(\d+)", cgroup.name):
            return int(match[1])
        # From Slurm 26.05 the cgroup is named by a SLUID, so the job's id comes from a slurmstepd in it.
        try:
            for step in cgroup.glob("step_*"):
                for pid in (step / "slurm" / "cgroup.procs").read_text().split():
                    process = Process.find(int(pid))
                    if process and (job := _job_of_stepd(process)) is not None:
                        return job
        except OSError:
            pass  # The step is just being made or removed.
        return None

    def job_of(self, process: Process) -> int | None:
        """The job of a process, by its cgroup or else by the slurmstepd that it descends from."""
        membership = read_proc(process.pid, "cgroup")
        if (v2 := self._v2.search(membership)) and (job := self._job_of_cgroup(self._root / v2[1][1:])):
            return job
        for line in membership.split("\n"):
            controllers, _, path = line.partition(":")[2].partition(":")
            if "freezer" in controllers and (v1 := _FREEZER_JOB.match(path)):
                return int(v1[1])
        # The outermost slurmstepd counts, since a job could start a program of that name itself.
        stepds = [job for ancestor in process.lineage() if (job := _job_of_stepd(ancestor)) is not None]
        return stepds[-1] if stepds else None
