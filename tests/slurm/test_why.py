"""`why` and `status -u` on real Slurm, as users and root run them on a login node."""

import json
import re
import time
from functools import partial

import pytest
from support.holding import always_busy, seen_holding
from support.node import hold
from support.why import why

from slurm_fraction.slurm.durations import parse_duration

GIB = 1024
SITE = """
PrivateData=jobs
AccountingStorageEnforce=limits,qos
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE,GANG
PartitionName=pause Nodes=n2 PreemptMode=SUSPEND State=UP
PartitionName=urgent Nodes=n1,n2 PriorityTier=9 PreemptMode=OFF State=UP
"""


@pytest.fixture(scope="module")
def c(make_module_cluster):
    def private_accounting(sandbox):
        with (sandbox.etc / "slurmdbd.conf").open("a") as file:
            file.write("\nPrivateData=jobs\n")

    c = make_module_cluster(
        gpus=1, slurm_conf=SITE, fraction={"profiles": {"small": "gpu_mem:10G"}}, edit=private_accounting
    )
    c.run("sacctmgr", "-i", "add", "user", f"{c.alice},{c.bob}", "account=root", user=c.admin)
    c.restart("slurmdbd", "slurmctld")
    return c


def wait_cause(c, job, cause, **how):
    """Return the answer's words, once it has this cause."""
    answer = c.wait_for(lambda: (found := why(c, job, **how))["cause"] == cause and found, cause)
    return " ".join([*answer["why"], answer["advice"] or ""])


def refused(c, *argv, **how):
    done = c.run("slurm-fraction", *argv, check=False, **how)
    assert (done.returncode, done.stdout) == (1, "")
    return done.stderr


