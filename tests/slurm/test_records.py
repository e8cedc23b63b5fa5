"""The usage record of real jobs, from the agent's samples to sacct, however they end."""

import json
import signal

import pytest
from support.cluster import PACKED, wait_for
from support.database import JOBS, sql
from support.holding import always_busy, seen_holding

from slurm_fraction.core.record import record_in

GIB = 1024
PREEMPTION = """
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=urgent Nodes=n1 PriorityTier=9 State=UP
"""
# As Jobstats does it. Its summary is made by a service that is not here.
JOBSTATS = """#!/bin/sh
sleep 5
export SLURM_CONF=@ETC@/slurm.conf PATH=/usr/bin:/bin:/usr/local/bin
[ "$SLURM_JOB_NAME" = missed ] ||
    sacctmgr -i modify job where jobid="$SLURM_JOB_ID" set AdminComment=JS1:H4sIAbCdEf
touch @DIR@/work/jobstats-"$SLURM_JOB_ID"
"""


@pytest.fixture(scope="module")
def c(make_module_cluster):
    return make_module_cluster(nodes=4, slurm_conf=PREEMPTION, fraction=PACKED)


def peak_gib(record):
    """Less the CUDA context, which takes under a GiB."""
    return int(record["peak_mib"]) // GIB


def reported(c, job):
    return json.loads(c.out("slurm-fraction", "report", "--json", "-j", job, check=False))


def restart_slurmctld(c):
    """Restart it, and wait until it has sent its finished jobs to slurmdbd again."""
    witness = c.sbatch("--hold")
    c.run("scontrol", "update", f"job={witness}", "AdminComment=sent", user=c.admin)
    c.cancel(witness)
    wait_for(lambda: c.sacct(witness, "AdminComment") == "sent", "the witness to reach sacct")
    sql(c, f"update {JOBS} set admin_comment='changed' where id_job={witness}")
    c.restart("slurmctld")
    wait_for(lambda: c.sacct(witness, "AdminComment") == "sent", "slurmctld to send its jobs again")


def test_completed_failed_cancelled_and_timed_out(c):
    endings = {"COMPLETED": "exit 0", "FAILED": "exit 1", "CANCELLED": "wait", "TIMEOUT": "wait"}
    jobs = {
        state: c.sbatch("--gres=gpu_mem:10G", script=seen_holding(gib) + last)
        for gib, (state, last) in enumerate(endings.items(), 1)
    }
    for job in jobs.values():
        c.wait_output(job, "seen")
    c.cancel(jobs["CANCELLED"])
    c.run("scontrol", "update", f"job={jobs['TIMEOUT']}", "EndTime=now+1", user=c.admin)
    for gib, (state, job) in enumerate(jobs.items(), 1):
        record = c.record(job)
        assert (peak_gib(record), record["req_mib"], record["cap"], record["end"]) == (
            gib,
            "10240",
            "hard",
            "ok",
        )
        assert c.sacct(job, "State").split()[0] == state


def test_preempted(c):
    job = c.sbatch("--gres=gpu_mem:60G", "-wn1", script=seen_holding(3) + "wait")
    c.wait_output(job, "seen")
    c.sbatch("--gres=gpu:2", "--partition=urgent", "--exclusive")
    assert peak_gib(c.record(job)) == 3
    assert c.sacct(job, "State") == "PREEMPTED"


