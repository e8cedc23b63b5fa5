"""What job_submit.lua costs slurmctld for each submission, with 5,000 nodes configured and with 4.

The target is 0.1 ms at 5,000 nodes. Times are CPU time in a Lua interpreter, where the job is a table that
forwards each field through a metatable, as Slurm's does, and the site has a rule of its own. The plugin
caches where each class of request can run, so the first of a class after slurmctld starts has its own column.
"""

from __future__ import annotations

import random
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from slurm_fraction.core import commands, resources
from slurm_fraction.core.config import Config
from slurm_fraction.core.request import Mode
from slurm_fraction.site.hooks import history_directory, lua_settings
from slurm_fraction.site.inventory.cluster_gpus import Inventory, SlurmGpu, SlurmNode

TARGET_MS = 0.1
NODES, FEW_NODES, RACK = 5000, 4, 20
SHARDS = {"h100": 310, "h200": 547, "a100": 155, "l40s": 186}
REQUESTS = (
    "",
    "gres/gpu:h100:2",
    "gres/gpu_mem:20G",
    "gres/gpu_mem:auto",
    "gres/gpu_mem:20G,gres/mode:sm,gres/gpu_sm:25",
    "gres/gpu:h100:1,gres/gpu_frac:25,gres/gpu_frac_limit:80",
    "gres/gpu_mem:20G -w gpu0002",
)

# Sizes vary from one submission to the next, and the best of five rounds leaves out a busy machine's noise.
TIMER = """
local directory, gres, nodes = ...
slurm = {SUCCESS = 0, log_user = function() end, log_error = error, GRES_ONE_TASK_PER_SHARING = 2 ^ 38}
local plugin = dofile(directory .. "/job_submit.lua")(directory, {submit = function() return 0 end})
local partitions = {all = {flag_default = 1, max_share = 1}}
partitions.all.nodes = string.format("gpu[0000-%04d]", dofile(directory .. "/settings.lua").node_count - 1)
local lists, fields = {}, nil
for index = 1, 2000 do
    lists[index] = gres ~= "" and gres:gsub("20G", (4096 + index * 17) .. "M") or nil
end
local job = setmetatable({}, {
    __index = function(_, name) return fields[name] end,
    __newindex = function(_, name, value) fields[name] = value end,
})
local function submit(list)
    fields = {tres_per_node = list, req_nodes = nodes, bitflags = 0, user_id = 1000, name = "sweep-1"}
    fields.time_limit, fields.script, fields.environment = 60, "#!/bin/sh\\ntrain\\n", {}
    assert(plugin.submit(job, partitions, 1000) == 0)
end
local history_key = dofile(directory .. "/history/history_key.lua")
-- The history is full, and the job's name is the last in it.
for run = 1, gres:find("auto") and 1600 or 0 do
    local key = history_key({name = "sweep-" .. math.ceil(run / 16)})
    local word = ("sf1_ended_1000_%s_%d_%d:9000:done:12288:3600:%d"):format(key, 2e9 + run, run, 2e9 + run)
    plugin.submit({comment = word}, partitions, 0)
end
submit(nil)
collectgarbage()
local first = os.clock()
submit(lists[1])
first = os.clock() - first
local best = math.huge
for _ = 1, 5 do
    local start = os.clock()
    for index = 1, 2000 do
        submit(lists[index])
    end
    best = math.min(best, (os.clock() - start) / 2000)
end
print(best * 1000, first * 1000)
"""

