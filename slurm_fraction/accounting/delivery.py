"""What to do next about one part, given what sacct shows. It decides; the publisher reads and writes."""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from slurm_fraction.accounting import fields
from slurm_fraction.accounting.part import Part, Run
from slurm_fraction.accounting.tally import Tally, nodes_of
from slurm_fraction.config import RecordField
from slurm_fraction.record import Record
from slurm_fraction.slurm.accounting import Accounting, JobRow
from slurm_fraction.slurm.retention import Retention

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    #: New parts are first looked for on this beat, so that one sacct call serves all that ended together.
    beat: float = 1
    #: The first pause before sacct is asked again. Later ones grow up to `longest_pause`.
    pause: float = 0.25
    longest_pause: float = 300
    #: The nodes of a run write in turns of this length, or most writes would erase each other.
    turn: float = 0.6
    #: How long the record may stand still, beyond the silent nodes' turns, before they count as lost.
    lost_after: float = 60
    #: How long a delivered record is watched closely. A write based on an older read cannot land later.
    watch: float = 30
    #: Delivered records are looked at together, on this beat.
    watch_beat: float = 10
    #: It is then watched on this beat until slurmctld has forgotten the job, or at most for `longest_guard`.
    guard_beat: float = 60
    longest_guard: float = 86400
    #: See `Retention`.
    purge_margin: float = 120
    #: When to stop waiting for a run's end while slurmdbd answers. A job that shrank can outlive its part.
    abandon_after: float = 30 * 86400


@dataclass(frozen=True)
class Write:
    target: tuple[str, ...]
    comments: Mapping[str, str]


