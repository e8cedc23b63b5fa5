"""Each invoice against a cluster's true history: a job is billed exactly, or else named."""

import json
import os
import random
import re
import subprocess
import sys
from collections import Counter
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from support import true_history
from support.true_history import DAY, HOUR, MODELS, NODE_MODELS, OLD_SHARDS, PRICES

from slurm_fraction.usage.report.sacct.saved import safe_command
from slurm_fraction.usage.report.sacct.selection import Selection

COLUMNS = re.search(r"-o (\S+)", safe_command(Selection()))[1].split(",")
BERLIN = "Europe/Berlin"
#: Each has a change of Berlin's clocks in its middle, and a month's end.
PERIODS = (("2026-03-15", "2026-04-12"), ("2025-10-12", "2025-11-09"))
#: What the site has that tells its GPUs apart: types in AllocTRES, its nodes' models, or neither.
SITES = ("types", "nodes", "records alone")


def is_repeated(moment):
    local = datetime.fromtimestamp(moment, ZoneInfo(BERLIN))
    return local.replace(fold=0).utcoffset() != local.replace(fold=1).utcoffset()


class Case:
    def __init__(self, seed, site, directory):
        rng = self.rng = random.Random(seed)
        self.period = PERIODS[seed % 2]
        zone, self.read_in = ((None, BERLIN), (BERLIN, BERLIN), (BERLIN, "UTC"))[seed % 3]
        self.since, self.until = (
            int(datetime.fromisoformat(day).replace(tzinfo=ZoneInfo(BERLIN)).timestamp())
            for day in self.period
        )
        installed = self.since + rng.choice((-30, 6)) * DAY
        self.now = self.until + rng.choice((-3, 3)) * DAY
        self.runs = true_history.generate(
            rng, self.since - 9 * DAY, self.now, typed=site == "types", installed=installed
        )
        if zone and self.read_in != zone:
            # Another zone's repeated hour can put a start before its submission, and nothing settles that.
            repeated = {run.job_id for run in self.runs if is_repeated(run.submit) or is_repeated(run.start)}
            self.runs = [run for run in self.runs if run.job_id not in repeated]
        windows = [(self.since - DAY, self.now)]
        if rng.random() < 0.6:
            middle = self.since + 10 * DAY + 12 * HOUR
            windows = [(self.since - DAY, middle + 2 * DAY), (middle, self.now)][:: rng.choice((1, -1))]
        with_names = rng.random() < 0.6
        self.file, self.config = directory / "jobs.txt", directory / "fraction.yaml"
        how = {"zone": zone, "typed": site == "types", "with_names": with_names}
        with self.file.open("w") as file:
            for window in windows:
                delimiter = f"|{rng.getrandbits(64):016x}|" if with_names else "|"
                file.write(true_history.export(self.runs, COLUMNS, *window, delimiter=delimiter, **how))
        self.config.write_text(MODELS + (NODE_MODELS if site == "nodes" else ""))

    def report(self, *options):
        argv = [
            sys.executable,
            "-m",
            "slurm_fraction",
            "report",
            self.file,
            "--config",
            self.config,
            "--json",
        ]
        argv += [f"--price={model}={price}" for model, price in PRICES.items()]
        argv += ["--whole-gpus", "-S", self.period[0], "-E", self.period[1], *options]
        done = subprocess.run(argv, env={**os.environ, "TZ": self.read_in}, capture_output=True, text=True)
        assert done.stdout, done.stderr
        found = json.loads(done.stdout)
        assert done.returncode == bool(found["unbilled"]), done.stderr
        return found

    def due(self, key, runs=None):
        costs = Counter()
        for run in self.runs if runs is None else runs:
            costs[key(run)] += run.cost(self.since, min(self.until, self.now))
        return +costs


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("seed", range(int(os.environ.get("ORACLE_SEEDS", "6"))))
def test_each_job_is_billed_exactly_or_named(seed, site, tmp_path):
    case = Case(seed, site, tmp_path)
    found = case.report()
    named = {job["job_id"]: job["reason"] for job in found["unbilled"]}
    billed = Counter()
    for job in found["jobs"]:
        billed[job["job_id"]] += job["cost"] or 0
    due = case.due(lambda run: run.job_id)
    assert set(+billed) | set(named) == set(due)
    for job_id, cost in due.items():
        if job_id in named:
            assert billed[job_id] < cost + 0.001, job_id
        else:
            assert billed[job_id] == pytest.approx(cost, abs=0.001), job_id
    old = {run.job_id for run in case.runs if run.is_old and run.shards} & set(due)
    assert old <= set(named)
    if site == "records alone":
        assert len(named) < len(due) / 3
    else:
        assert set(named.values()) <= {"unknown_shards"}


@pytest.mark.parametrize("site", SITES[:2])
@pytest.mark.parametrize("seed", range(100, 100 + int(os.environ.get("ORACLE_SEEDS", "6"))))
def test_each_accounts_invoice_is_the_truth(seed, site, tmp_path):
    case = Case(seed, site, tmp_path)
    found = case.report("--by=account", f"--shards-per-gpu={OLD_SHARDS}")
    due = case.due(lambda run: run.account)
    assert found["unbilled"] == []
    assert {row["account"]: row["cost"] for row in found["accounts"]} == pytest.approx(due, abs=0.001)
    alone = case.report("--by=month", "-A", "bio", f"--shards-per-gpu={OLD_SHARDS}")
    assert len(alone["months"]) == 2
    assert sum(month["cost"] for month in alone["months"]) == pytest.approx(due["bio"], abs=0.001)
