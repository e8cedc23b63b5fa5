"""How long `report` takes on saved rows, beside Python's csv module in the same run.

    python benchmarks/report.py [--rows 100000] [--repeats 5]

Every row is a fractional job, which is the most work that a row can be. Times are the CPU seconds of a whole
process, start-up included; for csv, of the reading alone. Exits 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
from datetime import datetime, timedelta
from pathlib import Path

from slurm_fraction.core.record import Record

HEADER = "JobID|JobName|User|Account|State|Submit|Start|End|Elapsed|AdminComment"
CSV_READER = """
import csv, sys, time
began = time.process_time()
with open(sys.argv[1], newline="") as file:
    rows = list(csv.DictReader(file, delimiter="|"))
print(time.process_time() - began)
"""
STATES = ["COMPLETED"] * 16 + ["FAILED", "FAILED", "TIMEOUT", "CANCELLED by 1000"]
NAMES = ("train", "eval", "notebook", "sweep", "serve", "embed", "finetune")


def write_rows(path: Path, rows: int) -> None:
    rng = random.Random(1)
    with path.open("w") as file:
        print(HEADER, file=file)
        for number in range(rows):
            user = int(rng.paretovariate(0.6)) % 200
            submit = datetime(2026, 1, 1) + timedelta(seconds=number * 90 * 86400 // rows)
            start = submit + timedelta(seconds=int(rng.expovariate(1 / 300)))
            seconds = min(int(rng.lognormvariate(7.5, 1.5)) + 1, 86399)
            request = rng.choice((2, 4, 8, 10, 16, 20, 40)) * 1024
            peak = int(request * rng.betavariate(1 + user % 3, 2)) if rng.random() > 0.03 else 0
            record = Record(
                *(rng.choice(("timeslice", "timeslice", "sm")), "hard", rng.choice((1,) * 9 + (2,))),
                *(request, request, peak, int(peak * rng.uniform(0.5, 1)), rng.randrange(60) if peak else 0),
                "ok" if rng.random() > 0.02 else "over_limit",
            ).plus(gpu_mib=79360, run=int(start.timestamp()), slowdown=f"{1 + rng.expovariate(4):.2f}")
            times = (time.isoformat() for time in (submit, start, start + timedelta(seconds=seconds)))
            who = (f"{rng.choice(NAMES)}-{rng.randrange(1000)}", f"user{user}", f"lab{user % 12}")
            elapsed = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
            print(1000 + number, *who, rng.choice(STATES), *times, elapsed, record, sep="|", file=file)


def report(path: Path, *options: str) -> tuple[float, float]:
    """CPU seconds and peak MB of one run."""
    argv = [sys.executable, "-m", "slurm_fraction", "report", str(path), *options]
    child = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, used = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{' '.join(argv)} failed")
    return used.ru_utime + used.ru_stime, used.ru_maxrss / 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small.txt"), Path(scratch, "large.txt")
        write_rows(small, args.rows)
        write_rows(large, 10 * args.rows)
        forms = {
            "--by user": ("--by", "user"),
            "--by job": (),
            "--csv": ("--csv",),
            "--json": ("--json",),
            "--html": ("--html", f"{scratch}/page.html"),
        }
        baseline, runs = [], {name: [] for name in forms}
        for _ in range(args.repeats):
            baseline.append(float(subprocess.check_output([sys.executable, "-c", CSV_READER, small])))
            for name, options in forms.items():
                runs[name].append(report(small, *options))
        allowed = 3 * statistics.median(baseline) + 1
        print(
            f"{args.rows:,} rows: csv takes {statistics.median(baseline):.2f} s, so {allowed:.2f} s allowed"
        )
        met = True
        for name, options in forms.items():
            seconds, memory = map(statistics.median, zip(*runs[name]))
            ok, scaling = seconds <= allowed, ""
            if name.startswith("--by"):
                more_seconds, more_memory = report(large, *options)
                ok = (
                    ok
                    and more_seconds <= 12 * seconds
                    and (name != "--by user" or more_memory <= 1.1 * memory)
                )
                scaling = (
                    f"; ten times the rows: {more_seconds / seconds:.1f} times as long, {more_memory:.0f} MB"
                )
            met = met and ok
            figures = f"{seconds:.2f} s ({seconds / allowed:.2f} of allowed), {memory:.0f} MB{scaling}"
            print(f"{name:10} {'ok' if ok else 'MISSED':6} {figures}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
