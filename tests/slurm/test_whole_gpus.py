"""Whole-GPU jobs and fractions stay apart, in whatever order their prologs run.

Slurm before 23.11.5 takes a GPU for free once one of its fractions has ended.
"""

import time

import pytest
from support.node import Console, attempt, paths, skipping, wait_until_clean
from support.why import why

from slurm_fraction.node.state.claims import Claims

# The site's prolog runs before ours, and holds back the job whose id is in `late`.
GATE = """#!/bin/sh
[ "$SLURM_JOB_ID" != "$(/bin/cat @DIR@/work/late)" ] && exit
: >@DIR@/work/in-$SLURM_JOB_ID
until [ -e @DIR@/work/go-$SLURM_JOB_ID ]; do /bin/sleep 0.1; done
"""


@pytest.fixture(scope="module")
def c(make_module_cluster):
    return make_module_cluster(
        driver=580, nodes=1, gpus=1, files={"gate": GATE}, slurm_conf="Prolog=@ETC@/gate"
    )


def wait_requeued(c, job, count=1):
    c.wait_for(lambda: c.squeue(job, "RestartCnt") == str(count) and c.state(job) == "PENDING")


def needs_the_bug(c):
    if c.release >= (23, 11):
        pytest.skip("this Slurm does not mix them")


@pytest.mark.parametrize("agent", ["running", pytest.param("dead", marks=pytest.mark.slow)])
def test_a_whole_gpu_job_never_starts_on_top_of_a_fraction(c, agent):
    leaving, staying = (Console(c, "--gres=gpu_mem:30G") for _ in range(2))
    if agent == "dead":
        c.stop("agent-n1")
    leaving.finish()
    whole = c.sbatch("--gres=gpu:1", script=attempt("70G"))
    if c.release < (23, 11):
        wait_requeued(c, whole)
        answer = c.wait_for(lambda: (found := why(c, whole))["cause"] == "refused" and found)
        assert "a GPU of n1 that still holds fractions" in " ".join(answer["why"])
    else:
        c.wait_for(lambda: c.squeue(whole, "Reason") == "Resources")
    assert "70G=" not in c.output(whole)
    assert staying.run(attempt("25G")) == "25G=0"

    if agent == "dead":
        c.start("agent-n1")
    staying.finish()
    if c.release < (23, 11):
        c.hurry(whole)
    c.wait_output(whole, "70G=0")
    wait_until_clean(c)


@pytest.mark.parametrize("agent", ["running", "dead"])
def test_a_fraction_whose_prolog_comes_late_never_starts_on_top_of_a_whole_gpu_job(c, agent):
    needs_the_bug(c)
    leaving = Console(c, "--gres=gpu_mem:30G")
    late = c.sbatch("--gres=gpu_mem:30G", "--hold", script=attempt("25G"))
    c.write("late", late)
    c.run("scontrol", "release", late)
    c.wait_for((c.work / f"in-{late}").exists)
    leaving.finish()
    if agent == "dead":
        c.stop("agent-n1")
    whole = Console(c, "--gres=gpu:1")
    c.start("agent-n1")
    whole_began = time.time()

    c.write(f"go-{late}", "")
    c.wait_for(lambda: "25G=" in c.output(late) or c.squeue(late, "RestartCnt") == "1")
    assert "25G=" not in c.output(late)
    assert f"job {late}: refused: Slurm also gave GPU 0 of n1 to a whole-GPU job" in c.log("agent-n1")
    # A new agent has yet to run its trial client there, and must not do so now.
    assert not [each for each in c.driver.gpu("n1", 0)["history"] if each["started"] > whole_began]
    assert whole.run(attempt("78G")) == "78G=0"

    whole.finish()
    wait_requeued(c, late)
    c.hurry(late)
    c.wait_output(late, "25G=0")
    wait_until_clean(c)


def test_a_requeued_job_that_skips_its_prolog_is_kept_off_a_fraction_too(c):
    needs_the_bug(c)
    whole = c.sbatch("--gres=gpu:1", "--open-mode=append", script=f"{attempt('40G')}; sleep 600")
    c.wait_output(whole, "40G=0")
    c.run("scontrol", "requeue", whole)
    wait_requeued(c, whole)
    leaving, _ = (Console(c, "--gres=gpu_mem:30G") for _ in range(2))
    leaving.finish()
    with skipping(c, "prolog"):
        c.hurry(whole)
        c.wait_for(lambda: c.output(whole).count("40G=") == 2 or c.squeue(whole, "RestartCnt") == "2")
    assert c.output(whole).count("40G=") == 1


def test_a_requeued_job_that_skips_its_prolog_runs_without_the_agent(c):
    whole = c.sbatch("--gres=gpu:1", "--open-mode=append", script=f"{attempt('40G')}; sleep 600")
    c.wait_output(whole, "40G=0")
    c.stop("agent-n1")
    c.run("scontrol", "requeue", whole)
    wait_requeued(c, whole)
    with skipping(c, "prolog"):
        c.hurry(whole)
        c.wait_for(lambda: c.output(whole).count("40G=0") == 2)
    assert "slurm-fraction" not in c.output(whole)


def test_the_claim_of_a_job_whose_epilog_was_missed_keeps_no_fraction_out(c):
    whole = Console(c, "--gres=gpu:1")
    with skipping(c, "epilog"):
        whole.finish()
    assert (paths(c).run_dir / "whole" / whole.job).exists()
    assert c.out("srun", "--gres=gpu_mem:70G", "bash", "-c", attempt("60G")) == "60G=0"
    wait_until_clean(c)


def test_a_requeued_job_that_misses_both_hooks_claims_its_new_gpu_and_is_measured_anew(make_cluster):
    c = make_cluster(driver=580, nodes=1, gpus=2, fraction={"observe_whole_gpus": True})
    script = f"{attempt('40G')}; until [ -e done ]; do sleep 0.1; done"
    whole = c.sbatch("--gres=gpu:1", "--open-mode=append", script=script)
    c.wait_output(whole, "40G=0")
    claims = Claims(paths(c).run_dir, "n1")
    assert (claims.on(0), claims.on(1)) == ({int(whole)}, set())
    with skipping(c, "epilog"):
        c.run("scontrol", "requeue", whole)
        wait_requeued(c, whole)
    other = Console(c, "--gres=gpu:1")
    with skipping(c, "prolog"):
        c.hurry(whole)
        c.wait_for(lambda: c.output(whole).count("40G=0") == 2)
    other.finish()
    c.wait_for(lambda: not claims.has(int(other.job)))
    assert (claims.on(0), claims.on(1)) == (set(), {int(whole)})
    c.write("done", "")
    c.wait_ended(whole)
    assert c.record(whole)["restarts"] == "1"


def test_a_whole_gpu_job_does_not_get_the_peak_of_the_next_between_rare_samples(make_cluster):
    c = make_cluster(nodes=1, gpus=1, fraction={"observe_whole_gpus": True, "sample_interval": 60})
    first, second = (c.sbatch("--gres=gpu:1", script=f"sleep 1; {attempt(size)}") for size in ("2G", "30G"))
    assert [c.record(job)["peak_mib"] for job in (first, second)] == ["2496", "31168"]