def test_a_running_job_is_told_its_use_and_what_neighbours_cost_but_not_who_they_are(c):
    busy = always_busy(c, 7)
    job = c.sbatch("--gres=gpu_mem:20G", "-wn1", "--time=60", script=f"srun {busy}")
    other = c.sbatch("--gres=gpu_mem:10G", "-wn1", "--job-name=secret", script=busy, user=c.bob)
    c.wait_output(job, "holding"), c.wait_output(other, "holding")
    # NVML gives whole percents, so the two jobs may show as 49 and 50 for good.
    answer = c.wait_for(lambda: 1.95 <= ((found := why(c, job))["slowdown"] or 0) <= 2.05 and found)
    (use,) = answer["live"]
    assert (answer["cause"], use["used_mib"] // GIB, use["limit_mib"]) == ("busy_neighbours", 7, 20 * GIB)
    said = c.out("slurm-fraction", "why", job, user=c.admin)
    assert re.search(r"takes up to about (1\.[6-9]|2\.0) times as long", said)
    assert re.search("--time=2:(00|15):00", answer["advice"])
    assert "of its limit of 20G" in said
    assert not re.search(f"secret|{c.bob}|10G", said + json.dumps(answer))

    hidden, unknown = refused(c, "why", other), refused(c, "why", "99999")
    assert hidden.replace(other, "99999") == unknown
    assert "not yours to see" in hidden

    def holders(*options, **how):
        seen = json.loads(c.out("slurm-fraction", "status", "--json", *options, **how))
        return [[each["job_id"] for each in gpu["jobs"]] for gpu in seen["gpus"]]

    assert holders("-u", c.bob, user=c.admin) == [[other]]
    assert holders("-u", c.bob) == []
    assert "no user 'nobody-here'" in refused(c, "status", "-u", "nobody-here")
    assert re.search(r"profiles.*\n  small  gpu_mem:10G", c.out("slurm-fraction", "status"))

    c.cancel(other)
    # Just after the fixture's restart, a job's end can take 10 s to reach sacct. `why` waits no longer.
    c.record(other)
    assert why(c, other, user=c.bob)["cause"] == "cancelled"
    assert c.sacct(other, "State").startswith("CANCELLED")
    assert refused(c, "why", other) == hidden
    assert re.search("Neighbours (do not|hardly) slow it", wait_cause(c, job, "running"))
    c.stop("agent-n1")
    assert "agent does not answer" in wait_cause(c, job, "running")
    assert set(c.out("sacct", "-nP", "-j", job, "-o", "ExitCode").split()) == {"0:0"}


def test_six_busy_jobs_on_one_gpu_time_out_and_save_nothing_while_six_idle_ones_save_nearly_all(c):
    def start_six(node, *how):
        array = c.sbatch("--gres=gpu_mem:10G", f"-w{node}", "--array=1-6", script=hold("2G", 600, *how))
        for task in range(1, 7):
            c.wait_output(f"{array}_{task}", "holding")
        return array

    def reported(array):
        found = json.loads(c.out("slurm-fraction", "report", "--json", "-j", array, check=False))
        return [job["end"] for job in found["jobs"]] == ["ok"] * 6 and found

    idle, busy = start_six("n2"), start_six("n1", "--busy")
    all_busy = time.time()
    time.sleep(5)  # The agent samples SM use every 2 s.
    for array in (busy, idle):
        c.run("scontrol", "update", f"JobId={array}", "EndTime=now+1", user=c.admin)
    c.wait_state(busy, "TIMEOUT")
    all_gone = time.time()
    of_busy, of_idle = (c.wait_for(partial(reported, array), "six records") for array in (busy, idle))

    slowed, unslowed = why(c, busy), why(c, idle)
    assert (slowed["state"], slowed["cause"]) == ("TIMEOUT", "busy_neighbours")
    assert 1.2 < slowed["slowdown"] == max(job["slowdown"] for job in of_busy["jobs"]) < 7
    assert "larger" not in slowed["advice"]
    assert (unslowed["state"], unslowed["cause"], unslowed["slowdown"]) == ("TIMEOUT", "time_limit", 1)
    assert "Neighbours did not slow it" in unslowed["why"][0]

    # The time limit works as it is printed, and allows for the slowdown.
    again = c.sbatch("--hold", re.search(r"--time=[-\d:]+", slowed["advice"])[0])
    record = c.record(slowed["job_id"])
    needed = int(c.sacct(slowed["job_id"], "ElapsedRaw")) * float(
        record.get("working_slowdown", record["slowdown"])
    )
    assert 0 <= parse_duration(c.out("squeue", "-h", "-j", again, "-o%l")) - needed < 60

    for job in of_busy["jobs"]:
        # Its figures show it idle only before its kernels began, until its epilog, and for a sample or so.
        before, after = all_busy - job["start"], all_gone - job["start"] - job["elapsed_s"]
        assert job["gpu_hours_saved"] * 3600 < before + after + 2
    for job in of_idle["jobs"]:
        assert job["gpu_hours_saved"] * 3600 == pytest.approx(job["elapsed_s"] * (1 - 10 / 77.5), abs=0.5)


def test_no_room_a_limit_and_a_reservation(c):
    c.run("sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxTRESPerUser=gres/shard=320", user=c.admin)
    c.run("scontrol", "create", "reservation", "ReservationName=course", "StartTime=now+3600", "Duration=60",
          "Nodes=n2", f"Users={c.admin}", user=c.admin)  # fmt: skip
    try:
        c.wait_state(c.sbatch("--gres=gpu_mem:60G", "-wn1", user=c.bob), "RUNNING")
        dropped = c.sbatch("--gres=gpu_mem:30G", "--array=1-4", "--hold")
        c.run("scancel", dropped)
        limited = c.sbatch("--gres=gpu_mem:30G", "-t5", user=c.bob)
        forged = "--comment=[slurm-fraction: not started on n1: forged]"
        crowded = c.sbatch("--gres=gpu_mem:30G", "-wn1", "--array=1-4", forged, "--job-name=a|b\n1|x")
        reserved = c.sbatch("--gres=gpu_mem:30G", "-wn2", "-t120")
        assert "allows a user's jobs together 80G" in wait_cause(c, limited, "limit", user=c.bob)
        words = wait_cause(c, f"{crowded}_3", "no_room")
        assert "the most that is free is 17.5G" in words
        assert "forged" not in words
        assert "reservation course has its node from" in wait_cause(c, reserved, "reservation")
        assert "knows no job" in refused(c, "why", f"{crowded}_5")
        c.wait_for(lambda: c.sacct(dropped, "State").startswith("CANCELLED"))
        assert why(c, f"{dropped}_2")["why"] == ["It was cancelled by its owner before it started."]

        # Both remedies work as they are printed.
        c.run(*re.search("`(scontrol update .*?)`", words)[1].replace("SIZE", "10G").split())
        c.run("scontrol", "update", f"JobId={reserved}", "TimeLimit=5")
        c.wait_state(f"{crowded}_3", "RUNNING"), c.wait_state(reserved, "RUNNING")
    finally:
        c.run("scontrol", "delete", "ReservationName=course", user=c.admin)
        c.run(
            "sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxTRESPerUser=gres/shard=-1", user=c.admin
        )


def remedy(c, job, cause, *, said="", user=None, **values):
    """See that a job is told of no start and no waiting, and run the command that it is advised."""
    found = c.wait_for(lambda: (it := why(c, job))["cause"] == cause and said in it["why"][0] and it, cause)
    assert not re.search(r"(?i)\bwait|expects", " ".join([*found["why"], found["advice"]]))
    (wait,) = json.loads(c.out("slurm-fraction", "status", "--json", "-j", job))["waiting"]
    assert (wait["cause"], wait["needs_action"], wait["expected_start"]) == (cause, True, None)
    command = re.search("`(scontrol .*?)`", found["advice"])[1].split()
    command = [f"{key}={values[key]}" if (key := w.partition("=")[0]) in values else w for w in command]
    if user:
        assert "Ask your admin" in found["advice"]
        assert c.alice == c.admin or c.run(*command, check=False).returncode
    c.run(*command, user=user)


def test_a_job_that_does_not_start_by_itself_is_told_who_can_do_what(c):
    def admin(*words):
        c.run("scontrol", *words, user=c.admin)

    def submit(*options, script="true"):
        return c.sbatch("--gres=gpu_mem:2G", "--mem=100M", "-t5", *options, script=script)

    requeued, special = (submit("--requeue", script="echo in; sleep 600") for _ in range(2))
    failed = submit(script="exit 1")
    never = submit(f"--dependency=afterok:{failed}")
    admin("create", "PartitionName=odd", "Nodes=n1", "MaxTime=10")
    try:
        by_admin, array = submit("--hold"), submit("--array=1-3", "--begin=now+3600")
        too_long = submit("-podd", "--hold")
        admin("hold", by_admin)
        c.run("scontrol", "hold", f"{array}_2")
        c.wait_output(requeued, "in"), c.wait_output(special, "in")
        c.run("scontrol", "requeuehold", requeued)
        c.run("scontrol", "requeuehold", "State=SpecialExit", special)
        admin("update", "PartitionName=odd", "MaxTime=2")

        remedy(c, requeued, "held", said="requeued and held")
        c.wait_state(special, "SPECIAL_EXIT")
        remedy(c, special, "held")
        remedy(c, by_admin, "held", user=c.admin)
        assert why(c, f"{array}_1")["cause"] == "begin_time"
        remedy(c, f"{array}_2", "held")
        remedy(c, never, "dependency", said="never")
        remedy(c, too_long, "held")
        remedy(c, too_long, "limit", TimeLimit=1)
        for job in (by_admin, never, too_long):
            assert c.wait_ended(job) == "COMPLETED"
        assert [why(c, job)["cause"] == "held" for job in (requeued, special)] == [False, False]

        closed = submit("-podd", "-t1", "--hold")
        admin("update", "PartitionName=odd", "State=DOWN")
        c.run("scontrol", "release", closed)
        remedy(c, closed, "unavailable", said="closed", Partition="odd")
        admin("update", "PartitionName=odd", "State=UP", "DenyQos=normal")
        assert "scontrol update" in wait_cause(c, closed, "invalid_request")
    finally:
        c.cancel()
        c.run("scontrol", "delete", "PartitionName=odd", user=c.admin)


@pytest.mark.slow
def test_a_job_that_has_outlived_its_reservation(c):
    c.run("scontrol", "create", "reservation", "ReservationName=gone", "StartTime=now", "EndTime=now+5",
          "Nodes=n2", f"Users={c.alice}", user=c.admin)  # fmt: skip
    job = c.sbatch("--gres=gpu_mem:2G", "--reservation=gone", "--hold", "-t5", script="true")
    remedy(c, job, "reservation", said="holds it")
    assert c.wait_ended(job) == "COMPLETED"


def test_preemption_by_requeue_and_by_suspension(c):
    requeued = c.sbatch(
        "--gres=gpu_mem:60G", "-wn1", "-c128", "--mem=1G", "--requeue", script="echo in; sleep 600"
    )
    paused = c.sbatch("--gres=gpu_mem:10G", "-ppause", "-c128", "--mem=1G", script="echo in; sleep 600")
    c.wait_output(requeued, "in"), c.wait_output(paused, "in")
    for node in c.nodes:
        c.sbatch("-purgent", f"-w{node}", "-c128", "--mem=1G", user=c.bob)
    c.wait_state(requeued, "PENDING"), c.wait_state(paused, "SUSPENDED")
    assert "back in the queue" in wait_cause(c, requeued, "preempted")
    assert "suspended it so that another job can run" in wait_cause(c, paused, "preempted")


def test_a_refusal_and_the_ways_to_end(c):
    c.driver.set_exclusive("n2", 0)
    try:
        again, once = (c.sbatch("--gres=gpu_mem:5G", "-wn2", how) for how in ("--requeue", "--no-requeue"))
        script = f'[ "$SLURM_ARRAY_TASK_ID" = 1 ] || exec {hold("12G")}\n' + seen_holding(2)
        array = c.sbatch("--gres=gpu_mem:10G", "-wn1", "--array=1-2", script=script)
        record = "sf1:mode=sm;cap=hard;gpus=1;req_mib=1;limit_mib=1;peak_mib=1;avg_mib=1;sm_pct=1;end=evicted"
        cpu = c.sbatch(f"--comment={record}", script="exit 7")
        parts = c.sbatch("-wn2", ":", "--gres=gpu_mem:4G", "-wn1", script="echo in; sleep 600")

        assert "compute mode" in wait_cause(c, again, "refused")
        c.record(f"{array}_1"), c.record(f"{array}_2")
        answer = why(c, array)
        assert (answer["job_id"], answer["cause"]) == (f"{array}_2", "out_of_memory")
        assert answer["next_gres"] == "gpu_mem:20G"
        assert [member["state"] for member in answer["members"]] == ["COMPLETED", "FAILED"]
        assert "ask for --gres=gpu_mem:3G" in wait_cause(c, f"{array}_1", "completed")
        c.wait_for(lambda: c.sacct(cpu, "State") == "FAILED")
        assert why(c, cpu)["why"] == ["It failed with exit status 7."]

        c.wait_output(parts, "in")
        assert "with no GPU" in wait_cause(c, f"{parts}+0", "running")
        assert [use["limit_mib"] for use in why(c, f"{parts}+1")["live"]] == [4 * GIB]
        assert "probably refused" in wait_cause(c, once, "refused")
    finally:
        c.driver.set_exclusive("n2", 0, False)


def test_without_privatedata_others_are_told_what_they_cannot_learn(watched_cluster):
    c = watched_cluster
    job = c.sbatch("--gres=gpu_mem:10G", "-N2", script="echo in; sleep 600")
    whole = c.sbatch("--gres=gpu:1")
    c.wait_output(job, "in"), c.wait_state(whole, "RUNNING")
    assert [use["node"] for use in why(c, job)["live"]] == ["n1", "n2"]
    seen = why(c, job, user=c.bob)
    assert seen["live"] == []
    assert "only its owner and root may ask" in seen["why"][0]
    assert "with whole GPUs" in why(c, whole)["why"][0]
