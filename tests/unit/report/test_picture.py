"""The jobs of the README's picture could have run on its 12 GPUs, and have saved what it says."""

import runpy
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import pytest

from slurm_fraction.core.record import Record, record_in
from slurm_fraction.planner.slowdown import speeds

SCRIPT = runpy.run_path(str(Path(__file__).parents[3] / "scripts/draw_report.py"))
GPUS, GPU_MIB = 12, 79360


class Job(NamedTuple):
    name: str
    start: float
    end: float
    #: None for a whole GPU.
    record: Record


@pytest.fixture(scope="module")
def example():
    """The saved file, and each GPU's jobs. Only the GPU comes from the replay, and the rest from the file."""
    runs = SCRIPT["schedule"]()
    lines, on_gpu = list(SCRIPT["rows"](runs)), defaultdict(list)
    for run, line in zip(runs, lines[1:]):
        name, *_, start, end, _, comment = line.split("|")
        times = ((datetime.fromisoformat(at) - SCRIPT["FIRST_DAY"]).total_seconds() for at in (start, end))
        ((node, (gpu,)),) = run.placement
        on_gpu[node, gpu].append(Job(name, *times, record_in(comment)))
    return lines, on_gpu


def stretches(on_gpu):
    """Each time in which a GPU's jobs stayed the same: its seconds, and those jobs."""
    for jobs in on_gpu.values():
        edges = sorted({at for job in jobs for at in (job.start, job.end)})
        for begin, end in zip(edges, edges[1:]):
            yield end - begin, [job for job in jobs if job.start <= begin < job.end]


def test_the_jobs_fit_the_gpus_at_every_moment(example):
    _, on_gpu = example
    assert len(on_gpu) == GPUS
    assert f"--capacity={GPUS}" in SCRIPT["OPTIONS"]
    for _, jobs in stretches(on_gpu):
        assert sum(job.record.req_mib if job.record else GPU_MIB for job in jobs) <= GPU_MIB


def test_each_slowdown_follows_from_the_sm_use_of_those_who_shared_the_gpu(example):
    seconds_alone = defaultdict(float)
    for seconds, jobs in stretches(example[1]):
        fractions = [job for job in jobs if job.record]
        busy_alone = [job.record.sm_pct * job.record.slowdown for job in fractions]
        for job, speed in zip(fractions, speeds(busy_alone)):
            seconds_alone[job] += seconds * speed
    for job, seconds in seconds_alone.items():
        # A record rounds SM use to whole percents.
        assert job.record.slowdown == pytest.approx((job.end - job.start) / seconds, rel=0.03)
    assert sum(job.record.slowdown > 1.05 for job in seconds_alone) > 50


@pytest.mark.parametrize(("since", "until", "days"), [("04-01", "05-01", 30), ("05-01", "06-01", 31)])
def test_no_more_is_saved_than_the_gpus_had_left(data, example, since, until, days):
    total = data(example[0], *SCRIPT["OPTIONS"], f"-S2026-{since}", f"-E2026-{until}")["total"]
    assert total["saving_unknown_jobs"] == 0
    assert 1000 < total["gpu_hours_saved"] <= GPUS * 24 * days - total["gpu_hours"]
