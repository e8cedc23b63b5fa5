"""Measuring whole-GPU jobs, for `observe_whole_gpus`. It only reads, and no job ever waits for it."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import replace

from slurm_fraction.core.request import Level, Request
from slurm_fraction.node.accounting.part import Part, Run
from slurm_fraction.node.context import Node
from slurm_fraction.node.entry import Layout, LedgerEntry, Share
from slurm_fraction.node.peaks import most_at_once
from slurm_fraction.node.sampler import LATE, SM_INTERVAL
from slurm_fraction.node.series import Point
from slurm_fraction.node.whole_gpus import Claims
from slurm_fraction.nvidia.nvml import Device
from slurm_fraction.slurm.lookup import SlurmJob


class _Meter:
    """One GPU of one job. Every process on it is the job's."""

    def __init__(self, device: Device, share: Share, start: float, interval: float) -> None:
        self._device, self._usage, self._start, self._interval = device, share.usage, start, interval
        self._looked_at = self._sm_looked_at = time.time()

    def look(self, is_held: Callable[[], bool]) -> None:
        usage, held, now = self._usage, self._device.processes(), time.time()
        sm_seconds = now - self._sm_looked_at
        busy = self._device.sm_use(self._sm_looked_at) if sm_seconds >= SM_INTERVAL else None
        # The GPU may be the next job's by now.
        if not is_held():
            return
        mib, seconds, self._looked_at = sum(filter(None, held.values())), now - self._looked_at, now
        on_time = 0 <= seconds <= self._interval + LATE
        usage.incomplete |= None in held.values() or not on_time
        usage.peak_mib = max(usage.peak_mib, mib)
        usage.series.add(now - self._start, Point(mib))
        if on_time:
            usage.seconds += seconds
            usage.mib_seconds += mib * seconds
        if busy is not None:
            self._sm_looked_at, percent = now, min(100.0, sum(busy.values()))
            usage.add_sm(now - self._start, sm_seconds, percent)
            usage.waits.add(now - self._start, sm_seconds)

    def close(self) -> None:
        """NVML's accounts also have the processes that no look met."""
        accounts = [a for a in self._device.accounts({}).values() if a.start >= self._start and not a.running]
        self._usage.peak_mib = max([self._usage.peak_mib, *(account.peak_mib for account in accounts)])
        self._usage.most_mib = most_at_once(accounts)


class WholeUsage:
    def __init__(self, node: Node, claims: Claims, report: Callable[[Part], None]) -> None:
        self._node, self._claims, self._report = node, claims, report

    def observe(self, found: SlurmJob, *, from_its_start: bool) -> None:
        if self._node.config.observe_whole_gpus:
            work = functools.partial(self._observe, found, time.time(), from_its_start)
            self._node.background.start(f"job {found.id}: observe run {found.restart_count}", work)

    def resume(self, job_id: int) -> None:
        """Go on with a job that an earlier agent observed. What that one saw is gone."""
        found = self._node.slurm.job(job_id)
        if found and found.holds_resources and self._node.name in found.whole_gpus:
            self.observe(found, from_its_start=False)

    def _observe(self, found: SlurmJob, now: float, from_its_start: bool) -> None:
        node, shares, meters = self._node, [], []
        # Its end must be noticed before a process of the next job can have come and gone.
        start, interval = now if from_its_start else found.start_time, min(node.config.sample_interval, 0.5)
        for index in found.whole_gpus[node.name]:
            file, device = node.gpus.at(index)
            mib = device.usable_mib // node.config.shard_mib * node.config.shard_mib
            shares.append(share := Share(index, device.uuid, str(file.path), mib, mib, mib))
            share.usage.incomplete = not from_its_start
            share.usage.accounted = from_its_start and device.keeps_accounts()
            meters.append(_Meter(device, share, start, interval))
        is_held = functools.partial(self._claims.is_for, found.id, found.restart_count)
        while is_held():
            for meter in meters:
                meter.look(is_held)
            time.sleep(interval - time.monotonic() % interval)
        for meter in meters:
            meter.close()
        nodes = tuple(found.whole_gpus)
        run = Run(found.id, found.address, found.start_time, found.restart_count, nodes, found.submit_time)
        job = LedgerEntry(run, found.uid, Request(), Level.NONE, Layout.NONE, shares, "", start)
        self._report(replace(job.part(node.name), job_name=found.name))