# A tenth of the queue runs, and backfill has looked at 500 of the rest. As in Slurm, a field costs a call.
QUEUE_TIMER = """
local directory, count = ...
local NO_VAL, now = 0xfffffffe, os.time()
slurm = {SUCCESS = 0, log_user = function() end, log_error = error, jobs = {}}
local plugin = dofile(directory .. "/job_submit.lua")(directory)
local partitions = {all = {flag_default = 1, max_share = 1, default_time = NO_VAL, max_time = NO_VAL + 1}}
partitions.all.nodes = "gpu[0000-4999]"
local function submit(minutes)
    local job = {tres_per_node = "gres/gpu_mem:20G", bitflags = 0, time_limit = minutes}
    assert(plugin.submit(job, partitions, 1000) == 0)
end
submit(60)
slurm.jobs = {}
for id = 1, tonumber(count) do
    local runs = id % 10 == 0
    local fields = {
        job_state = runs and 1 or 0, start_time = runs and now or id <= 500 and 2 * now or 0, priority = 1,
        submit_time = now, array_job_id = 0, min_nodes = 1, partition = "all", time_limit = NO_VAL + 1,
        nodes = string.format("gpu%04d", id % 5000),
        tres_per_node = runs and "gres/shard:" .. 4 + id % 77 or "gres/gpu:1",
        tres_per_socket = runs and "sf1/mode/timeslice;gpus/1;req_mib/2048;limit_mib/2048:0" or nil,
    }
    slurm.jobs[tostring(id)] = setmetatable({}, {__index = function(_, name) return fields[name] end})
end
collectgarbage()
local start = os.clock()
submit(NO_VAL)
print((os.clock() - start) * 1000)
"""


def make_node(number: int, model: str, driver: int, sm_gpus: int) -> SlurmNode:
    sm, turns = (f"{model}_sm", SHARDS[model], Mode.SM), (model, SHARDS[model], Mode.TIMESLICE)
    gpus = tuple(SlurmGpu(index, model, *(sm if index < sm_gpus else turns)) for index in range(8))
    return SlurmNode(f"gpu{number:04}", gpus, driver)


def cluster(count: int) -> Inventory:
    """Each rack after the first draws one of 4 models, 3 drivers and 3 layouts of the pools."""
    chance, nodes = random.Random(0), []
    kind = ("h100", 615, 2)
    for number in range(count):
        if number and number % RACK == 0:
            kind = (chance.choice(list(SHARDS)), chance.choice((580, 615, 620)), chance.choice((0, 2, 8)))
        nodes.append(make_node(number, *kind))
    return Inventory(tuple(nodes), multiple_sharing=False, slurm_release=(24, 11))


def install(directory: Path, count: int) -> Path:
    shutil.copytree(resources.shipped("etc/lua"), directory)
    inventory = replace(cluster(count), state_save_location=str(directory), backfill_minutes=1440)
    (directory / history_directory.NAME).mkdir()
    (directory / "settings.lua").write_text(lua_settings.render(Config(), inventory))
    return directory


def measure(lua: str, site: Path, gres: str) -> list[float]:
    """Milliseconds for a submission, and for the first of its class."""
    argv = [lua, "-", str(site), *gres.split(" -w ")]
    return [float(word) for word in commands.run(argv, stdin=TIMER, timeout=600).stdout.split()]


def main() -> None:
    worst = 0.0
    with tempfile.TemporaryDirectory() as scratch:
        sites = [install(Path(scratch, str(count)), count) for count in (FEW_NODES, NODES)]
        print(f"{'Lua':5}{'--gres':44}{FEW_NODES:6} nodes{NODES:6} nodes{'ratio':>7}{'first':>11}")
        for lua in filter(shutil.which, ("lua5.1", "lua5.4")):
            for gres in REQUESTS:
                (few, _), (many, first) = (measure(lua, site, gres) for site in sites)
                name = gres.replace("gres/", "") or "(none)"
                print(f"{lua[3:]:5}{name:44}{few:9.3f} ms{many:9.3f} ms{many / few:7.1f}{first:8.2f} ms")
                worst = max(worst, many)
            for jobs in (1000, 100_000):
                argv = [lua, "-", str(sites[1]), str(jobs)]
                took = float(commands.run(argv, stdin=QUEUE_TIMER, timeout=600).stdout)
                print(f"{lua[3:]:5}Reading a queue of {jobs:,} for a job with no time limit: {took:.1f} ms")
    if not worst:
        sys.exit("this needs lua5.1 or lua5.4")
    print(f"Slowest: {worst:.3f} ms; the target is {TARGET_MS} ms.")


if __name__ == "__main__":
    main()
