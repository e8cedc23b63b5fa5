"""Asking slurmctld about one job, and acting on it."""

import pwd
import time

import pytest

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.request import Request
from slurm_fraction.slurm.jobs import controller
from slurm_fraction.slurm.local.steps import Steps


@pytest.fixture
def c(watched_cluster):
    return watched_cluster


@pytest.fixture
def slurm(client):
    return controller.Controller(client)


def running(c, *options):
    job = c.sbatch(*options)
    c.wait_state(job, "RUNNING")
    return job


def test_a_step_counts_only_on_its_own_node(client, c, tmp_path):
    n1, n2 = (Steps(node, tmp_path, client) for node in c.nodes)
    job = c.sbatch("--nodes=2", script="echo on $SLURMD_NODENAME; sleep 600")
    c.wait_output(job, "on n1")
    assert [node.has_step(int(job)) for node in (n1, n2)] == [True, False]
    other = c.sbatch("--nodelist=n2", script="echo ready; sleep 600")
    c.wait_output(other, "ready")
    assert not n2.has_step(int(job))


def test_unknown_job(slurm):
    assert slurm.job(9_999_999) is None


def test_allocations(slurm, c):
    started = time.time()
    whole = slurm.job(int(running(c, "--gres=gpu:1", "--nodelist=n1")))
    fraction = slurm.job(int(running(c, "--gres=gpu_mem:20G", "--nodes=2", "--job-name=train")))
    plain = slurm.job(int(running(c)))
    assert (whole.whole_gpus, whole.shards) == ({"n1": (0,)}, {})
    assert (fraction.whole_gpus, fraction.shards) == ({}, {"n1": {1: 80}, "n2": {0: 80}})
    assert (plain.whole_gpus, plain.shards, plain.request) == ({}, {}, Request())
    assert fraction.request.history_key
    for job in (whole, fraction, plain):
        assert (job.address, job.uid, job.restart_count) == (str(job.id), pwd.getpwnam(c.alice).pw_uid, 0)
        assert job.holds_resources
        assert started - 1 <= job.submit_time <= job.start_time <= time.time()


def test_odd_text_in_admin_comment_leaves_a_job_without_shards_readable(slurm, c):
    for options in (["--gres=gpu:1"], []):
        job = running(c, *options)
        c.run("scontrol", "update", f"JobId={job}", "AdminComment=sf1:odd", user=c.admin)
        assert c.squeue(job, "admin_comment") == "sf1:odd"
        assert slurm.job(int(job)).request == Request()


def test_each_array_task_and_component_has_its_own_address(slurm, c):
    array, het = (
        running(c, "--array=0-1"),
        c.sbatch(script="#SBATCH -n1\n#SBATCH hetjob\n#SBATCH -n1\nsleep 600"),
    )
    for address in (f"{array}_0", f"{array}_1"):
        assert slurm.job(int(c.squeue(address, "JobID"))).address == address
    assert [slurm.job(int(het) + offset).address for offset in (0, 1)] == [f"{het}+0", f"{het}+1"]


def test_pending_job_holds_nothing(slurm, c):
    job = slurm.job(int(c.sbatch("--hold", "--gres=gpu_mem:20G")))
    assert (job.state, job.holds_resources, job.shards, job.start_time) == ("PENDING", False, {}, 0)


def test_notify_requeue_and_cancel(slurm, c):
    job = c.sbatch(script="echo started; sleep 600")
    c.wait_output(job, "started")
    slurm.notify(int(job), "a word from the agent")
    c.wait_output(job, "a word from the agent")
    slurm.requeue(job)
    c.wait_state(job, "PENDING")
    assert slurm.job(int(job)).restart_count == 1
    slurm.cancel(job)
    assert c.wait_ended(job) == "CANCELLED"


def test_a_job_that_has_ended_is_not_run_again(slurm, c):
    job = c.sbatch(script="true")
    c.wait_ended(job)
    slurm.requeue(job)
    found = slurm.job(int(job))
    assert (found.state, found.restart_count) == ("COMPLETED", 0)


def test_frozen_controller_costs_only_the_time_limit(slurm, c):
    job = int(running(c))
    c.freeze("slurmctld")
    with pytest.raises(FractionError, match="no answer"):
        slurm.notify(job, "lost", timeout=0.5)
    c.thaw("slurmctld")
    assert slurm.job(job).id == job
