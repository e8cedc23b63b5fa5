"""Draws the README's picture, docs/report.png: `report --html` for made-up jobs, in Chromium."""

from __future__ import annotations

import math
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path

from slurm_fraction.core.record import Record
from slurm_fraction.core.request import Mode
from slurm_fraction.planner.model import PlannedJob, Shape
from slurm_fraction.planner.simulator.replay import ReplayedRun, Task, replay
from slurm_fraction.planner.simulator.scenario import Scenario
from slurm_fraction.planner.simulator.workload import HOUR, UNITS, node

GPU_MIB, SHARD_MIB = 79360, 256
NODES = [node(4)] * 3
FIRST_DAY = datetime(2026, 4, 1)
#: Each kind of job's GiB, which is 0 for a whole GPU, and its least and most SM use alone.
KINDS = ((4, 1, 15), (8, 5, 30), (10, 5, 40), (20, 15, 50), (38, 30, 70), (0, 80, 100), (0, 80, 100))
OPTIONS = (
    *("--by=account", "-S2026-05-01", "-E2026-06-01", "--whole-gpus"),
    *("--price=2.5", "--currency=$", "--capacity=12", "--title=example"),
)


def tasks(chance: random.Random) -> Iterator[Task]:
    """Two months of fractions and some whole GPUs, with more of them in the second.

    They are few enough that the cluster has the hours to give each a GPU, so the saving is one that it had.
    """
    submits = sorted(int(61 * 24 * HOUR * chance.random() ** 0.9) for _ in range(3000))
    for number, submit in enumerate(submits, 1):
        gib, *busy = chance.choice(KINDS)
        shape = Shape(1, math.ceil(UNITS * gib * 1024 / GPU_MIB), 0, 0, Mode.TIMESLICE if gib else None)
        job = PlannedJob(str(number), shape, submit, 24 * HOUR, 1)
        yield Task(job, chance.randint(1, 10) * HOUR, chance.randint(*busy))


def schedule() -> list[ReplayedRun]:
    """The jobs are packed onto the example's GPUs in a replay, so their waits and slowdowns fit together."""
    return replay(NODES, list(tasks(random.Random(0))), Scenario("backfill"))


def rows(runs: Sequence[ReplayedRun]) -> Iterator[str]:
    """As sacct would print them."""
    chance = random.Random(1)
    yield "JobID|User|Account|State|Submit|Start|End|AllocTRES|AdminComment"
    for run in runs:
        job = run.task.job
        mib = GPU_MIB * job.shape.size // UNITS // SHARD_MIB * SHARD_MIB
        peak, sm_pct = int(mib * chance.uniform(0.3, 0.9)), round(run.task.sm_pct / run.slowdown)
        record = Record("timeslice", "hard", 1, mib, mib, peak, peak * 3 // 4, sm_pct, "ok")
        record = record.plus(gpu_mib=GPU_MIB, slowdown=f"{run.slowdown:.2f}")
        held = f"gres/shard={mib // SHARD_MIB}|{record}" if mib else "gres/gpu=1|"
        account = chance.choice(("vision", "vision", "language", "biology", "teaching"))
        moments = (FIRST_DAY + timedelta(seconds=int(at)) for at in (job.submit, run.start, run.end))
        times = "|".join(moment.isoformat() for moment in moments)
        yield f"{job.name}|{account}|{account}|COMPLETED|{times}|{held}"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        jobs, page = Path(scratch, "jobs.txt"), Path(scratch, "page.html")
        jobs.write_text("\n".join(rows(schedule())) + "\n")
        program = Path(sys.executable).with_name("slurm-fraction")
        subprocess.run([program, "report", jobs, "--html", page, *OPTIONS], check=True)
        picture = Path(__file__).parents[1] / "docs/report.png"
        browser = [
            "chromium",
            "--headless",
            "--no-sandbox",
            "--hide-scrollbars",
            "--disable-background-networking",
        ]
        subprocess.run(
            [*browser, "--window-size=1100,600", f"--screenshot={picture}", page.as_uri()], check=True
        )


if __name__ == "__main__":
    main()
