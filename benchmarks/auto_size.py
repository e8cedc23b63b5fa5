"""How well `gpu_mem:auto` sizes recurring jobs whose peaks drift, against asking for half a GPU.

The workloads are made up. `--choose` ranks rules on the first, and the result is reported on the second,
which varies in other ways. The runs pass through job_submit.lua itself, one after another, first runs
included. A run fails if its peak is above its size. It is not repeated, and what it held counts.
"""

from __future__ import annotations

import itertools
import math
import random
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from slurm_fraction.core import commands, resources
from slurm_fraction.core.config import Config
from slurm_fraction.core.request import Mode
from slurm_fraction.site import history_directory, lua_settings
from slurm_fraction.site.inventory import Gpu, Inventory, Node

MOST_FAILED, MOST_HELD = 0.02, 1.35
GPU_MIB, NAMES = 79360, 300

#: Reads one job name's peaks from each line, and prints the sizes that they got.
REPLAY = """
local directory, runs, margin, doubt = ...
slurm = {SUCCESS = 0, log_user = function() end, log_error = error}
if runs then
    local path = directory .. "/sizing.lua"
    local text = io.open(path):read("*a")
    local rule = ("RULE = {runs = %s, margin = %s, doubt = %s}"):format(runs, margin, doubt)
    local file = io.open(path, "w")
    file:write((text:gsub("RULE = %b{}", rule)))
    file:close()
end
local plugin = dofile(directory .. "/job_submit.lua")(directory)
local partitions, id = {all = {flag_default = 1, max_share = 1, nodes = "n1"}}, 0
for line in io.lines(directory .. "/peaks") do
    local user = id + 1
    for peak in line:gmatch("%d+") do
        id = id + 1
        local job = {tres_per_node = "gres:gpu_mem:auto", bitflags = 0, user_id = user}
        assert(plugin.submit(job, partitions, user) == 0)
        local size = job.tres_per_socket:match("req_mib/(%d+)")
        local fits = tonumber(peak) <= tonumber(size)
        local told = ("sf1_ended_%d_%d_%s_"):format(user, id, fits and "done_" .. peak or "oom_" .. size)
        plugin.submit({comment = told}, partitions, 0)
        print(size)
    end
end
"""


def wandering(chance: random.Random) -> Iterator[float]:
    """A random walk with noise, as when a model is tuned."""
    level = math.exp(chance.uniform(math.log(2000), math.log(30000)))
    step, noise = chance.uniform(0, 0.03), chance.uniform(0, 0.05)
    for _ in range(chance.randint(10, 150)):
        level *= chance.lognormvariate(0, step)
        yield level * chance.lognormvariate(0, noise)


def growing(chance: random.Random) -> Iterator[float]:
    """A trend, as when data grows, with a new batch size now and then, and a rare large input."""
    level, trend = chance.triangular(1500, 32000, 6000), chance.uniform(-0.003, 0.008)
    for _ in range(10 + int(chance.expovariate(1 / 60))):
        level *= (1 + trend) * (chance.choice((0.7, 1.4)) if chance.random() < 0.01 else 1)
        yield level * chance.uniform(0.96, 1.04) * (1.25 if chance.random() < 0.005 else 1)


def replay(workload: str, *rule: object) -> tuple[list[int], list[int]]:
    """Each run's peak and size."""
    chance, model = random.Random(0), {"wandering": wandering, "growing": growing}[workload]
    names = [[min(round(peak), GPU_MIB) for peak in model(chance)] for _ in range(NAMES)]
    with tempfile.TemporaryDirectory() as scratch:
        site = shutil.copytree(resources.shipped("etc/lua"), Path(scratch, "lua"))
        node = Node("n1", (Gpu(0, "h100", "h100", GPU_MIB // 256, Mode.TIMESLICE),), 615)
        inventory = Inventory((node,), False, (22, 5), state_save_location=scratch)
        Path(scratch, history_directory.NAME).mkdir()
        (site / "settings.lua").write_text(lua_settings.render(Config(), inventory))
        (site / "peaks").write_text("".join(" ".join(map(str, peaks)) + "\n" for peaks in names))
        printed = commands.run(["lua5.1", "-", str(site), *map(str, rule)], stdin=REPLAY, timeout=600).stdout
    return list(itertools.chain(*names)), list(map(int, printed.split()))


def score(peaks: list[int], sizes: list[int]) -> tuple[float, float]:
    """The share of the runs that fail, and the memory held over the true peaks."""
    return sum(peak > size for peak, size in zip(peaks, sizes)) / len(peaks), sum(sizes) / sum(peaks)


def choose() -> None:
    """A failed run costs more than spare memory: the best rule fails least, within 1.25 times the peak."""
    rules = itertools.product([16], (0.04, 0.08, 0.12), (0.1, 0.3))
    scores = {rule: score(*replay("wandering", *rule)) for rule in rules}
    for rule, (failed, held) in sorted(scores.items(), key=lambda item: (item[1][1] > 1.25, item[1])):
        print(f"runs, margin, doubt = {rule}: {failed:.2%} fail, {held:.3f} times the peak")


def main() -> None:
    print(f"{'Workload':12}{'Size':12}{'Runs':>7}{'Failed':>9}{'Held / peak':>13}{'Saved':>8}")
    for workload in ("wandering", "growing"):
        peaks, auto = replay(workload)
        half = [GPU_MIB // 2] * len(peaks)
        for name, sizes in (("half a GPU", half), ("auto", auto)):
            (failed, held), saved = score(peaks, sizes), 1 - sum(sizes) / sum(half)
            print(f"{workload:12}{name:12}{len(peaks):7}{failed:9.2%}{held:13.2f}{saved:8.0%}")
    print(f"The targets are under {MOST_FAILED:.0%} failed, and at most {MOST_HELD} times the peak.")


if __name__ == "__main__":
    choose() if "--choose" in sys.argv else main()
