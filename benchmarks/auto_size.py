"""How well `gpu_mem:auto` sizes recurring jobs, against asking for half a GPU.

The workloads are in workloads/recurring.py. `--choose` ranks rules on the first, and the result is
reported on the second. Every job passes through job_submit.lua itself, first runs included, and every run's
end through the agent's word for it. A refused job is retried as its request allows, at twice the size.

Memory counts by the time for which it is held, refused runs included. The true peak counts for the length
of the run that finishes. For a program that fills what it gets, it is what that run took, but no more than
its first run took, so that growth counts against the rule.
"""

from __future__ import annotations

import itertools
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from workloads.recurring import GPU_MIB, Batch, Job, names

from slurm_fraction.core import resources
from slurm_fraction.core.config import Config
from slurm_fraction.core.request import Level, Mode, read_submitted
from slurm_fraction.node.publish.ended_runs import word_for
from slurm_fraction.node.state.part import End, Part, Run
from slurm_fraction.site.hooks import history_directory, lua_settings
from slurm_fraction.site.inventory.cluster_gpus import Inventory, SlurmGpu, SlurmNode
from slurm_fraction.slurm.db.accounting import JobRow

MOST_RETRIED, MOST_HELD = 0.03, 1.3
HALF_MIB = GPU_MIB // 2
KINDS = ("plain", "after tests", "test", "dry run", "sweep", "filler")

#: Answers each line: a job's uid and time limit with its request, and an agent's word with nothing.
CONTROLLER = """
local directory = arg[1]
slurm = {SUCCESS = 0, NO_VAL = 4294967294, log_user = function() end, log_error = error}
local plugin = dofile(directory .. "/job_submit.lua")(directory)
local partitions = {all = {flag_default = 1, max_share = 1, nodes = "n1"}}
for line in io.lines() do
    local uid, minutes = line:match("^(%d+) (%d+)$")
    if uid then
        local job = {
            tres_per_node = "gres:gpu_mem:auto", bitflags = 0, name = "train", script = "#!/bin/sh",
            requeue = 1, user_id = tonumber(uid), time_limit = tonumber(minutes),
        }
        assert(plugin.submit(job, partitions, job.user_id) == 0)
        io.write(job.tres_per_socket, "\\n")
        io.flush()
    else
        plugin.submit({comment = line}, partitions, 0)
    end
end
"""


@dataclass
class Score:
    jobs: int = 0
    runs: int = 0
    retried: int = 0
    lost: int = 0
    #: MiB times seconds.
    held: float = 0
    peak: float = 0

    def __add__(self, other: Score) -> Score:
        return Score(*(a + b for a, b in zip(vars(self).values(), vars(other).values())))

    def __str__(self) -> str:
        held = f"{self.held / self.peak:.2f}" if self.peak else "-"
        return f"{self.jobs:7}{self.runs:7}{self.lost:6}{self.retried / self.runs:9.2%}{held:>13}"


