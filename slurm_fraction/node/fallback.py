"""The prolog while the agent is down: lets other jobs pass, and keeps a fraction from starting unlimited."""

from __future__ import annotations

import contextlib
import logging
import logging.handlers
import os
import sys
from pathlib import Path

from slurm_fraction.core import config_file
from slurm_fraction.core.errors import FractionError
from slurm_fraction.node.admit.separation import Separation
from slurm_fraction.node.hook import ask_agent
from slurm_fraction.node.publish.exclusions import Exclusions
from slurm_fraction.node.publish.rejection import Rejections
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.runtime.settings import Settings
from slurm_fraction.node.state import ledger
from slurm_fraction.node.state.claims import Claims
from slurm_fraction.node.state.jobdir import JobDirs
from slurm_fraction.node.state.observed_runs import ObservedRuns, entry_of
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.jobs.controller import Controller
from slurm_fraction.slurm.jobs.lookup import OnNode, SlurmJob

#: This is long enough for systemd to restart the agent.
_RESTART_GRACE = 8.0


class Fallback:
    def __init__(self, settings: Settings, run_dir: Path, slurm: Controller, background: Background) -> None:
        self._settings, self._slurm, self._background = settings, slurm, background
        self._node, self._clock = settings.node, background.clock
        self._directories, self._claims = JobDirs(run_dir), Claims(run_dir, settings.node)
        exclusions = Exclusions(slurm.client, settings.paths.state_dir, self._node, background)
        self._rejections = Rejections(slurm, self._directories, exclusions, self._clock)
        self._separation = Separation(self._node, self._claims, slurm, self._rejections, self._clock)

    def prolog(self, job_id: int, uid: int, gpus: str) -> None:
        try:
            job = self._slurm.job(job_id, OnNode(self._node, gpus))
            self._claims.follow(job_id, job)
            if not job or not job.holds_resources:
                return  # The agent may still be at work in the job's directory.
            if self._node not in job.shards:
                self._let_pass(job)
            elif not self._clock.wait_until(lambda: self._ask_agent(job), _RESTART_GRACE):
                reason = f"the slurm-fraction agent on {self._node} is not running; tell your admin"
                self._rejections.send_elsewhere(job, reason)
        except Exception as error:  # A prolog that fails drains its node.
            self._rejections.hold_back(job_id, uid, error)

    def _ask_agent(self, job: SlurmJob) -> bool:
        return ask_agent(str(self._directories.run_dir), "admit", self._node, job.id, job.uid)

    def _let_pass(self, job: SlurmJob) -> None:
        self._directories.of(job.id).remove()
        self._claims.note_arrival(job)
        # An agent that has started meanwhile may have begun a trial before the claim was there.
        if self._ask_agent(job):
            return
        self._separation.wait_for_trials(job)
        is_observed = self._settings.config.observe_whole_gpus and self._node in job.whole_gpus
        if self._make_way_for(job) and is_observed:
            observed = ObservedRuns(self._settings.paths.state_dir, self._background)
            observed.leave_for_agent(entry_of(job, self._node, self._clock.now()))

    def _make_way_for(self, whole: SlurmJob) -> bool:
        """Return whether the job has its GPUs to itself. If it has not, it has been refused."""
        listed = self._separation.in_the_way(ledger.peek(self._settings.paths.state_dir), whole)
        running = [job for job in listed if self._is_unreleased(job.id) and self._is_running(job.id)]
        return self._separation.wait_or_reject(
            whole, lambda: [job for job in running if self._is_unreleased(job.id)]
        )

    def _is_unreleased(self, job_id: int) -> bool:
        return self._directories.of(job_id).is_current()

    def _is_running(self, job_id: int) -> bool:
        with contextlib.suppress(FractionError):
            found = self._slurm.job(job_id)
            return bool(found and found.holds_resources and self._node in found.shards)
        return False


def main(run_dir: str, config: str, node: str, job_id: str, uid: str) -> None:
    os.umask(0o022)
    # slurmd discards what a prolog prints.
    if os.path.exists("/dev/log"):
        handler = logging.handlers.SysLogHandler("/dev/log")
        logging.basicConfig(format="slurm-fraction-prolog: %(message)s", handlers=[handler])
    settings = Settings(config_file.load_or_default(Path(config)), node)
    slurm = Controller(SlurmClient(settings.config.paths.slurm_bin_dir))
    fallback = Fallback(settings, Path(run_dir), slurm, Background(Clock()))
    fallback.prolog(int(job_id), int(uid), os.environ.get("SLURM_JOB_GPUS", ""))


if __name__ == "__main__":
    main(*sys.argv[1:])