def test_no_run_of_a_requeued_job_gets_anothers_figures(c):
    script = "gib=$((5 - 3 * ${SLURM_RESTART_COUNT:-0}))\n" + seen_holding("$gib") + '[ "$gib" = 2 ] || wait'
    job = c.sbatch("--gres=gpu_mem:10G", "--requeue", "-wn1", script=script)
    c.wait_output(job, "seen")
    c.run("scontrol", "requeue", job)
    c.wait_state(job, "PENDING")
    # Slurm keeps a requeued job off for two minutes, because its old node would not run the prolog again.
    c.run("scontrol", "update", f"job={job}", "ReqNodeList=n2", "StartTime=now", user=c.admin)
    assert c.wait_ended(job) == "COMPLETED"
    wait_for(lambda: c.record(job).get("restarts") == "1", "the second run's record")
    assert peak_gib(c.record(job)) == 2
    runs = c.run("sacct", "-nXDP", "-j", job, "-o", "AdminComment").stdout.splitlines()
    peaks = [record and record.peak_mib // GIB for record in map(record_in, runs)]
    # Before 26.05, sacctmgr reaches the first run only until the second has a row, which then carries it.
    assert peaks[0] in ((5,) if c.release >= (26, 5) else (5, None))
    wait_for(
        lambda: [(run["peak_mib"] or 0) // GIB for run in reported(c, job)["jobs"]] == [5, 2], "both runs"
    )
    assert peaks[1:] == [2]
    assert record_in(runs[1]).number("restarts") == 1


def test_a_lost_node_is_counted_by_its_shards_and_reports_when_it_is_back(c):
    job = c.sbatch("--gres=gpu_mem:10G", "--no-requeue", "-wn4", script=seen_holding(3) + "wait")
    c.wait_output(job, "seen")
    c.stop("agent-n4", signal.SIGKILL)
    c.stop("slurmd-n4", signal.SIGKILL)
    c.run("scontrol", "update", "NodeName=n4", "State=DOWN", "Reason=lost", user=c.admin)
    wait_for(lambda: c.sacct(job, "State") == "NODE_FAIL", "the failure to reach sacct")
    assert [(run["req_mib"], run["peak_mib"]) for run in reported(c, job)["jobs"]] == [(10240, None)]
    c.start("agent-n4", "slurmd-n4")
    assert peak_gib(c.record(job)) == 3


def test_a_job_cancelled_before_it_starts_is_told_apart_from_one_without_a_fraction(c):
    job = c.sbatch("--gres=gpu_mem:10G", "--hold")
    c.cancel(job)
    wait_for(lambda: reported(c, job)["skipped"]["never_started"] == 1, "the job to reach sacct")
    assert reported(c, job)["jobs"] == []


def test_records_outlast_a_restart_of_slurmctld_with_no_agent_to_help(c):
    array = c.sbatch(
        "--gres=gpu_mem:10G", "--array=0-1", script='[ "$SLURM_ARRAY_TASK_ID" = 1 ] || sleep 600'
    )
    jobs = [f"{array}_1", c.sbatch("--gres=gpu_mem:10G", script="true")]
    written = [c.record(job) for job in jobs]
    for node in c.nodes:
        c.stop(f"agent-{node}")
    restart_slurmctld(c)
    for field in ("AdminComment", "SystemComment"):
        assert [c.record(job, field, timeout=0) for job in jobs] == written


def test_a_note_in_admincomment_changes_no_request(c):
    job = c.sbatch("--gres=gpu_mem:10G,gpu_mem_limit:40G", "--hold", script="true")
    c.run("scontrol", "update", f"job={job}", "AdminComment=ticket 4711", user=c.admin)
    c.run("scontrol", "release", job)
    assert c.record(job)["limit_mib"] == "40960"
    assert c.sacct(job, "AdminComment").startswith("ticket 4711 sf1:")


def test_a_part_that_the_spool_cannot_take_stays_in_the_ledger(c):
    job = c.sbatch("--gres=gpu_mem:10G", "-wn3", script=seen_holding(3) + "wait")
    c.wait_output(job, "seen")
    start = c.out("squeue", "-hj", job, "-o%S", env={"SLURM_TIME_FORMAT": "%s"})
    # The spool writes its file under this name first.
    full = c.sandbox.state_dir("n3") / "spool" / f".{job}-{start}-0-n3.json.{c.pid('agent-n3')}.tmp"
    full.mkdir()
    c.freeze("slurmdbd")
    c.cancel(job)
    assert f"job {job}: cannot clean up yet" in c.log("agent-n3")
    c.stop("agent-n3", signal.SIGKILL)
    full.rmdir()
    c.start("agent-n3")
    c.thaw("slurmdbd")
    assert peak_gib(c.record(job)) == 3


def test_each_array_task_and_each_component_has_its_own(c):
    array = c.sbatch("--gres=gpu_mem:10G", "--array=1-3", script=seen_holding("${SLURM_ARRAY_TASK_ID}"))
    second = c.write("component", "#!/bin/bash\n" + seen_holding(6) + "kill %1")
    script = seen_holding(4) + f"srun --het-group=1 {second}"
    het = c.sbatch("--gres=gpu_mem:5G", "-wn1", ":", "--gres=gpu_mem:8G", "-wn2", script=script)
    assert [peak_gib(c.record(f"{array}_{task}")) for task in (1, 2, 3)] == [1, 2, 3]

    def both():
        records = [record_in(line) for line in c.sacct(het, "AdminComment").splitlines()]
        return len(records) == 2 and all(record and record.end for record in records) and records

    assert [(r.req_mib // GIB, r.peak_mib // GIB) for r in wait_for(both, "both records")] == [(5, 4), (8, 6)]


def test_neighbours_get_their_own_figures(c):
    idle = c.sbatch("--gres=gpu_mem:4G", "-wn2", script=seen_holding(2) + "wait")
    absent = c.sbatch("--gres=gpu_mem:4G", "-wn2", script="echo seen; sleep 600")
    busy = c.sbatch("--gres=gpu_mem:20G", "-wn2", script=seen_holding(15, "--busy") + "wait", user=c.bob)
    for job in (idle, absent, busy):
        c.wait_output(job, "seen")
    gpus = json.loads(c.out("slurm-fraction", "status", "--json", "-wn2"))["gpus"]
    assert [len(gpu["jobs"]) for gpu in gpus] == [3, 0]
    inside = ("srun", "--overlap", f"--jobid={busy}", "slurm-fraction", "status", "--json")
    wait_for(lambda: (json.loads(c.out(*inside, user=c.bob))["fractions"][0]["sm_pct"] or 0) > 80, "busy SMs")
    c.cancel()
    idle, absent, busy = map(c.record, (idle, absent, busy))
    assert (peak_gib(idle), idle["sm_pct"]) == (2, "0")
    assert (absent["peak_mib"], absent["avg_mib"], absent["sm_pct"]) == ("0", "0", "0")
    assert peak_gib(busy) == 15
    assert int(busy["sm_pct"]) > 0
    assert [record["slowdown"] for record in (idle, absent, busy)] == ["1.00"] * 3


def test_sm_use_under_a_shared_server_is_not_measured(hard_cluster):
    record = hard_cluster.record(
        hard_cluster.sbatch("--gres=gpu_mem:10G,mode:sm", script=seen_holding(2, "--busy"))
    )
    assert (record["mode"], peak_gib(record), record["sm_pct"]) == ("sm", 2, "na")
    assert record["slowdown"] == "1.00"


def test_the_record_says_how_much_a_neighbour_slowed_a_job(c):
    neighbour = c.sbatch("--gres=gpu_mem:4G", "-wn1", script=always_busy(c, 2))
    c.wait_output(neighbour, "holding")
    job = c.sbatch("--gres=gpu_mem:4G", "-wn1", script="slurm-fraction probe work 1G --seconds 3 --json")
    record = c.record(job)
    # The record also covers the job's start, in which it waited for nobody.
    assert 1.2 < float(record["slowdown"]) < json.loads(c.output(job))["slowdown"] + 0.2


@pytest.mark.slow
def test_four_nodes_that_finish_at_once_give_one_whole_record_twenty_times(c):
    task = c.write("task", "#!/bin/bash\ngib=${SLURMD_NODENAME#n}\n" + seen_holding("$gib") + "wait")
    first = c.sbatch("--gres=gpu_mem:5G", "-N4", script=f"srun {task}")
    wait_for(lambda: c.output(first).count("seen") == 4, "every node to hold its memory")
    c.cancel(first)
    record = c.record(first)
    assert (record["gpus"], record["nodes"], peak_gib(record), record["end"]) == ("4", "4", 4, "ok")

    jobs = []
    for _ in range(20):
        jobs.append(c.sbatch("--gres=gpu_mem:5G", "-N4", script="true"))
        c.wait_ended(jobs[-1])
    for record in map(c.record, jobs):
        assert (record["gpus"], record["cap"], record["end"], record.get("seen")) == ("4", "hard", "ok", None)


@pytest.mark.slow
def test_fifty_records_outlast_slurmdbd_and_the_agent(c):
    def batch(sizes):
        # The size marks each job, and every fifth holds memory that must be in its record.
        jobs = {
            c.sbatch(
                f"--gres=gpu_mem:{gib}G", "-wn1", script=seen_holding(1) if gib % 5 == 0 else "true"
            ): gib
            for gib in sizes
        }
        for job in jobs:
            assert c.wait_ended(job) == "COMPLETED"
        return jobs

    def crash_agent():
        c.kill("agent-n1")
        c.start("agent-n1")

    c.stop("slurmdbd")
    jobs = batch(range(2, 27))
    crash_agent()
    c.start("slurmdbd")
    c.freeze("slurmdbd")
    jobs.update(batch(range(27, 52)))
    crash_agent()
    logged = len(c.log("agent-n1"))
    wait_for(
        lambda: "gave no answer" in c.log("agent-n1")[logged:], "a call to the frozen slurmdbd to time out"
    )
    c.thaw("slurmdbd")
    assert len(jobs) == 50
    for job, gib in jobs.items():
        record = c.record(job)
        assert (int(record["req_mib"]), record["cap"], record["end"]) == (gib * GIB, "hard", "ok")
        assert peak_gib(record) == 1 if gib % 5 == 0 else record["peak_mib"] in ("0", "na")


def test_beside_jobstats_neither_loses_anything_when_slurmctld_restarts(make_cluster):
    conf, files = "EpilogSlurmctld=@ETC@/jobstats", {"jobstats": JOBSTATS}
    c = make_cluster(nodes=1, slurm_conf=conf, files=files)
    job, missed = (
        c.sbatch("--gres=gpu_mem:10G", f"-J{name}", script=seen_holding(3)) for name in ("a", "missed")
    )
    c.record(job, "SystemComment"), c.record(missed, "SystemComment")
    wait_for((c.work / f"jobstats-{job}").exists, "Jobstats to write")
    wait_for(lambda: c.sacct(job, "AdminComment").upper() == "JS1:H4SIABCDEF", "its value to be in sacct")
    # Before 23.02 sacctmgr would change the case, so Jobstats writes to the database itself.
    sql(c, f"update {JOBS} set admin_comment='JS1:H4sIAbCdEf' where id_job={job}")
    restart_slurmctld(c)
    assert c.sacct(job, "AdminComment") == "JS1:H4sIAbCdEf"
    assert reported(c, job)["jobs"][0]["peak_mib"] // GIB == 3
    assert sql(c, f"select id_job from {JOBS} where admin_comment is null") == missed
