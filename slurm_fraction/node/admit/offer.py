"""What this node's GPUs offer a job: asking the driver, and having `admission` decide on the answers."""

from __future__ import annotations

from dataclasses import dataclass

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.request import Level, Request
from slurm_fraction.node.admit import admission
from slurm_fraction.node.admit.trials import Trials
from slurm_fraction.node.limit.caps import Caps
from slurm_fraction.node.measure.accounting_mode import AccountingMode
from slurm_fraction.node.mps.supervisor import Supervisor
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.runtime.settings import Settings
from slurm_fraction.node.state.entry import Layout, LedgerEntry, Share
from slurm_fraction.node.state.gpus import Gpus
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.node.state.part import Run
from slurm_fraction.nvidia.daemon import MpsMissing
from slurm_fraction.nvidia.nvml import Device
from slurm_fraction.nvidia.trial import Trial
from slurm_fraction.slurm.jobs.lookup import SlurmJob


@dataclass
class Offer:
    """Callers hold the locks of the GPUs concerned, except for `shares`."""

    settings: Settings
    ledger: Ledger
    gpus: Gpus
    mps: Supervisor
    caps: Caps
    trials: Trials
    accounting_mode: AccountingMode
    boot_id: str
    clock: Clock

    def shares(self, found: SlurmJob, is_running: bool) -> list[Share]:
        shares = {}
        for index, shards in found.shards[self.settings.node].items():
            if (cause := self.gpus.withdrawn(index)) and not is_running:
                raise FractionError(f"GPU {index} of {self.settings.node} takes no fractions: {cause}")
            file, device = self.gpus.at(index)
            gpu = admission.Gpu(index, file, device.uuid, device.usable_mib)
            shares[device.index] = admission.share_of(
                gpu, shards, self.settings.config.shard_mib, found.request
            )
        # MPS numbers a job's GPUs in this order, which must be NVML's for a number to mean one GPU.
        return [shares[index] for index in sorted(shares)]

    def level(self, device: Device) -> Level:
        """Return the best level on offer. Raises if a fraction cannot run on this GPU."""
        if obstacle := device.obstacle():
            raise FractionError(f"{device.uuid} cannot be shared: {obstacle}")
        self.accounting_mode.ensure(device)
        obstacle = self.caps.obstacle(device)
        if obstacle and self.settings.config.enforcement == "hard":
            raise FractionError(
                f"the site demands the hard level, which {self.settings.node} lacks: {obstacle}"
            )
        return Level.WATCHED if obstacle else Level.HARD

    def layout(self, request: Request, level: Level, uuids: list[str]) -> Layout:
        try:
            features = self.mps.features(uuids[0])
        except MpsMissing:
            if admission.needs_mps(request, level):
                raise
            return Layout.NONE
        return admission.layout(request, level, features, self.settings.config)

    def entry(self, found: SlurmJob, shares: list[Share]) -> LedgerEntry:
        request, uuids = found.request, [share.uuid for share in shares]
        if conflict := admission.conflict(shares, request.mode, self.ledger.running(), self.settings.node):
            raise FractionError(conflict)
        levels = {self.level(self.gpus.device(uuid)) for uuid in uuids}
        level = Level.WATCHED if Level.WATCHED in levels else Level.HARD
        layout = self.layout(request, level, uuids)
        for share in shares:
            neighbours = self.ledger.running_on(share.uuid)
            share.usage.alone = not neighbours
            for neighbour in neighbours:
                neighbour.share(share.uuid).usage.alone = False
        logs_refusals = {self._apply_trial(share, level, layout) for share in shares}
        nodes = tuple(found.shards)
        run = Run(found.id, found.address, found.start_time, found.restart_count, nodes, found.submit_time)
        job = LedgerEntry(run, found.uid, request, level, layout, shares, self.boot_id, self.clock.now())
        job.partition, job.qos = found.partition, found.qos
        job.refusals.has_log = False not in logs_refusals
        if None not in logs_refusals:
            job.refusals.are_logged = job.refusals.has_log
        return job

    def _apply_trial(self, share: Share, level: Level, layout: Layout) -> bool | None:
        """Return whether the driver logs refusals, if known. Raises if no client can run on this GPU."""
        uuid, device = share.uuid, self.gpus.device(share.uuid)
        if neighbours := self.trials.inherited(uuid):
            share.driver_evicts = self.trials.driver_evicts(uuid)
            share.overhead_mib = neighbours[0].share(uuid).overhead_mib
            were_accounted = any(job.share(uuid).usage.accounted for job in neighbours)
            needs_no_trial = admission.accounts_cover(Trial(), layout)
            share.usage.accounted = device.keeps_accounts() and (were_accounted or needs_no_trial)
            share.usage.clients_have_accounts = neighbours[0].share(uuid).usage.clients_have_accounts
            known = (job.refusals.are_logged for job in neighbours if job.refusals.are_logged is not None)
            return next(known, None)
        trial = self.trials.require(device, level)
        share.driver_evicts = self.trials.driver_evicts(uuid)
        share.overhead_mib = admission.overhead_mib(trial, level, layout)
        share.usage.accounted = device.keeps_accounts() and admission.accounts_cover(trial, layout)
        share.usage.clients_have_accounts = trial.credited == "client"
        return trial.logs_refusals
