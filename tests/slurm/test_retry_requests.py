"""What real Slurm makes of a request for retries, and of the update that enlarges a requeued job."""

from __future__ import annotations

import pytest
from support.cluster import wait_for

from slurm_fraction.core.request import read_submitted


def request_of(cluster, job):
    return read_submitted(cluster.squeue(job, "tres-per-socket"), "").request


@pytest.mark.every_release
def test_a_requeued_task_grows_by_itself(watched_cluster):
    c = watched_cluster
    array = c.sbatch("--gres=gpu_mem:4G,gpu_retry:3", "--array=0-1", "--comment=mine", script="sleep 600")
    task, other = f"{array}_0", f"{array}_1"
    wait_for(lambda: c.squeue(task, "state") == c.squeue(other, "state") == "RUNNING")
    assert c.squeue(task, "comment") == "mine"
    assert "SLURM_FRACTION_ON_EXIT" in c.run("scontrol", "write", "batch_script", str(array), "-").stdout
    c.run("scontrol", "requeue", task)
    for _ in range(2):
        c.run("scontrol", "update", f"JobId={task}", "Gres=gpu_mem:8192M,gpu_retry:2", "ExcNodeList=")
        grown = request_of(c, task)
        assert (grown.retries, grown.most_mib, grown.was_mib) == (2, 79360, 4096)
        assert "shard:32" in c.squeue(task, "tres-per-node") + c.squeue(task, "tres-per-task")
    wait_for(lambda: c.squeue(task, "state") == "PENDING")
    for command in (("why", task), ("status", "-j", task)):
        said = " ".join(c.run("slurm-fraction", *command).stdout.split())
        assert "ran out of GPU memory in 4G, so it is retried with 8G" in said
    assert (request_of(c, other).retries, request_of(c, other).was_mib) == (3, None)


@pytest.mark.every_release
def test_the_reason_for_a_refused_update_reaches_the_user(watched_cluster):
    c = watched_cluster
    running, held = c.sbatch("--gres=gpu_mem:4G", script="sleep 600"), c.sbatch("--hold", "--gres=gpu_mem:4G")
    wait_for(lambda: c.squeue(running, "state") == "RUNNING")

    def why(job, **how):
        return " ".join(c.run("slurm-fraction", "why", str(job), **how).stdout.split())

    for job, gres, words in (
        (running, "gpu_mem:8G", "while it waits"),
        (held, "gpu_mem:100G", "offers 77.5G"),
        (held, "gpu_mem:8", "needs a unit"),
    ):
        done = c.run("scontrol", "update", f"JobId={job}", f"Gres={gres}", check=False)
        assert done.returncode
        assert words in (why(job) if c.release < (23, 2) else done.stderr)
    assert "refused" not in why(held, user=c.admin)
    c.run("scontrol", "update", f"JobId={held}", "Gres=gpu_mem:8G")
    assert "refused" not in why(held)
    for command in (("sbatch", "--wrap=true"), ("srun", "true"), ("salloc", "true")):
        done = c.run(command[0], "--gres=gpu_mem:4G,gpu_idle:4", command[1], check=False)
        assert "gpu_idle:4: this cluster grants no extra idle time" in done.stderr
