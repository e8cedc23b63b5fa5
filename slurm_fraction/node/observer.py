"""Building the agent's view. The driver is asked only in the background, so that this can never hang."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.request import Request
from slurm_fraction.core.view import FractionView, GpuView, NodeView
from slurm_fraction.node.agent import Agent
from slurm_fraction.node.context import Node
from slurm_fraction.node.limit.caps import LevelUnknown
from slurm_fraction.node.measure import idle_guard
from slurm_fraction.node.publish import rejection
from slurm_fraction.node.publish.fitness import Fitness
from slurm_fraction.node.state.entry import LedgerEntry, Share
from slurm_fraction.node.state.part import End

log = logging.getLogger(__name__)

#: How long a view waits for the driver, and so how old a reading may be when it has waited.
_READING_TIMEOUT = 1.0
#: A GPU whose survey takes longer is published in a later round.
_SURVEY_TIMEOUT = 5.0
#: How long slurmctld's `PrivateData` is believed.
_PRIVACY_LASTS = 600.0


class Observer:
    def __init__(self, node: Node, agent: Agent, spool_depth: Callable[[], int]) -> None:
        self._node, self._agent = node, agent
        self._spool_depth = spool_depth
        self._fitness = Fitness(node.client, node.name, agent.exclusions)
        self._gpus: dict[int, GpuView] = {}
        #: By UUID, when the GPU's memory in use was last read, and the MiB.
        self._readings: dict[str, tuple[float, int | None]] = {}
        self._noticed: dict[int, set[int]] = {}
        self._owners: dict[int, dict[str, str]] = {}
        #: Until slurmctld has said otherwise, jobs are private.
        self._jobs_are_private, self._privacy_until = True, 0.0
        self._troubles: dict[int, str | None] = {}
        #: As the troubles, but without those that are no fault of the GPU or the node.
        self._faults: dict[int, str | None] = {}

    def survey(self) -> None:
        """Find out what each GPU offers and who is on it. This also spares the first job the probing."""
        indices = [index for index, file in enumerate(self._node.gpus.files()) if file.shards]
        start, deadline = self._node.background.start, time.monotonic() + _SURVEY_TIMEOUT
        for survey in [start(f"survey GPU {i}", functools.partial(self._survey, i)) for i in indices]:
            survey.join(max(0.0, deadline - time.monotonic()))
        if self._faults.keys() >= set(indices):
            disk = self._node.ledger.fault()
            faults = {index: self._node.withdrawn(index) or self._faults[index] or disk for index in indices}
            start("tell Slurm which GPUs are unfit", lambda: self._fitness.follow(faults))

    def _survey(self, index: int) -> None:
        agent = self._agent
        trouble = fault = None
        if self._node.withdrawn(index) and index in self._faults:
            return  # No trial client may get in the way of the admin's work on it.
        try:
            _, device = self._node.gpus.at(index)
            known = self._gpus.setdefault(
                index, GpuView(index, device.uuid, device.total_mib, None, None, None)
            )
            # The watchdog is already looking at a GPU that holds fractions, and it has been probed.
            if not (known.level and self._node.ledger.running_on(device.uuid)) or device.obstacle():
                with self._node.gpus.locked([device.uuid]):
                    level = agent.offer.level(device)
                    agent.offer.layout(Request(), level, [device.uuid])
                    offered = level.value if agent.try_gpu(index, device, level) else None
                held = device.processes()
                self._gpus[index] = GpuView(index, device.uuid, device.total_mib, None, offered, None)
                agent.notice(held.keys() - self._noticed.get(index, set()))
                self._noticed[index] = set(held)
            fault = agent.trials.failures.get(device.uuid)
        except FractionError as error:
            trouble = describe(error)
            # A whole-GPU job may set the compute mode for as long as it runs.
            says_nothing = isinstance(error, LevelUnknown) or agent.claims.on(index)
            fault = self._faults.get(index) if says_nothing else trouble
            if index in self._gpus:
                self._gpus[index] = replace(self._gpus[index], level=None)
        if trouble and trouble != self._troubles.get(index):
            log.error("GPU %d takes no fractions: %s", index, trouble)
        self._troubles[index], self._faults[index] = trouble, fault

    def _read(self, uuid: str) -> None:
        # The survey reports a GPU that does not answer.
        with contextlib.suppress(FractionError):
            held = self._node.gpus.device(uuid).processes().values()
            self._readings[uuid] = time.monotonic(), None if None in held else sum(filter(None, held))

    def _used_mib(self, gpus: list[GpuView]) -> dict[str, int | None]:
        """What anyone holds on each GPU now. A GPU that does not answer in time is left out."""
        asked = time.monotonic()
        start = self._node.background.start
        for reader in [start(f"{g.uuid}: read its use", functools.partial(self._read, g.uuid)) for g in gpus]:
            reader.join(max(0.0, asked + _READING_TIMEOUT - time.monotonic()))
        readings = self._readings.copy().items()
        return {uuid: mib for uuid, (at, mib) in readings if at > asked - _READING_TIMEOUT}

    def _gpu(self, surveyed: GpuView, used_mib: int | None) -> GpuView:
        jobs = self._node.ledger.running_on(surveyed.uuid)
        packed = jobs and self._node.unallocated_mib(surveyed.uuid) < self._node.config.min_size_mib
        faulty = bool(self._troubles.get(surveyed.index)) or surveyed.uuid in self._agent.trials.failures
        return replace(
            surveyed,
            used_mib=used_mib,
            level=None if faulty or self._node.withdrawn(surveyed.index) else surveyed.level,
            mode=jobs[0].request.mode.value if jobs else None,
            full=bool(packed or self._agent.claims.on(surveyed.index)),
            faulty=faulty,
        )

    def _fraction(self, job: LedgerEntry, share: Share) -> FractionView:
        sampler = self._agent.watchdog.samplers.get(share.uuid)
        current = sampler if sampler and sampler.is_current() else None
        holding = current.latest.holdings.get(job.id) if current else None
        busy = current.sm_pct.copy() if current else {}
        sm_pct = busy.pop(job.id, None)
        waiting, so_far = current.waiting.get(job.id) if current else None, share.usage.slowdown
        highest = self._node.config.max_gpu_weight
        can_weigh_more = job.turn_pct is not None and (job.request.weight or 1) < highest
        idle_s, cancel_in_s = idle_guard.warning(self._node, job)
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
            neighbours_sm_pct=None if sm_pct is None else min(round(sum(busy.values())), 100),
            slowdown=None if waiting is None else round(1 / (1 - waiting), 2),
            slowdown_so_far=None if so_far is None else round(so_far, 4),
            higher_weight=highest if can_weigh_more else None,
            refusals=job.refusals.count,
            was_mib=job.request.was_mib,
            idle_s=idle_s,
            cancel_in_s=cancel_in_s,
        )

    def _ask_about_privacy(self) -> None:
        self._jobs_are_private = "jobs" in self._node.client.settings().get("privatedata", "").lower()
        self._privacy_until = time.monotonic() + _PRIVACY_LASTS

    def _hides_jobs(self) -> bool:
        """Anyone can scrape the metrics. Under PrivateData=jobs, `metrics_labels` is the site's consent."""
        if self._node.config.metrics_labels:
            return False
        if time.monotonic() > self._privacy_until:
            self._node.background.start("read PrivateData", self._ask_about_privacy).join(_SURVEY_TIMEOUT)
        return self._jobs_are_private

    def labelled_view(self) -> NodeView:
        """For the metrics. Slurm is asked once about each job, and only if the site wants the labels."""
        view, wanted = self.view(), self._node.config.metrics_labels
        ids = {fraction.job_id for fraction in view.fractions} if wanted else set()
        owners = self._owners = {job_id: self._owners[job_id] for job_id in ids & self._owners.keys()}
        deadline = time.monotonic() + _SURVEY_TIMEOUT
        for job_id in ids - owners.keys():
            with contextlib.suppress(FractionError):
                if time.monotonic() < deadline:
                    owners[job_id] = self._node.slurm.owner(job_id)
        labelled = (
            replace(f, labels={key: owners.get(f.job_id, {}).get(key, "") for key in wanted})
            for f in view.fractions
        )
        return replace(
            view, fractions=tuple(labelled), hides_jobs=bool(view.fractions) and self._hides_jobs()
        )

    def view(self, only_uid: int | None = None) -> NodeView:
        agent = self._agent
        jobs = [job for job in self._node.ledger.running() if only_uid in (None, job.uid)]
        gpus = [gpu for _, gpu in sorted(self._gpus.copy().items())]
        fractions = tuple(self._fraction(job, share) for job in jobs for share in job.shares)
        if only_uid is not None:
            # The surveyed GPUs say nothing of who uses them, which `PrivateData` may hide.
            return NodeView(self._node.name, tuple(gpus), fractions)
        used = self._used_mib(gpus)
        return NodeView(
            node=self._node.name,
            gpus=tuple(self._gpu(gpu, used.get(gpu.uuid)) for gpu in gpus),
            fractions=fractions,
            over_limit_total=agent.watchdog.stops[End.OVER_LIMIT],
            evictions_total=agent.watchdog.stops[End.EVICTED],
            mps_restarts_total=self._node.mps.restarts,
            refusals_total=rejection.tally["jobs"],
            spool_depth=self._spool_depth(),
        )
