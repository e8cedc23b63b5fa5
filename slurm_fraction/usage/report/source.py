"""From sacct, or a file of its output, to a stream of `Usage`, in bounded memory."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.record import NOT_MEASURED, Record
from slurm_fraction.slurm import capacity, gpu_use, history
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.text import terminal
from slurm_fraction.text.table import Table
from slurm_fraction.usage.report import advice, slowed
from slurm_fraction.usage.report.hardware import Hardware
from slurm_fraction.usage.report.rows import COLUMNS, Row, Rows, Whole
from slurm_fraction.usage.report.runs import Run, may_have_more, runs_of
from slurm_fraction.usage.report.selection import UNFINISHED, Selection
from slurm_fraction.usage.report.usage import ANY_SIZE, WHOLE, Span, Usage, finding_of, in_blocks, span_totals
from slurm_fraction.usage.report.whole import WholeGpus

_QUICK_BYTES = 4 << 20
#: Every job waits for this many others, in case it has another row. One that seems to waits longer.
_LOOK_AHEAD = 500
#: What the waiting rows may take, in bytes. Past that, their jobs are reported as they stand.
_MOST_HELD = 200 << 20
_JOBS_PER_LOOK_UP = 1000
_ADDRESS = re.compile(r"[1-9][0-9]*([_+][0-9]+)?")

#: By cluster, job id and user. Ids wrap round.
Jobs = dict[tuple[str, str, str], list[Row]]
#: Gives every row of some jobs, and if asked reads their steps.
LookUp = Callable[[list[str], bool], list[Row]]


@dataclass(frozen=True)
class Assumptions:
    #: The least that the site lets a job ask for.
    min_mib: int
    #: The size of a shard, for runs without a record.
    shard_mib: int
    #: What a GPU offers, for records that do not say.
    gpu_mib: int | None = None
    trust_comment: bool = False
    hardware: Hardware = field(default_factory=Hardware)
    #: Whether whole-GPU jobs without a record are listed and summed like the rest.
    list_whole_gpus: bool = False


class Source:
    """Iterate once; the counts are complete afterwards.

    Without `look_up` the stream is a saved file, which nothing has filtered.
    """

    def __init__(
        self,
        stream: BinaryIO,
        name: str,
        selection: Selection,
        assume: Assumptions,
        look_up: LookUp | None = None,
        needs: Sequence[str] = (),
        read_nodes: Callable[[], Sequence[capacity.GpuNode]] = tuple,
    ) -> None:
        table = Table(stream, name)
        for column in needs:
            table.require(column)
        self._tests = [] if look_up else selection.row_tests(table)
        self._rows = Rows(table, selection, trust_comment=assume.trust_comment, whole_gpus=True)
        self._stream, self._selection, self._look_up = stream, selection, look_up
        self.assume, self.skipped = assume, self._rows.skipped
        #: How many runs have been read, how many of them have no record, and how many have no certain length.
        self.jobs = self.sized_from_shards = self.ambiguous = 0
        self.whole = WholeGpus(read_nodes)
        #: The whole-GPU jobs that are not listed: how many, and what is given each.
        self.unlisted = 0
        self.on_unlisted: Callable[[Usage], None] = lambda usage: None

    @property
    def first_problem(self) -> str | None:
        return self._rows.first_problem

    def __iter__(self) -> Iterator[Usage]:
        return in_blocks(self._with_progress())

    def _with_progress(self) -> Iterator[Usage]:
        stream = self._stream
        size = _size(stream)
        if size is not None and size < _QUICK_BYTES:
            yield from self._usages(self._rows.read(self._tests, lambda: None))
            return
        with terminal.progress("Reading jobs", size) as show:
            yield from self._usages(self._rows.read(self._tests, lambda: show(stream.tell() if size else 0)))

    def _usages(self, rows: Iterator[Row]) -> Iterator[Usage]:
        """sacct lists rows by their submission, so a requeued job's may be far apart."""
        recent: Jobs = {}
        held: Jobs = {}
        size = 0
        for row in in_blocks(self._with_steps(rows) if self._look_up else rows):
            if row.whole:
                if usage := self._of_whole(row, row.whole):
                    yield usage
                continue
            key = (row.cluster, row.job_id, row.user)
            if key in recent or key in held or row.earlier:
                (held.get(key) or recent.setdefault(key, [])).append(row)
                size += _bytes(row)
            else:
                recent[key] = [row]
            if len(recent) == 2 * _LOOK_AHEAD:
                for key in list(islice(recent, _LOOK_AHEAD)):
                    job = recent.pop(key)
                    if may_have_more(job):
                        held[key] = job
                        size += _bytes(job[0])
                    elif usage := self._of_lone_row(job[0]):
                        yield usage
            if size > _MOST_HELD:
                yield from self._of_jobs({**held, **recent})
                held, recent, size = {}, {}, 0
        yield from self._of_jobs({**held, **recent})

    def _with_steps(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Steps cost sacct much, and a period hides some, so they are looked up only where they matter."""
        waiting: list[Row] = []
        for row in rows:
            whole = row.whole
            if whole and not (whole.jobstats and whole.jobstats.peak_mib) and _ADDRESS.fullmatch(row.job_id):
                waiting.append(row)
                if len(waiting) == _JOBS_PER_LOOK_UP:
                    yield from self._looked_up(waiting)
                    waiting = []
            else:
                yield row
        yield from self._looked_up(waiting)

    def _looked_up(self, rows: Sequence[Row]) -> Iterator[Row]:
        found = self._look_up(sorted({row.job_id for row in rows}), True) if rows and self._look_up else []
        wholes = {(row.cluster, row.job_id, row.submit): row.whole for row in found}
        for row in rows:
            yield row._replace(whole=wholes.get((row.cluster, row.job_id, row.submit)) or row.whole)

    def _of_whole(self, row: Row, whole: Whole) -> Usage | None:
        """Each row stands alone. None unless the job is to be listed."""
        assume, selection, start, seconds = self.assume, self._selection, row.start, row.seconds
        if start and seconds and row.submit and start < row.submit <= start + seconds:
            # After a resize, Start is still the run's, and Submit is the moment of the resize.
            start, seconds = row.submit, start + seconds - row.submit
            row = row._replace(start=start, seconds=seconds)
        record = self._record_of(row, whole)
        unfinished = row.state in UNFINISHED
        usage = advised = None
        if not (row.never_started or (unfinished and not (selection.until and seconds is not None))):
            sized = record if record.req_mib else record._replace(req_mib=ANY_SIZE, limit_mib=ANY_SIZE)
            advised = advice.next_mib(sized, row.state, seconds, assume.min_mib)
            usage = self._usage(row, row, record, ((start, seconds, whole.gpus),), record, advised)
        measured = record.peak_mib is not None
        if usage and (assume.list_whole_gpus or (measured and selection.jobs)):
            return usage
        if usage:
            self.jobs -= 1
            self.unlisted += 1
            self.on_unlisted(usage)
        if not (usage and measured) and selection.admits(row.state, start or row.submit, seconds):
            self.skipped.count(whole.skipped_as)
        return None

    def _record_of(self, row: Row, whole: Whole) -> Record:
        use = gpu_use.best_of(whole.jobstats, whole.steps, whole.gpus) or gpu_use.GpuUse("", None, whole.gpus)
        size, assumed = use.gpu_mib or self.assume.gpu_mib, False
        if not size:
            size, assumed = self.assume.hardware.whole_mib(row.tres)
            if size and (use.peak_mib or 0) > size and assumed:
                size = None
        sizes = (size or 0, size or 0, use.peak_mib, None, use.sm_pct)
        return Record(NOT_MEASURED, WHOLE, whole.gpus, *sizes, "ok" if use.peak_mib else None).plus(
            gpu_mib=size,
            nodes=row.nodes if whole.gpus > 1 else None,
            source=use.source or None,
            sm_peak_pct=use.sm_peak_pct,
            size_assumed=1 if size and assumed else None,
            tasks_assumed=1 if use.tasks_assumed else None,
        )

    def _of_lone_row(self, row: Row) -> Usage | None:
        """A shortcut for most jobs: one row, with its finished record."""
        state, _, start, seconds, record = row[5:10]
        if record is None or row.never_started or row.suspended or state in UNFINISHED:
            return next(self._of_job([row], [row]), None)
        advised = advice.next_mib(record, state, seconds, self.assume.min_mib)
        return self._usage(row, row, record, ((start, seconds, record.gpus),), record, advised)

    def _of_jobs(self, jobs: Jobs) -> Iterator[Usage]:
        """A job's other rows may lie outside what sacct was asked for, and are then looked up."""
        whole: Jobs = defaultdict(list)
        if self._look_up:
            ids = sorted(
                {key[1] for key, rows in jobs.items() if may_have_more(rows) and _ADDRESS.fullmatch(key[1])}
            )
            for first in range(0, len(ids), _JOBS_PER_LOOK_UP):
                for row in self._look_up(ids[first : first + _JOBS_PER_LOOK_UP], False):
                    whole[row.cluster, row.job_id, row.user].append(row)
        for key, rows in jobs.items():
            yield from self._of_job(whole.get(key, rows), rows)

    def _of_job(self, rows: Sequence[Row], asked_for: Sequence[Row]) -> Iterator[Usage]:
        runs, rowless = runs_of(rows, self.assume.shard_mib)
        runs = list(map(_without_suspension, runs))
        submits = {row.submit for row in asked_for}
        for row in asked_for:
            if (
                row.never_started
                and not runs
                and self._selection.admits(row.state, row.start or row.submit, 0)
            ):
                self.skipped.never_started += 1
        ended = [advice.Ended(record, "REQUEUED", None) for record in sorted(rowless, key=lambda r: r.run)]
        ended += [
            advice.Ended(run.record, run.rows[-1].state, run.rows[-1].seconds) for run in runs if run.record
        ]
        if len(ended) > 1 and ended[-1].state in UNFINISHED:
            ended.pop()
        basis = advised = None
        if runs and ended:
            every_run = len(ended) > max(each.record.run[1] for each in ended)
            basis, advised = advice.of_job(ended, self.assume.min_mib, every_run=every_run)
        is_rerun = False
        for run in runs:
            first, last = run.rows[0], run.rows[-1]
            if not any(row.submit in submits for row in run.rows):
                continue
            if run.record and basis:
                if usage := self._usage(first, last, run.record, run.spans(run.record), basis, advised):
                    self.sized_from_shards += run.from_shards
                    yield usage._replace(is_rerun=True) if is_rerun else usage
                    is_rerun = True
            elif self._selection.admits(last.state, first.start, first.seconds):
                self.skipped.other += 1

    def _usage(
        self, first: Row, last: Row, record: Record, spans: Sequence[Span], basis: Record, advised: int | None
    ) -> Usage | None:
        """What a run held within the period. None if the selection leaves it out."""
        (
            job_id,
            name,
            user,
            account,
            cluster,
            _,
            submit,
            start,
            _,
            _,
            _,
            tres,
            _,
            ambiguous,
            _,
            qos,
            partition,
            _,
            _,
        ) = first
        selection, state = self._selection, last.state
        elapsed, gpu_seconds = span_totals(spans)
        finding = finding_of(record, state, elapsed, basis)
        filtered = selection.filters_runs
        if filtered and not selection.admits(state, start, elapsed):
            return None
        if state in UNFINISHED and not (selection.until and elapsed is not None):
            self.skipped.running += 1
            return None
        wait = (start - submit if start > submit else 0) if start and submit else None
        if filtered and start:
            since = selection.since or 0
            spans = [
                (max(begin or start, since), selection.within(begin or start, length), gpus)
                for begin, length, gpus in spans
            ]
            elapsed, gpu_seconds = span_totals(spans)
            start = max(start, since)
        hardware, whole = self.assume.hardware, record.cap == WHOLE
        gpu_mib = record.number("gpu_mib") or self.assume.gpu_mib
        if not (gpu_mib or whole or record.end):
            gpu_mib = hardware.offered_mib(tres)
        self.jobs += 1
        self.ambiguous += ambiguous or last.ambiguous
        values = (
            job_id,
            name,
            user,
            account,
            state,
            start,
            elapsed,
            wait,
            record,
            1
            if whole
            else (record.req_mib / gpu_mib if record.req_mib < gpu_mib else 1)
            if gpu_mib
            else None,
            None if gpu_seconds is None else gpu_seconds / 3600,
            finding,
            advised,
            gpu_mib,
            basis,
            qos,
            partition,
            hardware.model(tres, gpu_mib),
            cluster,
            spans,
            record.factor("slowdown"),
            False,
        )
        usage = tuple.__new__(Usage, values)
        if whole:
            self.whole.add(usage, tres or "", 1 - last.suspended / (last.seconds or 1))
        return usage


def _without_suspension(run: Run) -> Run:
    suspended = sum(row.suspended for row in run.rows)
    if not (suspended and run.record):
        return run
    held, _ = span_totals(run.spans(run.record))
    return run._replace(record=slowed.without_suspension(run.record, held or 0, suspended))


def _bytes(row: Row) -> int:
    """Roughly what keeping a row costs."""
    texts = "".join((*row[:6], row.tres or "", *(r.extra for r in (row.record, *(row.earlier or ())) if r)))
    return sys.getsizeof(texts) + 1000 * (1 + len(row.earlier or ()))


@contextlib.contextmanager
def from_file(
    path: Path, selection: Selection, assume: Assumptions, needs: Sequence[str] = ()
) -> Iterator[Source]:
    """Read saved `sacct -P` output. `-` is standard input. It must have the columns `needs`."""
    if str(path) == "-":
        yield Source(sys.stdin.buffer, "standard input", selection, assume, needs=needs)
    else:
        with path.open("rb") as stream:
            yield Source(stream, str(path), selection, assume, needs=needs)


@contextlib.contextmanager
def from_sacct(slurm: SlurmClient, selection: Selection, assume: Assumptions) -> Iterator[Source]:
    """Ask sacct. Its output goes through a file, so memory stays flat however much there is."""
    columns = [*COLUMNS, *(["Comment"] if assume.trust_comment else [])]

    def export(wanted: Selection, stream: BinaryIO, steps: bool = False) -> None:
        more = gpu_use.STEP_COLUMNS if steps else ()
        history.export(slurm, [*columns, *more], wanted.sacct_flags(), stream, steps=steps)
        stream.seek(0)

    def look_up(ids: list[str], steps: bool) -> list[Row]:
        wanted = Selection(jobs=",".join(ids), clusters=selection.clusters, allusers=True)
        with tempfile.TemporaryFile() as stream:
            export(wanted, stream, steps)
            rows = Rows(Table(stream, "sacct"), wanted, trust_comment=assume.trust_comment, whole_gpus=steps)
            return list(rows.read([], lambda: None))

    def read_nodes() -> list[capacity.GpuNode]:
        """Empty for other clusters, and where sinfo will not say. The report then states what it assumes."""
        try:
            return [] if selection.clusters else capacity.gpu_nodes(slurm)
        except FractionError:
            return []

    with tempfile.TemporaryFile() as stream:
        with terminal.progress("Asking sacct"):
            export(selection, stream)
        yield Source(stream, "sacct", selection, assume, look_up, read_nodes=read_nodes)


def _size(stream: BinaryIO) -> int | None:
    """None for a pipe."""
    try:
        return os.fstat(stream.fileno()).st_size or None
    except OSError:
        return None
