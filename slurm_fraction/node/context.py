"""What the agent's parts share."""

from __future__ import annotations

import contextlib

from slurm_fraction.core.config import Config
from slurm_fraction.node.limit import burst
from slurm_fraction.node.measure.idle_time import IdleTime
from slurm_fraction.node.mps.supervisor import Supervisor
from slurm_fraction.node.publish.retries import Retries
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.liveness import Liveness
from slurm_fraction.node.state.gpus import Gpus
from slurm_fraction.node.state.jobdir import JobDir
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.node.state.observed_runs import ObservedRuns
from slurm_fraction.nvidia.nvml import Device
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.jobs.controller import Controller
from slurm_fraction.slurm.local.steps import Steps
from slurm_fraction.slurm.nodes.unfit_gpus import WITHDRAWN


class Node:
    def __init__(self, config: Config, name: str) -> None:
        self.config, self.name = config, name
        self.paths = config.paths.on_node(name)
        self.client = SlurmClient(config.paths.slurm_bin_dir)
        self.slurm = Controller(self.client)
        self.steps = Steps(name, self.paths.cgroup_root, self.client)
        self.liveness = Liveness()
        self.gpus = Gpus(self.client, name, self.liveness)
        self.ledger = Ledger(self.paths.state_dir)
        self.observed = ObservedRuns(self.paths.state_dir)
        self.mps = Supervisor(self.paths.run_dir, config, self.ledger)
        #: By GPU. Only `Lending` changes them.
        self.loans: dict[str, burst.Loan] = {}
        self.background = Background()
        self.idle_time = IdleTime(self.mps)
        self.retries = Retries(self.client, self.ledger, self.paths.state_dir, config.shard_mib)

    def directory(self, job_id: int) -> JobDir:
        return JobDir(self.paths.run_dir, job_id)

    def withdrawn(self, index: int) -> str | None:
        """Why an admin has taken this GPU out of sharing, if one has."""
        with contextlib.suppress(FileNotFoundError):
            return f"{WITHDRAWN}: {self.paths.withdrawal(index).read_text(errors='replace')}"
        return None

    def keep_accounts(self, device: Device) -> None:
        """Turn accounting mode on if the site allows it. That is too late for the jobs that are there."""
        if device.keeps_accounts():
            return
        for job in (*self.ledger.running(), *self.observed.all()):
            for share in job.shares:
                # A whole-GPU job's share has no UUID until the driver has been asked.
                share.usage.accounted &= share.uuid not in (device.uuid, "")
        if self.config.nvml_accounting:
            device.start_accounts()

    def is_empty(self, device: Device) -> bool:
        """Whether it has no fraction, and no process but the servers of other GPUs' jobs."""
        if self.ledger.running_on(device.uuid):
            return False
        return len(device.processes()) <= len(self.ledger.servers_on(device.uuid))

    def unallocated_mib(self, uuid: str) -> int:
        return burst.unallocated_mib(self.ledger.running_on(uuid), uuid)
