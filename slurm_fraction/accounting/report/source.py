"""From sacct, or a file of its output, to a stream of `Usage`. No row is kept."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from slurm_fraction import terminal
from slurm_fraction.accounting.fields import TRUSTED
from slurm_fraction.accounting.report.selection import Selection
from slurm_fraction.accounting.report.usage import Usage, finding_of, in_blocks, next_mib
from slurm_fraction.errors import FractionError
from slurm_fraction.record import PREFIX, Record, record_in
from slurm_fraction.slurm.accounting import Accounting
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.sacct_table import SacctTable, parse_duration, parse_time

_COLUMNS = ("JobID", "JobName", "User", "Account", "State", "Submit", "Start", "ElapsedRaw", "AllocTRES")
_ROWS_PER_TICK = 8192
_QUICK_BYTES = 4 << 20
_UNFINISHED = ("RUNNING", "SUSPENDED", "COMPLETING")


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


@dataclass(frozen=True)
class Assumptions:
    #: The least that the site lets a job ask for.
    min_mib: int
    #: What a GPU offers, for records that do not say.
    gpu_mib: int | None = None
    trust_comment: bool = False


class Source:
    """Iterate once; `skipped` and `first_problem` are complete afterwards."""

    def __init__(self, stream: BinaryIO, name: str, selection: Selection, assume: Assumptions) -> None:
        self.table = table = SacctTable(stream, name)
        self.skipped = Skipped()
        #: How many jobs have been read.
        self.jobs = 0
        self.first_problem: str | None = None
        self._stream, self._assume, self._tests = stream, assume, selection.row_tests(table)
        table.require(*TRUSTED, "Comment")
        self._comment = table.column("Comment")
        # Where the agent writes Comment it writes SystemComment too, and then only that one counts.
        believed = assume.trust_comment or table.column("SystemComment") is None
        columns = [*map(table.column, TRUSTED), self._comment if believed else None]
        self._fields = [at for at in columns if at is not None]
        self._tres = table.column("AllocTRES")

    def __iter__(self) -> Iterator[Usage]:
        return in_blocks(self._with_progress())

    def _with_progress(self) -> Iterator[Usage]:
        stream = self._stream
        size = _size(stream)
        if size is not None and size < _QUICK_BYTES:
            yield from self._usages(lambda: None)
            return
        with terminal.progress("Reading jobs", size) as show:
            yield from self._usages(lambda: show(stream.tell() if size else 0))

    def _usages(self, tick: Callable[[], None]) -> Iterator[Usage]:
        table, tests, min_mib, default_mib = (
            self.table,
            self._tests,
            self._assume.min_mib,
            self._assume.gpu_mib,
        )
        job_id = table.require("JobID", "JobIDRaw")
        has_start = table.column("Start") is not None
        # A column that the table lacks reads as the empty value that is added to each row.
        name, user, account, state_at, submit_at, start_at, end_at, elapsed_at = (
            -1 if (at := table.column(*names.split())) is None else at
            for names in (
                "JobName",
                "User UID",
                "Account",
                "State",
                "Submit",
                "Start",
                "End",
                "ElapsedRaw Elapsed",
            )
        )
        for number, row in enumerate(table.rows()):
            if not number % _ROWS_PER_TICK:
                tick()
            if "." in row[job_id] and not any(row[at] for at in self._fields):
                continue  # A step.
            row.append("")
            try:
                if tests and not all(test(row) for test in tests):
                    continue
                state = row[state_at].strip().partition(" ")[0]
                record = self._record(row, state)
                if record is None:
                    continue
                start, submit = parse_time(row[start_at]), parse_time(row[submit_at])
                if row[elapsed_at]:
                    elapsed: int | None = parse_duration(row[elapsed_at])
                else:
                    end = parse_time(row[end_at])
                    elapsed = max(end - start, 0) if start and end else None
            except ValueError as error:
                self.skipped.unreadable += 1
                self._problem(table.line, str(error))
                continue
            if record.end is None and not elapsed and (state == "CANCELLED" or (has_start and not start)):
                self.skipped.never_started += 1
                continue
            gpu_mib = record.number("gpu_mib") or default_mib
            self.jobs += 1
            values = (
                row[job_id].strip(),
                row[name].strip(),
                row[user].strip(),
                row[account].strip(),
                state,
                start,
                elapsed,
                (start - submit if start > submit else 0) if start and submit else None,
                record,
                (record.req_mib / gpu_mib if record.req_mib < gpu_mib else 1) if gpu_mib else None,
                record.gpus * elapsed / 3600 if elapsed else 0,
                finding_of(record),
                next_mib(record, state, elapsed, min_mib),
                gpu_mib,
            )
            yield tuple.__new__(Usage, values)
        self.skipped.unreadable += table.broken
        if table.first_broken_line:
            self._problem(table.first_broken_line, "the row does not have the header's columns")

    def _record(self, row: list[str], state: str) -> Record | None:
        """The finished record if a field has one, else the request. Counts the row if it has neither."""
        request = damage = None
        for at in self._fields:
            if PREFIX in row[at]:
                try:
                    record = record_in(row[at])
                except FractionError as error:
                    damage = str(error)
                    continue
                if record and record.end:
                    return record
                request = request or record
        comment = "" if self._comment is None else row[self._comment]
        if damage:
            self.skipped.damaged += 1
            self._problem(self.table.line, damage)
        elif state in _UNFINISHED and (
            request or (self._tres is not None and "gres/shard" in row[self._tres])
        ):
            self.skipped.running += 1
        elif request:
            return request
        elif PREFIX in comment:
            self.skipped.untrusted += 1
        elif comment.strip() or any(row[at].strip() for at in self._fields):
            self.skipped.foreign += 1
        else:
            self.skipped.other += 1
        return None

    def _problem(self, line: int, cause: str) -> None:
        self.first_problem = self.first_problem or f"{self.table.name}:{line}: {cause}"


@contextlib.contextmanager
def from_file(path: Path, selection: Selection, assume: Assumptions) -> Iterator[Source]:
    """Read saved `sacct -P` output. `-` is standard input."""
    if str(path) == "-":
        yield Source(sys.stdin.buffer, "standard input", selection, assume)
    else:
        with path.open("rb") as stream:
            yield Source(stream, str(path), selection, assume)


@contextlib.contextmanager
def from_sacct(slurm: SlurmClient, selection: Selection, assume: Assumptions) -> Iterator[Source]:
    """Ask sacct. Its output goes through a file, so memory stays flat however much there is."""
    columns = [*_COLUMNS, *TRUSTED, *(["Comment"] if assume.trust_comment else [])]
    with tempfile.TemporaryFile() as stream:
        with terminal.progress("Asking sacct"):
            Accounting(slurm).export(columns, selection.sacct_flags(), stream)
        stream.seek(0)
        yield Source(stream, "sacct", Selection(), assume)


def _size(stream: BinaryIO) -> int | None:
    """None for a pipe."""
    try:
        return os.fstat(stream.fileno()).st_size or None
    except OSError:
        return None
