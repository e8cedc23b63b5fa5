"""The rows of sacct's output that may belong to a fraction or a whole GPU, as typed values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from slurm_fraction.core import hostlist
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.record import EARLIER_PREFIX, PREFIX, TRUSTED, Record, earlier_runs_in, record_in
from slurm_fraction.slurm.db import gpu_use
from slurm_fraction.slurm.db.accounting import LONGEST_COMMENT
from slurm_fraction.slurm.gpu_models import nodes_in, shards_in, whole_gpus
from slurm_fraction.text.table import Table
from slurm_fraction.text.times import parse_time
from slurm_fraction.usage.report.sacct.duplicates import Duplicates
from slurm_fraction.usage.report.sacct.selection import RowTest, Selection
from slurm_fraction.usage.report.sacct.times import TIME_COLUMNS, suspended_of, times_of

COLUMNS = (
    *("JobID", "JobName", "User", "Account", "Cluster", "State", "Submit", "Start", "End"),
    *("ElapsedRaw", "Suspended", "AllocTRES", "ReqTRES", "QOS", "Partition", "NodeList", *TRUSTED),
)
#: The states of a row after which its job may have another.
CONTINUED = frozenset(("RESIZING", "REQUEUED", "NODE_FAIL", "PREEMPTED"))

_ROWS_PER_TICK = 8192
_LONGEST_NAMES = 4096
_MOST_STEPS = 1_000_000
_SMALLEST_SHARD_MIB = 64


@dataclass
class Skipped:
    """The rows that a report leaves out, by reason."""

    #: Rows with no record and no comment, which are those of CPU and whole-GPU jobs.
    other: int = 0
    #: Rows with no record, whose comment someone else has written.
    foreign: int = 0
    damaged: int = 0
    #: Rows with a record only in `Comment`, which the job's owner could have written.
    untrusted: int = 0
    #: Fractions that are still running, and those that ended without starting.
    running: int = 0
    never_started: int = 0
    #: Rows with the wrong number of columns, or with a time that cannot be read.
    unreadable: int = 0

    def count(self, reason: str) -> None:
        vars(self)[reason] += 1


class WholeGpuJob(NamedTuple):
    """What others have measured of a whole-GPU job."""

    gpus: int
    jobstats: gpu_use.GpuUse | None
    steps: list[gpu_use.Step]
    #: The field of `Skipped` under which the job is counted if the report leaves it out.
    skipped_as: str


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
    #: The time from the start to the end, or for an unfinished run to when sacct was asked. Suspended time
    #: counts.
    seconds: int | None
    record: Record | None
    #: The records of earlier runs that this row carries.
    earlier: list[Record] | None
    #: AllocTRES. None if the table has no such column.
    tres: str | None
    #: Whether the job was cancelled, or still waits, without having run.
    never_started: bool
    #: Whether the row's times are in an hour that the clocks repeated, and so could give two lengths.
    ambiguous: bool
    #: The end of a requeued run whose start Slurm has erased.
    end_alone: int | None = None
    qos: str = ""
    partition: str = ""
    #: This is set only for a whole-GPU job without a record.
    whole: WholeGpuJob | None = None
    #: The part of `seconds` in which the job was suspended, as far as the table tells.
    suspended: int = 0
    nodelist: str = ""
    #: Whether the row has a record that cannot be read.
    damaged: bool = False

    @property
    def shards(self) -> int:
        return shards_in(self.tres or "")

    @property
    def nodes(self) -> int | None:
        return nodes_in(self.tres or "")

    @property
    def node_names(self) -> Sequence[str]:
        """The names of the run's nodes, or one empty name if they are unknown."""
        return _expanded(self.nodelist)


@lru_cache(maxsize=4096)
def _expanded(nodelist: str) -> Sequence[str]:
    try:
        return hostlist.expand(nodelist) or [""]
    except FractionError:
        return [""]


