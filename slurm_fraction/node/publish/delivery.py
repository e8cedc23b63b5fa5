"""Deciding what to do next about one part, given what sacct shows. The publisher does the reads and writes.

A part holds one node's figures for one run of a job.
"""

from __future__ import annotations

import logging
import random
from collections.abc import Iterable, Sequence
from itertools import chain

from slurm_fraction.core.config import RecordField
from slurm_fraction.core.record import Record
from slurm_fraction.node.publish import fields
from slurm_fraction.node.publish.tally import Tally, nodes_of
from slurm_fraction.node.state.part import Part, Run
from slurm_fraction.slurm.db.accounting import TIMEOUT, Accounting, JobRow, Write

log = logging.getLogger(__name__)

# All in seconds.
#: Time for a job's end to reach slurmdbd, so that the first read is usually the only one.
SHORTEST_PAUSE = 1
LONGEST_PAUSE = 300
#: While more jobs keep ending, a part waits this long to share its read and its write with theirs.
LONGEST_WAIT_FOR_OTHERS = 3
#: The nodes of a run spread their first writes at random over this time multiplied by their number. It is
#: about what slurmdbd needs for one write.
SPREAD = 0.08
#: If no further node has added its part for this long, the missing nodes count as lost.
LOST_AFTER = 60
#: After this long, no other node's write that rests on an earlier read can still erase ours.
SETTLED_AFTER = 2 * TIMEOUT
#: When to stop waiting for a run's end while slurmdbd answers. A job that shrank can outlive its part.
ABANDON_AFTER = 30 * 86400


