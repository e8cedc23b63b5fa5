"""Building the agent's view from what it already knows, so that asking for it can never hang."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from dataclasses import replace

from slurm_fraction.accounting.part import End
from slurm_fraction.errors import FractionError, describe
from slurm_fraction.node.agent import Agent
from slurm_fraction.node.job import Job, Share
from slurm_fraction.node.view import FractionView, GpuView, NodeView
from slurm_fraction.request import Request

log = logging.getLogger(__name__)


class Observer:
    def __init__(self, agent: Agent, spool_depth: Callable[[], int]) -> None:
        self._agent = agent
        self._spool_depth = spool_depth
        self._gpus: dict[int, GpuView] = {}
        self._noticed: dict[int, set[int]] = {}
        self._troubles: dict[int, str | None] = {}

    def survey(self) -> None:
        """Find out what each GPU offers and who is on it. This also spares the first job the probing."""
        agent = self._agent
        for index, file in enumerate(agent.gpus.files()):
            # The watchdog is already looking at a GPU that holds fractions.
            known = self._gpus.get(index)
            if file.shards and not (known and known.level and agent.ledger.running_on(known.uuid)):
                agent.background.start(f"survey GPU {index}", functools.partial(self._survey, index))

    def _survey(self, index: int) -> None:
        agent = self._agent
        trouble = None
        try:
            _, device = agent.gpus.at(index)
            self._gpus.setdefault(index, GpuView(index, device.uuid, device.total_mib, None, None, None))
            with agent.gpus.locked([device.uuid]):
                level = agent.admission.level(device)
                agent.supervisor.choose(Request(), level, [device.uuid])
                offered = level.value if agent.try_gpu(index, device, level) else None
            held = device.processes()
            used_mib = sum(mib or 0 for mib in held.values())
            self._gpus[index] = GpuView(index, device.uuid, device.total_mib, used_mib, offered, None)
            agent.notice(held.keys() - self._noticed.get(index, set()))
            self._noticed[index] = set(held)
        except FractionError as error:
            trouble = describe(error)
            if index in self._gpus:
                self._gpus[index] = replace(self._gpus[index], used_mib=None, level=None)
        if trouble and trouble != self._troubles.get(index):
            log.error("GPU %d takes no fractions: %s", index, trouble)
        self._troubles[index] = trouble

    def _gpu(self, surveyed: GpuView) -> GpuView:
        if surveyed.uuid in self._agent.trials.failures:
            surveyed = replace(surveyed, level=None)
        jobs = self._agent.ledger.running_on(surveyed.uuid)
        sampler = self._agent.watchdog.samplers.get(surveyed.uuid)
        if not jobs:
            # What the survey saw may have been fractions that have ended since.
            return replace(surveyed, used_mib=None) if sampler and surveyed.used_mib else surveyed
        used_mib = sampler.latest.used_mib if sampler and sampler.is_current() else None
        return replace(surveyed, used_mib=used_mib, mode=jobs[0].request.mode.value)

    def _fraction(self, job: Job, share: Share) -> FractionView:
        sampler = self._agent.watchdog.samplers.get(share.uuid)
        current = sampler if sampler and sampler.is_current() else None
        holding = current.latest.holdings.get(job.id) if current else None
        sm_pct = current.sm_pct.get(job.id) if current else None
        return FractionView(
            job_id=job.id,
            uid=job.uid,
            gpu_uuid=share.uuid,
            mode=job.request.mode.value,
            level=job.level.value,
            req_mib=share.mib,
            limit_mib=share.limit_mib,
            used_mib=holding.mib if holding else None,
            peak_mib=share.usage.peak_mib if share.usage.measured else None,
            sm_pct=None if sm_pct is None else round(sm_pct),
            share=share.mib / share.gpu_mib,
        )

    def view(self, only_uid: int | None = None) -> NodeView:
        agent = self._agent
        jobs = [job for job in agent.ledger.running() if only_uid in (None, job.uid)]
        return NodeView(
            node=agent.node,
            gpus=tuple(self._gpu(gpu) for _, gpu in sorted(self._gpus.copy().items())),
            fractions=tuple(self._fraction(job, share) for job in jobs for share in job.shares),
            over_limit_total=agent.watchdog.stops[End.OVER_LIMIT],
            evictions_total=agent.watchdog.stops[End.EVICTED],
            mps_restarts_total=agent.supervisor.restarts,
            spool_depth=self._spool_depth(),
        )
