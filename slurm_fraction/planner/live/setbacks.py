"""The jobs that Slurm has lately refused to start.

This is kept only in memory, since forgetting it costs no more than one further try for each job.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from slurm_fraction.planner.live.snapshot import QueueEntry

#: A job that was sent to a GPU should start within this many seconds, which is longer than Slurm's default
#: intervals of scheduling and backfill.
_START_WITHIN = 90
_REST = 20
_SHARED_LIMIT = re.compile(r"(QOS|Assoc)(Grp|Max)|Max.*PerAccount")


def is_shared_limit(reason: str) -> bool:
    """Whether Slurm's reason is a limit that the owner's other jobs count towards."""
    return _SHARED_LIMIT.match(reason) is not None and not re.search("PerJob|PerNode", reason)


class Setbacks:
    def __init__(self) -> None:
        self._expected_since: dict[str, float] = {}
        self._resting: dict[str, tuple[float, str]] = {}
        #: For each owner at a limit: when to try again, how many GPU jobs the owner ran at the refusal, and
        #: Slurm's reason.
        self._limited: dict[tuple[str, ...], tuple[float, int, str]] = {}
        self._allowance: dict[tuple[str, ...], int] = {}
        #: The nodes on which a job did not start. It may need something that the planner does not model.
        self._failed_on: dict[str, list[str]] = {}

    def begin_pass(self, jobs: Collection[QueueEntry], sent: Iterable[QueueEntry], now: float) -> None:
        """Forget what no longer holds. `sent` are the waiting fractions that have been sent to a GPU."""
        self._resting = {job: rest for job, rest in self._resting.items() if rest[0] > now}
        pending = {job.address for job in jobs if job.pending}
        self._failed_on = {job: nodes for job, nodes in self._failed_on.items() if job in pending}
        running = Counter(job.owner for job in jobs if job.gres and not job.pending)
        trying: Counter[tuple[str, ...]] = Counter()
        for job in sent:
            trying[job.owner] += 1
            if is_shared_limit(job.reason):
                self._limited[job.owner] = (now + _REST, running[job.owner], job.reason)
        waiting = {job.owner for job in jobs if job.pending}
        self._limited = {
            owner: limit
            for owner, limit in self._limited.items()
            if owner in waiting and running[owner] <= limit[1]
        }
        self._allowance = {
            owner: max(then - running[owner], int(retry <= now)) - trying[owner]
            for owner, (retry, then, _) in self._limited.items()
        }

    def end_pass(self, expected: Mapping[str, Sequence[str]], now: float) -> None:
        """`expected` has the jobs that should be starting, and the nodes that they were sent to."""
        self._expected_since = {job: self._expected_since.get(job, now) for job in expected}
        for job, since in self._expected_since.items():
            if now - since > _START_WITHIN:
                self.rest(job, now, f"Slurm did not start it within {_START_WITHIN} s", expected[job])

    def rest(self, job: str, now: float, reason: str, nodes: Sequence[str]) -> None:
        """Leave a job alone for a while, and then try it on other nodes than these."""
        self._failed_on.setdefault(job, []).extend(nodes)
        self._resting[job] = (now + _REST, f"{reason}; it is tried again within {_REST} s")

    def untried(
        self, job: str, nodes: frozenset[int], positions: Mapping[str, int], needed: int
    ) -> frozenset[int]:
        """Those of the nodes on which the job has not failed. When too few are left, all get another try."""
        if job not in self._failed_on:
            return nodes
        left = nodes - {positions.get(name) for name in self._failed_on[job]}
        if len(left) >= needed:
            return left
        del self._failed_on[job]
        return nodes

    def resting(self, job: str) -> str | None:
        """Why the job is being left alone, or None if it is not."""
        return self._resting[job][1] if job in self._resting else None

    def over_limit(self, owner: tuple[str, ...]) -> str | None:
        """Why a held job of this owner must not be tried now, or None. Call this once for each held job.

        An owner at a limit gets one try for each of their jobs that has ended since the refusal.
        """
        if owner not in self._allowance:
            return None
        self._allowance[owner] -= 1
        return None if self._allowance[owner] >= 0 else f"its owner is at a limit ({self._limited[owner][2]})"
