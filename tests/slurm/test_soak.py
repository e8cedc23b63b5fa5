"""Seeded random jobs, while jobs and daemons are disturbed. Each job says what it really got."""

import os
import random
import re
import signal
import time
from collections import Counter

import pytest
from support.cluster import PATIENCE
from support.many_jobs import hurry_requeued, story, unfinished
from support.node import edit_settings, gpus, mps_processes, wait_until_clean

from slurm_fraction.core.record import UNSEEN_MIB, record_in

#: Holds MIB for SECONDS, and halfway SPIKE more for 20 ms. Then it asks for MORE. It starts ten times as
#: quickly as `probe`.
CLIENT = """#!/usr/bin/python3 -IS
import ctypes as c, os, sys, time
mib, seconds, spike, more = map(float, sys.argv[1:])
cuda, context, run = c.CDLL("libcuda.so.1"), c.c_void_p(), os.environ.get("SLURM_RESTART_COUNT", 0)
block = c.c_uint64()
take = lambda mib: cuda.cuMemAlloc_v2(c.byref(block), c.c_size_t(int(mib) << 20))
say = lambda word: os.write(1, f"{run}:{word}\\n".encode())
say(f"pid{os.getpid()}")
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0), cuda.cuCtxSetCurrent(context)
say("denied" if take(mib) else "held")
time.sleep(seconds / 2)
if spike and not take(spike):
    time.sleep(0.02), cuda.cuMemFree_v2(block), say("spiked")
time.sleep(seconds / 2)
say("limited" if take(more) else "unlimited")
"""
WHOLE_MIB = 81408
TROUBLES = ["kill agent"] * 2 + ["stall agent", "freeze slurmdbd", "kill slurmdbd", "restart slurmctld"]
TROUBLES += ["restart slurmd", "cancel", "cancel", "requeue", "requeue", "suspend"]
TROUBLES += ["reload agent", "renew agent"]


