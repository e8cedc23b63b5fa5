"""Jobs of `probe work` on the simulator's GPU, and the agent's sampler beside them, on a clock of their own.

Hours of sharing take moments, and give the same figures on every host.
"""

from __future__ import annotations

import heapq
import itertools
import math
import os
import random
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from slurm_fraction.core.request import Level, Mode, Request
from slurm_fraction.node.measure import sampler
from slurm_fraction.node.state.entry import Layout, LedgerEntry, Share
from slurm_fraction.node.state.part import Run
from slurm_fraction.simulator.nvml_calls import as_percent
from slurm_fraction.simulator.timeslicer import SECOND, Timeslicer
from slurm_fraction.usage.probe import steps

UUID = "GPU-a"
_PLAIN_SLICE_NS, _SLICE_NS_PER_WEIGHT = 2_000_000, 5_000_000


class Work(NamedTuple):
    sm_pct: int
    seconds: float = 30
    start: float = 0
    processes: int = 1
    #: With one, it has an MPS server of its own, and NVML credits that.
    weight: int | None = None
    mode: Mode = Mode.TIMESLICE
    in_a_job: bool = True
    #: Its kernels and pauses are this many times as long as the probe's.
    grain: float = 1
    #: For so many seconds it holds its memory before it begins to work.
    set_up: float = 0


class SharedGpu:
    """It stands for the device, the settings and the clock that a sampler is given."""

    uuid = UUID

    def __init__(self, works, *, failing=(0, 0), seed=1):
        self._gpu, self._chance, self._now = Timeslicer(), random.Random(seed), 0
        #: NVML's calls for SM use fail between these two moments.
        self._failing = failing
        self._jobs, self._job_of, self._held = {}, {}, {}
        self._works, self._events, self._order = works, [], itertools.count()
        self._true, self.parts = {}, {}
        self.config = SimpleNamespace(sample_interval=0.5, idle=None)
        self.steps = SimpleNamespace(job_of=lambda process: self._job_of.get(process.pid))
        self.mps = SimpleNamespace(trial_clients=[], serves_only=lambda job, process: process.pid == job.id)
        self.observed = SimpleNamespace(on=lambda uuid: [])
        self.ledger = SimpleNamespace(
            running_on=lambda uuid: list(self._jobs.values()), get=self._jobs.get, save_soon=lambda job: None
        )

    def now(self):
        return self._now / SECOND

    def processes(self):
        return dict(self._held)

    def sm_use(self, since):
        if self._failing[0] < self.now() < self._failing[1]:
            raise OSError("NVML fails")
        return {
            pid: as_percent(share) for pid, share in self._gpu.had(int(since * SECOND), self._now).items()
        }

    def busy_pct(self):
        return as_percent(sum(self._gpu.had(self._now - SECOND, self._now).values()))

    def run(self):
        """For each work, how many times as long it really took, and what its record says."""
        process = SimpleNamespace(
            find=lambda pid: SimpleNamespace(
                pid=pid, name="", real_uid=os.getuid, start_time=lambda: 0, alive=lambda: True
            )
        )
        peaks = SimpleNamespace(holders={}, settle=lambda *_: None)
        with mock.patch.multiple(sampler, Process=process, Peaks=lambda device: peaks):
            self._sampler = sampler.Sampler(
                self, self, self.ledger, self.observed, self.steps, self.mps, None, self
            )
            for number, work in enumerate(self._works, 1):
                self._resume(self._job(number, work), round(work.start * SECOND))
            self._resume(self._watch(), 0)
            while self._events:
                self._now, _, actor = heapq.heappop(self._events)
                if (pause := next(actor, None)) is not None:
                    self._resume(actor, pause)
        return [(self._true[number], self.parts[number].slowdown) for number in sorted(self._true)]

    def _resume(self, actor, pause):
        heapq.heappush(self._events, (self._now + pause, next(self._order), actor))

    def _look(self, closing=None):
        try:
            self._sampler.sample(closing)
        except OSError:
            if closing:
                closing.shares[0].usage.waits.add(self.now() - closing.admitted_at)

    def _watch(self):
        while len(self._true) < len(self._works):
            yield SECOND // 2
            self._look()

    def _job(self, number, work):
        layout = Layout.OWN_SERVER if work.weight else Layout.NONE
        request, shares = Request(work.mode, weight=work.weight), [Share(0, UUID, "", 1, 1, 1)]
        job = LedgerEntry(Run(number, "", 0, 0, ()), -1, request, Level.HARD, layout, shares, "", self.now())
        job.turn_pct = work.weight
        pids = [1000 * number + at for at in range(work.processes)]
        if work.in_a_job:
            self._jobs[number] = job
            self._job_of.update(dict.fromkeys(pids, number))
        self._held.update(dict.fromkeys([*pids, number] if work.weight else pids, 1024))
        for pid in pids:
            self._resume(self._process(pid, number if work.weight else pid, work), 0)
        while self._held.keys() & pids:
            yield SECOND // 50
        self._held.pop(number, None)
        if work.in_a_job:
            self._look(job)
            del self._jobs[number]
        self._true[number] = (self.now() - work.start) / (work.set_up + work.seconds)
        self.parts[number] = job.part("n1")

    def _process(self, pid, owner, work):
        length = work.weight * _SLICE_NS_PER_WEIGHT if work.weight else _PLAIN_SLICE_NS
        if work.set_up:
            yield round(work.set_up * SECOND)
        for kernel, pause in steps(work.seconds / work.grain, work.sm_pct, self._chance):
            self._gpu.launch(self._now, pid, owner, length, math.ceil(kernel * work.grain * SECOND))
            while left := self._gpu.queued(self._now, pid):
                yield self._gpu.time_for(pid, left)
            yield round(pause * work.grain * SECOND)
        del self._held[pid]


def part_of(works, **how):
    """What the node reports of the first work."""
    gpu = SharedGpu(works, **how)
    gpu.run()
    return gpu.parts[1]


def slowdowns(works, **how):
    """The true and the recorded slowdown of the first work, against a run in which it is alone."""
    (alone, _), (shared, recorded) = SharedGpu(works[:1]).run()[0], SharedGpu(works, **how).run()[0]
    return shared / alone, recorded
