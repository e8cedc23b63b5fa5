"""The sum of some nodes' parts of one run, and the record that carries it.

slurmdbd cannot compare and swap, so one node's write may erase another's. Every record therefore names the
nodes that it sums, as a bit each: a node that misses its bit adds itself again, and none is counted twice.
"""

from __future__ import annotations

from dataclasses import dataclass

from slurm_fraction.accounting.part import End, Part
from slurm_fraction.record import NOT_MEASURED, Record
from slurm_fraction.request import Level

# A record of several nodes tells of the worst that befell any.
_ENDS = (End.OK, End.LOST, End.EVICTED, End.OVER_LIMIT)


def nodes_of(part: Part) -> set[str]:
    """The run's nodes. Their bits are in the order of their names."""
    return {*part.run.nodes, part.node}


@dataclass(frozen=True)
class Tally:
    seen: int
    gpus: int
    level: Level
    end: End
    req_mib: int
    limit_mib: int
    gpu_mib: int | None
    peak_mib: int | None
    #: Averages are kept as sums over GPUs, so that the order of merging does not change them.
    mib_sum: int | None
    sm_sum: int | None
    #: The highest use that any node saw, whether or not that is known to be the peak.
    seen_mib: int
    oom: bool

    @classmethod
    def of_part(cls, part: Part) -> Tally:
        return cls(
            1 << sorted(nodes_of(part)).index(part.node),
            part.gpus,
            part.level,
            part.end,
            part.req_mib,
            part.limit_mib,
            part.gpu_mib,
            part.peak_mib,
            _times(part.avg_mib, part.gpus),
            _times(part.sm_pct, part.gpus),
            part.peak_mib or part.seen_mib or 0,
            part.oom,
        )

    @classmethod
    def of_record(cls, record: Record, part: Part) -> Tally | None:
        """What `record` sums, or None if it is not a node's record of the run that `part` belongs to."""
        nodes = len(nodes_of(part))
        if not part.run.is_named_by(record) or (record.number("nodes") or 1) != nodes:
            return None
        seen, everyone = record.text("seen"), (1 << nodes) - 1
        try:
            sizes = (record.req_mib, record.limit_mib, record.number("gpu_mib"))
            if seen is None:
                sums = (_times(record.avg_mib, record.gpus), _times(record.sm_pct, record.gpus))
                level, end = Level(record.cap), End(record.end)
                return cls(everyone, record.gpus, level, end, *sizes, record.peak_mib, *sums, record.least_mib, record.oom)
            gpus = record.number("seen_gpus")
            if not gpus or not 0 < int(seen, 16) < everyone:
                return None
            peak, mib, sm = (record.number(f"seen_{key}") for key in ("peak_mib", "mib_sum", "sm_sum"))
            level, end = Level(record.text("seen_cap")), End(record.text("seen_end"))
            return cls(int(seen, 16), gpus, level, end, *sizes, peak, mib, sm, record.least_mib, record.oom)
        except ValueError:
            return None

    @property
    def count(self) -> int:
        return bin(self.seen).count("1")

    def covers(self, other: Tally) -> bool:
        return self.seen & other.seen == other.seen

    def merged(self, other: Tally) -> Tally:
        """The sum of both. Sums that share a node cannot be added, so then it is the one of more nodes."""
        if self.seen & other.seen:
            return other if other.count > self.count else self
        both = (self, other)
        return Tally(
            self.seen | other.seen,
            self.gpus + other.gpus,
            self.level if self.level == other.level else Level.WATCHED,
            max(self.end, other.end, key=_ENDS.index),
            max(self.req_mib, other.req_mib),
            max(self.limit_mib, other.limit_mib),
            max((tally.gpu_mib for tally in both if tally.gpu_mib), default=None),
            None if self.peak_mib is None or other.peak_mib is None else max(self.peak_mib, other.peak_mib),
            _plus(self.mib_sum, other.mib_sum),
            _plus(self.sm_sum, other.sm_sum),
            max(self.seen_mib, other.seen_mib),
            self.oom or other.oom,
        )

    def record(self, part: Part, *, overdue: bool = False) -> Record:
        """The record of this sum. Until it covers every node, its figures stand under `seen_` keys only."""
        nodes = len(nodes_of(part))
        mode, sizes = part.request.mode.value, (self.req_mib, self.limit_mib)
        if self.count == nodes:
            usage = (self.peak_mib, _mean(self.mib_sum, self.gpus), _mean(self.sm_sum, self.gpus))
            record = Record(mode, self.level.value, self.gpus, *sizes, *usage, self.end.value)
        else:
            gpus = round(self.gpus * nodes / self.count)
            record = Record(mode, NOT_MEASURED, gpus, *sizes, end=End.LOST.value if overdue else None)
        record = record.plus(
            sm_max=part.request.sm_max_pct,
            weight=part.request.weight,
            gpu_mib=self.gpu_mib,
            nodes=nodes if nodes > 1 else None,
            run=part.run.start_time,
            restarts=part.run.restart_count or None,
            seen_mib=self.seen_mib if self.seen_mib and record.peak_mib is None else None,
            oom=1 if self.oom else None,
        )
        if self.count == nodes:
            return record
        return record.plus(
            seen=f"{self.seen:x}",
            seen_gpus=self.gpus,
            seen_cap=self.level.value,
            seen_end=self.end.value,
            seen_peak_mib=self.peak_mib,
            seen_mib_sum=self.mib_sum,
            seen_sm_sum=self.sm_sum,
        )


def _times(value: int | None, factor: int) -> int | None:
    return None if value is None else value * factor


def _plus(a: int | None, b: int | None) -> int | None:
    return None if a is None or b is None else a + b


def _mean(total: int | None, count: int) -> int | None:
    return None if total is None or not count else round(total / count)
