"""What the agent shows to `status`, `check` and the metrics. Nothing here waits long for the driver."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass, replace

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.view import FractionView, GpuView, NodeView
from slurm_fraction.node.agent.survey import Survey
from slurm_fraction.node.limit.stopper import Stopper
from slurm_fraction.node.measure.idle_guard import IdleGuard
from slurm_fraction.node.measure.sampler import Samplers
from slurm_fraction.node.mps.supervisor import Supervisor
from slurm_fraction.node.publish.rejection import Rejections
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.runtime.settings import Settings
from slurm_fraction.node.state.claims import Claims
from slurm_fraction.node.state.entry import LedgerEntry, Share
from slurm_fraction.node.state.gpus import Gpus
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.node.state.part import End
from slurm_fraction.node.state.spool import Spool
from slurm_fraction.slurm.jobs.controller import Controller

#: How long a view waits for the driver, and so how old a reading may be when it has waited.
_READING_TIMEOUT = 1.0
#: How long the metrics wait for slurmctld.
_SLURM_TIMEOUT = 5.0
#: How long slurmctld's `PrivateData` is believed.
_PRIVACY_LASTS = 600.0


@dataclass
class Views:
    settings: Settings
    ledger: Ledger
    gpus: Gpus
    claims: Claims
    slurm: Controller
    survey: Survey
    samplers: Samplers
    idle_guard: IdleGuard
    stopper: Stopper
    mps: Supervisor
    rejections: Rejections
    spool: Spool
    background: Background
    clock: Clock

    def __post_init__(self) -> None:
        #: By UUID, when the GPU's memory in use was last read, and the MiB.
        self._readings: dict[str, tuple[float, int | None]] = {}
        self._owners: dict[int, dict[str, str]] = {}
        #: Until slurmctld has said otherwise, jobs are private.
        self._jobs_are_private, self._privacy_until = True, 0.0

    def faults(self) -> dict[str, object]:
        return {"failed_trials": dict(self.gpus.failed_trials), "disk_fault": self.ledger.fault()}

    def _read(self, uuid: str) -> None:
        # The survey reports a GPU that does not answer.
        with contextlib.suppress(FractionError):
            held = self.gpus.device(uuid).processes().values()
            self._readings[uuid] = self.clock.monotonic(), None if None in held else sum(filter(None, held))

    def _used_mib(self, gpus: list[GpuView]) -> dict[str, int | None]:
        """What anyone holds on each GPU now. A GPU that does not answer in time is left out."""
        asked = self.clock.monotonic()
        start = self.background.start
        readers = (start(f"{g.uuid}: read its use", functools.partial(self._read, g.uuid)) for g in gpus)
        self.background.wait_for(readers, _READING_TIMEOUT)
        readings = self._readings.copy().items()
        return {uuid: mib for uuid, (at, mib) in readings if at > asked - _READING_TIMEOUT}

    def _gpu(self, surveyed: GpuView, used_mib: int | None) -> GpuView:
        jobs = self.ledger.running_on(surveyed.uuid)
        packed = jobs and self.ledger.unallocated_mib(surveyed.uuid) < self.settings.config.min_size_mib
        faulty = bool(self.survey.troubles.get(surveyed.index)) or surveyed.uuid in self.gpus.failed_trials
        return replace(
            surveyed,
            used_mib=used_mib,
            level=None if faulty or self.gpus.withdrawn(surveyed.index) else surveyed.level,
            mode=jobs[0].request.mode.value if jobs else None,
            full=bool(packed or self.claims.on(surveyed.index)),
            faulty=faulty,
        )

    def _fraction(self, job: LedgerEntry, share: Share) -> FractionView:
        sampler = self.samplers.get(share.uuid)
        current = sampler if sampler and sampler.is_current() else None
        holding = current.latest.holdings.get(job.id) if current else None
        busy = current.sm_pct.copy() if current else {}
        sm_pct = busy.pop(job.id, None)
        waiting, so_far = current.waiting.get(job.id) if current else None, share.usage.slowdown
        highest = self.settings.config.max_gpu_weight
        can_weigh_more = job.turn_pct is not None and (job.request.weight or 1) < highest
        idle_s, cancel_in_s = self.idle_guard.warning(job)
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
        self._jobs_are_private = "jobs" in self.slurm.client.settings().get("privatedata", "").lower()
        self._privacy_until = self.clock.monotonic() + _PRIVACY_LASTS

    def _hides_jobs(self) -> bool:
        """Anyone can scrape the metrics. Under PrivateData=jobs, `metrics_labels` is the site's consent."""
        if self.settings.config.metrics_labels:
            return False
        if self.clock.monotonic() > self._privacy_until:
            self.clock.wait(
                self.background.start("read PrivateData", self._ask_about_privacy), _SLURM_TIMEOUT
            )
        return self._jobs_are_private

    def labelled_view(self) -> NodeView:
        """Build the metrics' view. Slurm is asked once about each job, and only if the site wants labels."""
        view, wanted = self.view(), self.settings.config.metrics_labels
        ids = {fraction.job_id for fraction in view.fractions} if wanted else set()
        owners = self._owners = {job_id: self._owners[job_id] for job_id in ids & self._owners.keys()}
        deadline = self.clock.monotonic() + _SLURM_TIMEOUT
        for job_id in ids - owners.keys():
            with contextlib.suppress(FractionError):
                if self.clock.monotonic() < deadline:
                    owners[job_id] = self.slurm.owner(job_id)
        labelled = (
            replace(f, labels={key: owners.get(f.job_id, {}).get(key, "") for key in wanted})
            for f in view.fractions
        )
        return replace(
            view, fractions=tuple(labelled), hides_jobs=bool(view.fractions) and self._hides_jobs()
        )

    def view(self, only_uid: int | None = None) -> NodeView:
        jobs = [job for job in self.ledger.running() if only_uid in (None, job.uid)]
        gpus = [gpu for _, gpu in sorted(self.survey.found.copy().items())]
        fractions = tuple(self._fraction(job, share) for job in jobs for share in job.shares)
        if only_uid is not None:
            # The surveyed GPUs say nothing of who uses them, which `PrivateData` may hide.
            return NodeView(self.settings.node, tuple(gpus), fractions)
        used = self._used_mib(gpus)
        return NodeView(
            node=self.settings.node,
            gpus=tuple(self._gpu(gpu, used.get(gpu.uuid)) for gpu in gpus),
            fractions=fractions,
            over_limit_total=self.stopper.counts[End.OVER_LIMIT],
            evictions_total=self.stopper.counts[End.EVICTED],
            mps_restarts_total=self.mps.restarts,
            refusals_total=self.rejections.count,
            spool_depth=self.spool.depth(),
        )
