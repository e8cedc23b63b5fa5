"""What other jobs' records show of a cluster's past: the size of its GPUs, and that of its shards."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

from slurm_fraction.core.record import Record
from slurm_fraction.slurm.gpu_models import counts_by_type
from slurm_fraction.usage.report.figures.usage import QUARTER, WHOLE
from slurm_fraction.usage.report.invoices.hardware import is_one_size
from slurm_fraction.usage.report.sacct.rows import CONTINUED, Row
from slurm_fraction.usage.report.sacct.selection import UNFINISHED

#: Sites that share GPUs without slurm-fraction have a shard for each job or each GiB, or else for each MiB.
#: So a job with this many shards on a node was one of ours.
_COUNTS_ONLY_WE_USE = range(129, 1000)
_FIVE_DIGITS = 10_000


class Sizes:
    """Sizes in MiB, each with the first and last moment at which a job had it."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[float, float]] = {}

    def add(self, mib: int, row: Row) -> None:
        start, end = _period(row)
        first, last = self._seen.get(mib, (start, end))
        self._seen[mib] = (min(first, start), max(last, end))

    def around(self, row: Row) -> set[int]:
        """The sizes in use while the row ran, or else the last size before it and the first after it."""
        start, end = _period(row)
        during = {mib for mib, (first, last) in self._seen.items() if first < end and start < last}
        before = [(last, mib) for mib, (_, last) in self._seen.items() if last <= start]
        after = [(-first, mib) for mib, (first, _) in self._seen.items() if first >= end]
        return during or {max(side)[1] for side in (before, after) if side}

    def of_gpus(self, row: Row) -> set[int]:
        """The sizes that the row's GPU may have had.

        Sizes that differ much are different cards, and all count. Sizes that are close are one card's at
        different times, and only those around the row count.
        """
        return self.around(row) if is_one_size(self._seen) else set(self._seen)


class Evidence:
    """Reads many jobs' rows once, and then answers questions about the time of a single row."""

    def __init__(self, rows: Iterable[Row]) -> None:
        #: The rows were saved no earlier than this.
        self.latest = 0
        #: The export began no later than this.
        self.earliest = math.inf
        #: The types in AllocTRES, for each cluster and for each of its nodes. A GPU may have had none.
        self._types: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
        self._gpus: defaultdict[tuple[str, ...], Sizes] = defaultdict(Sizes)
        self._shards: defaultdict[str, Sizes] = defaultdict(Sizes)
        #: For each cluster, when the first run with a record began, and when the first run ended that had
        #: shards but no record.
        self._first_record: dict[str, float] = {}
        self._first_without: dict[str, float] = {}
        for row in rows:
            self._add(row)

    def _add(self, row: Row) -> None:
        record, cluster, (start, end) = row.record, row.cluster, _period(row)
        self.latest = max(self.latest, row.submit or 0, (row.start or 0) + (row.seconds or 0))
        self.earliest = min(self.earliest, end)
        kinds = {kind for gres in ("gpu", "shard") for kind, _ in counts_by_type(row.tres or "", gres)}
        self._types[(cluster,)] |= kinds
        if row.nodes == 1:
            self._types[cluster, row.nodelist] |= kinds
        if record or row.earlier or row.damaged:
            self._first_record[cluster] = min(self._first_record.get(cluster, start), start)
        elif _looks_like_the_sites_own(row):
            self._first_without[cluster] = min(self._first_without.get(cluster, end), end)
        if record and record.cap != WHOLE and _is_own(record, row):
            self._add_sizes(record, row)

    def _add_sizes(self, record: Record, row: Row) -> None:
        shards, held_mib = row.shards, record.req_mib * record.gpus
        if shards and held_mib and held_mib % shards == 0 and record.text("resized") is None:
            self._shards[row.cluster].add(held_mib // shards, row)
        (kind, _), *other_kinds = counts_by_type(row.tres or "", "shard") or [("", 0)]
        # Of several nodes or types, a record has only the largest GPU's size.
        if (mib := gpu_mib_of(record)) and not (record.number("nodes") or other_kinds):
            for place in (("node", row.nodelist, kind), ("type", kind), ("partition", row.partition)):
                self._gpus[(row.cluster, *place)].add(mib, row)

    def on_node(self, row: Row, node: str, kind: str) -> set[int]:
        """What that node's GPUs of this type offered. The type is empty where the site tracks none."""
        return self._gpus[row.cluster, "node", node, kind].of_gpus(row) if node else set()

    def types_on(self, row: Row, node: str) -> set[str]:
        return self._types[row.cluster, node]

    def tracked_types(self, row: Row) -> set[str]:
        return self._types[(row.cluster,)] - {""}

    def of_type(self, row: Row, kind: str) -> set[int]:
        return self._gpus[row.cluster, "type", kind].of_gpus(row)

    def in_partition(self, row: Row) -> set[int]:
        return self._gpus[row.cluster, "partition", row.partition].of_gpus(row)

    def shard_sizes(self, row: Row) -> set[int]:
        return self._shards[row.cluster].around(row)

    def may_precede_us(self, row: Row, *, had_shards: bool) -> bool:
        """Whether the row began before the first record, in a time when shards were used without records.

        `had_shards` says that the site is known to have had shards of its own.
        """
        first_record, (start, end) = self._first_record.get(row.cluster, math.inf), _period(row)
        if had_shards and end <= first_record and _may_be_the_sites_count(row):
            return True
        first_without = self._first_without.get(row.cluster)
        return first_without is not None and first_without <= first_record and start < first_record


def _may_be_the_sites_count(row: Row) -> bool:
    return row.shards // (row.nodes or 1) not in _COUNTS_ONLY_WE_USE


def _looks_like_the_sites_own(row: Row) -> bool:
    """Whether a row without a record seems to be from a time when the site used shards by itself.

    One of our fractions also has no record while it runs, or if its node was lost.
    """
    is_excused = row.never_started or row.state in UNFINISHED or row.state in CONTINUED
    return bool(row.shards) and not is_excused and _may_be_the_sites_count(row)


def _period(row: Row) -> tuple[float, float]:
    if not row.start:
        return -math.inf, math.inf
    return row.start, math.inf if row.seconds is None else row.start + max(row.seconds, 1)


def gpu_mib_of(record: Record) -> int | None:
    """The size of the run's GPU. None also if the record may have been cut off inside that number.

    The agent always writes more keys after it, so a small size at the record's end is doubtful.
    """
    mib = record.number("gpu_mib")
    is_doubtful = mib and (mib < _FIVE_DIGITS or mib < record.req_mib)
    return None if is_doubtful and record.extra.endswith(f";gpu_mib={mib}") else mib


def _is_own(record: Record, row: Row) -> bool:
    """Whether the record is of this row's run, since a requeue can leave one on the next run's row.

    The two starts may differ by whole quarter hours, if the file was saved in another time zone.
    """
    run = record.number("run")
    return not (run and row.start) or (run - row.start) % QUARTER == 0
