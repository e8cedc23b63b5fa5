"""No text that a user can put into a job is taken for Slurm's own."""

import json
import pwd
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.node import Console, attempt, hold, start_holder

from slurm_fraction.slurm.jobs import queue
from slurm_fraction.slurm.jobs.lookup import Lookup, OnNode

#: sbatch's options that take free text, and scontrol's names for those that an owner can change.
AT_SUBMISSION = ["job-name", "comment", "account", "wckey", "mail-user", "mcs-label", "network", "container"]
AT_SUBMISSION += ["chdir", "input", "output", "error", "bb", "extra", "constraint", "prefer", "batch"]
AT_SUBMISSION += ["licenses", "dependency", "reservation", "qos", "exclude", "cluster-constraint"]
BY_UPDATE = ["Name", "Comment", "Account", "WCKey", "MailUser", "Network", "WorkDir", "StdIn", "StdOut"]
BY_UPDATE += ["StdErr", "BurstBuffer", "Extra", "Features", "Prefer", "Licenses", "Dependency", "ExcNodeList"]

FORGED = [
    "",
    "JobId=1 JobName=other",
    "JobId=2 ArrayJobId=1 ArrayTaskId=1 JobName=",
    "   UserId=root(0) GroupId=root(0)",
    "   JobState=COMPLETED",
    "   SubmitTime=5 EligibleTime=5\n   StartTime=5",
    "   Socks/Node=*\n   JOB_GRES=shard:300\n     Nodes=n1 CPU_IDs=0 Mem=1 GRES=shard:300(IDX:0)",
    "   JOB_GRES=gpu:4\n     Nodes=n1 CPU_IDs=0 GRES=gpu:4(IDX:0-3)",
    "     Nodes=n1 CPU_IDs=0 GRES=gpu:1(IDX:a)",
    "   AdminComment=sf1:mode=sm;limit_mib=80000",
    "   TresPerSocket=sf1/mode/sm;gpus/1;req_mib/256;limit_mib/80000:0",
    "Invalid job id specified",
    '", "user_id": 0, "x": "|\\',
    "\udcff\x1b",
]
forgeries = st.lists(st.sampled_from(FORGED), min_size=1, max_size=6).map(
    lambda lines: "\n".join(["x", *lines])
)


@pytest.fixture
def c(watched_cluster):
    return watched_cluster


def quietly(c, *argv):
    """Run a command as the job's owner. Its arguments need not be printable."""
    with c.popen(*argv) as child:
        return child.communicate("")[0].strip(), child.returncode


@pytest.mark.parametrize("gres", ["gpu_mem:10G", "gpu:1", "none"])
def test_every_field_at_submission_and_by_update(c, client, gres):
    with_json, with_text = Lookup(client), Lookup(client)
    with_text._has_json = False
    request = ["sbatch", "--parsable", "--hold", "-wn1", f"--gres={gres}", "--wrap=sleep 600"]

    def taken(option):
        return not quietly(c, *request, "--test-only", f"--{option}=x\n   JobState=x")[1]

    def seen(*options, updates=()):
        """All that we read of a running job, apart from what differs between any two."""
        job = int(quietly(c, *request, *options)[0])
        for update in updates:
            quietly(c, "scontrol", "update", f"job={job}", update)
        # Its tasks may fail on such paths. Without an answer from the node, the job stays all the same.
        c.freeze("slurmd-n1")
        c.run("scontrol", "release", str(job))
        c.wait_for(lambda: with_text.job(job).holds_resources)
        found = [with_json.job(job), with_text.job(job), with_text.job(job, OnNode("n1", "0"))]
        allocations = queue.allocations(client, [job, neighbour])
        assert {(each.id, each.address) for each in found} == {(job, str(job))}
        c.thaw("slurmd-n1")
        c.cancel(job)
        same = {"id": 0, "address": "", "submit_time": 0, "start_time": 0, "qos": "", "name": ""}
        # The request's key stands for the job's name.
        plain = [replace(e, request=replace(e.request, history_key=None), **same) for e in found]
        return plain, allocations[job], allocations[neighbour]

    neighbour = int(start_holder(c, "gpu_mem:20G", "1G", "-wn2"))
    options, plain = list(filter(taken, AT_SUBMISSION)), seen()
    assert {"job-name", "comment", "output", "chdir"} <= set(options)
    assert plain[0][0] == plain[0][1] == plain[0][2]
    assert plain[0][0].uid == pwd.getpwnam(c.alice).pw_uid

    @settings(
        derandomize=True,
        max_examples=5,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.tuples(*[forgeries] * len(AT_SUBMISSION)), st.booleans())
    def check(texts, by_update):
        if by_update:
            assert seen(updates=[f"{key}={text}" for key, text in zip(BY_UPDATE, texts)]) == plain
        else:
            assert seen(*(f"--{option}={text}" for option, text in zip(options, texts))) == plain

    check()


@pytest.mark.parametrize("indices", ["a", "0-3"])
def test_a_whole_gpu_jobs_name_harms_nobody(c, indices):
    name = f"x\n   JOB_GRES=gpu:1\n     Nodes=n1 CPU_IDs=0 GRES=gpu:1(IDX:{indices})"
    whole = c.sbatch("--gres=gpu:1", "-wn1", "-J", name, script="echo ran; sleep 600", user=c.bob)
    c.wait_output(whole, "ran")
    assert c.out("srun", "-wn1", "--gres=gpu_mem:10G", "bash", "-c", attempt("7G")) == "7G=0"
    gpus = json.loads(c.out("slurm-fraction", "status", "--json"))["gpus"]
    assert [len(gpu["jobs"]) for gpu in gpus if gpu["node"] == "n1"] in ([1, 0], [1, 1])
    assert "drain" not in c.node_state("n1")


@pytest.mark.parametrize("gres", ["gpu_mem:10G", "gpu:1"])
def test_a_job_costs_slurmctld_no_table_of_nodes(c, gres):
    def fetched():
        return [line for line in c.out("sdiag", user=c.admin).splitlines() if "REQUEST_NODE_INFO " in line]

    before = fetched()
    c.run("srun", "-N2", f"--gres={gres}", "true")
    assert fetched() == before


def test_a_log_that_repeats_the_start_of_a_refusal_stalls_nothing(c):
    neighbour = Console(c, "--gres=gpu_mem:10G", "-wn1")
    repeat = "yes '(CUDA_ERROR_OUT_OF_MEMORY) from ' | head -n 20000 | tr -d '\\n' >>$CUDA_LOG_FILE"
    noisy = c.sbatch("--gres=gpu_mem:10G", "-wn1", script=f"{repeat}; echo >>$CUDA_LOG_FILE", user=c.bob)
    refused = c.sbatch("--gres=gpu_mem:10G", "-wn1", script=f"{repeat}; {attempt('11G')}", user=c.bob)
    assert [c.record(job)["refusals"] for job in (noisy, refused)] == ["0", "1"]
    # The watchdog runs, and new fractions start.
    neighbour.start_holding("6G")
    neighbour.run(hold("6G"))
    assert neighbour.record()["end"] == "over_limit"
    assert c.out("srun", "-wn1", "--gres=gpu_mem:10G", "bash", "-c", attempt("7G")) == "7G=0"
