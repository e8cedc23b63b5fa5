"""Keeping Slurm's picture of this node's GPUs in step with the agent's."""

from __future__ import annotations

from slurm_fraction.core.errors import FractionError
from slurm_fraction.node.publish.exclusions import Exclusions
from slurm_fraction.node.runtime.background import retry_pause
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.nodes import unfit_gpus

#: A site's script or a restart of slurmctld can undo what was published.
_CONFIRM_EVERY = 60.0
#: A refusal that no unfit GPU explains, such as one for a dead agent, gives no sign when its cause has gone.
_EXCLUSION_LASTS = 600.0


class Fitness:
    """A node whose GPUs are all fit reads its entry once, as the agent starts."""

    def __init__(self, slurm: SlurmClient, node: str, exclusions: Exclusions, clock: Clock) -> None:
        self._slurm, self._clock = slurm, clock
        self._node = node
        self._exclusions = exclusions
        self._published: set[int] | None = None
        self._published_at = self._retry_at = 0.0
        self._weight = 0
        self._failing_since: float | None = None

    def follow(self, causes: dict[int, str | None]) -> None:
        """`causes` says why each GPU with shards takes no fractions, or None."""
        if self._clock.monotonic() < self._retry_at:
            return
        unfit = {index for index, cause in causes.items() if cause}
        changed = unfit != self._published
        if changed or (unfit and self._clock.monotonic() - self._published_at > _CONFIRM_EVERY):
            try:
                self._weight = unfit_gpus.publish(
                    self._slurm, self._node, causes, self._weight, is_news=changed
                )
            except FractionError:
                # A part of it may have landed.
                self._published = None
                self._failing_since = self._failing_since or self._clock.monotonic()
                self._retry_at = self._clock.monotonic() + retry_pause(
                    self._clock.monotonic() - self._failing_since
                )
                raise
            self._published, self._published_at, self._failing_since = unfit, self._clock.monotonic(), None
        if not unfit:
            for job_id in self._exclusions.older_than(0 if changed else _EXCLUSION_LASTS):
                self._exclusions.lift(job_id)
