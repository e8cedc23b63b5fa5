"""The rows of sacct's output that may belong to a fraction, as typed values."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.record import EARLIER_PREFIX, PREFIX, TRUSTED, Record, earlier_runs_in, record_in
from slurm_fraction.slurm.accounting import LONGEST_COMMENT
from slurm_fraction.text.table import Table
from slurm_fraction.text.times import parse_time
from slurm_fraction.usage.report.selection import RowTest, Selection
from slurm_fraction.usage.report.times import times_of

COLUMNS = (
    *("JobID", "JobName", "User", "Account", "Cluster", "State", "Submit", "Start", "End"),
    *("ElapsedRaw", "Suspended", "AllocTRES", "ReqTRES", *TRUSTED),
)
#: The states of a row after which its job may have another.
CONTINUED = frozenset(("RESIZING", "REQUEUED", "NODE_FAIL", "PREEMPTED"))

_ROWS_PER_TICK = 8192
_LONGEST_NAMES = 4096
# Without --noconvert, sacct writes 2048 as 2K.
_SHARDS = re.compile(r"gres/shard(:[^=,]{1,100})?=(\d{1,9}(?:\.\d{1,9})?)(K?)")
_NODES = re.compile(r"\bnode=([1-9]\d{0,8})")


@dataclass
class Skipped:
    """The rows that a report leaves out, by reason."""

    #: No record and no comment: CPU and whole-GPU jobs.
    other: int = 0
    #: A comment that is somebody else's.
    foreign: int = 0
    damaged: int = 0
    #: A record in `Comment` alone, which the job's owner could have written.
    untrusted: int = 0
    #: Fractions that are still running, and those that ended without starting.
    running: int = 0
    never_started: int = 0
    #: Rows with the wrong number of columns, or a time that is none.
    unreadable: int = 0


class Row(NamedTuple):
    """One run of a job, or one size of a run that was resized. Times are Unix seconds."""

    job_id: str
    name: str
    user: str
    account: str
    cluster: str
    state: str
    submit: int | None
    start: int | None
    #: Up to the end, or for an unfinished run up to when sacct was asked. Suspended time counts.
    seconds: int | None
    record: Record | None
    #: The records of earlier runs that this row carries.
    earlier: list[Record] | None
    #: AllocTRES. None if the table has no such column.
    tres: str | None
    #: Whether it was cancelled, or still waits, without having run.
    never_started: bool
    #: Whether its times are in an hour that the clocks repeated, and could give two lengths.
    ambiguous: bool
    #: The end of a requeued run whose start Slurm has erased.
    end_alone: int | None = None

    @property
    def shards(self) -> int:
        """A site may track shards as a whole, by type, or both."""
        counts = {
            kind: round(float(count) * (1024 if unit else 1))
            for kind, count, unit in _SHARDS.findall(self.tres or "")
        }
        return counts.get("") or sum(counts.values())

    @property
    def nodes(self) -> int | None:
        match = _NODES.search(self.tres or "")
        return int(match[1]) if match else None


class Rows:
    """Read once; `skipped` then counts the rows that were plainly of no use."""

    def __init__(self, table: Table, selection: Selection, *, trust_comment: bool) -> None:
        self._table, self._selection = table, selection
        self.skipped = Skipped()
        self.first_problem: str | None = None
        table.require(*reversed(TRUSTED), "Comment")
        believed = (*TRUSTED, "Comment") if trust_comment else TRUSTED
        self._fields = [at for at in map(table.column, believed) if at is not None]
        self._job_id = table.require("JobID", "JobIDRaw")
        self._comment, self._tres, self._asked = self._at("Comment", "AllocTRES", "ReqTRES")
        self._names = itemgetter(
            self._job_id, *self._at("JobName", "User UID", "Account", "Cluster", "State")
        )
        self._times = itemgetter(*self._at("Start", "Submit", "End", "ElapsedRaw Elapsed", "Suspended"))
        self._has_start = table.column("Start") is not None

    def _at(self, *columns: str) -> list[int]:
        """A column that the table lacks reads as the empty value that is added to each row."""
        return [-1 if (at := self._table.column(*names.split())) is None else at for names in columns]

    def read(self, tests: Sequence[RowTest], tick: Callable[[], None]) -> Iterator[Row]:
        table, job_id = self._table, self._job_id
        for number, values in enumerate(table.rows()):
            if not number % _ROWS_PER_TICK:
                tick()
            if "." in values[job_id] and not any(values[at] for at in self._fields):
                continue  # A step.
            values.append("")
            try:
                if (not tests or all(test(values) for test in tests)) and (row := self._row(values)):
                    yield row
            except ValueError as error:
                self.skipped.unreadable += 1
                self._problem(table.line, str(error))
        self.skipped.unreadable += table.broken
        if table.first_broken_line:
            self._problem(table.first_broken_line, "the row does not have the header's columns")

    def _row(self, values: list[str]) -> Row | None:
        names = self._names(values)
        job_id, name, user, account, cluster, state = names
        state = state.strip().partition(" ")[0]
        tres = None if self._tres < 0 else values[self._tres]
        record, earlier, damage = self._records(values)
        # A run without a record is known by its shards, or else by its job's other runs.
        if damage or not (
            record or earlier or (state in CONTINUED if tres is None else "gres/shard" in tres)
        ):
            self._skip(values, state, damage)
            return None
        if len("".join(names)) + len(tres or "") > _LONGEST_NAMES:
            raise FractionError(
                f"{self._table.name}:{self._table.line}: the job's names, state and resources are longer "
                f"than the limit of {_LONGEST_NAMES:,} characters"
            )
        submit, start, seconds, ambiguous = times_of(self._times(values), record)
        never_started = not seconds and (
            state == "PENDING"
            or (self._has_start and not start)
            or (state == "CANCELLED" and not (record and record.end))
        )
        names = (job_id.strip(), name.strip(), user.strip(), account.strip(), cluster, state)
        end_alone = parse_time(self._times(values)[2]) if state == "REQUEUED" and not start else None
        rest = (submit, start, seconds, record, earlier, tres, never_started, ambiguous, end_alone)
        return tuple.__new__(Row, names + rest)

    def _records(self, row: list[str]) -> tuple[Record | None, list[Record] | None, str | None]:
        """The most complete record in any field, those of earlier runs, and any damage that matters."""
        best = earlier = damage = None
        for at in self._fields:
            text = row[at]
            if not text:
                continue
            if len(text) > LONGEST_COMMENT:
                damage = f"a comment is longer than the limit of {LONGEST_COMMENT:,} characters"
                continue
            try:
                if PREFIX in text and not (best and best.end == "ok"):
                    record = record_in(text)
                    if record and (best is None or completeness(record) > completeness(best)):
                        best = record
                if EARLIER_PREFIX in text:
                    earlier = (earlier or []) + earlier_runs_in(text)
            except FractionError as error:
                damage = str(error)
        return best, earlier, None if best and best.end else damage

    def _skip(self, row: list[str], state: str, damage: str | None) -> None:
        if self._selection.filters_runs:
            submit, start, seconds, _ = times_of(self._times(row), None)
            if not self._selection.admits(state, start or submit, seconds):
                return
        comment = row[self._comment]
        if damage:
            self.skipped.damaged += 1
            self._problem(self._table.line, damage)
        elif "gres/shard" in row[self._asked] and state != "PENDING":
            self.skipped.never_started += 1
        elif PREFIX in comment:
            self.skipped.untrusted += 1
        elif comment.strip() or any(row[at].strip() for at in self._fields):
            self.skipped.foreign += 1
        else:
            self.skipped.other += 1

    def _problem(self, line: int, cause: str) -> None:
        self.first_problem = self.first_problem or f"{self._table.name}:{line}: {cause}"


def completeness(record: Record | None) -> int:
    """Ranks the records of one run: none, one without an end, one with lost nodes, and a whole one."""
    if record is None:
        return 0
    return 1 if record.end is None else 2 if record.text("seen") else 3
