"""Requeueing a batch job that fails for want of GPU memory, and giving it twice the size.

The job is never held. Slurm keeps a requeued job waiting for two minutes, and its size is changed meanwhile.
If the agent stays down for longer, the job runs at its old size again, and is retried then.
"""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import signal
import threading
from dataclasses import dataclass
from pathlib import Path

from slurm_fraction.core import commands, text_file
from slurm_fraction.core.commands import CommandError, CommandTimeout
from slurm_fraction.core.errors import FractionError, describe, is_bug
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.core.stored import flatten, rebuild
from slurm_fraction.node.publish.notices import NOTICE_DELAY
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.disk import Disk, DiskStalled
from slurm_fraction.node.state.entry import LedgerEntry
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.node.state.part import End
from slurm_fraction.slurm.jobs import growth_limits, requeued, standing
from slurm_fraction.slurm.jobs.controller import Controller
from slurm_fraction.slurm.jobs.standing import Standing

log = logging.getLogger(__name__)

#: What keeps a job from being retried, by the word that the record's `no_retry` has for it.
_OBSTACLES = {
    "used_up": "it has no gpu_retry left",
    "largest": "it can get no larger fraction",
    "limit": "the limits of its QOS or account allow no larger fraction",
    "slurm": "Slurm did not requeue it",
}
#: A change of size that fails so often is refused, and was not just lost on its way.
_ATTEMPTS, _RETRY_PAUSE = 3, 1.5
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 15.0
#: What scancel and `--signal` send. srun too sends some to its other tasks, soon after one has failed.
_STOPPING = (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)
_OUTLIVED_AFTER = 120.0


def fails_of_its_size(job: LedgerEntry, status: int, now: float) -> bool:
    """Whether the job fails for want of GPU memory. A `status` below 0 is a signal to the script itself.

    Many programs outlive a refusal, so a signal that ends one long afterwards has another cause.
    """
    if -status in _STOPPING:
        return False
    if job.end in (End.OVER_LIMIT, End.EVICTED):
        return True
    is_signalled = status - 128 in (*_STOPPING, signal.SIGKILL) or status == -signal.SIGKILL
    return job.refusals.seen > 0 and not (is_signalled and now - job.refusals.last_at > _OUTLIVED_AFTER)


@dataclass(frozen=True)
class Growth:
    """What is to be changed of a job once it is back in the queue. Making the changes twice does no harm."""

    job_id: int
    #: The restart count of the run that failed.
    restart_count: int
    uid: int
    #: Its request as it failed. Once that has changed, by our hand or its owner's, nothing is left to do.
    request: str
    new_mib: int
    retries: int
    nice: int