class Delivery:
    """Only the part is durable. The rest is rebuilt from sacct, so a restart merely repeats some waiting."""

    def __init__(
        self, part: Part, db: Accounting, retention: Retention, field: RecordField, timing: Timing, now: float
    ) -> None:
        self.part = part
        self._db, self._retention, self._field, self._timing = db, retention, field, timing
        self._own = self._best = Tally.of_part(part)
        self._nodes = len(nodes_of(part))
        self._created = now
        #: When the run's end was first seen, or the record last gained a node.
        self._progress: float | None = None
        self._delivered: float | None = None
        self._pause = timing.pause
        self._has_turn = True
        self._writes = 0
        #: What another writer has put in AdminComment in place of the request.
        self._theirs = ""
        self.finished = False
        #: When to look at sacct next.
        self.due = _next(timing.beat, now) + self._ahead(0) * timing.turn

    @property
    def delivered(self) -> bool:
        return self._delivered is not None

    def step(self, rows: Sequence[JobRow], now: float) -> Write | None:
        """Take in a fresh reading. A returned write is to be made at once, and followed by `wrote`."""
        job = [row for row in rows if row.job_id == self.part.run.job_id]
        row = _row_of(self.part.run, job)
        if row is None or row.end is None:
            if now - self._created > self._timing.abandon_after:
                self._give_up("sacct never showed its end")
            self.postpone(now)
            return None
        shown, overdue = self._read(row)
        best = (shown.merged(self._best) if shown else self._best).merged(self._own)
        if self._progress is None:
            self._pause = self._timing.pause
        if self._progress is None or best.count > self._best.count:
            self._progress = now
        self._best = best
        overdue = overdue or now - self._progress > self._timing.lost_after + 2 * self._remaining_turns()
        record = best.record(self.part, overdue=overdue)
        return (
            self._retraction(row, job, rows)
            or self._restitution(row, rows)
            or self._contribution(record, shown, row, rows, now)
        )

    def wrote(self, now: float) -> None:
        """Read a write back at once, unless the earlier ones did not hold."""
        self._writes += 1
        self._has_turn = False
        self.due = now
        if self._writes > 2:
            self.postpone(now)

    def postpone(self, now: float) -> None:
        self.due = now + self._pause
        self._pause = min(self._pause * 1.3, self._timing.longest_pause)

    def _retraction(self, own: JobRow, job: Sequence[JobRow], rows: Sequence[JobRow]) -> Write | None:
        """Undo a write that hit the next run, because the job was requeued between our read and our write."""
        for row in job[job.index(own) + 1 :]:
            for field, record in fields.trusted_records(row.comments):
                if self.part.run.is_named_by(record):
                    change = fields.clearing(field, row.comments, self._db.survives)
                    if self._field == "Comment":
                        change.update(fields.clearing("Comment", row.comments, self._db.survives))
                    target = self._db.target(row, rows)
                    if target and change:
                        return Write(target, change)
        return None

    def _restitution(self, row: JobRow, rows: Sequence[JobRow]) -> Write | None:
        """Put back another writer's text, such as Jobstats', over which slurmctld has sent our request."""
        record = dict(fields.trusted_records(row.comments)).get("AdminComment")
        if record is None:
            self._theirs = row.comments["AdminComment"]
        elif self._theirs and record.number("run") is None and self._db.survives(self._theirs):
            target = self._db.target(row, rows)
            return Write(target, {"AdminComment": self._theirs}) if target else None
        return None

    def _contribution(
        self, record: Record, shown: Tally | None, row: JobRow, rows: Sequence[JobRow], now: float
    ) -> Write | None:
        change = fields.placing(record, row.comments, self._field, self._db.survives)
        target = self._db.target(row, rows)
        if change is None:
            self._give_up("its comments hold text that sacctmgr would damage")
        elif change and target is None:
            self._give_up("sacctmgr cannot address it, since it was requeued or its id is not unique")
        elif change and target:
            self._delivered = None
            if self._takes_turn(shown, now):
                return Write(target, change)
        elif not record.end:
            self.postpone(now)
            self.due = min(self.due, now + self._timing.lost_after / 4) + self._remaining_turns() / 2
        else:
            return self._watch(row, target, now)
        return None

    def _read(self, row: JobRow) -> tuple[Tally | None, bool]:
        """The fullest sum that the row shows, and whether a node has already declared the others lost."""
        shown, overdue = None, False
        for _, record in fields.trusted_records(row.comments):
            tally = Tally.of_record(record, self.part)
            if tally and (shown is None or tally.count > shown.count):
                shown, overdue = tally, record.end is not None
        return shown, overdue

    def _takes_turn(self, shown: Tally | None, now: float) -> bool:
        if self._has_turn or self._nodes == 1:
            return True
        self._has_turn = True
        included = shown is not None and shown.covers(self._own)
        turns = self._ahead(0 if included or shown is None else shown.seen) + random.random()
        # A write that was erased shows that the turns are too short for this slurmdbd.
        self.due = now + turns * self._timing.turn * (1 + self._writes)
        return False

    def _remaining_turns(self) -> float:
        return (self._nodes - self._best.count) * self._timing.turn

    def _ahead(self, seen: int) -> int:
        """How many nodes come before this one and are not in `seen`."""
        return bin((self._own.seen - 1) & ~seen).count("1")

    def _watch(self, row: JobRow, target: tuple[str, ...] | None, now: float) -> Write | None:
        if self._delivered is None:
            self._delivered = now
        if now - self._delivered < self._timing.watch:
            self.due = _next(self._timing.watch_beat, now)
            return None
        # The request is cleared this late because Jobstats writes five seconds after the end: any sooner,
        # and its value could arrive between our read and our write.
        records = dict(fields.trusted_records(row.comments))
        superseded = len(records) == 2 and records["AdminComment"].end is None
        clears = superseded and self._field != "AdminComment" and self._own.seen == self._first_seen()
        change = fields.clearing("AdminComment", row.comments, self._db.survives) if clears else {}
        if change and target:
            return Write(target, change)
        guarded = now - self._delivered - self._timing.watch
        self.finished = guarded >= self._timing.longest_guard or self._retention.has_forgotten(row.end or 0)
        self.due = _next(self._timing.guard_beat, now)
        return None

    def _first_seen(self) -> int:
        return self._best.seen & -self._best.seen

    def _give_up(self, reason: str) -> None:
        self.finished = True
        if not self.delivered:
            record = self._own.record(self.part)
            log.warning("job %s: its usage stays out of sacct: %s: %s", self.part.run.address, reason, record)


def _next(beat: float, now: float) -> float:
    return (math.floor(now / beat) + 1) * beat


def _row_of(run: Run, job: Sequence[JobRow]) -> JobRow | None:
    """The run's last row. A resize adds a row, which may start at the resize."""
    starts: set[int | None] = {run.start_time}
    for row in job:
        if row.start is not None and row.start in starts and (row.submit or 0) >= run.submit_time:
            if row.state != "RESIZING":
                return row
            starts.add(row.end)
    return None
