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

GPU_MIB = 79360


def rows() -> Iterator[str]:
    chance = random.Random(0)
    yield "JobID|JobName|User|Account|State|Submit|Start|End|AdminComment"
    for job in range(1, 6000):
        start = datetime(2026, 4, 1) + timedelta(
            days=int(61 * chance.random() ** 0.9), hours=chance.randrange(24)
        )
        end = start + timedelta(hours=chance.randint(1, 12))
        mib = 1024 * chance.choice((4, 8, 10, 20, 20, 38))
        peak, sm = int(mib * chance.uniform(0.3, 0.9)), chance.randint(2, 45)
        record = Record("timeslice", "hard", 1, mib, mib, peak, peak * 3 // 4, sm, "ok").plus(gpu_mib=GPU_MIB)
        account = chance.choice(("vision", "vision", "language", "biology", "teaching"))
        submit = start - timedelta(seconds=int(chance.expovariate(1 / 200)))
        times = "|".join(at.isoformat() for at in (submit, start, end))
        yield f"{job}|train|{account}|{account}|COMPLETED|{times}|{record}"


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
