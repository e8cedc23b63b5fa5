"""Finding the rows that a file has more than once, as when exports that overlap have been joined."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import NamedTuple

from slurm_fraction.core.record import TRUSTED
from slurm_fraction.text.table import Table
from slurm_fraction.text.times import parse_time
from slurm_fraction.usage.report.sacct.selection import UNFINISHED
from slurm_fraction.usage.report.sacct.times import TIME_COLUMNS, times_of


class Duplicates(NamedTuple):
    """What to do about a file's duplicate rows. Each row is identified by the line on which it ends."""

    dropped: set[int]
    #: A new start and length for each kept row that has a copy with an earlier start, as after `sacct -T`.
    times: dict[int, tuple[int, int]]


class _Copy(NamedTuple):
    line: int
    state: str
    start: int | None
    end: int
    #: This is greater for a row that has a more complete record.
    recorded: tuple[bool, bool, int]
    comments: int

    @property
    def rank(self) -> tuple[object, ...]:
        return (self.state not in (*UNFINISHED, "PENDING"), self.end, self.recorded)


def find(open_table: Callable[[], Table]) -> Duplicates:
    """Find the copies of each row, and keep the one that was saved last.

    A file with a single export is recognised first, and then needs no memory for its rows.
    """
    found = Duplicates(set(), {})
    if _is_one_export(open_table()):
        return found
    seen: set[int] = set()
    repeated: set[int] = set()
    for key, _ in _keyed(open_table()):
        (repeated if key in seen else seen).add(key)
    seen.clear()
    table = open_table()
    has_submit = table.column("Submit") is not None
    for copies in _copies(table, repeated).values() if repeated else ():
        kept: list[_Copy] = []
        for copy in sorted(copies, key=lambda copy: copy.rank, reverse=True):
            at = next((at for at, best in enumerate(kept) if _replaces(best, copy, has_submit)), None)
            if at is None:
                kept.append(copy)
                continue
            found.dropped.add(copy.line)
            best = kept[at]
            if copy.start and best.end and copy.start < (best.start or best.end):
                kept[at] = best._replace(start=copy.start)
                found.times[best.line] = (copy.start, best.end - copy.start)
    return found


def _is_one_export(table: Table) -> bool:
    """Whether the table is in the order of one export, and has no duplicates.

    sacct sorts jobs by their submit time. While that order holds, a copy could only be next to its row.
    """
    job_id, submit = table.require("JobID", "JobIDRaw"), table.column("Submit")
    if submit is None:
        return False
    latest = ""
    ids: set[str] = set()
    for values in table.rows():
        job, submitted = values[job_id], values[submit]
        if "." in job:
            continue
        if submitted > latest and (len(submitted) == len(latest) or not ids):
            latest, ids = submitted, {job}
        elif submitted != latest or job in ids:
            return False
        else:
            ids.add(job)
    return True


def _keyed(table: Table) -> Iterator[tuple[int, list[str]]]:
    """Each job's row with a hash of its cluster, id, user and submit time, which identify it in slurmdbd."""
    job_id, cluster, user, submit = table.positions("JobID JobIDRaw", "Cluster", "User UID", "Submit")
    for values in table.rows():
        values.append("")
        if "." not in values[job_id]:
            with contextlib.suppress(ValueError):  # The report counts such a row as unreadable.
                names = (values[cluster].strip(), values[job_id].strip(), values[user].strip())
                yield hash((*names, parse_time(values[submit]) or 0)), values


def _copies(table: Table, keys: set[int]) -> dict[int, list[_Copy]]:
    (state,), times = table.positions("State"), itemgetter(*table.positions(*TIME_COLUMNS))
    fields = table.positions(*TRUSTED)
    copies = defaultdict(list)
    for key, values in _keyed(table):
        if key in keys:
            with contextlib.suppress(ValueError):
                texts = times(values)
                _, start, seconds, _ = times_of(texts, None)
                end = start + seconds if start and seconds is not None else parse_time(texts[2]) or 0
                comments = " ".join(values[at] for at in fields)
                recorded = (";end=" in comments, ";seen=" not in comments, len(comments))
                word = values[state].strip().partition(" ")[0].upper()
                copies[key].append(_Copy(table.line, word, start, end, recorded, hash(comments)))
    return copies


def _replaces(best: _Copy, copy: _Copy, has_submit: bool) -> bool:
    """Whether `copy` is an older copy of `best`, and not another run or size of the same job.

    Only Submit tells those apart for certain.
    """
    if not (best.start and copy.start):
        is_alike = (best.state, best.end, best.comments) == (copy.state, copy.end, copy.comments)
        return is_alike or (has_submit and copy.state in (*UNFINISHED, "PENDING"))
    if best.start != copy.start and (best.start >= copy.end or copy.start >= best.end):
        return False
    if copy.state in UNFINISHED:
        return best.state != "RESIZING" or best.end >= copy.end
    if "RESIZING" in (best.state, copy.state):
        return (best.state, best.end) == (copy.state, copy.end)
    return True
