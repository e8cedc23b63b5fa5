"""A GPU's scheduler: those who have kernels to run take turns, each for at most its time slice.

Nothing runs between calls. Each call first plays the turns that have passed since the last one, so an idle
simulator costs no CPU and a slow host does not slow the GPU. All times are in nanoseconds.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable
from dataclasses import dataclass, field

SECOND = 1_000_000_000
#: How far back the driver's samples reach. No figure is published.
REMEMBERED = 10 * SECOND


@dataclass
class _Owner:
    """A plain context, or an MPS server. The kernels of a server's clients run side by side in its turn."""

    pid: int
    slice_ns: int
    #: The work that each of its contexts has queued.
    queued: dict[Hashable, int] = field(default_factory=dict)
    #: How much of its present turn it has had.
    used: int = 0

    @property
    def work(self) -> int:
        return max(self.queued.values())


class Timeslicer:
    def __init__(self) -> None:
        self._clock = 0
        #: The first in this queue has the GPU.
        self._line: collections.deque[_Owner] = collections.deque()
        #: The start and end of each stretch in which the GPU worked, and what each pid had of it.
        self._stretches: collections.deque[tuple[int, int, dict[int, int]]] = collections.deque()

    def launch(self, now: int, context: Hashable, pid: int, slice_ns: int, work: int) -> None:
        """Queue a kernel that needs the GPU for `work`. `pid` is the process that takes turns for it."""
        self._play(now)
        if not work:
            return
        owner = next((owner for owner in self._line if owner.pid == pid), None)
        if owner is None:
            self._line.append(owner := _Owner(pid, slice_ns))
        owner.queued[context] = owner.queued.get(context, 0) + work

    def cancel(self, now: int, context: Hashable) -> None:
        self._play(now)
        for owner in self._line:
            owner.queued.pop(context, None)
        self._line = collections.deque(owner for owner in self._line if owner.queued)

    def queued(self, now: int, context: Hashable) -> int:
        self._play(now)
        return sum(owner.queued.get(context, 0) for owner in self._line)

    def time_for(self, context: Hashable, work: int) -> int:
        """How long this much of a context's queued work will take, if nobody comes or is cancelled."""
        place, own = next((at, owner) for at, owner in enumerate(self._line) if context in owner.queued)
        turns = -(-(own.used + work) // own.slice_ns)
        return work + sum(
            min(other.work, other.slice_ns * (turns if at < place else turns - 1) - other.used)
            for at, other in enumerate(self._line)
            if other is not own
        )

    def had(self, since: int, now: int) -> dict[int, float]:
        """The share of this time in which each pid had the GPU. Those that had none are left out."""
        self._play(now)
        since = max(since, now - REMEMBERED)
        shares: dict[int, float] = collections.defaultdict(float)
        for start, end, by_pid in reversed(self._stretches):
            if end <= since:
                break
            inside = (end - max(start, since)) / (end - start)
            for pid, time in by_pid.items():
                shares[pid] += inside * time / (now - since)
        return shares

    def _play(self, now: int) -> None:
        start, line = self._clock, self._line
        by_pid: dict[int, int] = collections.defaultdict(int)
        while line and self._clock < now:
            owner = line[0]
            step = min(owner.work, now - self._clock)
            if len(line) > 1:
                step = min(step, owner.slice_ns - owner.used)
            self._clock += step
            by_pid[owner.pid] += step
            owner.queued = {context: work - step for context, work in owner.queued.items() if work > step}
            owner.used = (owner.used + step) % owner.slice_ns
            if not owner.queued:
                line.popleft()
            elif not owner.used:
                line.rotate(-1)
        if by_pid:
            self._stretches.append((start, self._clock, by_pid))
            while self._stretches[0][1] < self._clock - REMEMBERED:
                self._stretches.popleft()
        self._clock = max(self._clock, now)
