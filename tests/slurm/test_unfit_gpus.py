"""A fault in one GPU stays there."""

import json
import re

import pytest

from slurm_fraction.slurm.nodes.unfit_gpus import RAISED_WEIGHTS

GRES = "--gres=gpu_mem:5G"


@pytest.mark.every_release
def test_fractions_go_round_an_unfit_gpu_until_it_recovers(watched_cluster):
    c = watched_cluster

    def node():
        text = c.out("scontrol", "show", "node", "n1")
        return int(re.search(r"Weight=(\d+)", text)[1]), text.partition("Comment=")[2].partition("\n")[
            0
        ].strip()

    def excluded(job):
        return c.out("squeue", "--noheader", f"--jobs={job}", "--format=%x")

    def admin(*settings):
        c.run("scontrol", "update", *settings, user=c.admin)

    def refused(*options):
        job = c.sbatch(GRES, *options, script="echo on $SLURMD_NODENAME")
        c.wait_for(lambda: "not started on n1" in c.squeue(job, "Comment"))
        return job

    admin("NodeName=n1", "Comment=rack 4, ticket=17")
    # With n2 full, Slurm sends fractions to n1 whatever its weight.
    whole = c.sbatch("--gres=gpu:2", "-w", "n2")
    c.wait_state(whole, "RUNNING")
    c.driver.set_exclusive("n1", 0)
    try:
        free, waiting = refused("--comment=mine", "--array=3"), refused("-d", f"after:{whole}")
        pinned, cornered = refused("-w", "n1"), refused("-x", "n2")
        admin(f"JobId={waiting}", "StartTime=now+3600")
        assert list(map(excluded, (free, waiting, pinned, cornered))) == ["n1", "n1", "", "n2"]
        assert re.fullmatch(r"mine \[slurm-fraction: .*compute mode.*\]", c.squeue(free, "Comment"))
        assert (
            "compute mode"
            in json.loads(c.out("slurm-fraction", "status", "--json", "-j", pinned))["waiting"][0]["why"]
        )

        c.wait_for(lambda: node()[0] == RAISED_WEIGHTS[1])
        assert node()[1].startswith("rack 4, ticket=17 [slurm-fraction: GPU 0 is unfit: ")
        status = json.loads(c.out("slurm-fraction", "status", "--json"))
        assert [bool(gpu["unfit"]) for gpu in status["gpus"]] == [True, False, False, False]
        assert ("n1", 0) not in [(room["node"], room["index"]) for room in status["largest"]]
        assert re.search("n1 GPU 0 takes no fractions: .*compute mode", c.out("slurm-fraction", "status"))

        c.cancel(whole, pinned, cornered)
        assert c.out("srun", GRES, "printenv", "SLURMD_NODENAME") == "n2"
        if c.release < (23, 2):
            # An earlier start can drain a node of 22.05 on which the job has just run.
            shown = c.out("squeue", "-hj", free, "-OSubmitTime,StartTime", env={"SLURM_TIME_FORMAT": "%s"})
            requeued_at, may_start = map(int, shown.split())
            assert may_start - requeued_at >= 120
            c.hurry(f"{free}_3")
        c.wait_output(f"{free}_3", "on n2")
        assert c.squeue(free, "RestartCnt") == "1"
        # What was published must be undone by an agent that never saw the fault.
        c.stop("agent-n1")
    finally:
        c.driver.set_exclusive("n1", 0, False)
    c.start("agent-n1")
    c.wait_for(lambda: node() == (1, "rack 4, ticket=17"))
    c.wait_for(lambda: excluded(waiting) == "")
    admin("NodeName=n1", "Comment=")
