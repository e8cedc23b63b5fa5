"""MPICH's own mpiexec, which copies the variables of a job's first node to the ranks on every node."""

import json
import shutil

import pytest
from support.cluster import PACKED
from support.node import Console, attempt, view

from slurm_fraction.sandbox import host

MPIEXEC = f"{shutil.which('mpiexec.hydra')} -n 2 -ppn 1"
#: That is the default at a site whose `run_dir` has no %n.
COPYING = f"{MPIEXEC} -genvall"
pytestmark = pytest.mark.skipif(not shutil.which("mpiexec.hydra"), reason="needs MPICH")
own_views = pytest.mark.skipif(
    not host.can_unshare_mounts(), reason="needs root, for each node's view of run_dir"
)

RANK = f"""#!/bin/bash
exec >rank-$SLURM_JOB_ID-$PMI_RANK
{attempt("7G")}; {attempt("9G")}
echo "${{SET_BY_THE_SCRIPT-}}"
slurm-fraction probe info --json
"""


def job_on_gpus_with_different_numbers(c, mode):
    Console(c, f"--gres=gpu_mem:75G,mode:{mode}", "-w", "n1")
    job = Console(c, f"--gres=gpu_mem:8G,mode:{mode}", "-N2")
    assert len(set(job.run("srun printenv SLURM_STEP_GPUS").split())) == 2
    return job


def assert_each_rank_has_its_nodes_fraction(c, mode, launcher):
    c.write("rank", RANK)
    job = job_on_gpus_with_different_numbers(c, mode)
    told = job.run("srun sh -c 'echo $SLURM_PROCID $SLURM_FRACTION_GPU_UUIDS' | sort").split()[1::2]
    job.run(f"SET_BY_THE_SCRIPT=yes {launcher} ./rank")
    for rank, uuid in enumerate(told):
        *lines, info = (c.work / f"rank-{job.job}-{rank}").read_text().split("\n", 3)
        assert lines == ["7G=0", "9G=3", "yes"]
        # 8G are 11% of a GPU that has 132 SMs.
        devices = [(device["uuid"], device["sm_count"]) for device in json.loads(info)["devices"]]
        assert devices == [(uuid, 14 if mode == "sm" else 132)]

    def refusals(node):
        return [each["refusals"] for each in view(c, node)["fractions"] if each["job_id"] == int(job.job)]

    c.wait_for(lambda: refusals("n1") == refusals("n2") == [1], "each node to count its rank's refusal")
    # The record has the count of the node with the most.
    job.run(f"{launcher} sh -c '[ $PMI_RANK = 0 ] || {attempt('9G')}'")
    assert job.record()["refusals"] == "2"


@own_views
@pytest.mark.parametrize("driver", [580, 615])
def test_the_first_nodes_variables_hold_on_the_second_in_sm(make_cluster, driver):
    c = make_cluster(driver=driver, sm_gpus=2, fraction=PACKED)
    assert_each_rank_has_its_nodes_fraction(c, "sm", COPYING)


@own_views
@pytest.mark.every_release
def test_the_first_nodes_variables_hold_on_the_second_in_timeslice(watched_cluster):
    assert_each_rank_has_its_nodes_fraction(watched_cluster, "timeslice", COPYING)


@pytest.mark.every_release
def test_without_device_constraints_mpiexec_leaves_each_node_its_own_variables(watched_cluster):
    """The first node's GPU then has no name but its UUID."""
    watched_cluster.driver.set_constrain_devices(False)
    try:
        assert_each_rank_has_its_nodes_fraction(watched_cluster, "timeslice", MPIEXEC)
    finally:
        watched_cluster.driver.set_constrain_devices(True)
