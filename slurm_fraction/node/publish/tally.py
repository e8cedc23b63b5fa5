"""The sum of some nodes' parts of one run, and the record that carries it.

slurmdbd cannot compare and swap, so one node's write may erase another's. An unfinished record therefore
lists what each of its nodes adds to the sums. Any two can then be merged, and no node counts twice.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from slurm_fraction.core.record import NOT_MEASURED, Record, tolerance_mib
from slurm_fraction.core.request import Level
from slurm_fraction.core.stored import member
from slurm_fraction.node.state.part import End, Part

# In order of severity. A record of several nodes shows the most severe end among them.
_ENDS = (End.OK, End.LOST, End.IDLE, End.EVICTED, End.OVER_LIMIT)
#: A record has `working_slowdown` only if that is at least this many times its `slowdown`.
_WORTH_A_KEY = 1.1
_SERIES_KEYS = ("every_s", "mem_series", "sm_series")


def _severity(end: End) -> tuple[int, str]:
    """An end that only a later release knows must not be hidden by one of ours."""
    return _ENDS.index(end) if end in _ENDS else len(_ENDS), end.value


def nodes_of(part: Part) -> list[str]:
    """The run's nodes, in the order that numbers them."""
    return sorted({*part.run.nodes, part.node})


def _bound(bound_mib: int | None, peak_mib: int | None) -> int | None:
    """Without a bound, as in an earlier release's part, use the peak plus its tolerance."""
    if bound_mib is None and peak_mib is not None:
        return peak_mib + tolerance_mib(peak_mib)
    return bound_mib


