"""The prolog while the agent is down: lets other jobs pass, and keeps a fraction from starting unlimited."""

from __future__ import annotations

import contextlib
import logging
import logging.handlers
import os
import sys
import time
from pathlib import Path

from slurm_fraction.core import config_file
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.node.hook import ask_agent
from slurm_fraction.node.publish.exclusions import Exclusions
from slurm_fraction.node.publish.rejection import block_launch, reject_job
from slurm_fraction.node.state import claims, ledger
from slurm_fraction.node.state.claims import Claims
from slurm_fraction.node.state.jobdir import REFUSED, JobDir
from slurm_fraction.node.state.observed_runs import ObservedRuns, entry_of
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.jobs.controller import Controller
from slurm_fraction.slurm.jobs.lookup import OnNode, SlurmJob

#: Long enough for systemd to restart the agent.
_RESTART_GRACE = 8.0


def _make_way_for(whole: SlurmJob, slurm: Controller, run_dir: Path, state_dir: Path, node: str) -> None:
    def is_running(job_id: int) -> bool:
        with contextlib.suppress(FractionError):
            return bool((found := slurm.job(job_id)) and found.holds_resources and node in found.shards)
        return False

    def has_left(job_id: int) -> bool:
        return not JobDir(run_dir, job_id).is_current()

    listed = claims.in_the_way(ledger.peek(state_dir), whole, node)
    running = [job for job in listed if not has_left(job.id) and is_running(job.id)]
    claims.wait_or_reject(
        slurm, JobDir(run_dir, whole.id), whole, node, lambda: [j for j in running if not has_left(j.id)]
    )


def prolog(run_dir: Path, config: Path, node: str, job_id: int, uid: int) -> None:
    settings = config_file.load_or_default(config)
    paths = settings.paths
    slurm, state_dir = Controller(SlurmClient(paths.slurm_bin_dir)), paths.on_node(node).state_dir
    directory, claims = JobDir(run_dir, job_id), Claims(run_dir, node)
    try:
        job = slurm.job(job_id, OnNode(node, os.environ.get("SLURM_JOB_GPUS", "")))
        claims.follow(job_id, job)
        if not job or not job.holds_resources:
            return  # The agent may still be at work in its directory.
        if node not in job.shards:
            directory.remove()
            # An agent that has started meanwhile may have begun a trial before the claim was there.
            if not ask_agent(str(run_dir), "admit", node, job_id, uid):
                claims.wait_for_trials(job.whole_gpus.get(node, ()))
                _make_way_for(job, slurm, run_dir, state_dir, node)
                if settings.observe_whole_gpus and node in job.whole_gpus and not directory.has(REFUSED):
                    ObservedRuns(state_dir).leave_for_agent(entry_of(job, node, time.time()))
        elif not wait_until(lambda: ask_agent(str(run_dir), "admit", node, job_id, uid), _RESTART_GRACE):
            reason = f"the slurm-fraction agent on {node} is not running; tell your admin"
            reject_job(slurm, directory, job_id, job.address, uid, reason, retry=True)
            Exclusions(SlurmClient(paths.slurm_bin_dir), state_dir, node).divert(job, reason)
    except Exception as error:  # A prolog that fails drains its node.
        block_launch(slurm, directory, job_id, uid, error)


def main(run_dir: str, config: str, node: str, job_id: str, uid: str) -> None:
    os.umask(0o022)
    # slurmd discards what a prolog prints.
    if os.path.exists("/dev/log"):
        handler = logging.handlers.SysLogHandler("/dev/log")
        logging.basicConfig(format="slurm-fraction-prolog: %(message)s", handlers=[handler])
    prolog(Path(run_dir), Path(config), node, int(job_id), int(uid))


if __name__ == "__main__":
    main(*sys.argv[1:])