class Replay:
    """One name after another, each under a user of its own."""

    def __init__(self, controller: subprocess.Popen[str]) -> None:
        assert controller.stdin
        assert controller.stdout
        self._to, self._from = controller.stdin, controller.stdout
        self._ids = itertools.count(1)
        self.scores: dict[str, Score] = defaultdict(Score)

    def name(self, uid: int, batches: list[Batch]) -> None:
        now = 1_800_000_000
        for batch in batches:
            ended = [run for job in batch for run in self._runs(job, self._submit(uid, job, now))]
            for part, row in sorted(ended, key=lambda run: run[1].end or 0):
                if word := word_for(part, row):
                    print(word, file=self._to)
                now = (row.end or 0) + 60

    def _submit(self, uid: int, job: Job, now: int) -> Part:
        print(uid, job.limit_minutes, file=self._to, flush=True)
        asked = read_submitted(self._from.readline().strip(), "")
        assert asked
        run = Run(job_id := next(self._ids), str(job_id), now + 1, 0, ("n1",), now)
        sizes = (asked.req_mib, asked.limit_mib, None, None, None)
        return Part(run, "n1", asked.request, Level.HARD, 1, *sizes, End.OK, uid=uid, refusals=0)

    def _runs(self, job: Job, part: Part) -> Iterator[tuple[Part, JobRow]]:
        score = self.scores[job.kind]
        score.jobs += 1
        while not _fits(job, size := part.req_mib):
            larger = min(2 * size, part.request.most_mib)
            can_grow = part.run.restart_count < part.request.retries and larger > size
            score.runs += 1
            score.held += size * job.refused_after_s
            score.retried += can_grow
            # A program asks for memory in blocks, so it is refused somewhat short of its limit.
            refused = replace(part, peak_mib=size * 9 // 10, oom=True, refusals=1, after_refusal_s=1)
            if not can_grow:
                score.lost += _fits(job, GPU_MIB)
                yield _ended(refused, "FAILED", job.refused_after_s)
                return
            yield _ended(replace(refused, retry_mib=larger), "REQUEUED", job.refused_after_s)
            end = part.run.start_time + job.refused_after_s
            run = replace(
                part.run, start_time=end + 120, submit_time=end, restart_count=part.run.restart_count + 1
            )
            part = replace(part, run=run, req_mib=larger, limit_mib=larger)
        score.runs += 1
        score.held += size * job.seconds
        score.peak += _true_peak(job, size) * job.seconds
        part = replace(part, peak_mib=_use(job, size))
        if job.fills == 1:
            part = replace(part, oom=True, refusals=3, after_refusal_s=job.seconds // 2)
        yield _ended(part, "COMPLETED", job.seconds)


def _use(job: Job, mib: int) -> int:
    return int(mib * job.fills) if job.fills else job.need_mib


def _fits(job: Job, mib: int) -> bool:
    return job.need_mib <= mib * (job.fills or 1)


def _true_peak(job: Job, mib: int) -> int:
    return max(job.need_mib, _use(job, min(mib, HALF_MIB)))


def _ended(part: Part, state: str, seconds: int) -> tuple[Part, JobRow]:
    run = part.run
    times = (run.submit_time, run.start_time, run.start_time + seconds)
    return part, JobRow(run.job_id, run.address, str(part.uid), state, *times, 1, {})


@contextmanager
def _controller(rule: tuple[int, ...]) -> Iterator[subprocess.Popen[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        site = shutil.copytree(resources.shipped("etc/lua"), Path(scratch, "lua"))
        node = SlurmNode("n1", (SlurmGpu(0, "h100", "h100", GPU_MIB // 256, Mode.TIMESLICE),), 615)
        inventory = Inventory((node,), False, (22, 5), state_save_location=scratch)
        Path(scratch, history_directory.NAME).mkdir()
        (site / "settings.lua").write_text(lua_settings.render(Config(), inventory))
        if rule:
            text = "RULE = {{recent = {}, margin_pct = {}, doubt_pct = {}}}".format(*rule)
            sizing = site / "history/sizing.lua"
            sizing.write_text(re.sub("RULE = {.*}", text, sizing.read_text()))
        (script := Path(scratch, "controller.lua")).write_text(CONTROLLER)
        command = ["lua5.1", str(script), str(site)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            yield process


def replay(workload: str, rule: tuple[int, ...] = ()) -> dict[str, Score]:
    with _controller(rule) as controller:
        replayed = Replay(controller)
        for uid, batches in enumerate(names(workload), 1000):
            replayed.name(uid, batches)
    return replayed.scores


def half_a_gpu(workload: str) -> Score:
    score = Score()
    for job in (job for batches in names(workload) for batch in batches for job in batch):
        if _fits(job, HALF_MIB):
            score += Score(1, 1, 0, 0, HALF_MIB * job.seconds, _true_peak(job, HALF_MIB) * job.seconds)
        else:
            score += Score(1, 1, 0, _fits(job, GPU_MIB), HALF_MIB * job.refused_after_s)
    return score


def choose() -> None:
    """The best rule loses no job and holds the least memory. Of those that tie, it retries least."""

    def rank(score: Score) -> tuple[int, bool, float, int]:
        is_restless = score.retried >= MOST_RETRIED * score.runs
        return score.lost, is_restless, round(score.held / score.peak, 2), score.retried

    # Fewer than four rounds would forget a name that takes turns among a few sizes.
    rules = itertools.product((4, 8, 16), (0, 4, 8), (40,))
    scores = {rule: sum(replay("wandering", rule).values(), Score()) for rule in rules}
    for rule, score in sorted(scores.items(), key=lambda item: rank(item[1])):
        print(f"recent, margin, doubt = {rule!s:14}{score}")


def main() -> None:
    for workload in ("wandering", "growing"):
        scores = replay(workload)
        print(f"{workload:24}{'Jobs':>7}{'Runs':>7}{'Lost':>6}{'Retried':>9}{'Held / peak':>13}")
        rows = {
            "half a GPU": half_a_gpu(workload),
            "auto": sum(scores.values(), Score()),
            **{f"  {kind}": scores[kind] for kind in KINDS},
            "  all but fillers": sum((scores[kind] for kind in KINDS if kind != "filler"), Score()),
        }
        for title, score in rows.items():
            print(f"  {title:22}{score}")
    print(f"The targets: no job lost, under {MOST_RETRIED:.0%} retried, at most {MOST_HELD} times the peak.")


if __name__ == "__main__":
    choose() if "--choose" in sys.argv else main()
