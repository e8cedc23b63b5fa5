"""The hard level: the driver's limit on each job's cgroup."""

from __future__ import annotations

import contextlib
import logging
import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.node.limit import burst
from slurm_fraction.node.limit.lending import Lending
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.state.entry import LedgerEntry
from slurm_fraction.node.state.gpus import Gpus
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.node.state.phase import Phase
from slurm_fraction.nvidia.cgroups import Hierarchy
from slurm_fraction.nvidia.nvml import Device, Limit, NvmlError
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.local.slurmd import caps_device_memory
from slurm_fraction.slurm.local.steps import Steps

log = logging.getLogger(__name__)

_PROBE_AGAIN_AFTER = 60.0
_DISTRUST_FOR = 600.0


class LevelUnknown(FractionError):
    """The level depends on an answer that slurmctld has yet to give."""


@dataclass
class Caps:
    """Callers hold the locks of the GPUs concerned, except for `adjust_borrowers`."""

    ledger: Ledger
    gpus: Gpus
    cgroups: Hierarchy
    steps: Steps
    client: SlurmClient
    lending: Lending
    clock: Clock

    def __post_init__(self) -> None:
        self._slurm_caps: bool | None = None
        self._obstacles: dict[str, tuple[float, str | None]] = {}
        #: Held while a limit on the GPU changes, and for nothing slower, since the watchdog takes it.
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        #: The last limit that this agent has tried to give a job on each GPU, and whether it was taken.
        self._tried: weakref.WeakKeyDictionary[LedgerEntry, dict[str, tuple[Limit, bool]]]
        self._tried = weakref.WeakKeyDictionary()

    def obstacle(self, device: Device) -> str | None:
        """Say why jobs on this GPU cannot have the hard level.

        Raises if the driver does not answer, since that does not show that the hard level is missing.
        """
        probed_at, obstacle = self._obstacles.get(device.uuid, (None, None))
        if probed_at is None or (obstacle and self.clock.monotonic() - probed_at > _PROBE_AGAIN_AFTER):
            scope = self.steps.scope()
            if not scope:
                # This answer is not kept, since slurmd may just not have started yet.
                return f"Slurm keeps no cgroup v2 directories under {self.cgroups.root}"
            found = self._probe(scope, device)
            if probed_at is None or found != obstacle:
                log.info(
                    "%s: %s", device.uuid, f"no hard level: {found}" if found else "the hard level works"
                )
            self._obstacles[device.uuid] = self.clock.monotonic(), (obstacle := found)
        return obstacle

    def give_up(self, job: LedgerEntry, reason: str) -> None:
        """Offer no hard level for a while, since a real job could not be capped although the probe passed."""
        log.error("job %d: no hard level on its GPUs for a while: %s", job.id, reason)
        for uuid in job.uuids:
            self._obstacles[uuid] = self.clock.monotonic() + _DISTRUST_FOR, reason

    def _probe(self, scope: Path, device: Device) -> str | None:
        try:
            if not device.offers_limits():
                return "the driver is older than r615, or nvidia-ml-py than 13.615"
            if self._slurm_sets_limits():
                return "Slurm sets the cgroup limit itself (ConstrainDeviceMemory)"
            self.cgroups.try_limit(scope, device)
        except (FractionError, OSError) as error:
            if isinstance(error, LevelUnknown) or (isinstance(error, NvmlError) and error.code is None):
                raise
            return describe(error)
        return None

    def _slurm_sets_limits(self) -> bool:
        if self._slurm_caps is None:
            try:
                self._slurm_caps = caps_device_memory(self.client)
            except CommandError as error:
                raise LevelUnknown(describe(error)) from None
        return self._slurm_caps

    def _limit(self, job: LedgerEntry, uuid: str) -> Limit:
        loan_ceiling_mib = self.lending.loan(uuid).ceilings.get(job.id, 0)
        return burst.cgroup_limit(job.share(uuid), self.ledger.unallocated_mib(uuid), loan_ceiling_mib)

    def _set(self, job: LedgerEntry, uuid: str) -> Limit:
        """Return the limit that was in force before."""
        limit, tried = self._limit(job, uuid), self._tried.setdefault(job, {})
        if job.phase is Phase.LIMITED:
            tried[uuid] = limit, False
        before = self.cgroups.limit(Path(str(job.cgroup)), self.gpus.device(uuid), limit)
        tried[uuid] = limit, True
        return before

    def apply(self, job: LedgerEntry) -> list[str]:
        """Put the job's limits in force. Return the GPUs on which it had none."""
        uncapped = []
        for uuid in job.uuids if job.cgroup else ():
            with self._locks[uuid]:
                if self._set(job, uuid).hard_mib is None:
                    uncapped.append(uuid)
        return uncapped

    def adjust_borrowers(self, uuid: str) -> None:
        """Follow a change in what may be borrowed. Where that fails the watchdog still evicts."""
        with self._locks[uuid]:
            for job in self.ledger.running_on(uuid):
                share, tried = job.share(uuid), self._tried.get(job, {}).get(uuid)
                # A job's first limit is left to `apply`, whose caller must learn that it had none.
                is_capped = job.cgroup and (tried or job.phase is Phase.LIMITED)
                if is_capped and share.limit_mib > share.mib and tried != (self._limit(job, uuid), True):
                    try:
                        self._set(job, uuid)
                    except FractionError as error:
                        if not tried or tried[1]:
                            log.info("job %d: cannot move its burst ceiling yet: %s", job.id, describe(error))

    def clear(self, job: LedgerEntry) -> None:
        if job.cgroup and Path(job.cgroup).exists():
            with contextlib.ExitStack() as held:
                for uuid in sorted(job.uuids):
                    held.enter_context(self._locks[uuid])
                self.cgroups.clear(Path(job.cgroup), [self.gpus.device(uuid) for uuid in job.uuids])
