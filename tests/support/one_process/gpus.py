"""A stand-in for the driver, MPS and the kernel's processes and cgroups."""

import itertools
import math
import os
from dataclasses import dataclass
from types import SimpleNamespace

from slurm_fraction.nvidia.cgroups import CgroupError
from slurm_fraction.nvidia.daemon import MpsError
from slurm_fraction.nvidia.nvml import NO_LIMIT, Account
from slurm_fraction.nvidia.trial import Trial
from slurm_fraction.slurm.local.slurmd import GpuFile

GPU_MIB, SHARD_MIB = 80 * 1024, 256


@dataclass(eq=False)
class Process:
    pid: int
    job_id: "int | None"
    started: float
    kernel: "Kernel"
    name: str = "python"
    ended: float = math.inf

    def alive(self):
        return self.ended == math.inf

    def start_time(self):
        return self.started

    def real_uid(self):
        return os.getuid()

    def kill(self):
        self.ended = min(self.ended, self.kernel.clock.now())


class Kernel:
    """It also stands for the agent's `Steps` and `Hierarchy`."""

    def __init__(self, clock, root):
        self.clock, self.root = clock, root
        # No real process has such a pid.
        self._processes, self._pids = {}, itertools.count(5_000_000)
        self.caps = {}

    def start(self, job_id=None):
        process = Process(next(self._pids), job_id, self.clock.now(), self)
        return self._processes.setdefault(process.pid, process)

    def find(self, pid):
        process = self._processes.get(pid)
        return process if process and process.alive() else None

    def kill_job(self, job_id):
        for process in self._processes.values():
            if process.job_id == job_id:
                process.kill()

    def jobs_with_steps(self):
        return {process.job_id for process in self._processes.values() if process.alive()} - {None}

    def has_step(self, job_id):
        return job_id in self.jobs_with_steps()

    def job_of(self, process):
        return process.job_id

    def scope(self):
        return self.root

    def cgroup(self, job_id):
        return self.root / f"job_{job_id}"

    def cgroup_of_job(self, scope, job_id):
        return self.cgroup(job_id) if self.cgroup(job_id).exists() else None

    def remove_cgroup(self, cgroup):
        """A cap pins its cgroup."""
        if cgroup.exists() and cgroup not in self.caps:
            cgroup.rmdir()

    def controller(self):
        return "misc"

    def try_limit(self, parent, device):
        pass

    def limit(self, cgroup, device, limit):
        if not cgroup.exists():
            raise CgroupError(f"cannot create a child of {cgroup}")
        before = self.caps.get(cgroup, {}).get(device.uuid, NO_LIMIT)
        self.caps.setdefault(cgroup, {})[device.uuid] = limit
        return before

    def clear(self, cgroup, devices):
        self.caps.pop(cgroup, None)
        if not self.has_step(int(cgroup.name.removeprefix("job_"))):
            self.remove_cgroup(cgroup)


class Gpu:
    name, total_mib, usable_mib = "H100", GPU_MIB, GPU_MIB

    def __init__(self, index, has_caps):
        self.index = self.minor = index
        self.uuid, self.file = f"GPU-{index}", GpuFile(f"/dev/nvidia{index}", GPU_MIB // SHARD_MIB)
        self._has_caps, self._held = has_caps, {}
        self.trial_client = None

    def allocate(self, process, mib):
        self._held[process] = mib

    def processes(self):
        return {process.pid: mib for process, mib in self._held.items() if process.alive()}

    def used_bytes(self):
        return sum(self.processes().values()) << 20

    def accounts(self):
        return {p.pid: Account(mib, p.started, p.ended) for p, mib in self._held.items()}

    def offers_limits(self):
        return self._has_caps

    def keeps_accounts(self):
        return True

    def obstacle(self):
        return None

    def mps_clients(self):
        return set()

    def sm_use(self, since):
        return {}

    def busy_pct(self):
        return 0


class Driver:
    def __init__(self, kernel, has_caps):
        self._kernel, self.gpus = kernel, [Gpu(index, has_caps) for index in range(2)]

    def version(self):
        return "615.1"

    def devices(self):
        return self.gpus

    def find(self, matches):
        return next(filter(matches, self.gpus), None)

    def current(self):
        """The GPUs as slurmd lists them."""
        return [gpu.file for gpu in self.gpus]

    def run_trial_client(self, scratch, gpu, multiuser):
        self._kernel.clock.take_time(0.5)
        gpu.trial_client = client = self._kernel.start()
        try:
            gpu.allocate(client, 1024)
            self._kernel.clock.sleep(1)
        finally:
            client.kill()
            gpu.trial_client = None
        return Trial(credited="client", logs_refusals=True)


class Mps:
    """A backend with a daemon for each job, which outlives the agent."""

    def __init__(self, kernel):
        self._kernel = kernel
        #: By job id, its daemon and the memory limit that the daemon was given.
        self.daemons, self.limits = {}, {}
        #: The next daemon dies before it has its limit.
        self.fails_once = False

    def ensure(self, job, started):
        self._kernel.clock.take_time()
        if not (job.id in self.daemons and self.daemons[job.id].alive()):
            self.daemons[job.id] = self._kernel.start()
        self._kernel.clock.take_time()
        if self.fails_once or not self.daemons[job.id].alive():
            self.fails_once = False
            self.daemons[job.id].kill()
            raise MpsError("the MPS daemon exited")
        self.limits[job.id] = job.shares[0].net_limit_mib
        return [self.daemons[job.id]]

    def remove(self, job):
        self._kernel.clock.take_time()
        self.limits.pop(job.id, None)
        if daemon := self.daemons.pop(job.id, None):
            daemon.kill()

    def end_clients(self, job, pids):
        self._kernel.clock.take_time()

    def daemon(self, job):
        return SimpleNamespace(lost_a_server=lambda: False, trim_logs=lambda: None)

    def pipe_dir(self, job):
        return self._kernel.root

    def serves_only(self, job, process):
        return False

    def shared_pipe_dir(self, server):
        return None

    def server_names(self):
        return []
