"""The agent's regular rounds. They only notice things; whatever could hang runs in the background."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable

from slurm_fraction.node.agent import Agent
from slurm_fraction.node.context import Node
from slurm_fraction.node.measure.idle_guard import IdleGuard
from slurm_fraction.node.observer import Observer
from slurm_fraction.node.state import job_links
from slurm_fraction.node.state.jobdir import REFUSED, RELEASED, JobDir
from slurm_fraction.slurm.local.steps import jobs_with_steps

log = logging.getLogger(__name__)

#: Time for the hook that wrote a refusal to act on it itself.
_REFUSAL_GRACE = 10.0


class Housekeeping:
    def __init__(self, node: Node, agent: Agent, observer: Observer) -> None:
        self._node, self._agent = node, agent
        self._observer = observer
        #: For how many rounds each job has had no step here.
        self._idle_rounds: dict[int, int] = {}

    def run(self, stop: threading.Event) -> None:
        rounds: list[tuple[float, Callable[[], None]]] = [
            (2, self._agent.cuda_logs.read_unwatched),
            (2, self._restore),
            (2, self._agent.whole_usage.follow_soon),
            (2, IdleGuard(self._node).check),
            (5, self._node.liveness.confirm),
            (5, self._reconcile_leftovers),
            (5, self._node.retries.resize_soon),
            (10, self._check_servers),
            (10, self._survey),
            (60, self._save_usage),
            (60, self._find_missed_epilogs),
            (600, self._check_caps),
        ]
        for job in self._node.ledger.jobs():
            self._agent.reconcile_soon(job.id)
        due = [0.0] * len(rounds)
        while True:
            for position, (period, chore) in enumerate(rounds):
                if time.monotonic() >= due[position]:
                    due[position] = time.monotonic() + period
                    try:
                        chore()
                    except Exception:
                        log.exception("a housekeeping round failed")
            if stop.wait(max(0.0, min(due) - time.monotonic())):
                return

    def _restore(self) -> None:
        """Take over the jobs of an earlier agent, and restart MPS processes that have died."""
        agent = self._agent
        for job in self._node.mps.in_need_of_repair(self._node.ledger.running()):
            for uuid in job.uuids:
                agent.watchdog.watch(uuid)
            self._node.background.start(
                f"job {job.id}: restore its limits", functools.partial(agent.restore, job)
            )

    def _reconcile_leftovers(self) -> None:
        agent = self._agent
        running = {job.id for job in self._node.ledger.running()}
        loose = {job.id for job in self._node.ledger.jobs()} - running
        for job_id in JobDir.ids(self._node.paths.run_dir):
            directory = self._node.directory(job_id)
            with contextlib.suppress(FileNotFoundError):
                if directory.has(RELEASED) or (
                    job_id not in running
                    and not (directory.has(REFUSED) and directory.age(REFUSED) < _REFUSAL_GRACE)
                ):
                    loose.add(job_id)
        for job_id in loose:
            agent.reconcile_soon(job_id)
        job_links.prepare(self._node.paths.run_dir)
        job_links.tidy(self._node.paths.run_dir)

    def _check_servers(self) -> None:
        self._node.background.start("look after the node's MPS daemon", self._node.mps.maintain)
        for server in {job.server for job in self._node.ledger.running() if job.servers}:
            check = functools.partial(self._agent.servers.check, server)
            self._node.background.start(f"check MPS server {server.name}", check)

    def _survey(self) -> None:
        self._node.background.start("survey the GPUs", self._observer.survey)

    def _save_usage(self) -> None:
        for job in self._node.ledger.running():
            self._node.ledger.save_soon(job)

    def _check_caps(self) -> None:
        """Each new GPU process of a job brings such a check too."""
        for job in self._node.ledger.running():
            if job.cgroup:
                self._agent.enforcer.check_cap(job)

    def _find_missed_epilogs(self) -> None:
        """Ask slurmctld only about a job that has no step here, and ever less often: it may just be idle."""
        ids = {job.id for job in self._node.ledger.running()}.union(self._agent.claims.ids())
        with_steps = jobs_with_steps() if ids or self._agent.jobs_without_shards else set()
        self._agent.jobs_without_shards &= with_steps
        self._idle_rounds = {job_id: self._idle_rounds.get(job_id, 0) + 1 for job_id in ids - with_steps}
        for job_id, rounds in self._idle_rounds.items():
            if rounds in (2, 8) or rounds % 30 == 0:
                self._agent.reconcile_soon(job_id)
