"""Turning on NVML's accounting mode, whose accounts show the peaks that samples miss."""

from __future__ import annotations

from dataclasses import dataclass

from slurm_fraction.node.runtime.settings import Settings
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.node.state.observed_runs import ObservedRuns
from slurm_fraction.nvidia.nvml import Device


@dataclass
class AccountingMode:
    settings: Settings
    ledger: Ledger
    observed: ObservedRuns

    def ensure(self, device: Device) -> None:
        """Turn it on if the site allows that. It comes too late for the jobs that are on the GPU already."""
        if device.keeps_accounts():
            return
        for job in (*self.ledger.running(), *self.observed.all()):
            for share in job.shares:
                # A whole-GPU job's share has no UUID until the driver has been asked.
                share.usage.accounted &= share.uuid not in (device.uuid, "")
        if self.settings.config.nvml_accounting:
            device.start_accounts()
