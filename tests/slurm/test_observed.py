"""Under `observe_whole_gpus`, each whole-GPU job gets a record with its own peak, or with `na`."""

import signal

import pytest
from support.node import Console, attempt, hold, paths, skipping

#: It starts ten times as quickly as `probe`, and is gone before a sample can meet it.
BRIEF = """#!/usr/bin/python3 -IS
import ctypes as c, sys
cuda, context = c.CDLL("libcuda.so.1"), c.c_void_p()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0), cuda.cuCtxSetCurrent(context)
sys.exit(cuda.cuMemAlloc_v2(c.byref(c.c_uint64()), c.c_size_t(int(sys.argv[1]) << 30)))
"""


@pytest.fixture(scope="module")
def c(make_module_cluster):
    cluster = make_module_cluster(nodes=1, gpus=1, fraction={"observe_whole_gpus": True})
    cluster.write("brief", BRIEF)
    return cluster


def peaks(c, *jobs):
    return [(record["peak_mib"], record.get("seen_mib")) for record in map(c.record, jobs)]


@pytest.mark.parametrize("count", [5, pytest.param(60, marks=pytest.mark.slow)])
def test_short_jobs_each_get_their_own_peak(c, count):
    jobs = [c.sbatch("--gres=gpu:1", script=f"./brief {gib}") for gib in range(1, count + 1)]
    assert peaks(c, *jobs) == [(str(gib * 1024 + 448), None) for gib in range(1, count + 1)]


def test_a_job_that_ends_while_the_agent_is_frozen_does_not_get_the_next_ones_peak(c):
    first = Console(c, "--gres=gpu:1")
    c.freeze("agent-n1")
    first.run("./brief 2")
    first.finish()
    second = c.sbatch("--gres=gpu:1", script="./brief 60")
    assert c.wait_ended(second) == "COMPLETED"
    c.thaw("agent-n1")
    assert peaks(c, first.job, second) == [("2496", None), ("na", None)]


def test_nor_after_a_missed_epilog(c):
    first = Console(c, "--gres=gpu:1")
    first.run(attempt("2G"))
    with skipping(c, "epilog"):
        first.finish()
        second = Console(c, "--gres=gpu:1")
    second.run("./brief 30")
    second.finish()
    assert peaks(c, first.job, second.job) == [("2496", None), ("31168", None)]


def test_jobs_that_end_or_run_while_the_agent_is_dead_get_records(c):
    first = Console(c, "--gres=gpu:1")
    first.run("./brief 2")
    c.stop("agent-n1", signal.SIGKILL)
    first.finish()
    second = c.sbatch("--gres=gpu:1", script="./brief 60")
    assert c.wait_ended(second) == "COMPLETED"
    third = Console(c, "--gres=gpu:1")
    c.start("agent-n1")
    third.run("./brief 5")
    records = [c.record(first.job), c.record(second), third.record()]
    assert [(r["cap"], r["peak_mib"], r["end"]) for r in records] == [("none", "na", "ok")] * 3
    assert records[0].get("seen_mib") in (None, "2496")
    assert "seen_mib" not in records[1]
    assert c.output(second) == ""


@pytest.mark.slow
def test_a_job_keeps_its_peak_across_a_restart_of_the_agent_and_has_no_limit(c):
    job = Console(c, "--gres=gpu:1")
    c.stop("agent-n1")
    job.run("./brief 70")
    c.start("agent-n1")
    assert job.run(f"{attempt('60G')}; env | grep -c -e ^CUDA_MPS -e ^SLURM_FRACTION_LIMIT") == "60G=0\n0"
    assert job.record()["peak_mib"] == "72128"


def test_an_agent_in_a_pid_namespace_knows_no_peak(c):
    c.driver.set_pid_namespace(True)
    try:
        c.restart("agent-n1")
        script = f"{hold('1G', 0.5)}; ./brief 15"
        jobs = [c.sbatch(f"--gres={gres}", script=script) for gres in ("gpu:1", "gpu_mem:20G")]
        assert [peak for peak, _ in peaks(c, *jobs)] == ["na", "na"]
    finally:
        c.driver.set_pid_namespace(False)


@pytest.mark.parametrize("recovers", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_job_gets_a_record_after_an_error_of_nvml(c, recovers):
    job = Console(c, "--gres=gpu:1")
    job.run("./brief 2")
    before = c.log("agent-n1").count("cannot watch")
    c.driver.set_lost("n1", 0)
    try:
        c.wait_for(lambda: c.log("agent-n1").count("cannot watch") > before)
        c.driver.set_lost("n1", 0, not recovers)
        assert job.record()["peak_mib"] == "na"
    finally:
        c.driver.set_lost("n1", 0, False)
    c.wait_for(lambda: not list((paths(c).state_dir / "observed").iterdir()))
