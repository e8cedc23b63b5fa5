"""Deciding whether, and at which level, a job that Slurm has placed here can run."""

from __future__ import annotations

import time
from pathlib import Path

from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.request import Level, Request
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.node.accounting.part import Run
from slurm_fraction.node.caps import Caps
from slurm_fraction.node.gpus import Gpus
from slurm_fraction.node.job import Job, Layout, Share
from slurm_fraction.node.ledger import Ledger
from slurm_fraction.node.sharing.supervisor import Supervisor
from slurm_fraction.node.trials import Trials
from slurm_fraction.nvidia.nvml import Device
from slurm_fraction.slurm import jobs


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class Admission:
    def __init__(
        self,
        config: Config,
        node: str,
        ledger: Ledger,
        gpus: Gpus,
        caps: Caps,
        supervisor: Supervisor,
        trials: Trials,
    ) -> None:
        self._config = config
        self._node = node
        self._ledger = ledger
        self._gpus = gpus
        self._caps = caps
        self._supervisor = supervisor
        self._trials = trials
        self._boot_id = boot_id()

    def shares(self, found: jobs.Job, request: Request) -> list[Share]:
        """The size comes from the allocated shards, which the user cannot forge."""
        shares = []
        for index, shards in found.shards[self._node].items():
            file, device = self._gpus.at(index)
            mib = shards * self._config.shard_mib
            gpu_mib = min(max(file.shards, shards) * self._config.shard_mib, device.usable_mib)
            limit_mib = max(mib, min(request.burst_mib or 0, gpu_mib))
            spare_mib = (device.usable_mib - gpu_mib) * mib // gpu_mib
            shares.append(Share(index, device.uuid, file.path, mib, limit_mib, gpu_mib, spare_mib=spare_mib))
        # MPS numbers a job's GPUs in this order, which must be NVML's for a number to mean one GPU.
        return sorted(shares, key=lambda share: self._gpus.device(share.uuid).index)

    def level(self, device: Device) -> Level:
        """The best on offer. Raises if a fraction cannot run on this GPU. The caller holds its lock."""
        if obstacle := device.obstacle():
            raise FractionError(f"{device.uuid} cannot be shared: {obstacle}")
        if self._config.nvml_accounting and not device.keeps_accounts():
            for job in self._ledger.running_on(device.uuid):
                job.share(device.uuid).usage.accounted = False
            device.start_accounts()
        obstacle = self._caps.obstacle(device)
        if obstacle and self._config.enforcement == "hard":
            raise FractionError(f"the site demands the hard level, which {self._node} lacks: {obstacle}")
        return Level.WATCHED if obstacle else Level.HARD

    def conflict(self, shares: list[Share], request: Request) -> str | None:
        """The backstop behind Slurm's placement."""
        for share in shares:
            neighbours = self._ledger.running_on(share.uuid)
            where = f"GPU {share.index} of {self._node}"
            for neighbour in neighbours:
                if neighbour.request.mode is not request.mode:
                    return f"{where} is running mode:{neighbour.request.mode.value} jobs"
            free = share.gpu_mib - sum(neighbour.share(share.uuid).mib for neighbour in neighbours)
            if share.mib > free:
                return f"{where} has only {format_mib(max(free, 0))} left; its shard count may be too high"
        return None

    def decide(self, found: jobs.Job, request: Request, shares: list[Share]) -> Job:
        """The caller holds the GPUs' locks."""
        if conflict := self.conflict(shares, request):
            raise FractionError(conflict)
        uuids = [share.uuid for share in shares]
        levels = {self.level(self._gpus.device(uuid)) for uuid in uuids}
        level = Level.WATCHED if Level.WATCHED in levels else Level.HARD
        nodes = tuple(found.shards)
        run = Run(found.id, found.address, found.start_time, found.restart_count, nodes, found.submit_time)
        layout = self._supervisor.choose(request, level, uuids)
        for share in shares:
            self._apply_trial(share, level, layout)
        job = Job(run, found.uid, request, level, layout, shares, self._boot_id, time.time(), gid=found.gid)
        job.output = list(found.output) if nodes[0] == self._node else []
        return job

    def _apply_trial(self, share: Share, level: Level, layout: Layout) -> None:
        """Raises if no client can run on this GPU."""
        uuid, device = share.uuid, self._gpus.device(share.uuid)
        neighbours = self._ledger.running_on(uuid)
        if neighbours and not self._trials.passed(uuid) and not self._trials.in_doubt(uuid):
            # An earlier agent has tried this GPU, and another trial would disturb its jobs.
            like = neighbours[0].share(uuid)
            share.overhead_mib, share.usage.accounted = like.overhead_mib, like.usage.accounted
            return
        trial = self._trials.require(device, level)
        if level is Level.WATCHED:
            share.overhead_mib = trial.server_mib + trial.excess_mib
        elif layout is Layout.OWN_SERVER:
            share.overhead_mib = trial.server_mib
        share.usage.accounted = device.keeps_accounts() and (
            layout in (Layout.NONE, Layout.PLAIN)
            or trial.credited == "client"
            or (trial.credited == "server" and layout in (Layout.OWN_DAEMON, Layout.OWN_SERVER))
        )
