"""What real Slurm makes of a request for retries, and of the update that enlarges a requeued job."""

from __future__ import annotations

import pytest
from support.cluster import wait_for

from slurm_fraction.core.record import request_in, submitted_record


def request_of(cluster, job):
    return request_in(submitted_record(cluster.squeue(job, "tres-per-socket"), ""))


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
    assert (request_of(c, other).retries, request_of(c, other).was_mib) == (3, None)
