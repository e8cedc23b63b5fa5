"""The sizing rule gives the same in both of its languages."""

import random
from pathlib import Path

import pytest

from slurm_fraction.core import headroom

LINES = (Path(__file__).parents[2] / "data/sizing_cases.txt").read_text().splitlines()
CASES = [[cell.strip() for cell in line.split("|")] for line in LINES if line and line[0] != "#"]
PROGRAM = """
local use, cases = ...
local sizing, sizes = use("history/sizing"), {}
for index, case in ipairs(cases) do
    local runs = {}
    for _, run in ipairs(case.runs) do
        sizing.add(runs, run)
    end
    local size = sizing.next(runs, case.can_retry, case.time_limit_s)
    local bound = size.is_enough and "" or " least"
    sizes[index] = ("%.0f %s %.0f%s"):format(size.mib, size.reason, size.figure_mib, bound)
end
return sizes
"""


def runs_in(text):
    runs, submitted = [], 0
    for word in text.split():
        run, _, copies = word.partition("*")
        head, *more = run.split(",")
        keys = dict(option.partition("=")[::2] for option in more)
        outcome, used, had = head.replace("/", ":").split(":")
        for _ in range(int(copies or 1)):
            ended = 10000 * (len(runs) + 1)
            submitted = 0 if "again" in keys else submitted if "with" in keys else ended - 5000
            figures = (
                int(used),
                int(had),
                int(keys.get("s", 3600)),
                ended,
                submitted,
                int(keys.get("most", 0)),
            )
            runs.append(headroom.HistoryRun(keys.get("id", str(ended)), outcome, *figures))
    return runs


def job_in(text):
    return {"can_retry": "once" not in text, "time_limit_s": 60 * int(text.partition("limit=")[2] or 0)}


def in_python(runs, job):
    kept = []
    for run in runs:
        headroom.add(kept, run)
    size = headroom.next_size(kept, **job)
    return f"{size.mib} {size.reason} {size.figure_mib}{'' if size.is_enough else ' least'}"


def in_lua(site, cases):
    tables = [{"runs": [run._asdict() for run in runs], **job} for runs, job in cases]
    return site.evaluate(PROGRAM, tables)


@pytest.mark.parametrize(
    ("runs", "job", "size"), [case[1:] for case in CASES], ids=[case[0] for case in CASES]
)
def test_the_cases_in_python(runs, job, size):
    assert in_python(runs_in(runs), job_in(job)) == size


def test_the_cases_in_lua(site):
    sizes = in_lua(site, [(runs_in(runs), job_in(job)) for _, runs, job, _ in CASES])
    assert dict(zip((case[0] for case in CASES), sizes)) == {case[0]: case[3] for case in CASES}


def test_both_agree_on_random_runs(site):
    chance = random.Random(0)
    outcomes = ["done"] * 8 + ["full", "partial", "evicted", "failed", "unsure", "oom", "oom", "unread"]

    def word():
        had = chance.choice((2048, 4096, 10240, 39680))
        used = int(had * chance.choice((0.1, 0.75, 0.75, 0.9, 1, 1.2, chance.random())))
        more = chance.choice(("", "", ",with", ",again", ",id=1", ",id=1,again", ",s=5"))
        if chance.random() < 0.25:
            return f"bounded:{used}/{had}{more},most={used + chance.randrange(600, 6000)}"
        return f"{chance.choice(outcomes)}:{used}/{had}{more}"

    jobs = [job_in(text) for text in ("", "once", "limit=1200")]
    lengths = [chance.choice((1, 2, 3, 5, 30)) for _ in range(600)]
    cases = [(runs_in(" ".join(word() for _ in range(length))), chance.choice(jobs)) for length in lengths]
    assert in_lua(site, cases) == [in_python(*case) for case in cases]
