"""The hard level: the driver's limit on each job's cgroup."""

from __future__ import annotations

import logging
import time
from pathlib import Path

from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.node import burst
from slurm_fraction.node.context import Node
from slurm_fraction.node.entry import LedgerEntry, Share
from slurm_fraction.nvidia.cgroups import Hierarchy
from slurm_fraction.nvidia.nvml import Device, Limit, NvmlError
from slurm_fraction.slurm.node import caps_device_memory

log = logging.getLogger(__name__)

_PROBE_AGAIN_AFTER = 60.0
_DISTRUST_FOR = 600.0


class LevelUnknown(FractionError):
    """The level depends on an answer that slurmctld has yet to give."""


class Caps:
    """Callers hold the locks of the GPUs concerned."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._hierarchy = Hierarchy(node.paths.cgroup_root)
        self._slurm_caps: bool | None = None
        self._obstacles: dict[str, tuple[float, str | None]] = {}

    def obstacle(self, device: Device) -> str | None:
        """Say why jobs on this GPU cannot have the hard level. Silence is no reason, so it raises."""
        probed_at, obstacle = self._obstacles.get(device.uuid, (None, None))
        if probed_at is None or (obstacle and time.monotonic() - probed_at > _PROBE_AGAIN_AFTER):
            scope = self._node.steps.scope()
            if not scope:
                # Not remembered, since slurmd may just not have started yet.
                return f"Slurm keeps no cgroup v2 directories under {self._hierarchy.root}"
            found = self._probe(scope, device)
            if probed_at is None or found != obstacle:
                log.info(
                    "%s: %s", device.uuid, f"no hard level: {found}" if found else "the hard level works"
                )
            self._obstacles[device.uuid] = time.monotonic(), (obstacle := found)
        return obstacle

    def give_up(self, job: LedgerEntry, reason: str) -> None:
        """The probe passed, but a real job could not be capped."""
        log.error("job %d: no hard level on its GPUs for a while: %s", job.id, reason)
        for uuid in job.uuids:
            self._obstacles[uuid] = time.monotonic() + _DISTRUST_FOR, reason

    def _probe(self, scope: Path, device: Device) -> str | None:
        try:
            if not device.offers_limits():
                return "the driver is older than r615, or nvidia-ml-py than 13.615"
            if self._slurm_sets_limits():
                return "Slurm sets the cgroup limit itself (ConstrainDeviceMemory)"
            self._hierarchy.try_limit(scope, device)
        except (FractionError, OSError) as error:
            if isinstance(error, LevelUnknown) or (isinstance(error, NvmlError) and error.code is None):
                raise
            return describe(error)
        return None

    def _slurm_sets_limits(self) -> bool:
        if self._slurm_caps is None:
            try:
                self._slurm_caps = caps_device_memory(self._node.client)
            except CommandError as error:
                raise LevelUnknown(describe(error)) from None
        return self._slurm_caps

    def _limit(self, share: Share) -> Limit:
        return burst.cgroup_limit(share, self._node.unallocated_mib(share.uuid))

    def apply(self, job: LedgerEntry) -> list[str]:
        """Put the job's limits in force. Return the GPUs on which it had none."""
        uncapped = []
        for share in job.shares if job.cgroup else ():
            device = self._node.gpus.device(share.uuid)
            if self._hierarchy.limit(Path(str(job.cgroup)), device, self._limit(share)).hard_mib is None:
                uncapped.append(share.uuid)
        return uncapped

    def adjust_borrowers(self, uuid: str) -> None:
        """Follow a change in what is unallocated. Where that fails the watchdog still evicts."""
        for job in self._node.ledger.running_on(uuid):
            share = job.share(uuid)
            if job.cgroup and share.limit_mib > share.mib:
                try:
                    self._hierarchy.limit(Path(job.cgroup), self._node.gpus.device(uuid), self._limit(share))
                except FractionError as error:
                    log.warning("job %d: cannot move its burst ceiling yet: %s", job.id, describe(error))

    def clear(self, job: LedgerEntry) -> None:
        if job.cgroup and Path(job.cgroup).exists():
            self._hierarchy.clear(Path(job.cgroup), [self._node.gpus.device(uuid) for uuid in job.uuids])
