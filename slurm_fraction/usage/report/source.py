"""From the rows of sacct's output to a stream of `RunUsage`, in bounded memory."""

from __future__ import annotations

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from slurm_fraction.core.record import NOT_MEASURED, Record
from slurm_fraction.slurm.nodes import capacity
from slurm_fraction.text import terminal
from slurm_fraction.text.table import Table
from slurm_fraction.usage.report.figures import advice, slowed
from slurm_fraction.usage.report.figures.prices import Prices
from slurm_fraction.usage.report.figures.usage import (
    WHOLE,
    YEAR_3000,
    RunUsage,
    Span,
    finding_of,
    in_blocks,
    span_totals,
)
from slurm_fraction.usage.report.figures.whole import WholeGpus
from slurm_fraction.usage.report.invoices import unbilled, whole_record
from slurm_fraction.usage.report.invoices.billing import Billing
from slurm_fraction.usage.report.invoices.cards import Cards
from slurm_fraction.usage.report.invoices.evidence import Evidence
from slurm_fraction.usage.report.invoices.hardware import SiteHardware
from slurm_fraction.usage.report.runs import RunRows, may_have_more, runs_of
from slurm_fraction.usage.report.sacct import duplicates
from slurm_fraction.usage.report.sacct.rows import Row, Rows, WholeGpuJob
from slurm_fraction.usage.report.sacct.saved import SavedOutput
from slurm_fraction.usage.report.sacct.selection import UNFINISHED, Selection

_QUICK_BYTES = 4 << 20
#: A job's row is kept until this many other jobs have been read, in case the job has another row. A job that
#: shows signs of more rows is kept until the end.
_LOOK_AHEAD = 500
#: The most bytes that the kept rows may take. Past that, their jobs are reported with the rows seen so far.
_MOST_HELD = 200 << 20
_JOBS_PER_LOOK_UP = 1000
_ADDRESS = re.compile(r"[1-9][0-9]*([_+][0-9]+)?")
#: Stands in for the record of a run if nothing shows what the run held.
_NOTHING_KNOWN = Record(NOT_MEASURED, NOT_MEASURED, 0, 0, 0)

#: Each job's rows, by cluster, job id and user. The user is needed because ids wrap round.
Jobs = dict[tuple[str, str, str], list[Row]]


@dataclass(frozen=True)
class Assumptions:
    #: The least that the site lets a job ask for.
    min_mib: int
    hardware: SiteHardware
    #: The size from `--gpu-memory`, which is used where nothing else gives a GPU's size.
    gpu_mib: int | None = None
    #: The count from `--shards-per-gpu`, which is used where the size of a shard is unknown.
    old_shards: int | None = None
    trust_comment: bool = False
    #: Whether whole-GPU jobs without a record are listed and summed like the rest.
    list_whole_gpus: bool = False
    #: Whether a job that still runs counts, up to the moment at which sacct was asked.
    count_running: bool = False
    prices: Prices | None = None


class LiveCluster(NamedTuple):
    """The questions that can be put to the cluster, if the rows come from sacct and not from a file."""

    #: Returns every row of the jobs with these ids, and with True reads their steps too.
    look_up: Callable[[list[str], bool], list[Row]]
    nodes: Callable[[], Sequence[capacity.GpuNode]]
    cards: Callable[[], Sequence[capacity.Card]]


