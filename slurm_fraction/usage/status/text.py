"""`status` for a terminal."""

from __future__ import annotations

import textwrap
import time
from collections.abc import Iterator, Mapping

import click

from slurm_fraction.core.sizes import format_mib
from slurm_fraction.text import terminal
from slurm_fraction.text.terminal import Column, clip, count, gib, percent, printable
from slurm_fraction.usage.status.cluster import Status
from slurm_fraction.usage.status.gpus import GpuStatus, JobOnGpu
from slurm_fraction.usage.status.inside import OwnJob
from slurm_fraction.usage.status.live import idle_warning
from slurm_fraction.usage.status.offers import LargestFraction
from slurm_fraction.usage.status.waiting import Wait, moment

_BAR = 20
_WAITS_LISTED = 20
_LEVELS = {
    "hard": "hard (the driver refuses memory past it)",
    "watched": "watched (the job is stopped if it passes it)",
}
_COLUMNS = (
    Column("NODE"),
    Column("GPU", right=True),
    Column("MODEL", expendable=2),
    Column("MODE"),
    Column("HELD"),
    Column("FREE", right=True),
    Column("OF", right=True, expendable=1),
    Column("JOBS"),
)


def cluster_lines(status: Status, width: int | None, *, one_job: bool) -> Iterator[str]:
    sections = [list(_gpu_lines(status.gpus, width)), list(_wait_lines(status.waiting, width))]
    if status.largest and (status.waiting or not one_job):
        sections.insert(1, list(_room_lines(status.largest)))
    if status.profiles and not one_job:
        sections.append(list(_profile_lines(status.profiles)))
    notes = [*([status.planner.message] if status.planner else []), *status.notes]
    sections.append([line for note in notes for line in textwrap.wrap(printable(note), width or 200)])
    for number, section in enumerate(filter(None, sections)):
        if number:
            yield ""
        yield from section


def _gpu_lines(gpus: list[GpuStatus], width: int | None) -> Iterator[str]:
    if not gpus:
        return
    room = width and max(width - 62 - max(len(gpu.node) for gpu in gpus), 20)
    rows = [
        (
            gpu.node,
            str(gpu.index),
            gpu.model or "",
            "whole" if gpu.whole else gpu.mode or "?",
            _bar(gpu),
            _size(gpu.free_mib) + ("" if gpu.exact else "+"),
            _size(gpu.total_mib),
            _jobs(gpu, room),
        )
        for gpu in gpus
    ]
    yield from terminal.table(_COLUMNS, rows, width)


def _size(mib: int) -> str:
    """The size without rounding, because people copy what is free into their request."""
    return format_mib(mib) if mib else "0"


def _bar(gpu: GpuStatus) -> str:
    """The caller's own jobs in green, then the others, then what is free."""
    held = terminal.bar(1 - gpu.free_mib / gpu.total_mib, _BAR)
    own_mib = sum(job.mib or gpu.total_mib for job in gpu.jobs if job.own)
    filled = len(held.rstrip(terminal.bar(0, 1)))
    own = min(max(round(own_mib / gpu.total_mib * _BAR), bool(own_mib)), filled)
    others = held[own:filled] if gpu.exact else "?" * (filled - own)
    return click.style(held[:own], fg="green") + click.style(others, fg="blue") + held[filled:]


def _holder(job: JobOnGpu) -> str:
    return f"{job.job_id} {clip(job.user, 16)}" + ("" if job.mib is None else f" {format_mib(job.mib)}")


def _jobs(gpu: GpuStatus, room: int | None) -> str:
    words = [_holder(job) for job in sorted(gpu.jobs, key=lambda job: not job.own)]
    hidden = gpu.total_mib - gpu.free_mib - sum(job.mib or gpu.total_mib for job in gpu.jobs)
    if hidden > 0:
        words.append(f"others {format_mib(hidden)}" if gpu.exact and not gpu.whole else "others")
    closed = f"[{gpu.closed}] " if gpu.closed else ""
    for shown in range(len(words), 0, -1):
        text = ", ".join(words[:shown]) + (f" +{len(words) - shown}" if shown < len(words) else "")
        if not room or len(closed + text) <= room or shown == 1:
            return closed + text
    return closed.strip()


def _room_lines(largest: list[LargestFraction]) -> Iterator[str]:
    yield click.style("The largest fraction with room to start now", bold=True)
    several = len({room.partition for room in largest}) > 1
    for room in largest:
        if room.options:
            yield f"  {room.options}  ({room.node}{'' if room.index is None else f' GPU {room.index}'})"
        else:
            yield f"  {f'-p {room.partition} ' if several else ''}mode:{room.mode}: none"


def _profile_lines(profiles: Mapping[str, str]) -> Iterator[str]:
    yield click.style("This site's profiles, as in --gres=gpu_mem:NAME", bold=True)
    widest = max(map(len, profiles))
    for name, items in profiles.items():
        yield printable(f"  {name:<{widest}}  {items}")


def _wait_lines(waiting: list[Wait], width: int | None) -> Iterator[str]:
    if waiting:
        yield click.style("Waiting", bold=True)
    for wait in waiting[:_WAITS_LISTED]:
        start = f" Slurm expects it to start by {moment(wait.expected_start)}." if wait.expected_start else ""
        words = printable(f"{wait.why} {wait.advice}" if wait.advice else wait.why)
        line = f"{wait.job_id} {clip(wait.user, 16)} ({clip(wait.name, 30)}): {words}{start}"
        yield from textwrap.wrap(line, width or 1000, initial_indent="  ", subsequent_indent="      ")
    if len(waiting) > _WAITS_LISTED:
        yield f"  and {count(len(waiting) - _WAITS_LISTED, 'more job')}; ask about one with -j"


def job_lines(job: OwnJob) -> Iterator[str]:
    on_all = ", on all its GPUs here together" if len(job.fractions) > 1 else ""
    for fraction in job.fractions:
        title = f"Job {job.job_id} on {job.node}, {fraction.gpu_uuid}, mode {fraction.mode}"
        yield click.style(printable(title), bold=True)
        yield f"  Limit   {format_mib(fraction.limit_mib)}, {_LEVELS.get(fraction.level, 'level unknown')}"
        if fraction.limit_mib > fraction.req_mib:
            yield f"  Burst   {format_mib(fraction.req_mib)} is guaranteed; neighbours may take the rest"
        if fraction.was_mib:
            yield f"  Retry   an earlier run ran out of GPU memory in {format_mib(fraction.was_mib)}"
        if fraction.refusals:
            yield f"  Refused {count(fraction.refusals, 'request')} for GPU memory so far{on_all}"
        for label, mib in (("Used", fraction.used_mib), ("Peak", fraction.peak_mib)):
            if mib is None or not fraction.limit_mib:
                yield f"  {label}    not measured"
            else:
                part = mib / fraction.limit_mib
                yield f"  {label}    {terminal.bar(part, _BAR)}  {gib(mib)}, {part:.0%} of the limit"
        if fraction.sm_pct is None or not fraction.share:
            yield "  SM use  not measured"
        else:
            yield (
                f"  SM use  {terminal.bar(fraction.sm_pct / 100, _BAR)}  {fraction.sm_pct}% of the time, "
                f"{percent(fraction.sm_pct / fraction.share)} of its {percent(100 * fraction.share)} share"
            )
    first = job.fractions[0]
    if warning := idle_warning(first.idle_s, first.cancel_in_s, time.time()):
        yield warning
    if job.problem:
        yield job.problem
