"""Draws the README's picture, docs/report.png: `report --html` for made-up jobs, in Chromium."""

from __future__ import annotations

import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

from slurm_fraction.core.record import Record
from slurm_fraction.core.request import Mode
from slurm_fraction.planner.model import WHOLE, PlannedJob, Shape
from slurm_fraction.planner.simulator.replay import Task, replay
from slurm_fraction.planner.simulator.scenario import Scenario
from slurm_fraction.planner.simulator.workload import HOUR, UNITS, node

GPU_MIB = 79360
NODES = [node(4)] * 3
FIRST_DAY = datetime(2026, 4, 1)


def tasks(chance: random.Random) -> Iterator[Task]:
    """Two months of fractions and some whole GPUs, with more of them in the second."""
    submits = sorted(int(61 * 24 * HOUR * chance.random() ** 0.9) for _ in range(4000))
    for number, submit in enumerate(submits, 1):
        size = chance.choice((50, 100, 125, 250, 250, 500, WHOLE))
        shape = Shape(1, size * UNITS // 1000, 0, 0, Mode.TIMESLICE if size else None)
        sm_pct = chance.randint(2, 90)
        yield Task(PlannedJob(str(number), shape, submit, 24 * HOUR, 1), chance.randint(1, 10) * HOUR, sm_pct)


def rows() -> Iterator[str]:
    """The jobs are replayed on the example's GPUs, so their waits and slowdowns fit together."""
    chance = random.Random(0)
    yield "JobID|JobName|User|Account|State|Submit|Start|End|AllocTRES|AdminComment"
    for run in replay(NODES, list(tasks(chance)), Scenario("spread")):
        job = run.task.job
        mib = GPU_MIB * (job.shape.size or UNITS) // UNITS
        peak, sm_pct = int(mib * chance.uniform(0.3, 0.9)), round(run.task.sm_pct / run.slowdown)
        record = Record("timeslice", "hard", 1, mib, mib, peak, peak * 3 // 4, sm_pct, "ok")
        record = record.plus(gpu_mib=GPU_MIB, slowdown=f"{run.slowdown:.2f}")
        held = f"gres/shard={mib // 256}|{record}" if job.shape.size else "gres/gpu=1|"
        account = chance.choice(("vision", "vision", "language", "biology", "teaching"))
        moments = (FIRST_DAY + timedelta(seconds=int(at)) for at in (job.submit, run.start, run.end))
        times = "|".join(moment.isoformat() for moment in moments)
        yield f"{job.name}|train|{account}|{account}|COMPLETED|{times}|{held}"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        jobs, page = Path(scratch, "jobs.txt"), Path(scratch, "page.html")
        jobs.write_text("\n".join(rows()) + "\n")
        report = [
            Path(sys.executable).with_name("slurm-fraction"),
            "report",
            jobs,
            "--by=account",
            "--html",
            page,
        ]
        options = [
            "-S2026-05-01",
            "-E2026-06-01",
            "--whole-gpus",
            "--price=2.5",
            "--currency=$",
            "--capacity=12",
            "--title=example",
        ]
        subprocess.run([*report, *options], check=True)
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
