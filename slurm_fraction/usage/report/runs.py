"""From the rows of one job to its runs. A requeue starts another run, and a resize another row of a run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from slurm_fraction.core.record import NOT_MEASURED, Record
from slurm_fraction.usage.report.figures.usage import Span
from slurm_fraction.usage.report.sacct.rows import CONTINUED, Row, completeness
from slurm_fraction.usage.report.sacct.selection import UNFINISHED

#: Makes a record for a run that has none. It takes the run's first row, the records of the job's other runs,
#: and whether the run is known to have been a fraction.
FromShards = Callable[[Row, Sequence[Record], bool], Record]


class RunRows(NamedTuple):
    """The rows of one run. There are several if the run was resized."""

    rows: list[Row]
    #: None if nothing shows that the run held a fraction.
    record: Record | None

    def spans(self, record: Record) -> list[Span]:
        """A span for each row, with the GPUs that the run held during it."""
        nodes = record.number("nodes") or self.rows[0].nodes or 1
        listed = [
            int(text)
            for text in (record.text("resized") or "").split(",")
            if text.isdecimal() and len(text) < 10
        ]
        spans: list[Span] = []
        previous_end = 0
        for at, row in enumerate(self.rows, -len(self.rows)):
            start, seconds = row.start, row.seconds
            if seconds is not None:
                # After a resize, Start is still the run's, and Submit is the moment of the resize.
                end = (start or 0) + seconds
                resized_at = row.submit if nodes > 1 and start and row.submit and row.submit <= end else 0
                begin = min(max(start or 0, previous_end or resized_at), end)
                start, seconds, previous_end = start and begin, end - begin, end
            held = row.nodes or (listed[at] if -at <= len(listed) else None if spans else nodes)
            # Only a record that counts its nodes says how many GPUs each of them holds.
            scales = len(self.rows) > 1 or record.number("nodes")
            spans.append((start, seconds, (held and record.gpus * held / nodes) if scales else record.gpus))
        return spans


def may_have_more(rows: Sequence[Row]) -> bool:
    """Whether the job may have further rows that would change what these rows say."""
    row = rows[0]
    record = row.record
    return (
        len(rows) > 1
        or row.state in CONTINUED
        or row.earlier is not None
        or record is None
        or record.end is None
        or ";restarts=" in record.extra
        or ";nodes=" in record.extra
    )


def runs_of(rows: Sequence[Row], from_shards: FromShards) -> tuple[list[RunRows], list[Record]]:
    """The runs that started, oldest first, and the records of runs that have no row here."""
    found = [record for row in rows for record in (row.record, *(row.earlier or ())) if record]
    rows = [_with_start(row, rows, found) if row.end_alone else row for row in rows]
    groups = list(_grouped(row for row in _in_order(rows) if not row.never_started))
    starts = {group[0].start for group in groups}
    owns = [_own_record(group, starts) for group in groups]
    # In a file that was saved in another time zone, every start is off by the same number of quarter hours.
    shifts = (own.run[0] - g[0].start for g, own in zip(groups, owns) if own and own.run[0] and g[0].start)
    shift = next((shift for shift in shifts if shift % 900 == 0), 0)
    pool = {record.run: record for record in sorted(found, key=completeness) if record.run[0]}
    records = [max(own, pool.pop(own.run, None), key=completeness) if own else None for own in owns]
    waiting: dict[int | None, list[Record]] = {}
    for (start, restarts), record in sorted(pool.items(), reverse=True):
        waiting.setdefault(restarts if None in starts else start, []).append(record)
    runs = []
    for at, (group, best) in enumerate(zip(groups, records)):
        start = group[0].start
        carried = (waiting.get(start) or waiting.get(start + shift)) if start else waiting.get(at)
        if carried and not (best and best.run[0]):
            best = carried.pop()
        runs.append(RunRows(group, best) if best else _without_record(group, found, from_shards))
    return runs, [record for records in waiting.values() for record in records]


def _with_start(row: Row, rows: Sequence[Row], records: Sequence[Record]) -> Row:
    """Slurm 22.05 can erase the start of a run that is requeued within seconds. Its record still has it."""
    end = row.end_alone or 0
    unclaimed = {record.run[0] for record in records} - {other.start for other in rows}
    start = min((at for at in unclaimed if at and (row.submit or 0) <= at <= end), default=None)
    return row._replace(start=start, seconds=end - start, never_started=False) if start else row


def _in_order(rows: Sequence[Row]) -> Sequence[Row]:
    """Sort rows by their end, since a spreadsheet may have reordered them."""
    if any(row.start is None or row.seconds is None for row in rows):
        return rows
    return sorted(rows, key=lambda row: ((row.start or 0) + (row.seconds or 0), row.submit or 0))


def _grouped(rows: Iterator[Row]) -> Iterator[list[Row]]:
    group = []
    for row in rows:
        group.append(row)
        if row.state != "RESIZING":
            yield group
            group = []
    if group:
        yield group


def _own_record(group: list[Row], starts: set[int | None]) -> Record | None:
    """The record on a run's last row, unless it is that of another run.

    If a requeue overtakes the write of a record, that record stays on the next run's row for a while.
    """
    last = group[-1]
    start = last.record and last.record.number("run")
    if start and start != group[0].start and (start in starts or last.state in UNFINISHED):
        return None
    return last.record


def _without_record(group: list[Row], others: Sequence[Record], from_shards: FromShards) -> RunRows:
    """Size a run from its shards, or else from the job's other runs if those all had one size."""
    first = group[0]
    if first.shards:
        return RunRows(group, from_shards(first, others, bool(others) or any(row.damaged for row in group)))
    if len({record[2:4] for record in others}) != 1 or any(record.number("retry") for record in others):
        return RunRows(group, None)
    mode, _, gpus, req, limit = others[-1][:5]
    sizes = {key: others[-1].number(key) for key in ("sm_max", "weight", "gpu_mib", "nodes")}
    return RunRows(group, Record(mode, NOT_MEASURED, gpus, req, limit).plus(**sizes))