class Rows:
    """Reads a table's rows, once. `skipped` then counts those that were of no use to a report.

    `whole_gpus` adds the rows of whole-GPU jobs that have no record. `for_invoice` adds those of which the
    table does not say whether they held a GPU, and those whose times cannot be read.
    """

    def __init__(
        self,
        table: Table,
        selection: Selection,
        *,
        trust_comment: bool,
        whole_gpus: bool = False,
        for_invoice: bool = False,
    ) -> None:
        self._table, self._selection = table, selection
        self._whole_gpus, self._for_invoice = whole_gpus, for_invoice
        self.skipped = Skipped()
        self.first_problem: str | None = None
        table.require(*reversed(TRUSTED), "Comment", gpu_use.STEP_COLUMNS[0])
        believed = (*TRUSTED, "Comment") if trust_comment else TRUSTED
        self._fields = [at for at in map(table.column, believed) if at is not None]
        self._job_id = table.require("JobID", "JobIDRaw")
        self._comment, self._tres, self._asked = table.positions("Comment", "AllocTRES", "ReqTRES")
        self._names = itemgetter(
            self._job_id, *table.positions("JobName", "User UID", "Account", "Cluster", "State")
        )
        self._time_columns = table.positions(*TIME_COLUMNS)
        self._times = itemgetter(*self._time_columns)
        self._qos, self._partition, self._nodelist = table.positions("QOS", "Partition", "NodeList")
        self._step = itemgetter(*table.positions(*gpu_use.STEP_COLUMNS))
        self._has_start = table.column("Start") is not None

    def read(
        self,
        tests: Sequence[RowTest] = (),
        tick: Callable[[], None] = lambda: None,
        duplicates: Duplicates | None = None,
    ) -> Iterator[Row]:
        table, job_id = self._table, self._job_id
        dropped, merged_times = duplicates or ((), {})
        # sacct lists a job's steps right after it.
        before_steps: Row | None = None
        for number, values in enumerate(table.rows()):
            if not number % _ROWS_PER_TICK:
                tick()
            # A column that the table lacks has the position -1, and so reads as this empty value.
            values.append("")
            try:
                if "." in values[job_id] and not any(values[at] for at in self._fields):
                    if before_steps:
                        self._add_step(before_steps, values)
                    continue
                if before_steps:
                    yield before_steps
                    before_steps = None
                if dropped:
                    if table.line in dropped:
                        continue
                    if table.line in merged_times:
                        self._set_times(values, *merged_times[table.line])
                if (not tests or all(test(values) for test in tests)) and (row := self._row(values)):
                    if row.whole:
                        before_steps = row
                    else:
                        yield row
            except ValueError as error:
                self.skipped.unreadable += 1
                self._problem(table.line, str(error))
        if before_steps:
            yield before_steps
        self.skipped.unreadable += table.broken
        if table.first_broken_line:
            self._problem(table.first_broken_line, "the row does not have the header's columns")

    def _set_times(self, values: list[str], start: int, seconds: int) -> None:
        start_at, _, end_at, elapsed_at, _ = self._time_columns
        for at, text in ((start_at, str(start)), (end_at, str(start + seconds)), (elapsed_at, "")):
            if at >= 0:
                values[at] = text
        if end_at < 0 <= elapsed_at:
            values[elapsed_at] = str(seconds)

    def _row(self, values: list[str]) -> Row | None:
        names = self._names(values)
        job_id, name, user, account, cluster, state = names
        state = state.strip().partition(" ")[0].upper()
        tres = None if self._tres < 0 else values[self._tres]
        record, earlier, damage = self._records(values)
        if record and tres and record.req_mib * record.gpus < _SMALLEST_SHARD_MIB * shards_in(tres):
            damage = f"the record {str(record)[:200]!r} is too small for the job's shards"
        # A run without a record is known by its shards, or else by its job's other runs.
        whole = None
        if damage or not (record or earlier or (tres and "gres/shard" in tres)):
            record = None
            if self._whole_gpus and "gres/shard" not in (tres or ""):
                whole = self._whole(values)
            may_count = tres is None and (self._for_invoice or state in CONTINUED)
            if not (whole or damage or may_count):
                self._skip(values, state)
                return None
        qos, partition = values[self._qos].strip(), values[self._partition].strip()
        if len("".join(names)) + len(tres or "") + len(qos) + len(partition) > _LONGEST_NAMES:
            raise FractionError(
                f"{self._table.name}:{self._table.line}: the job's names, state and resources are longer "
                f"than the limit of {_LONGEST_NAMES:,} characters"
            )
        times, has_start = self._times(values), self._has_start
        try:
            submit, start, seconds, ambiguous = times_of(times, record)
        except ValueError as error:
            if not self._for_invoice:
                raise
            self._problem(self._table.line, str(error))
            submit = start = seconds = None
            ambiguous = has_start = False
        if damage and self._selection.admits(state, start or submit, seconds):
            self.skipped.damaged += 1
            self._problem(self._table.line, damage)
        never_started = not seconds and (
            state == "PENDING"
            or (has_start and not start)
            or (
                state == "CANCELLED"
                and not (record and record.end)
                and (seconds == 0 or not self._for_invoice)
            )
        )
        names = (job_id.strip(), name.strip(), user.strip(), account.strip(), cluster, state)
        end_alone = parse_time(times[2]) if state == "REQUEUED" and has_start and not start else None
        rest = (submit, start, seconds, record, earlier, tres, never_started, ambiguous, end_alone, qos)
        last = (partition, whole, suspended_of(times, seconds), values[self._nodelist].strip(), bool(damage))
        return tuple.__new__(Row, names + rest + last)

    def _whole(self, values: list[str]) -> WholeGpuJob | None:
        gpus, jobstats = whole_gpus(values[self._tres][:_LONGEST_NAMES]), None
        for at in self._fields:
            if gpu_use.JOBSTATS_PREFIX in values[at]:
                jobstats = jobstats or gpu_use.from_jobstats(values[at], gpus)
        if jobstats:
            gpus = jobstats.gpus
        return WholeGpuJob(gpus, jobstats, [], self._reason(values)) if gpus else None

    def _add_step(self, job: Row, values: list[str]) -> None:
        step_id, texts = values[self._job_id], self._step(values)
        if job.whole and step_id.strip().partition(".")[0] == job.job_id:
            _, start, seconds, _ = times_of(self._times(values), None)
            end = None if start is None or seconds is None else start + seconds
            step = gpu_use.step_of(step_id, texts, values[self._tres][:_LONGEST_NAMES], start, end)
            if step and len(job.whole.steps) < _MOST_STEPS:
                job.whole.steps.append(step)
            elif step:
                raise FractionError(
                    f"{self._table.name}:{self._table.line}: the job has more than "
                    f"the limit of {_MOST_STEPS:,} steps"
                )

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
            except FractionError as error:
                damage = str(error)
            try:
                if EARLIER_PREFIX in text:
                    earlier = (earlier or []) + earlier_runs_in(text)
            except FractionError as error:
                damage = str(error)
        return best, earlier, None if best and best.end else damage

    def _skip(self, row: list[str], state: str) -> None:
        """Count a row that is left out, unless it lies outside the selection anyway."""
        if self._selection.filters_runs:
            submit, start, seconds, _ = times_of(self._times(row), None)
            if not self._selection.admits(state, start or submit, seconds):
                return
        if "gres/shard" in row[self._asked] and state != "PENDING":
            self.skipped.never_started += 1
        else:
            self.skipped.count(self._reason(row))

    def _reason(self, row: list[str]) -> str:
        comment = row[self._comment]
        if PREFIX in comment:
            return "untrusted"
        return "foreign" if comment.strip() or any(row[at].strip() for at in self._fields) else "other"

    def _problem(self, line: int, cause: str) -> None:
        self.first_problem = self.first_problem or f"{self._table.name}:{line}: {cause}"


def completeness(record: Record | None) -> int:
    """Rank a record of a run: 0 for none, 1 without an end, 2 if nodes were lost, and 3 if complete."""
    if record is None:
        return 0
    return 1 if record.end is None else 2 if record.text("seen") else 3
