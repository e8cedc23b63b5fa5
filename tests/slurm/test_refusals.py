"""A refusal of GPU memory is known from the driver's log, wherever the job's output goes."""

import re

import pytest
from support.node import Console, attempt, hold, view

REFUSED = {"oom": "1", "refusals": "1"}
QUIETLY_REFUSED = f"{hold('4G', 0)}; {hold('30G')} >/dev/null 2>&1; echo done"


def shown(c, job):
    return {key: value for key, value in c.record(job).items() if key in REFUSED}


@pytest.mark.parametrize("cluster", ["watched_cluster", "hard_cluster"])
def test_from_sbatch_srun_and_salloc(request, cluster):
    c, command = request.getfixturevalue(cluster), ("sh", "-c", f"{QUIETLY_REFUSED}; echo $SLURM_JOB_ID")
    jobs = [c.sbatch("--gres=gpu_mem:20G", script=QUIETLY_REFUSED)]
    jobs.append(c.out("srun", "--gres=gpu_mem:20G", *command).split()[-1])
    jobs.append(c.out("salloc", "--gres=gpu_mem:20G", "srun", *command).split()[-1])
    assert [shown(c, job) for job in jobs] == [REFUSED] * 3


def test_words_in_the_output_and_another_jobs_refusal_count_for_nothing(watched_cluster):
    c, options = watched_cluster, ("--gres=gpu_mem:20G", "--output=shared.log", "--open-mode=append")
    assert shown(c, c.sbatch(*options, script=hold("30G"))) == REFUSED
    tip = "echo 'Tip: on CUDA out of memory, lower the batch size'"
    assert shown(c, c.sbatch(*options, script=f"{tip}; {hold('2G', 0.5)}")) == {"refusals": "0"}


def test_the_log_belongs_to_one_run(watched_cluster):
    c = watched_cluster
    submit = "sbatch --parsable --gres=gpu:1 --wrap 'echo ${CUDA_LOG_FILE-none}' >child-of-refused"
    first = f"{attempt('30G')}; {submit}; scontrol requeue $SLURM_JOB_ID; sleep 600"
    job = c.sbatch("--gres=gpu_mem:20G", "-wn1", script=f'[ "$SLURM_RESTART_COUNT" ] || {{ {first}; }}')
    c.wait_for(lambda: (c.state(job), c.squeue(job, "RestartCnt")) == ("PENDING", "1"))
    c.hurry(job)
    c.wait_ended(job)
    c.wait_for(lambda: c.record(job).get("restarts") == "1")
    assert shown(c, job) == {"refusals": "0"}
    assert c.wait_output((c.work / "child-of-refused").read_text().strip(), "\n") == "none\n"


def test_a_users_own_log_stands_and_leaves_refusals_unknown(watched_cluster):
    c = watched_cluster
    at_submission = c.sbatch("--gres=gpu_mem:4G", script=attempt("5G"), env={"CUDA_LOG_FILE": "own.log"})
    in_script = c.sbatch("--gres=gpu_mem:4G", "-wn1", script=f"CUDA_LOG_FILE=/dev/null {hold('1G')}")
    dropped = c.sbatch("--gres=gpu_mem:4G", "-wn1", script=f"env -u CUDA_LOG_FILE {hold('1G')}")
    emptied = c.sbatch("--gres=gpu_mem:4G", script=": >$CUDA_LOG_FILE")

    def unknown():
        return {
            str(each["job_id"])
            for each in view(c)["fractions"]
            if each["used_mib"] and each["refusals"] is None
        }

    c.wait_for(lambda: unknown() >= {in_script, dropped}, "the agent to meet both processes")
    c.cancel(in_script, dropped)
    assert [shown(c, job) for job in (at_submission, in_script, dropped, emptied)] == [{"refusals": "na"}] * 4
    line = r"\[\d\d:\d\d:\d\d\.\d{3}\]\[\d+\]\[CUDA\]\[E\] Returning 2 \(CUDA_ERROR_OUT_OF_MEMORY\) from "
    assert re.fullmatch(f"{line}cuMemAlloc_v2\n", (c.work / "own.log").read_text())


def test_a_flood_is_emptied_and_a_refusal_outlasts_the_agent(watched_cluster):
    c = watched_cluster
    job = Console(c, "--gres=gpu_mem:4G", "-wn1")
    job.run(attempt("5G"))
    c.wait_for(lambda: view(c)["fractions"][0]["peak_mib"] is not None)
    c.restart("agent-n1")
    job.run("sleep 1.5; yes an error | head -c 20M >>$CUDA_LOG_FILE")
    c.wait_for(lambda: int(job.run("stat -c %s $CUDA_LOG_FILE")) <= 1 << 20)
    assert "Permission denied" in job.run("ln -sf /etc/passwd $CUDA_LOG_FILE") or c.alice == c.admin
    c.kill("agent-n1")
    assert job.record().items() >= REFUSED.items()


def test_a_job_that_ran_while_its_agent_was_down_may_have_been_refused_unseen(watched_cluster):
    job = Console(watched_cluster, "--gres=gpu_mem:4G", "-wn1")
    watched_cluster.restart("agent-n1")
    assert job.record()["refusals"] == "na"


def test_the_record_says_for_how_long_a_job_outlived_its_refusal(watched_cluster):
    c = watched_cluster
    died = c.sbatch("--gres=gpu_mem:4G", script=f"{hold('2G', 1)}; {attempt('5G')}; sleep 4")
    went_on = c.sbatch("--gres=gpu_mem:4G", script=f"{attempt('5G')}; {hold('2G', 6)}")
    assert int(c.record(died)["after_refusal_s"]) <= 1 < 3 <= int(c.record(went_on)["after_refusal_s"])


def test_a_driver_whose_log_the_trial_did_not_see_is_not_relied_on(make_cluster):
    c = make_cluster(driver=580, nodes=1, gpus=1)
    c.driver.set_logs_errors(False)
    c.restart("agent-n1")
    job = c.sbatch("--gres=gpu_mem:4G", script=f"echo ${{CUDA_LOG_FILE-none}}; {attempt('5G')}")
    assert (shown(c, job), c.output(job).split()) == ({"refusals": "na"}, ["none", "5G=3"])
