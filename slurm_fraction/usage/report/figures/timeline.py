"""How many GPUs were held over time, in a space that does not grow with the jobs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from slurm_fraction.usage.report.figures.usage import QUARTER, WHOLE, YEAR_3000, RunUsage


class Load:
    """A level that changes over time, such as the number of GPUs held.

    For each quarter hour it keeps the net change of the level, and the sum of each change times its seconds
    into that quarter. Those two give exact sums without keeping the jobs.
    """

    def __init__(self) -> None:
        self._changes: defaultdict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self.seconds = 0.0

    def add(self, start: int, end: int, level: float) -> None:
        self.seconds += level * (end - start)
        rise, fall = self._changes[start // QUARTER], self._changes[end // QUARTER]
        rise[0] += level
        rise[1] += level * (start % QUARTER)
        fall[0] -= level
        fall[1] -= level * (end % QUARTER)

    def sums(self, edges: Sequence[int]) -> list[float]:
        """The sum of the level over the seconds between each two edges, which must fall on quarter hours."""
        waiting = sorted(self._changes.items(), reverse=True)
        level, sums = 0.0, []
        for begin, end in zip(edges, edges[1:]):
            total = level * (end - begin)
            while waiting and waiting[-1][0] * QUARTER < end:
                quarter, (change, late) = waiting.pop()
                total += change * (end - quarter * QUARTER) - late
                level += change
            sums.append(max(total, 0))
        return sums


class Timeline:
    def __init__(self) -> None:
        #: Both are in GPUs, and a fraction counts as its share of one.
        self.fractions, self.whole = Load(), Load()
        self.first_start = self.first_end = YEAR_3000
        self.last_end = 0

    def add(self, usage: RunUsage) -> None:
        load = self.whole if usage.record.cap == WHOLE else self.fractions
        for start, seconds, gpus in usage.spans:
            if start and seconds is not None and 0 < start <= (end := start + seconds) < YEAR_3000:
                if start < self.first_start:
                    self.first_start = start
                if end < self.first_end:
                    self.first_end = end
                if end > self.last_end:
                    self.last_end = end
                if gpus and usage.share:
                    load.add(start, end, gpus * usage.share)

    @property
    def gpu_seconds(self) -> float:
        return self.fractions.seconds + self.whole.seconds
