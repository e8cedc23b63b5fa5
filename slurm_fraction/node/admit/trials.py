"""Which GPUs have run a real CUDA client since the agent started, and on which the driver evicts.

Only the first take fractions, and only the second lend idle memory.
"""

from __future__ import annotations

import contextlib
import logging
import time
from pathlib import Path

from slurm_fraction.core import text_file
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.request import Level
from slurm_fraction.node.context import Node
from slurm_fraction.node.limit.burst import TOLERANCE_MIB
from slurm_fraction.node.limit.verdict import LIMITED_TOLERANCE_MIB
from slurm_fraction.node.state.claims import Claims
from slurm_fraction.node.state.entry import LedgerEntry
from slurm_fraction.nvidia import eviction, trial
from slurm_fraction.nvidia.cgroups import Hierarchy
from slurm_fraction.nvidia.daemon import Daemon, MpsMissing
from slurm_fraction.nvidia.nvml import Device
from slurm_fraction.nvidia.trial import Trial

log = logging.getLogger(__name__)

_TRY_AGAIN_AFTER = 20.0


def _suits(found: Trial, level: Level) -> bool:
    """Only the watched level rests on MPS's limit."""
    tolerance_mib = LIMITED_TOLERANCE_MIB if found.listed_as_client else TOLERANCE_MIB
    return level is Level.HARD or found.excess_mib <= tolerance_mib


class Trials:
    """Callers hold the lock of the GPU concerned."""

    def __init__(self, node: Node, claims: Claims) -> None:
        self._node, self._claims = node, claims
        self._passed: dict[str, Trial] = {}
        self._failed_at: dict[str, float] = {}
        #: Why each GPU's last trial failed, by UUID.
        self.failures: dict[str, str] = {}
        self._cgroups = Hierarchy(node.paths.cgroup_root)
        #: The outcome of each GPU's trial of eviction. Only a success outlasts the agent.
        self._evicts: dict[str, bool] = {}
        #: The GPUs on which that trial is running.
        self.filling: set[str] = set()
        # An agent that was killed in a trial or a probe has left a daemon, and perhaps a server on the GPU.
        for scratch in (*node.paths.run_dir.glob("trial*"), *node.paths.run_dir.glob("probe*")):
            Daemon(scratch).kill()
            Daemon(scratch).stop()

    def passed(self, uuid: str) -> Trial | None:
        return None if self._in_doubt(uuid) else self._passed.get(uuid)

    def _in_doubt(self, uuid: str) -> bool:
        return uuid in self.failures or uuid in self._node.mps.lost_servers

    def inherited(self, uuid: str) -> list[LedgerEntry]:
        """The jobs that show that an earlier agent has tried this GPU. Another trial would disturb them."""
        return [] if self.passed(uuid) or self._in_doubt(uuid) else self._node.ledger.running_on(uuid)

    def require(self, device: Device, level: Level) -> Trial:
        """Run the trials that have not run. Raises if the GPU can take no fractions."""
        found = self._require_client(device, level)
        if level is Level.HARD and self._node.config.lend_idle_memory:
            self._try_eviction(device)
        return found

    def _require_client(self, device: Device, level: Level) -> Trial:
        uuid = device.uuid
        if (known := self.passed(uuid)) and _suits(known, level):
            return known
        if uuid not in self.failures or time.monotonic() - self._failed_at[uuid] > _TRY_AGAIN_AFTER:
            self._node.mps.lost_servers.discard(uuid)
            try:
                self._passed[uuid] = found = self._run(device, level)
            except FractionError as error:
                self._failed_at[uuid] = time.monotonic()
                self.failures[uuid] = f"a trial CUDA client failed: {describe(error)}"
            else:
                log.info("%s: a trial client ran: %s", uuid, found)
                self.failures.pop(uuid, None)
                return found
        raise FractionError(f"{uuid} cannot be shared: {self.failures[uuid]}")

    def _run(self, device: Device, level: Level) -> Trial:
        scratch = self._node.paths.run_dir / f"trial{device.index}"
        try:
            found = trial.under_mps(scratch, device, self._node.mps.features(device.uuid).multiuser)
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
        text = f"{self._node.gpus.driver_version()} {self._cgroups.controller()}"
        return self._node.paths.state_dir / f"evicts-{uuid}", text

    def driver_evicts(self, uuid: str) -> bool:
        if uuid not in self._evicts:
            with contextlib.suppress(FractionError, OSError):
                path, text = self._proof(uuid)
                if path.read_bytes() == text.encode():
                    self._evicts[uuid] = True
        return self._evicts.get(uuid, False)

    def _try_eviction(self, device: Device) -> None:
        """Only on an empty GPU, and only until a whole-GPU job claims it."""
        node, uuid = self._node, device.uuid
        if self.driver_evicts(uuid) or uuid in self._evicts:
            return
        if not (node.is_empty(device) and (scope := node.steps.scope())):
            return
        indices = [index for index, file in enumerate(node.gpus.files()) if file.minor == device.minor]
        scratch = node.paths.run_dir / f"trial{device.index}"
        self.filling.add(uuid)
        try:
            eviction.try_eviction(
                scratch, self._cgroups, scope, device, lambda: bool(self._claims.on(*indices))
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
            self.filling.discard(uuid)