class Source:
    """The runs of a report, as a stream of `RunUsage`.

    It can be iterated once, and its counts are complete afterwards. Without `cluster` the rows come from a
    file, so the selection's filters are applied here. `evidence` gives what other jobs show of the cluster at
    a row's time.
    """

    def __init__(
        self,
        saved: SavedOutput,
        selection: Selection,
        assume: Assumptions,
        evidence: Callable[[Row], Evidence],
        cluster: LiveCluster | None = None,
    ) -> None:
        self._saved, self._stream, self._selection = saved, saved.reader(), selection
        self.table = Table(self._stream, saved.name)
        self._look_up = cluster.look_up if cluster else None
        self._tests = [] if cluster else selection.row_tests(self.table)
        self._rows = Rows(
            self.table,
            selection,
            trust_comment=assume.trust_comment,
            whole_gpus=True,
            for_invoice=assume.prices is not None,
        )
        self.assume, self.skipped = assume, self._rows.skipped
        self.cards = Cards(assume.hardware, assume.gpu_mib, cluster.cards if cluster else tuple, evidence)
        self._billing = Billing(self.cards, assume.hardware, assume.prices, assume.min_mib, assume.old_shards)
        #: How many runs have been read, how many have no certain length, and how many rows were copies.
        self.jobs = self.ambiguous = self.duplicates = 0
        #: How many runs have no record, by the size of their shards.
        self.sized_from_shards: Counter[int] = Counter()
        self.sized_by_partition = 0
        self.unbilled = unbilled.Unbilled()
        self.whole = WholeGpus(cluster.nodes if cluster else tuple)
        #: How many whole-GPU jobs get no row in the report, and a function that is called with each.
        self.unlisted = 0
        self.on_unlisted: Callable[[RunUsage], None] = lambda usage: None
        #: When each whole-GPU job that is known to have shrunk last did so.
        self._resized: dict[tuple[str, str, int], int] = {}

    @property
    def first_problem(self) -> str | None:
        return self._rows.first_problem

    @property
    def is_complete(self) -> bool:
        """Whether every job that may have held a GPU has its hours and its price."""
        return not (self.unbilled or self.skipped.unreadable)

    def __iter__(self) -> Iterator[RunUsage]:
        return in_blocks(self._with_progress())

    def _with_progress(self) -> Iterator[RunUsage]:
        # Looking for duplicates reads a pipe to its end, so its size is known afterwards.
        copies = None if self._look_up else duplicates.find(self._saved.table)
        self.duplicates = len(copies.dropped) if copies else 0
        size = self._saved.size
        if size < _QUICK_BYTES:
            yield from self._usages(self._rows.read(self._tests, duplicates=copies))
            return
        with terminal.progress("Reading jobs", size) as show:
            yield from self._usages(self._rows.read(self._tests, lambda: show(self._stream.tell()), copies))

    def _usages(self, rows: Iterator[Row]) -> Iterator[RunUsage]:
        """Gather each job's rows, and turn them into runs.

        sacct sorts rows by their submit time, so the rows of a requeued job may be far apart.
        """
        recent: Jobs = {}
        held: Jobs = {}
        size = 0
        for row in in_blocks(self._with_steps(rows) if self._look_up else rows):
            if row.seconds is None and row.state in UNFINISHED:
                row = self._through_the_period(row)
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

    def _through_the_period(self, row: Row) -> Row:
        """Give a running job without Elapsed its length, if other rows show that it outlasted the period."""
        until = self._selection.until
        if until and row.start and self.cards.evidence(row).latest >= until:
            return row._replace(seconds=max(until - row.start, 0))
        return row

    def _with_steps(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Add the steps of the whole-GPU jobs that Jobstats has not measured.

        Steps are costly for sacct, and a period hides some of them, so they are looked up by id and only for
        these jobs.
        """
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

    def _of_whole(self, row: Row, whole: WholeGpuJob) -> RunUsage | None:
        """Count one row of a whole-GPU job without a record. Returns its usage only if it is to be listed."""
        assume, selection, start, seconds = self.assume, self._selection, row.start, row.seconds
        if start and seconds:
            # After a resize, Start is still the run's, and Submit is the moment of the resize.
            key, end = (row.cluster, row.job_id, start), start + seconds
            resized = self._resized.pop(key, row.submit or 0)
            if resized > end:  # A spreadsheet has sorted the rows otherwise.
                resized = row.submit or 0
            if row.state == "RESIZING":
                self._resized[key] = end
            if start < resized <= end:
                start, seconds = resized, end - resized
                row = row._replace(start=start, seconds=seconds)
        models = self.cards.whole_models(row)
        record = whole_record.record_of(row, whole, models, assume.hardware, assume.gpu_mib)
        record = slowed.without_suspension(record, seconds or 0, row.suspended)
        usage = None
        if not (row.never_started or (row.state in UNFINISHED and not assume.count_running)):
            advised = advice.next_mib(record, row.state, seconds, assume.min_mib)
            usage = self._usage((row,), record, ((start, seconds, whole.gpus),), record, advised)
        measured = record.peak_mib is not None
        if usage and (assume.list_whole_gpus or row.damaged or (measured and selection.jobs)):
            return self._listed(usage)
        if usage:
            self.unlisted += 1
            self.on_unlisted(usage)
        if not (usage and measured) and selection.admits(row.state, start or row.submit, seconds):
            self.skipped.count(whole.skipped_as)
        return None

    def _of_lone_row(self, row: Row) -> RunUsage | None:
        """A shortcut for most jobs: one row, with its finished record."""
        state, _, start, seconds, record = row[5:10]
        if record is None or row.never_started or row.suspended or state in UNFINISHED:
            return next(self._of_job([row], [row]), None)
        advised = advice.next_mib(record, state, seconds, self.assume.min_mib)
        usage = self._usage((row,), record, ((start, seconds, record.gpus),), record, advised)
        return self._listed(usage) if usage else None

    def _of_jobs(self, jobs: Jobs) -> Iterator[RunUsage]:
        """The runs of these jobs. Rows that lie outside what sacct was asked for are looked up first."""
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

    def _of_job(self, rows: Sequence[Row], asked_for: Sequence[Row]) -> Iterator[RunUsage]:
        """The runs of one job that have a row in `asked_for`. The advice rests on all of `rows`."""
        runs, rowless = runs_of(rows, self._billing.from_shards)
        runs = list(map(_corrected_for_suspension, runs))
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
            if not any(row.submit in submits for row in run.rows):
                continue
            if run.record and basis:
                usage = self._usage(run.rows, run.record, run.spans(run.record), basis, advised)
            else:
                usage = self._of_unknown_size(run, is_ours=bool(ended))
            if usage:
                if not usage.unbilled and self._lacks_earlier_rows(run, rows):
                    usage = usage._replace(unbilled=unbilled.ROWS)
                if shard_mib := usage.record.number("shard_mib"):
                    self.sized_from_shards[shard_mib] += 1
                yield self._listed(usage._replace(is_rerun=True) if is_rerun else usage)
                is_rerun = True

    def _lacks_earlier_rows(self, run: RunRows, rows: Sequence[Row]) -> bool:
        """Whether a file lacks the rows from before a requeue or a resize that lies in its period.

        Without -D, sacct prints only a job's last row, whose Submit is the time of the requeue or the resize.
        """
        record, first, selection = run.record, run.rows[0], self._selection
        if self._look_up or selection.partition or selection.qos or not (record and first.submit):
            return False
        was_resized = (record.text("resized") or "").count(",") >= len(run.rows)
        if not (record.run[1] or was_resized) or any((row.submit or 0) < first.submit for row in rows):
            return False
        return first.submit > (selection.since or self.cards.evidence(first).earliest)

    def _of_unknown_size(self, run: RunRows, *, is_ours: bool) -> RunUsage | None:
        """Handle a run that has neither a record nor an AllocTRES.

        Only an invoice lists it, since an invoice must allow for any such run having held a GPU.
        """
        first, last = run.rows[0], run.rows[-1]
        spans = [(start, seconds, None) for start, seconds, _ in run.spans(_NOTHING_KNOWN)]
        if self.assume.prices:
            return self._usage(run.rows, _NOTHING_KNOWN, spans, _NOTHING_KNOWN, None)
        if self._selection.admits(last.state, first.start, span_totals(spans)[0]):
            if is_ours or last.damaged:
                self.unbilled.add(unbilled.Job(first.job_id, first.user, first.account, "", unbilled.SIZE))
            self.skipped.other += not last.damaged
        return None

    def _listed(self, usage: RunUsage) -> RunUsage:
        """Count a run that the report lists, and return it."""
        self.jobs += 1
        self.sized_by_partition += usage.job_id in self.cards.by_partition
        if usage.unbilled:
            self.unbilled.add(
                unbilled.Job(usage.job_id, usage.user, usage.account, usage.gpu_model, usage.unbilled)
            )
        return usage

    def _usage(
        self, rows: Sequence[Row], record: Record, spans: Sequence[Span], basis: Record, advised: int | None
    ) -> RunUsage | None:
        """What a run held within the period. None if the selection leaves it out."""
        first, last = rows[0], rows[-1]
        selection, state, submit, start = self._selection, last.state, first.submit, first.start
        wait = (start - submit if start > submit else 0) if start and submit else None
        # The rows from before a resize may be missing, and the spans then begin later than the run.
        start = spans[0][0] or start
        elapsed, gpu_seconds = span_totals(spans)
        finding = finding_of(record, state, elapsed, basis)
        filtered = selection.filters_runs
        # A run of unknown length may reach into any later period.
        if filtered and not selection.admits(state, start, YEAR_3000 if elapsed is None else elapsed):
            return None
        if state in UNFINISHED and not self.assume.count_running:
            self.skipped.running += 1
            return None
        if filtered and start:
            since = selection.since or 0
            spans = [
                (max(begin or start, since), selection.within(begin or start, length), gpus)
                for begin, length, gpus in spans
            ]
            elapsed, gpu_seconds = span_totals(spans)
            start = max(start, since)
        share, rate, gpu_mib, doubt, model = self._billing.terms(rows, record, spans)
        if not gpu_seconds:
            # A run that held nothing for a whole second costs nothing, whatever it had.
            doubt = "" if elapsed == 0 else unbilled.LENGTH if elapsed is None else unbilled.SIZE
        self.ambiguous += first.ambiguous or last.ambiguous
        held_hours = None if gpu_seconds is None else gpu_seconds / 3600
        model = model or self.assume.hardware.model(first.tres, gpu_mib)
        figures = (state, start, elapsed, wait, record, share, held_hours, finding, advised, gpu_mib, basis)
        places = (first.qos, first.partition, model, first.cluster)
        rest = (spans, record.factor("slowdown"), False, rate, doubt)
        usage = tuple.__new__(RunUsage, first[:4] + figures + places + rest)
        if record.cap == WHOLE:
            self.whole.add(usage, first.tres or "")
        return usage


def _corrected_for_suspension(run: RunRows) -> RunRows:
    suspended = sum(row.suspended for row in run.rows)
    if not (suspended and run.record):
        return run
    held, _ = span_totals(run.spans(run.record))
    return run._replace(record=slowed.without_suspension(run.record, held or 0, suspended))


def _bytes(row: Row) -> int:
    """Roughly how many bytes of memory a kept row takes."""
    texts = "".join((*row[:6], row.tres or "", *(r.extra for r in (row.record, *(row.earlier or ())) if r)))
    return sys.getsizeof(texts) + 1000 * (1 + len(row.earlier or ()))
