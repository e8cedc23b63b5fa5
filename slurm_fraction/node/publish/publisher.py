"""Moving parts from the spool into slurmdbd, on a thread of the agent."""

from __future__ import annotations

import logging
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from slurm_fraction.core.config import RecordField
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.node.publish.delivery import Delivery, Write
from slurm_fraction.node.state.part import Part
from slurm_fraction.node.state.spool import Spool
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.db.accounting import Accounting, JobRow

log = logging.getLogger(__name__)

_JOBS_PER_READ = 100
# sacctmgr mostly waits, so a few run side by side. No write queues behind another, or its read would age.
_WRITES_PER_READ = 6
_LONGEST_RETRY = 15.0


class Publisher:
    """Does nothing, and calls no command, while the spool is empty."""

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
        #: By the part's `id`. Thousands wait after an outage, and hashing them would be most of a pass.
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
                    bug = not isinstance(error, FractionError)
                    log.warning("usage records wait in the spool: %s", describe(error), exc_info=bug)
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
        if waiting[0].due > now:
            return waiting[0].due - now
        # Checking an earlier write costs no read of its own while other jobs keep ending.
        self._serve([each for each in waiting if each.due <= now or each.delivered][:_JOBS_PER_READ])
        return 0

    def _serve(self, due: list[Delivery]) -> None:
        rows = self._db.rows({delivery.part.run.address for delivery in due})
        now = time.monotonic()
        writes: dict[Delivery, Write] = {}
        for delivery in due:
            try:
                had_ended, write = delivery.ended, delivery.step(rows, now)
                if delivery.ended and not had_ended and self._on_end:
                    self._on_end(delivery.part, delivery.ended)
            except Exception:
                log.exception("job %s: cannot work out its record", delivery.part.run.address)
                delivery.postpone(now)
                continue
            if write and len(writes) < _WRITES_PER_READ:
                writes[delivery] = write
        if writes:
            with ThreadPoolExecutor(len(writes), "sacctmgr") as pool:
                list(pool.map(self._write, writes, writes.values()))
        for delivery in due:
            if delivery.finished:
                self._spool.remove(delivery.part)
            else:
                self._spool.mark(delivery.part, delivered=delivery.delivered)

    def _write(self, delivery: Delivery, write: Write) -> None:
        try:
            landed = self._db.write(write.row, write.target, write.comments)
        except FractionError as error:
            log.warning("job %s: will retry its record: %s", delivery.part.run.address, describe(error))
            landed = False
        delivery.wrote(time.monotonic(), landed=landed)