def submit(c, client, rng):
    """Return the job's id, and its kind and size."""
    kind = rng.choices(["timeslice", "sm", "whole"], [8, 8, 4])[0]
    mib = 1024 * rng.choice([2, 3, 5, 10, 20, 39, 60])
    spike, seconds = rng.choice([0, mib // 4 * 3 - 1024]), rng.choice([0, 0.3, 1, 2.5])
    gres = "gpu:1" if kind == "whole" else f"gpu_mem:{mib}M,mode:{kind}"
    options = [f"--gres={gres}", "--open-mode=append", "--requeue"]
    script = f"exec {client} {mib - 1024 - spike} {seconds} {spike} {spike + 1200}"
    job = c.sbatch(*options, script=script, user=rng.choice([c.alice, c.bob]))
    return int(job), (kind, WHOLE_MIB if kind == "whole" else mib)


def restart_slurmctld(c, pause):
    # Until its nodes have registered again, a restarted 22.05 books GPUs twice, or starts jobs with none.
    # Later releases still tell the prolog of no GPU then. Only a fraction makes up for that, by checking in.
    pending = c.out("squeue", "-h", "--states=PENDING", "--format=%i %b", user=c.admin).splitlines()
    held = ",".join(job.split()[0] for job in pending if c.release < (24, 11) or "shard" not in job)
    c.run("scontrol", "hold", held, user=c.admin, check=False)
    c.stop("slurmctld")
    time.sleep(pause)
    c.start("slurmctld")
    c.wait_for(lambda: "SlurmdStartTime=None" not in c.out("scontrol", "show", "nodes"))
    c.run("scontrol", "release", held, user=c.admin, check=False)


def cause_trouble(c, trouble, rng):
    print(time.strftime("%T"), trouble)
    (verb, _, daemon), node, pause = trouble.partition(" "), rng.choice(c.nodes), rng.uniform(0, 2)
    name = f"{daemon}-{node}" if daemon in ("agent", "slurmd") else daemon
    if name == "slurmctld":
        restart_slurmctld(c, pause)
    elif name == "mps":
        for process in mps_processes(c, node)[:1]:
            process.kill()
    elif verb in ("reload", "renew"):
        # An agent takes up the first in place, and starts afresh for the second.
        live, built_in = {"sample_interval": rng.uniform(0.2, 1)}, {"max_gpu_sm": rng.randint(50, 99)}
        edit_settings(c, **(live if verb == "reload" else built_in))
        os.kill(c.pid(name), signal.SIGHUP)
    elif verb in ("kill", "restart"):
        # Slurm's own daemons forget jobs when they get SIGKILL, which is no fault of ours to find.
        c.stop(name, signal.SIGKILL if verb == "kill" else signal.SIGTERM)
        time.sleep(pause)
        c.start(name)
    elif verb in ("stall", "freeze"):
        c.freeze(name)
        time.sleep(2 * pause)
        c.thaw(name)
    else:
        running = c.out("squeue", "-h", "--states=RUNNING", "--format=%i", user=c.admin).split()
        chosen = ",".join(rng.sample(running, min(3, len(running))))
        action = {"cancel": ["scancel"], "requeue": ["scontrol", "requeue", "Incomplete"]}
        c.run(*action.get(verb, ["scontrol", verb]), chosen or "1", user=c.admin, check=False)
        if verb == "suspend":
            time.sleep(pause)
            c.run("scontrol", "resume", chosen or "1", user=c.admin, check=False)


def assert_we_drained_no_node(c, excused):
    """slurmd 22.05 can lose a requeued job's prolog, and drain the node without having run any script."""
    if not (drained := c.out("sinfo", "--noheader", "--states=drain,down", "--format=%N", user=c.admin)):
        return
    log = "".join(c.log(f"slurmd-{node}") for node in c.nodes)
    errors = "\n".join(re.findall(r"(?i).*error.*(?:prolog|epilog).*", log))
    lost = re.findall(r"JobId=(\d+) REQUEST_LAUNCH_PROLOG notification failed", log)[len(excused) :]
    assert c.release < (23, 2), errors
    assert lost, errors
    assert not re.search("(prolog|epilog) failed", log), errors
    assert all(f"reissued job credential for job {job}\n" in log for job in lost), errors
    excused += lost
    c.run("scontrol", "update", f"NodeName={drained}", "State=resume", user=c.admin)
    c.run("scontrol", "release", ",".join(lost), user=c.admin, check=False)


def started_without_a_gpu(c, said):
    """A restarted slurmctld 22.05 can lose count of a node's shards, and then starts jobs that get none."""
    logged = re.findall(r"gres/shard: job (\d+) node \w+ overallocated", c.log("slurmctld"))
    assert not logged or c.release < (23, 2)
    return [(job, run) for (job, run), words in said.items() if str(job) in logged and "denied" in words]


def assert_no_gpu_ran_full(c, jobs):
    for gpu in gpus(c):
        for event in (each for each in gpu["events"] if each["job"] and each.get("cause") == "device_full"):
            at = event["time"]
            present = [each for each in gpu["history"] if each["started"] <= at < (each["ended"] or at + 1)]
            ids = {event["job"], *(each["job"] for each in present)}
            pytest.fail(f"{event} beside {[(job, jobs.get(job)) for job in ids]}\n{story(c, *ids)}")


def records(c, jobs):
    """The final record of every run, by job and restart count. A later row may carry an earlier run's."""
    found = {}
    for first in range(0, len(jobs), 500):
        asked = f"--jobs={','.join(map(str, jobs[first : first + 500]))}"
        for row in c.out("sacct", "-anXDP", asked, "-oJobID,SystemComment", user=c.admin).splitlines():
            job, _, words = row.partition("|")
            for record in filter(None, (record_in(word.replace("-earlier", "")) for word in words.split())):
                if record.end:
                    found[int(job), record.number("restarts") or 0] = record
    return found


def true_peaks(c, said):
    """By job and run, the most that the driver saw its process hold."""
    held = {
        (each["job"], f"pid{each['pid']}"): each["peak_mib"] for gpu in gpus(c) for each in gpu["history"]
    }
    return {(job, run): max(held.get((job, word), 0) for word in words) for (job, run), words in said.items()}


def is_true(record, true_mib, kind, mib):
    peak = record.peak_mib
    is_close = peak is None or true_mib <= max(peak * 1.05, peak and peak + UNSEEN_MIB)
    is_within = record.least_mib <= true_mib <= (record.number("bound_mib") or true_mib)
    shown_kind = "whole" if record.cap == "none" else record.mode
    return is_close and is_within and (shown_kind, record.req_mib) == (kind, mib)


def assert_most_peaks_are_known(jobs, said, found):
    """A shared server's one account leaves the peaks of many `sm` jobs unknown."""
    runs = Counter(jobs[job][0] for job, _ in said)
    known = Counter(jobs[job][0] for job, run in said if found[job, run].peak_mib is not None)
    bounded = Counter(jobs[job][0] for job, run in said if found[job, run].bound_mib)
    spikes = Counter(jobs[job][0] for (job, _), words in said.items() if "spiked" in words)
    print(f"runs: {dict(runs)}; with a peak: {dict(known)}; with a spike: {dict(spikes)}")
    print(f"with only a bound: {dict(bounded)}")
    assert spikes["sm"]
    assert known["whole"] > runs["whole"] / 3
    assert known["timeslice"] > runs["timeslice"] / 4
    assert sum(known.values()) > len(said) / 3


@pytest.mark.parametrize("driver", [pytest.param(580, marks=pytest.mark.slow), 615])
@pytest.mark.parametrize(
    ("count", "gpus_per_node"),
    [(60, 2), pytest.param(2500, 8, marks=[pytest.mark.slow, pytest.mark.timeout(5400)])],
)
def test_soak(make_cluster, count, gpus_per_node, driver):
    c = make_cluster(
        driver=driver, gpus=gpus_per_node, sm_gpus=gpus_per_node // 2, fraction={"observe_whole_gpus": True}
    )
    rng, client = random.Random(count + driver), c.write("client", CLIENT)
    # Only a cap outlasts the death of a job's MPS daemon.
    kinds = TROUBLES + ["kill mps"] * (driver == 615)
    jobs, troubles, caused, excused = {}, rng.sample(kinds, len(kinds)), Counter(), []
    deadline = time.monotonic() + 2 * PATIENCE + 2 * count
    while (queue := unfinished(c)) != [] or len(jobs) < count or troubles:
        assert time.monotonic() < deadline, queue
        assert_we_drained_no_node(c, excused)
        if queue is not None and len(queue) < 80:
            jobs.update(submit(c, client, rng) for _ in range(min(max(5, count // 80), count - len(jobs))))
        hurry_requeued(c, queue)
        if not troubles and len(jobs) < count:
            troubles = rng.sample(kinds, len(kinds))
        if troubles:
            caused[troubles[-1]] += 1
            cause_trouble(c, troubles.pop(), rng)
        time.sleep(rng.uniform(0.1, 0.6))

    said = {}
    for job in jobs:
        for run, word in re.findall(r"(?m)^(\d+):(\w+)$", c.output(job)):
            said.setdefault((job, int(run)), set()).add(word)
    for run in started_without_a_gpu(c, said):
        print(f"slurmctld gave no GPU to {run}")
        del said[run]
    assert sum("held" in words for words in said.values()) > count / 2
    whole = {job for job, (kind, _) in jobs.items() if kind == "whole"}
    unlimited = [
        job for (job, _), words in said.items() if job not in whole and {"held", "unlimited"} <= words
    ]
    assert not unlimited, story(c, *unlimited[:3])
    limited = [job for (job, _), words in said.items() if job in whole and {"denied", "limited"} & words]
    assert not limited, story(c, *limited[:3])
    assert_no_gpu_ran_full(c, jobs)

    def lost():
        return sorted(said.keys() - records(c, list(jobs)).keys())

    try:
        c.wait_for(lambda: not lost())
    except AssertionError:
        pytest.fail(f"no record of the runs {lost()}\n{story(c, lost()[0][0])}")
    found = records(c, list(jobs))
    true = true_peaks(c, said)
    wrong = {
        job: true[job, run] for job, run in said if not is_true(found[job, run], true[job, run], *jobs[job])
    }
    print(f"{count} jobs, {len(said)} runs; {dict(caused)}")
    wait_until_clean(c)
    assert_we_drained_no_node(c, excused)
    print(f"slurmd lost the prologs of {len(excused)} requeued jobs")
    assert not wrong, f"true peaks: {wrong}\n{story(c, *list(wrong)[:10])}"
    assert_most_peaks_are_known(jobs, said, found)
