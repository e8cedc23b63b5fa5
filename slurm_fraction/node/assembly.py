"""Building the agent from its parts. Each part gets only parts that were built before it."""

from __future__ import annotations

import contextlib
import threading
from dataclasses import dataclass
from pathlib import Path

from slurm_fraction.core.errors import FractionError
from slurm_fraction.node.admit.offer import Offer
from slurm_fraction.node.admit.separation import Separation
from slurm_fraction.node.admit.trials import Trials
from slurm_fraction.node.agent.arrivals import Arrivals
from slurm_fraction.node.agent.fractions import Fractions
from slurm_fraction.node.agent.leftovers import Leftovers
from slurm_fraction.node.agent.reactions import Reactions
from slurm_fraction.node.agent.survey import Survey
from slurm_fraction.node.agent.views import Views
from slurm_fraction.node.agent.whole_jobs import WholeJobs
from slurm_fraction.node.limit.caps import Caps
from slurm_fraction.node.limit.enforcer import Enforcer
from slurm_fraction.node.limit.events import Event
from slurm_fraction.node.limit.lending import Lending
from slurm_fraction.node.limit.loan_notices import LoanNotices
from slurm_fraction.node.limit.stopper import Stopper
from slurm_fraction.node.limit.watchdog import Watchdog
from slurm_fraction.node.measure.accounting_mode import AccountingMode
from slurm_fraction.node.measure.cuda_logs import CudaLogs
from slurm_fraction.node.measure.idle_guard import IdleGuard
from slurm_fraction.node.measure.idle_time import IdleTime
from slurm_fraction.node.measure.sampler import Samplers
from slurm_fraction.node.mps.servers import SharedServers
from slurm_fraction.node.mps.supervisor import Supervisor
from slurm_fraction.node.publish.ended_runs import EndedRuns
from slurm_fraction.node.publish.exclusions import Exclusions
from slurm_fraction.node.publish.fitness import Fitness
from slurm_fraction.node.publish.notices import Notices
from slurm_fraction.node.publish.publisher import Publisher
from slurm_fraction.node.publish.records import Records
from slurm_fraction.node.publish.rejection import Rejections
from slurm_fraction.node.publish.retries import Retries
from slurm_fraction.node.runtime import rounds
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.runtime.disk import Disk
from slurm_fraction.node.runtime.inbox import Inbox
from slurm_fraction.node.runtime.liveness import Liveness
from slurm_fraction.node.runtime.rounds import Round
from slurm_fraction.node.runtime.settings import Settings
from slurm_fraction.node.state.claims import Claims
from slurm_fraction.node.state.gpus import GpuFiles, Gpus
from slurm_fraction.node.state.jobdir import JobDirs
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.node.state.observed_runs import ObservedRuns
from slurm_fraction.node.state.spool import Spool
from slurm_fraction.nvidia.cgroups import Hierarchy
from slurm_fraction.nvidia.nvml import Driver
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.jobs.controller import Controller
from slurm_fraction.slurm.local.steps import Steps


@dataclass
class Host:
    """The agent's ways to Slurm, the driver and the kernel."""

    slurm: Controller
    steps: Steps
    gpu_files: GpuFiles
    driver: Driver
    cgroups: Hierarchy
    boot_id: str
    background: Background

    @classmethod
    def local(cls, settings: Settings) -> Host:
        client = SlurmClient(settings.config.paths.slurm_bin_dir)
        return cls(
            slurm=Controller(client),
            steps=Steps(settings.node, settings.paths.cgroup_root, client),
            gpu_files=GpuFiles(client, settings.node),
            driver=Driver(),
            cgroups=Hierarchy(settings.paths.cgroup_root),
            boot_id=Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
            background=Background(Clock()),
        )


