"""Moving parts from the spool into slurmdbd, on a thread of the agent."""

from __future__ import annotations

import logging
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from slurm_fraction.core.config import RecordField
from slurm_fraction.core.errors import FractionError, describe, is_bug
from slurm_fraction.node.publish.delivery import Delivery
from slurm_fraction.node.state.part import Part
from slurm_fraction.node.state.spool import Spool
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.db.accounting import Accounting, JobRow, Write, batches

log = logging.getLogger(__name__)

_JOBS_PER_READ = 100
#: sacctmgr mostly waits, so a few run side by side. Writes that do not fit wait for a fresh read.
_BATCHES_PER_READ = 6
_LONGEST_RETRY = 15.0


class Publisher:
    """Writes each part into its job's record. It runs no command while the spool is empty."""

    def __init__(
        self,
        spool: Spool,
        slurm: SlurmClient,
        field: RecordField,
        on_end: Callable[[Part, JobRow], None] | None = None,
    ) -> None:
        self._on_end = on_end
        self._spool = spool
        self._db = Accounting(slurm)
        self._field = field
        self._woken = threading.Event()
        #: Keyed by `id(part)`. Thousands wait after an outage, and hashing them would be most of a pass.
        self._deliveries: dict[int, Delivery] = {}

    def wake(self) -> None:
        """Say that the spool has a new part."""
        self._woken.set()

    def run(self, stop: threading.Event) -> None:
        """Publish until `stop` is set. Never raises."""
        threading.Thread(target=self._wake_on, args=(stop,), name="publisher-stop", daemon=True).start()
        failures = 0
        while True:
            self._woken.clear()
            if stop.is_set():
                return
            try:
                pause = self._pass()
            except Exception as error:
                if not failures:
                    log.warning(
                        "usage records wait in the spool: %s", describe(error), exc_info=is_bug(error)
                    )
                failures += 1
                # Spread out, so that a slurmdbd that comes back is not met by every node at once.
                stop.wait(min(2 ** min(failures, 10) / 2, _LONGEST_RETRY) * random.uniform(0.5, 1))
                continue
            if failures:
                log.info("slurmdbd answers again")
            failures = 0
            self._woken.wait(pause)

    def _wake_on(self, stop: threading.Event) -> None:
        stop.wait()
        self.wake()

    def _pass(self) -> float | None:
        """Serve the parts that are due with one sacct call. Return the time until the next is due."""
        now = time.monotonic()
        self._deliveries = {
            id(part): self._deliveries.get(id(part)) or Delivery(part, self._db, self._field, now)
            for part in self._spool.parts()
        }
        waiting = sorted(self._deliveries.values(), key=lambda delivery: delivery.due)
        if not waiting:
            return None
        last_arrival = max(delivery.arrived for delivery in waiting)
        if (next_read := min(delivery.next_read(last_arrival) for delivery in waiting)) > now:
            return next_read - now
        # Checking an earlier write costs no read of its own while other jobs keep ending.
        self._serve([each for each in waiting if each.due <= now or each.delivered][:_JOBS_PER_READ])
        return 0

    def _serve(self, due: list[Delivery]) -> None:
        rows = self._db.rows({delivery.part.run.address for delivery in due})
        now = time.monotonic()
        writes: list[tuple[Delivery, Write]] = []
        for delivery in due:
            try:
                had_ended, write = delivery.ended, delivery.step(rows, now)
                if delivery.ended and not had_ended and self._on_end:
                    self._on_end(delivery.part, delivery.ended)
            except Exception:
                log.exception("job %s: cannot work out its record", delivery.part.run.address)
                delivery.postpone(now)
                continue
            if write:
                writes.append((delivery, write))
        if writes:
            self._write_all(writes)
        for delivery in due:
            if delivery.finished:
                self._spool.remove(delivery.part)
            else:
                self._spool.mark(delivery.part, delivered=delivery.delivered)

    def _write_all(self, writes: list[tuple[Delivery, Write]]) -> None:
        owners = {id(write): delivery for delivery, write in writes}
        # A write that may race with another node's goes alone, so that it follows its read closely.
        groups = [[write] for delivery, write in writes if delivery.contested]
        groups += batches(write for delivery, write in writes if not delivery.contested)

        def make(batch: list[Write]) -> None:
            try:
                outcomes = self._db.write(batch)
            except FractionError as error:
                jobs = ", ".join(write.row.address for write in batch)
                log.warning("job %s: will retry its record: %s", jobs, describe(error))
                outcomes = [False] * len(batch)
            for write, landed in zip(batch, outcomes):
                owners[id(write)].wrote(time.monotonic(), landed=landed)

        with ThreadPoolExecutor(_BATCHES_PER_READ, "sacctmgr") as pool:
            list(pool.map(make, groups[:_BATCHES_PER_READ]))
