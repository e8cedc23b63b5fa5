"""The agent's CPU and memory while jobs run: 64 on 8 GPUs, and then ten times as many.

    PYTHONPATH=tests python benchmarks/agent_cost.py [--jobs 64] [--factor 10] [--seconds 60] [--driver 615]

The jobs are real Slurm jobs, each with one process that holds memory on a simulated GPU. CPU time is the
agent's and that of the commands it runs. The simulator's daemon is shown apart; the cost of talking to it
stays in the agent's figure, where the real driver's would be. Exits 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import time

from support.cluster import start_cluster
from support.node import resident_mb

from slurm_fraction.core.proc_files import read_proc

# `probe hold` would do, but hundreds of them take gigabytes.
HOLDER = """\
import ctypes, signal
cuda, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    or cuda.cuCtxSetCurrent(context) or cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(256 << 20)))
signal.pause()
"""


def cpu_seconds(pid):
    own_and_children = read_proc(pid, "stat").rpartition(")")[2].split()[11:15]
    return sum(map(int, own_and_children)) / os.sysconf("SC_CLK_TCK")


def measure(cluster, jobs, seconds):
    """Return the agent's percent of a core and its MB, and the simulator's percent of a core."""

    def holders():
        return sum(len(gpu["processes"]) for gpu in cluster.driver.state()["nodes"]["n1"]["gpus"])

    hold = f"exec {cluster.sandbox.python} -IS {cluster.write('hold.py', HOLDER)}"
    for done in range(0, jobs, 32):
        count = min(32, jobs - done)
        cluster.sbatch("--gres=gpu_mem:2G", f"--array=1-{count}", "--mem=100M", script=hold)
        cluster.wait_for(lambda: holders() == done + count, "the jobs to hold memory", 600)  # noqa: B023
    time.sleep(5)
    agent, simulator = cluster.pid("agent-n1"), cluster.pid("driver")
    before = cpu_seconds(agent), cpu_seconds(simulator)
    time.sleep(seconds)
    agent_pct, simulator_pct = (
        100 * (cpu_seconds(p) - b) / seconds for p, b in zip((agent, simulator), before)
    )
    megabytes = resident_mb(agent)
    assert (holders(), cluster.pid("agent-n1")) == (jobs, agent), "a job or the agent ended meanwhile"
    return agent_pct, megabytes, simulator_pct


def run(jobs, seconds, driver):
    def more_cpus(sandbox):
        sandbox.slurm_conf.write_text(sandbox.slurm_conf.read_text().replace("CPUs=128", f"CPUs={jobs}"))

    # Slurm fills one GPU after another, so each is made just large enough for an eighth of the jobs.
    usable_mib = -(-jobs // 8) * 2048
    model = {"models": {"h100": {"reserve": f"{usable_mib // 16}M"}}}
    settings = {"nodes": 1, "gpus": 8, "gpu_memory_mib": usable_mib * 17 // 16, "driver": driver}
    sandbox = start_cluster(**settings, fraction=model, edit=more_cpus)
    with open(os.devnull, "w") as quiet, contextlib.redirect_stdout(quiet), sandbox as cluster:
        cpu, megabytes, simulator = measure(cluster, jobs, seconds)
    print(f"{jobs:4} jobs on 8 GPUs: {cpu:.2f}% of a core, {megabytes:.0f} MB; simulator {simulator:.2f}%")
    return cpu, megabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=64)
    parser.add_argument("--factor", type=int, default=10, help="1 skips the second run")
    parser.add_argument("--seconds", type=float, default=60, help="a minute covers each periodic chore")
    parser.add_argument("--driver", type=int, default=615)
    args = parser.parse_args()

    cpu, megabytes = run(args.jobs, args.seconds, args.driver)
    verdicts = {"at most 1% of a core": cpu <= 1, "at most 60 MB": megabytes <= 60}
    if args.factor > 1:
        more_cpu, more_megabytes = run(args.jobs * args.factor, args.seconds, args.driver)
        growth = f"CPU {more_cpu / cpu:.1f} and memory {more_megabytes / megabytes:.1f} times"
        linear = more_cpu <= args.factor * cpu and more_megabytes <= args.factor * megabytes
        verdicts[f"linear at {args.factor} times the jobs ({growth})"] = linear
    for target, met in verdicts.items():
        print(f"{target}: {'met' if met else 'MISSED'}")
    return int(not all(verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
