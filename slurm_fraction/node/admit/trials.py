"""Which GPUs have run a real CUDA client since the agent started, and on which the driver evicts.

Only the first take fractions, and only the second lend idle memory.
"""

from __future__ import annotations

import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path

from slurm_fraction.core import text_file
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.request import Level
from slurm_fraction.node.limit.burst import TOLERANCE_MIB
from slurm_fraction.node.limit.verdict import LIMITED_TOLERANCE_MIB
from slurm_fraction.node.mps.supervisor import Supervisor
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.runtime.settings import Settings
from slurm_fraction.node.state.claims import Claims
from slurm_fraction.node.state.entry import LedgerEntry
from slurm_fraction.node.state.gpus import Gpus
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.nvidia import eviction, trial
from slurm_fraction.nvidia.cgroups import Hierarchy
from slurm_fraction.nvidia.daemon import Daemon, MpsMissing
from slurm_fraction.nvidia.nvml import Device
from slurm_fraction.nvidia.trial import Trial
from slurm_fraction.slurm.local.steps import Steps

log = logging.getLogger(__name__)

_TRY_AGAIN_AFTER = 20.0


def _suits(found: Trial, level: Level) -> bool:
    """Only the watched level rests on MPS's limit."""
    tolerance_mib = LIMITED_TOLERANCE_MIB if found.listed_as_client else TOLERANCE_MIB
    return level is Level.HARD or found.excess_mib <= tolerance_mib


@dataclass
class Trials:
    """Callers hold the lock of the GPU concerned."""

    settings: Settings
    ledger: Ledger
    gpus: Gpus
    claims: Claims
    steps: Steps
    cgroups: Hierarchy
    mps: Supervisor
    clock: Clock

    def __post_init__(self) -> None:
        self._passed: dict[str, Trial] = {}
        self._failed_at: dict[str, float] = {}
        #: The outcome of each GPU's trial of eviction. Only a success outlasts the agent.
        self._evicts: dict[str, bool] = {}

    def end_abandoned(self) -> None:
        """An agent that was killed in a trial or a probe has left a daemon, and perhaps a server."""
        run_dir = self.settings.paths.run_dir
        for scratch in (*run_dir.glob("trial*"), *run_dir.glob("probe*")):
            Daemon(scratch).kill()
            Daemon(scratch).stop()

    def try_if_unused(self, index: int, device: Device, level: Level) -> bool:
        """Run the trials if no job would notice, and return whether the GPU is known to take fractions.

        Raises if it is known not to.
        """
        if self.passed(device.uuid) or self.inherited(device.uuid):
            return True
        with self.claims.marking_trial([index]):
            if self.claims.on(index) or not self._is_empty(device):
                return False
            self.require(device, level)
            return True

    def _is_empty(self, device: Device) -> bool:
        """Whether the GPU has no fraction, and no process but the servers of other GPUs' jobs."""
        if self.ledger.running_on(device.uuid):
            return False
        return len(device.processes()) <= len(self.ledger.servers_on(device.uuid))

    def passed(self, uuid: str) -> Trial | None:
        return None if self._in_doubt(uuid) else self._passed.get(uuid)

    def _in_doubt(self, uuid: str) -> bool:
        return uuid in self.gpus.failed_trials or uuid in self.mps.lost_servers

    def inherited(self, uuid: str) -> list[LedgerEntry]:
        """The jobs that show that an earlier agent has tried this GPU. Another trial would disturb them."""
        return [] if self.passed(uuid) or self._in_doubt(uuid) else self.ledger.running_on(uuid)

    def require(self, device: Device, level: Level) -> Trial:
        """Run the trials that have not run. Raises if the GPU can take no fractions."""
        found = self._require_client(device, level)
        if level is Level.HARD and self.settings.config.lend_idle_memory:
            self._try_eviction(device)
        return found

    def _require_client(self, device: Device, level: Level) -> Trial:
        uuid = device.uuid
        if (known := self.passed(uuid)) and _suits(known, level):
            return known
        if (
            uuid not in self.gpus.failed_trials
            or self.clock.monotonic() - self._failed_at[uuid] > _TRY_AGAIN_AFTER
        ):
            self.mps.lost_servers.discard(uuid)
            try:
                self._passed[uuid] = found = self._run(device, level)
            except FractionError as error:
                self._failed_at[uuid] = self.clock.monotonic()
                self.gpus.failed_trials[uuid] = f"a trial CUDA client failed: {describe(error)}"
            else:
                log.info("%s: a trial client ran: %s", uuid, found)
                self.gpus.failed_trials.pop(uuid, None)
                return found
        raise FractionError(f"{uuid} cannot be shared: {self.gpus.failed_trials[uuid]}")

    def _run(self, device: Device, level: Level) -> Trial:
        scratch = self.settings.paths.run_dir / f"trial{device.index}"
        try:
            found = trial.under_mps(scratch, device, self.mps.features(device.uuid).multiuser)
        except MpsMissing:
            return trial.without_mps(scratch, device)
        if not _suits(found, level):
            raise FractionError(
                f"NVML counted {found.excess_mib} MiB more than its MPS limit, which either does not hold or "
                "lets jobs take so much that the watchdog ends them"
            )
        return found

    def _proof(self, uuid: str) -> tuple[Path, str]:
        """The file that keeps a success, and its text. Another driver or controller needs another trial."""
        text = f"{self.gpus.driver_version()} {self.cgroups.controller()}"
        return self.settings.paths.state_dir / f"evicts-{uuid}", text

    def driver_evicts(self, uuid: str) -> bool:
        if uuid not in self._evicts:
            with contextlib.suppress(FractionError, OSError):
                path, text = self._proof(uuid)
                if path.read_bytes() == text.encode():
                    self._evicts[uuid] = True
        return self._evicts.get(uuid, False)

    def _try_eviction(self, device: Device) -> None:
        """This trial fills the GPU, so it needs an empty one, and stops if a whole-GPU job claims that."""
        uuid = device.uuid
        if self.driver_evicts(uuid) or uuid in self._evicts:
            return
        if not (self._is_empty(device) and (scope := self.steps.scope())):
            return
        indices = [index for index, file in enumerate(self.gpus.files()) if file.minor == device.minor]
        scratch = self.settings.paths.run_dir / f"trial{device.index}"
        self.gpus.filled_by_trial.add(uuid)
        try:
            eviction.try_eviction(
                scratch, self.cgroups, scope, device, lambda: bool(self.claims.on(*indices))
            )
            self._evicts[uuid] = True
            log.info("%s: the driver evicts borrowers, so idle memory can be lent", uuid)
            text_file.replace(*self._proof(uuid))
        except eviction.GpuWanted:
            log.info("%s: the trial of eviction gave way to a whole-GPU job", uuid)
        except (FractionError, OSError) as error:
            if not self._evicts.setdefault(uuid, False):
                log.warning("%s lends no idle memory: a trial of eviction failed: %s", uuid, describe(error))
        finally:
            self.gpus.filled_by_trial.discard(uuid)