class Delivery:
    """The progress of one part. It is rebuilt from sacct, so a restart merely repeats some waiting."""

    def __init__(self, part: Part, db: Accounting, field: RecordField, now: float) -> None:
        self.part, self.arrived = part, now
        self._db, self._field = db, field
        #: The tally of this node's part alone, and of all parts that this node has seen in sacct.
        self._own = self._known = Tally.of_part(part)
        self._nodes = len(nodes_of(part))
        #: When the part arrived, its run's end first showed, or the record last gained a node.
        self._progress = now
        #: The run's last row, once sacct has shown its end.
        self.ended: JobRow | None = None
        #: Whether another node may write the same row, so that a write must be read back at once.
        self.contested = self._nodes > 1
        #: Since when sacct, or sacctmgr's reply, has shown the finished record.
        self._shown_since: float | None = None
        self.finished = False
        #: The first few nodes of a large run keep reading while the others write. They see most parts before
        #: another write erases them, and write them back together. That halves the number of writes.
        self._gathers = min(self._own.nodes) < min(self._nodes // 32, 3)
        spread = 0 if self._gathers else (self._nodes - 1) * SPREAD
        #: A node tries again only after the other nodes have had time for their first write.
        self._retry_from = now + SHORTEST_PAUSE + 1.2 * spread
        #: The earliest time at which another read of sacct is of use.
        self.due = now + SHORTEST_PAUSE + random.uniform(0, spread)

    @property
    def delivered(self) -> bool:
        return self._shown_since is not None

    def next_read(self, last_arrival: float) -> float:
        """When this part needs a read of sacct, given when the node's latest part arrived."""
        if self.contested:
            return self.due
        return max(self.due, min(last_arrival + SHORTEST_PAUSE, self.arrived + LONGEST_WAIT_FOR_OTHERS))

    def step(self, rows: Sequence[JobRow], now: float) -> Write | None:
        """Take in a fresh reading. A returned write is to be made at once, and followed by `wrote`."""
        job = [row for row in rows if row.job_id == self.part.run.job_id]
        run = _rows_of(self.part.run, job)
        if not run:
            if now - self._progress > ABANDON_AFTER:
                self._give_up("sacct never showed its end")
            self.postpone(now)
            return None
        since = job[job.index(run[-1]) :]
        records = [fields.trusted_records(row.comments) for row in since]
        record, is_included = self._merge(chain.from_iterable(records), now)
        self.ended = run[-1]
        if len(run) > 1:
            record = record.plus(resized=",".join(str(row.nodes) for row in run))
        # Before Slurm 26.05 sacctmgr reaches only a job's newest row, which then carries earlier runs too.
        row = run[-1] if run[-1].sluid else job[-1]
        if row is run[-1]:
            change = fields.placing(record, row.comments, self._field, self._db.survives)
            self.contested |= not row.sluid and (self.part.run.restart_count > 0 or row.state == "REQUEUED")
        elif record.end and record in chain(*records[:-1]) and all(r.run != record.run for r in records[-1]):
            change = {}  # It is on a row that no write can reach any more.
        else:
            change = fields.carrying(record, row.comments, self._db.survives)
            self.contested = True
        if not record.end and (is_included or (self._gathers and now - self._progress < 4 * SPREAD)):
            self.postpone(now)
        elif change is None:
            self._give_up("its comments hold text that sacctmgr would damage")
        elif not change:
            self._confirm(now)
        elif target := self._db.target(row, rows):
            self._shown_since = None
            return Write(row, target, change)
        else:
            self._give_up("sacctmgr cannot address it, since its id is not unique")
        return None

    def wrote(self, now: float, *, landed: bool) -> None:
        """`landed` says that sacctmgr claims to have changed the row that it was meant to.

        It says so before it commits, and exits 0 if slurmdbd dies in between, so only a read ends a delivery.
        """
        if landed and not self.contested:
            self._shown_since, self.due = now, now + SETTLED_AFTER
        else:
            self.postpone(now)

    def postpone(self, now: float) -> None:
        """Back off while nothing happens. The pause is random, so that colliding writers drift apart."""
        idle, missing = now - self._progress, self._nodes - len(self._known.nodes)
        if self._gathers and self.ended and missing and idle < 2 * SHORTEST_PAUSE:
            self.due = now
            return
        pause = min(max(SHORTEST_PAUSE, idle / 4), LONGEST_PAUSE)
        self.due = max(now, self._retry_from) + random.uniform(pause / 2, pause + missing * SPREAD / 2)

    def _merge(self, records: Iterable[Record], now: float) -> tuple[Record, bool]:
        """Return the record of all known parts, and whether sacct shows those that this node must write."""
        before, is_included, overdue = len(self._known.nodes), False, False
        for record in records:
            if shown := Tally.of_record(record, self.part):
                self._known = shown.merged(self._known)
                is_included |= shown.covers(self._known if self._gathers else self._own)
                overdue |= record.end is not None
        if not self.ended or len(self._known.nodes) > before:
            self._progress = now
        overdue |= now - self._progress > LOST_AFTER
        return self._known.record(self.part, overdue=overdue), is_included

    def _confirm(self, now: float) -> None:
        if self._shown_since is None:
            self._shown_since = now
        self.due = self._shown_since + SETTLED_AFTER
        self.finished = not self.contested or now >= self.due

    def _give_up(self, reason: str) -> None:
        self.finished = True
        if not self.delivered:
            record = self._own.record(self.part)
            log.warning("job %s: its usage stays out of sacct: %s: %s", self.part.run.address, reason, record)


def _rows_of(run: Run, job: Sequence[JobRow]) -> list[JobRow]:
    """The run's rows, or none until it has ended. A resize adds a row, which may start at the resize."""
    found: list[JobRow] = []
    starts = {run.start_time}
    for row in job:
        # Slurm 22.05 can erase the start of a run that is requeued within seconds.
        lost_its_start = row.start is None and row.state == "REQUEUED" and row.submit == run.submit_time
        if lost_its_start or (row.start in starts and (row.submit or 0) >= run.submit_time):
            found.append(row)
            if row.end is None:
                return []
            if row.state != "RESIZING":
                return found
            starts.add(row.end)
    return []