class Agent:
    """Only the service holds this. The sections follow the folders, from the lowest to the highest."""

    def __init__(self, settings: Settings, host: Host) -> None:
        node, config, paths = settings.node, settings.config, settings.paths
        slurm, steps, cgroups, background = host.slurm, host.steps, host.cgroups, host.background
        clock = background.clock
        liveness = Liveness(clock)
        self.settings, self._background = settings, background

        # state/
        ledger = self.ledger = Ledger(paths.state_dir, background)
        observed = self._observed = ObservedRuns(paths.state_dir, background)
        spool = self.spool = Spool(paths.state_dir)
        gpus = self.gpus = Gpus(host.gpu_files, host.driver, paths, liveness, clock)
        directories = JobDirs(paths.run_dir)
        claims = Claims(paths.run_dir, node)

        # publish/
        self.ended_runs = EndedRuns(slurm)
        self.publisher = Publisher(spool, slurm.client, config.record_field, self.ended_runs.add)
        records = Records(spool, Disk(paths.state_dir / "spool", background), self.publisher)
        notices = Notices(slurm, background)
        exclusions = Exclusions(slurm.client, paths.state_dir, node, background)
        rejections = Rejections(slurm, directories, exclusions, clock)
        retries = Retries(slurm, ledger, paths.state_dir, config.shard_mib, background)
        fitness = Fitness(slurm.client, node, exclusions, clock)

        # mps/
        mps = Supervisor(paths.run_dir, config, ledger, clock)
        servers = SharedServers(settings, ledger, gpus, claims, mps, notices, background, clock)

        # measure/
        accounting_mode = AccountingMode(settings, ledger, observed)
        idle_time = IdleTime(mps, clock)
        idle_guard = IdleGuard(settings, ledger, idle_time, slurm, background, clock)
        samplers = Samplers(settings, gpus, ledger, observed, steps, mps, idle_time, clock)
        cuda_logs = self.cuda_logs = CudaLogs(ledger, directories, notices, background, clock)

        # limit/
        events: Inbox[Event] = Inbox(clock)
        lending = Lending(settings, ledger, gpus, cgroups, mps, clock)
        caps = Caps(ledger, gpus, cgroups, steps, slurm.client, lending, clock)
        stopper = Stopper(ledger, mps, notices, events, background, clock)
        loan_notices = LoanNotices(ledger, mps, stopper, notices)
        watchdog = self._watchdog = Watchdog(
            settings,
            gpus,
            samplers,
            lending,
            caps,
            stopper,
            loan_notices,
            events,
            liveness,
            background,
            clock,
        )
        enforcer = Enforcer(
            settings,
            ledger,
            directories,
            gpus,
            steps,
            mps,
            servers,
            caps,
            watchdog,
            stopper,
            cuda_logs,
            background,
            clock,
        )

        # admit/
        trials = Trials(settings, ledger, gpus, claims, steps, cgroups, mps, clock)
        offer = Offer(settings, ledger, gpus, mps, caps, trials, accounting_mode, host.boot_id, clock)
        separation = Separation(node, claims, slurm, rejections, clock)

        # agent/
        fractions = self.fractions = Fractions(
            node,
            ledger,
            directories,
            claims,
            gpus,
            slurm,
            offer,
            separation,
            enforcer,
            caps,
            cuda_logs,
            rejections,
            retries,
            records,
            background,
            clock,
        )
        whole_jobs = WholeJobs(
            settings, observed, claims, gpus, slurm, accounting_mode, watchdog, records, background, clock
        )
        arrivals = self.arrivals = Arrivals(
            node, fractions, whole_jobs, separation, ledger, directories, claims, steps, background
        )
        reactions = Reactions(events, fractions, arrivals, enforcer, servers, cuda_logs, background)
        leftovers = Leftovers(fractions, arrivals, ledger, directories, claims, clock)
        survey = self.survey = Survey(gpus, ledger, claims, offer, trials, arrivals, fitness, background)
        self.views = Views(
            settings,
            ledger,
            gpus,
            claims,
            slurm,
            survey,
            samplers,
            idle_guard,
            stopper,
            mps,
            rejections,
            spool,
            background,
            clock,
        )

        self._rounds = [
            Round(2, cuda_logs.read_unwatched),
            Round(2, fractions.repair_soon),
            Round(2, whole_jobs.follow_soon),
            Round(2, idle_guard.check),
            Round(5, liveness.confirm),
            Round(5, leftovers.find_unfinished),
            Round(5, retries.resize_soon),
            Round(10, servers.check_soon),
            Round(10, survey.start),
            Round(60, ledger.save_all_soon),
            Round(60, leftovers.find_missed_epilogs),
            Round(600, enforcer.check_caps_soon),
        ]
        # No prolog is answered before this, since a late one must not replace what the last agent knew.
        trials.end_abandoned()
        fractions.take_over()
        whole_jobs.take_over()
        background.spawn("events", reactions.run)

    def run(self, stop: threading.Event) -> None:
        """Do the regular rounds until `stop` is set, and then store what the next agent needs."""
        for job in self.ledger.jobs():
            self.fractions.reconcile_soon(job.id)
        rounds.run(self._rounds, self._background.clock, stop)
        self._watchdog.settle()
        self.ledger.save_all_soon()
        self._observed.save_all_soon()
        with contextlib.suppress(FractionError):
            self.ledger.flush()
        self._observed.wait_for_saves()