class Sums(NamedTuple):
    """Means are kept as sums over GPUs, so that the order of merging does not change them."""

    gpus: int
    mib: int | None
    sm: int | None

    @classmethod
    def of_means(cls, gpus: int, *means: int | None) -> Sums:
        return cls(gpus, *(None if mean is None else mean * gpus for mean in means))

    @classmethod
    def parse(cls, text: str) -> Sums:
        gpus, mib, sm = text.split(".")
        return cls(int(gpus), *(None if value == NOT_MEASURED else int(value) for value in (mib, sm)))

    def __str__(self) -> str:
        return ".".join(NOT_MEASURED if value is None else str(value) for value in self)

    def means(self) -> list[int | None]:
        return [None if total is None else round(total / self.gpus) for total in (self.mib, self.sm)]

    def split(self, count: int) -> list[Sums]:
        """Even shares that add up to these sums, for a record that does not list its nodes' own."""
        return [
            Sums._make(None if total is None else (total + at) // count for total in self)
            for at in range(count)
        ]


def _total(sums: Iterable[Sums]) -> Sums:
    return Sums._make(None if None in column else sum(column) for column in zip(*sums))


class Shortage(NamedTuple):
    """What the record says of refused memory, and of the retry that it led to."""

    #: The count of the node that had the most, so that the order of merging does not change it.
    refusals: int | None
    after_refusal_s: int | None
    retry_mib: int | None
    no_retry: str | None

    @classmethod
    def of_record(cls, record: Record) -> Shortage:
        numbers = (record.number("after_refusal_s"), record.number("retry_mib"))
        return cls(record.refusals, *numbers, record.text("no_retry"))

    def merged(self, other: Shortage) -> Shortage:
        most = max(self.refusals or 0, other.refusals or 0)
        after = [each.after_refusal_s for each in (self, other) if each.after_refusal_s is not None]
        retry_mib = max(self.retry_mib or 0, other.retry_mib or 0) or None
        return Shortage(
            most if most or None not in (self.refusals, other.refusals) else None,
            min(after, default=None),
            retry_mib,
            None if retry_mib else max(self.no_retry or "", other.no_retry or "") or None,
        )


@dataclass(frozen=True)
class Tally:
    #: Each node's sums, keyed by its position in `nodes_of`.
    nodes: Mapping[int, Sums]
    level: Level
    end: End
    req_mib: int
    limit_mib: int
    gpu_mib: int | None
    peak_mib: int | None
    #: The highest use that any node saw, whether or not that is known to be the peak.
    seen_mib: int
    #: The most that any node can have held. None if one of them cannot tell.
    bound_mib: int | None
    oom: bool
    starved: bool
    #: The series of the node with the highest use.
    series: str
    #: The slowdown of the slowest node, since the others wait for it.
    slowdown: float | None
    working_slowdown: float
    shortage: Shortage

    @classmethod
    def of_part(cls, part: Part) -> Tally:
        return cls(
            {nodes_of(part).index(part.node): Sums.of_means(part.gpus, part.avg_mib, part.sm_pct)},
            part.level,
            part.end,
            part.req_mib,
            part.limit_mib,
            part.gpu_mib,
            part.peak_mib,
            part.peak_mib or part.seen_mib or 0,
            _bound(part.bound_mib, part.peak_mib),
            part.oom,
            part.starved,
            part.series,
            part.slowdown,
            part.working_slowdown,
            Shortage(part.refusals, part.after_refusal_s, part.retry_mib, part.no_retry),
        )

    @classmethod
    def of_record(cls, record: Record, part: Part) -> Tally | None:
        """What `record` sums, or None if it is not a node's record of the run that `part` belongs to."""
        count = len(nodes_of(part))
        if not part.run.is_named_by(record) or (record.number("nodes") or 1) != count:
            return None
        seen = record.text("seen")
        if seen is None and record.cap == NOT_MEASURED:
            return None
        try:
            if seen is None:
                nodes = dict(
                    enumerate(Sums.of_means(record.gpus, record.avg_mib, record.sm_pct).split(count))
                )
                level, end, peak = member(Level, record.cap), member(End, record.end), record.peak_mib
            else:
                nodes = _listed_nodes(record, int(seen, 16), count)
                level, end = member(Level, record.text("seen_cap")), member(End, record.text("seen_end"))
                peak = record.number("seen_peak_mib")
        except ValueError:
            return None
        sizes = (record.req_mib, record.limit_mib, record.number("gpu_mib"))
        series = "".join(f";{key}={record.text(key)}" for key in _SERIES_KEYS if record.text(key))
        slowdown = record.factor("slowdown" if seen is None else "seen_slowdown")
        working = record.factor("working_slowdown") or 1
        marks = (record.oom, record.starved)
        shortage = Shortage.of_record(record)
        if seen is not None and not shortage.refusals:
            shortage = shortage._replace(refusals=record.number("seen_refusals"))
        bound = record.number("bound_mib" if seen is None else "seen_bound_mib")
        use = (peak, record.least_mib, _bound(bound, peak))
        return cls(nodes, level, end, *sizes, *use, *marks, series, slowdown, working, shortage)

    def covers(self, other: Tally) -> bool:
        return self.nodes.keys() >= other.nodes.keys()

    def merged(self, other: Tally) -> Tally:
        if self.covers(other):
            return self
        if other.covers(self):
            return other
        bounds = [each.bound_mib for each in (self, other) if each.bound_mib is not None]
        return Tally(
            {**other.nodes, **self.nodes},
            self.level if self.level == other.level else Level.WATCHED,
            max(self.end, other.end, key=_severity),
            max(self.req_mib, other.req_mib),
            max(self.limit_mib, other.limit_mib),
            max(self.gpu_mib or 0, other.gpu_mib or 0) or None,
            None if self.peak_mib is None or other.peak_mib is None else max(self.peak_mib, other.peak_mib),
            max(self.seen_mib, other.seen_mib),
            max(bounds) if len(bounds) == 2 else None,
            self.oom or other.oom,
            self.starved or other.starved,
            max((self.seen_mib, self.series), (other.seen_mib, other.series))[1],
            None if self.slowdown is None or other.slowdown is None else max(self.slowdown, other.slowdown),
            max(self.working_slowdown, other.working_slowdown),
            self.shortage.merged(other.shortage),
        )

    def record(self, part: Part, *, overdue: bool = False) -> Record:
        """The record of this sum. Until it covers every node, its figures stand under `seen_` keys only."""
        count, total = len(nodes_of(part)), _total(self.nodes.values())
        mode, sizes = part.request.mode.value, (self.req_mib, self.limit_mib)
        whole = len(self.nodes) == count
        slowdown = None if self.slowdown is None else f"{self.slowdown:.2f}"
        is_diluted = self.slowdown and self.working_slowdown >= _WORTH_A_KEY * self.slowdown
        # A node that is missing may have had refusals.
        refusals = self.shortage.refusals if whole else self.shortage.refusals or None
        if whole:
            avg_mib, sm_pct = total.means()
            usage = (self.peak_mib, avg_mib, sm_pct)
            record = Record(mode, self.level.value, total.gpus, *sizes, *usage, self.end.value)
        else:
            gpus = round(total.gpus * count / len(self.nodes))
            record = Record(mode, NOT_MEASURED, gpus, *sizes, end=End.LOST.value if overdue else None)
        record = record.plus(
            slowdown=slowdown if whole else None,
            working_slowdown=f"{self.working_slowdown:.2f}" if is_diluted else None,
            sm_max=part.request.sm_max_pct,
            weight=part.request.weight,
            gpu_mib=self.gpu_mib,
            nodes=count if count > 1 else None,
            run=part.run.start_time,
            restarts=part.run.restart_count or None,
            seen_mib=self.seen_mib if self.seen_mib and record.peak_mib is None else None,
            bound_mib=self.bound_mib if whole and record.peak_mib is None else None,
            oom=1 if self.oom else None,
            starved=1 if self.starved else None,
            idle_h=part.request.idle_hours,
            idle_s=part.idle_s,
            refusals=NOT_MEASURED if refusals is None else refusals,
            after_refusal_s=self.shortage.after_refusal_s,
            retry_mib=self.shortage.retry_mib,
            no_retry=self.shortage.no_retry,
            retry=part.request.retries if part.request.most_mib or part.request.was_mib else None,
            name_key=part.request.history_key,
        )
        record = record._replace(extra=record.extra + self.series)
        if whole:
            return record
        return record.plus(
            seen=f"{sum(1 << at for at in self.nodes):x}",
            seen_gpus=total.gpus,
            seen_cap=self.level.value,
            seen_end=self.end.value,
            seen_peak_mib=self.peak_mib,
            seen_bound_mib=self.bound_mib,
            seen_slowdown=slowdown,
            seen_refusals=self.shortage.refusals,
            seen_mib_sum=total.mib,
            seen_sm_sum=total.sm,
            # This has an entry for each node, so the comment's length limits a job to about 5,000 nodes.
            seen_each=",".join(str(self.nodes[at]) for at in sorted(self.nodes)),
        )


def _listed_nodes(record: Record, mask: int, count: int) -> dict[int, Sums]:
    """The nodes of an unfinished record. ValueError if its keys contradict each other."""
    positions = [at for at in range(count) if mask >> at & 1]
    gpus, each = record.number("seen_gpus"), record.text("seen_each")
    if not gpus or not 0 < mask < (1 << count) - 1:
        raise ValueError("no node, or every node")
    total = Sums(gpus, record.number("seen_mib_sum"), record.number("seen_sm_sum"))
    sums = list(map(Sums.parse, each.split(","))) if each else total.split(len(positions))
    if len(sums) != len(positions) or _total(sums) != total:
        raise ValueError("the nodes do not add up")
    return dict(zip(positions, sums))
