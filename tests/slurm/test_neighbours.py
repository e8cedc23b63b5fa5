"""A job that takes more than its share cannot go on hurting its neighbours."""

import sys

from support.node import Console, attempt, gpus, hold
from support.why import why

from slurm_fraction.core.processes import Process

#: Sixty CUDA contexts for the price of one interpreter.
CROWD = """
import ctypes, os, time
cuda = ctypes.CDLL("libcuda.so.1")
for _ in range(60):
    if not os.fork():
        cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
        break
time.sleep(600)
"""


def test_a_second_offence_ends_the_job_and_only_a_neighbour_that_lacked_room_is_told(watched_cluster):
    c = watched_cluster
    large = Console(c, "--gres=gpu_mem:66G", "-w", "n1", user=c.bob)
    small = Console(c, "--gres=gpu_mem:1G", "-w", "n1", user=c.bob)
    loop = f"while :; do {hold('9G')}; done &"
    greedy = c.sbatch("--gres=gpu_mem:10G", "-w", "n1", script=f"{loop} {loop} {loop} wait")

    assert c.wait_ended(greedy) == "CANCELLED"
    assert "The next time, the job is cancelled" in c.output(greedy)
    assert "this is the second time: it held" in c.output(greedy)
    assert c.wait_output(large.job, "took more than its share").count("took more") == 1
    assert large.run(attempt("64G")) == "64G=0"
    assert "took more" not in c.output(small.job)
    large.finish()
    small.finish()
    records = [c.record(job) for job in (greedy, large.job, small.job)]
    assert [(record["end"], record.get("starved")) for record in records] == [
        ("over_limit", None),
        ("ok", "1"),
        ("ok", None),
    ]
    assert "A neighbour took more" in c.out("slurm-fraction", "report", "-j", large.job, user=c.bob)
    assert why(c, large.job, user=c.bob)["cause"] == "starved"


def test_a_job_may_fill_an_mps_server_until_a_neighbour_needs_room(hard_cluster):
    c = hard_cluster

    def clients():
        return [pid for gpu in gpus(c) for server in gpu["servers"] for pid in server["clients"]]

    crowd = Console(c, "--gres=gpu_mem:32G,mode:sm", "-w", "n1")
    crowd.run(f"{sys._base_executable} {c.write('crowd.py', CROWD)} &")
    c.wait_for(lambda: len(clients()) == 60)
    before = sorted(map(Process.find, clients()), key=lambda process: (process.started, process.pid))

    script = f"for _ in 1 2; do {hold('1G', 1)} & done; wait"
    said = c.out("srun", "--gres=gpu_mem:10G,mode:sm", "-w", "n1", "bash", "-c", script, user=c.bob)
    assert said.count("holding") == 2
    # 10G of 77.5G is worth 7 of the 60.
    assert [process.alive() for process in before] == [True] * 53 + [False] * 7
    c.wait_output(crowd.job, "its share is 24")
    assert c.state(crowd.job) == "RUNNING"