class Retries:
    """`state_dir/retries` has each `Growth` from before its job is requeued until the job has its size."""

    def __init__(
        self, slurm: Controller, ledger: Ledger, state_dir: Path, shard_mib: int, background: Background
    ) -> None:
        self._slurm, self._client = slurm, slurm.client
        self._background, self._clock = background, background.clock
        self._ledger, self._shard_mib = ledger, shard_mib
        self._directory = state_dir / "retries"
        self._disk = Disk(self._directory, background)
        self._lock = threading.Lock()
        self._growths: dict[int, Growth] = {}
        text_file.remove_drafts(self._directory)
        for path in self._directory.glob("*.json"):
            try:
                growth = rebuild(Growth, json.loads(path.read_text()))
                self._growths[growth.job_id] = growth
            except (OSError, ValueError, TypeError) as error:
                log.error("cannot read %s (%r), so its job runs at its old size once more", path, error)

    def requeue(self, job: LedgerEntry, status: int | None = None) -> bool:
        """Retry the job if its size is why it has just failed, and return whether this run is requeued.

        A job that still runs is about to exit with `status`, if that is given. The caller holds its lock.
        """
        if not (job.request.most_mib and fails_of_its_size(job, status or 0, self._clock.now())):
            return False
        if (status or 0) - 128 in _STOPPING:
            return False  # Only the epilog can tell whether the signal was for the script itself.
        try:
            return self._requeue(job, status is not None)
        except Exception as error:  # Nothing may keep the job from being released.
            log.error("job %d: cannot retry it: %s", job.id, describe(error), exc_info=is_bug(error))
            job.no_retry = job.no_retry or "slurm"
            return False
        finally:
            self._ledger.save_soon(job)

    def _requeue(self, job: LedgerEntry, is_failing: bool) -> bool:
        found = standing.find(self._client, job.id)
        if found and found.restart_count == job.run.restart_count:
            is_running = is_failing and found.state == "RUNNING"
            has_failed = found.has_just_failed and fails_of_its_size(
                job, found.exit_status, self._clock.now()
            )
            if found.is_preempted or not (is_running or has_failed) or job.no_retry not in (None, "slurm"):
                return False
            if not self._plan(job, found):
                self._tell(job, f"is not retried, since {_OBSTACLES[job.no_retry or '']}", is_running)
                return False
            self._tell(job, f"is requeued with {format_mib(self._growths[job.id].new_mib)}", is_running)
            # Slurm refuses this if another of the job's nodes was quicker.
            with contextlib.suppress(CommandError):
                self._slurm.requeue(job.run.address, if_incomplete=is_running)
            found = standing.find(self._client, job.id)
            if found and found.restart_count == job.run.restart_count:
                job.no_retry = "slurm"
                self._tell(job, f"is not retried, since {_OBSTACLES['slurm']}", found.state == "RUNNING")
                return False
        growth = self._growths.get(job.id)
        if found and growth and growth.restart_count == job.run.restart_count:
            job.retry_mib, job.no_retry = growth.new_mib, None
        return found is not None

    def _plan(self, job: LedgerEntry, found: Standing) -> bool:
        """Store the job's growth, or else note in the job what stands in the way."""
        request, old_mib = job.request, job.size_mib
        if old_mib >= request.most_mib or not request.retries:
            job.no_retry = "largest" if old_mib >= request.most_mib else "used_up"
            return False
        settings, new_mib = self._client.settings(), min(2 * old_mib, request.most_mib)
        # Slurm would take a size that is beyond a limit, and let the job wait for ever.
        allowed_mib = old_mib * growth_limits.most_growth(self._client, settings, found)
        new_mib = int(min(new_mib, allowed_mib)) // self._shard_mib * self._shard_mib
        if new_mib <= old_mib:
            job.no_retry = "limit"
            return False
        retries, nice = request.retries - 1, standing.nice_after_requeue(found, settings)
        self._keep(Growth(job.id, job.run.restart_count, job.uid, found.request, new_mib, retries, nice))
        return True

    def _tell(self, job: LedgerEntry, outcome: str, is_running: bool) -> None:
        """Slurm passes a notice on only to a running job."""
        story = f"ran out of GPU memory in {format_mib(job.size_mib)}, and {outcome}"
        log.info("job %d: it %s", job.id, story)
        if is_running:
            with contextlib.suppress(FractionError):
                self._slurm.notify(job.id, f"slurm-fraction: job {job.run.address} {story}")
                self._clock.sleep(NOTICE_DELAY)

    def _path(self, growth: Growth) -> Path:
        return self._directory / f"{growth.job_id}.json"

    def _keep(self, growth: Growth) -> None:
        def write() -> None:
            self._directory.mkdir(mode=0o700, exist_ok=True)
            text_file.replace(self._path(growth), json.dumps(flatten(growth)))

        with self._lock:
            self._growths[growth.job_id] = growth
        # The file matters only if the agent ends too.
        with contextlib.suppress(OSError, DiskStalled):
            self._disk.finish(write)

    def _forget(self, growth: Growth) -> None:
        with self._lock:
            if self._growths.get(growth.job_id) is growth:
                del self._growths[growth.job_id]
                self._disk.start(lambda: self._path(growth).unlink(missing_ok=True))

    def resize_soon(self) -> None:
        """Start to resize each job whose failed run has left the ledger."""
        for growth in self._growths.copy().values():
            job = self._ledger.get(growth.job_id)
            if not job or job.run.restart_count != growth.restart_count:
                resize = functools.partial(self._resize, growth)
                self._background.start(f"job {growth.job_id}: resize it", resize)

    def _resize(self, growth: Growth) -> None:
        """Only a look at the job ends this, since a site's rule can drop a change and still accept it."""
        settings, began = self._client.settings(), self._clock.monotonic()
        failures: list[str] = []
        longest_pause = min(standing.requeue_delay(settings) / 4, _LONGEST_PAUSE)
        while (found := standing.find(self._client, growth.job_id)) and self._is_due(growth, found):
            # An update of a completing job would overwrite its last run's row in slurmdbd.
            if found.state == "COMPLETING":
                self._clock.sleep(
                    max(_SHORTEST_PAUSE, min((self._clock.monotonic() - began) / 2, longest_pause))
                )
            elif not (job := requeued.find(self._client, growth.job_id)):
                break
            elif len(failures) == _ATTEMPTS:
                self._give_up(job, growth, failures[-1])
                break
            else:
                self._clock.sleep(min(_RETRY_PAUSE * len(failures), longest_pause))
                failures.append(self._update(job, growth, found, settings))
        self._forget(growth)

    @staticmethod
    def _is_due(growth: Growth, found: Standing) -> bool:
        return found.restart_count > growth.restart_count and found.request == growth.request

    def _update(
        self, job: requeued.Requeued, growth: Growth, found: Standing, settings: dict[str, str]
    ) -> str:
        """Return what to say if the job turns out to have kept its size."""
        if growth.nice != found.nice:
            with contextlib.suppress(CommandError):
                requeued.update(self._client, job, f"Nice={growth.nice}")
        # As its owner, since Slurm exempts a job from the limits on whatever root has set.
        owner = self._client.under(commands.as_user(growth.uid, found.gid))
        name = "vram" if "gpu_mem" in settings.get("grestypes", "").split(",") else "gpu_mem"
        size = f"Gres={name}:{growth.new_mib}M,gpu_retry:{growth.retries}"
        try:
            requeued.exclude(owner, job, job.excluded_nodes, size)
        except CommandTimeout:
            raise
        except CommandError as error:
            return error.output[:300]
        return "the change had no effect"

    def _give_up(self, job: requeued.Requeued, growth: Growth, cause: str) -> None:
        """At its old size the job would only fail again."""
        note = f"cancelled, since it was refused {format_mib(growth.new_mib)}: {cause}"
        log.warning("job %d: %s", growth.job_id, note)
        with contextlib.suppress(CommandError):
            requeued.leave_note(self._client, job, note)
        self._slurm.cancel(job.address)
