"""A job's use of one GPU over time, in few enough points for its record."""

from __future__ import annotations

from dataclasses import dataclass, field

from slurm_fraction.core.record import NOT_MEASURED

MOST_POINTS = 24


@dataclass
class Point:
    #: The highest use that was seen. None if there was no sample.
    mib: int | None = None
    sm_seconds: float = 0
    sm_pct_seconds: float = 0

    def joined(self, other: Point) -> Point:
        mib = max((point.mib for point in (self, other) if point.mib is not None), default=None)
        return Point(mib, self.sm_seconds + other.sm_seconds, self.sm_pct_seconds + other.sm_pct_seconds)


@dataclass
class Series:
    """Whenever it is full, neighbouring points are joined, and each then stands for twice the time."""

    every_s: int = 2
    points: list[Point] = field(default_factory=list)

    def add(self, seconds: float, point: Point) -> None:
        """`seconds` count from the job's start."""
        while seconds >= self.every_s * MOST_POINTS:
            pairs = zip(self.points[::2], [*self.points[1::2], Point()])
            self.points, self.every_s = [first.joined(second) for first, second in pairs], self.every_s * 2
        at = int(max(0, seconds) // self.every_s)
        self.points += [Point() for _ in range(at + 1 - len(self.points))]
        self.points[at] = self.points[at].joined(point)

    def add_sm(self, seconds: float, lasted: float, percent: float) -> None:
        """A mean over the `lasted` seconds up to `seconds`."""
        self.add(seconds - lasted / 2, Point(None, lasted, percent * lasted))

    def keys(self, limit_mib: int) -> str:
        """The record's keys. Empty where there is nothing to draw."""
        if len(self.points) < 3 or not any(point.mib for point in self.points):
            return ""
        mem = [NOT_MEASURED if p.mib is None else str(-(-p.mib * 100 // limit_mib)) for p in self.points]
        sm = [f"{p.sm_pct_seconds / p.sm_seconds:.0f}" if p.sm_seconds else NOT_MEASURED for p in self.points]
        text = f";every_s={self.every_s};mem_series={','.join(mem)}"
        return f"{text};sm_series={','.join(sm)}" if any(point.sm_seconds for point in self.points) else text
