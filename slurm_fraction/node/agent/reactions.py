"""What the agent does about the watchdog's events."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from slurm_fraction.node.agent.arrivals import Arrivals
from slurm_fraction.node.agent.fractions import Fractions
from slurm_fraction.node.limit.enforcer import Enforcer
from slurm_fraction.node.limit.events import Event, StoppedAgain
from slurm_fraction.node.measure.cuda_logs import CudaLogs
from slurm_fraction.node.measure.sample import Sample
from slurm_fraction.node.mps.servers import SharedServers
from slurm_fraction.node.runtime.background import Background, succeeds
from slurm_fraction.node.runtime.inbox import Inbox


@dataclass
class Reactions:
    """One thread serves all GPUs, so whatever could wait is started in the background."""

    events: Inbox[Event]
    fractions: Fractions
    arrivals: Arrivals
    enforcer: Enforcer
    servers: SharedServers
    cuda_logs: CudaLogs
    background: Background

    def run(self) -> None:
        for event in self.events:
            succeeds("act on what the watchdog has seen", functools.partial(self._act_on, event))

    def _act_on(self, event: Event) -> None:
        if isinstance(event, StoppedAgain):
            end = functools.partial(self.fractions.retry_or_cancel, event.job)
            self.background.start(f"job {event.job.id}: cancel it", end)
        else:
            self._follow_processes(event.sample)

    def _follow_processes(self, sample: Sample) -> None:
        self.servers.note_departures(job for job, _ in sample.left)
        for job in dict(sample.arrived):
            # A new step may have enabled the cgroup controller below the job again.
            self.enforcer.check_cap_soon(job)
        self.cuda_logs.check_processes(sample.arrived)
        self.arrivals.notice(sample.unknown_pids)
