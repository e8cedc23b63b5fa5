"""`report` on real jobs: live, from a saved file, and beside sreport."""

import json
import re
import time
from datetime import datetime, timedelta

import pytest
from support.cluster import wait_for
from support.database import EVENTS, JOBS, STEPS, sql
from support.holding import seen_holding
from support.reports import jobstats

from slurm_fraction.sandbox.site_files import CLUSTER

GIB = 1024
UNIX = {"SLURM_TIME_FORMAT": "%s"}
SAVED = "JobID,JobName,User,Account,QOS,Partition,State,Submit,Start,End,AllocTRES,AdminComment,SystemComment"


@pytest.fixture(scope="module")
def c(make_module_cluster):
    c = make_module_cluster(nodes=2, slurm_conf="AccountingStorageTRES=gres/gpu,gres/gpumem")
    c.run("sacctmgr", "-i", "add", "account", "lab", user=c.admin)
    c.run("sacctmgr", "-i", "add", "user", c.alice, "account=lab", user=c.admin, check=False)
    wait_for(
        lambda: c.alice in c.out("scontrol", "show", "assoc_mgr", "flags=assoc", user=c.admin), "the user"
    )
    return c


def live(c, *options):
    return json.loads(c.out("slurm-fraction", "report", "--json", *options, check=False))


def reported(c, job, *options, columns=SAVED):
    """The job's runs, which a saved file must give just as sacct does."""
    found = live(c, "-j", job, *options)
    saved = c.out("sacct", "-XDP", "-j", job, "-o", columns)
    from_file = json.loads(c.out("slurm-fraction", "report", "-", "--json", "-j", job, *options, input=saved))
    assert (from_file["jobs"], from_file["total"]) == (found["jobs"], found["total"])
    return found["jobs"]


def times(c, job, field):
    argv = ("sacct", "-nXDP", "-j", job, "-o", field)
    return [int(text) for text in c.out(*argv, env=UNIX).split()]


def let_a_second_pass():
    second = int(time.time())
    wait_for(lambda: time.time() > second + 2)


def test_a_suspended_job_is_counted_for_as_long_as_it_held_its_memory(c):
    job = c.sbatch("--gres=gpu_mem:60G", script="echo up; sleep 600")
    c.wait_output(job, "up")
    c.run("scontrol", "suspend", job, user=c.admin)
    let_a_second_pass()
    c.run("scontrol", "resume", job, user=c.admin)
    c.cancel(job)
    c.record(job)
    (start,), (end,), (elapsed,) = (times(c, job, field) for field in ("Start", "End", "ElapsedRaw"))
    assert elapsed < end - start
    (run,) = reported(c, job, columns=f"{SAVED},Suspended")
    assert run["gib_hours"] == round(60 * (end - start) / 3600, 4)


@pytest.mark.parametrize("columns", [SAVED, SAVED.replace("AllocTRES,", "")])
def test_a_job_that_shrank_is_one_job_at_each_size_in_turn(c, columns):
    job = c.sbatch("--gres=gpu_mem:10G", "-N2", script="echo up; sleep 600")
    c.wait_output(job, "up")
    let_a_second_pass()
    c.run("scontrol", "update", f"job={job}", "NodeList=n1")
    let_a_second_pass()
    c.cancel(job)
    c.record(job, "SystemComment")
    start, (shrunk, end) = times(c, job, "Start")[0], times(c, job, "End")
    expected = round(10 * (2 * (shrunk - start) + (end - shrunk)) / 3600, 4)
    assert [run["gib_hours"] for run in reported(c, job, columns=columns)] == [expected]


def test_every_run_of_requeued_jobs_is_reported_and_the_advice_holds_them_all(c):
    task = c.write("task", "#!/bin/bash\ngib=$1\n" + seen_holding("$gib") + "kill %1")
    script = f"run=${{SLURM_RESTART_COUNT:-0}}\nsrun {task} $((8 - 2 * run))\n"
    script += '[ "$run" = 3 ] || { scontrol requeue "$SLURM_JOB_ID"; sleep 600; }'
    jobs = [c.sbatch("--gres=gpu_mem:20G", "--requeue", f"-N{nodes}", script=script) for nodes in (1, 1, 2)]

    def completed():
        for job in jobs:
            begins = c.out("squeue", "-h", "-tPD", "-j", job, "-OEligibleTime", env=UNIX)
            if begins.isdecimal() and int(begins) > time.time() + 10:
                c.hurry(job, check=False)
        return all(c.state(job) == "COMPLETED" for job in jobs)

    wait_for(completed, "the last runs", 280)
    for job in jobs:
        c.record(job)
        wait_for(lambda job=job: all(run["end"] for run in live(c, "-j", job)["jobs"]), "every run's figures")
        runs = reported(c, job)
        assert [(run["peak_mib"] // GIB, run["next_gres"]) for run in runs] == [
            (gib, "gpu_mem:10G") for gib in (8, 6, 4, 2)
        ]
        # This period ends before the rows that may carry the first run's figures.
        until = datetime.fromtimestamp(runs[0]["start"] + 1).isoformat()
        (first,) = reported(c, job, "-E", until)
        assert (first["peak_mib"], first["next_gres"]) == (runs[0]["peak_mib"], "gpu_mem:10G")


def test_whole_gpu_jobs_are_sized_from_slurms_steps_and_from_jobstats(c):
    stepped, watched = (c.sbatch("--gres=gpu:1", f"-J{name}", script="true") for name in ("steps", "stats"))
    for job in (stepped, watched):
        c.wait_ended(job)
        c.wait_accounted(job)
    # Slurm gathers gres/gpumem only through a real driver, so the figure is put where slurmstepd would.
    tres = sql(c, "select id from tres_table where name='gpumem'").strip()
    step = f"job_db_inx in (select job_db_inx from {JOBS} where id_job={stepped})"
    sql(c, f"update {STEPS} set tres_usage_in_max='{tres}={36266 << 20}' where {step} and step_name='batch'")
    sql(c, f"update {JOBS} set admin_comment='{jobstats(9)}' where id_job={watched}")
    found = live(c, "--name=steps,stats")
    advised = {
        each["name"]: (each["peak_mib"], each["next_gres"]) for each in found["whole_gpus"]["suggestions"]
    }
    assert advised == {"steps": (36266, "gpu_mem:41G"), "stats": (9 * GIB, "gpu_mem:11G")}
    assert found["jobs"] == []
    saved = c.out("sacct", "-DP", "--name=steps,stats", "-o", f"{SAVED},NTasks,TRESUsageInMax,TRESUsageInTot")
    from_file = json.loads(c.out("slurm-fraction", "report", "-", "--json", input=saved))
    # Only a saved file leaves open whether the nodes have these.
    from_file["whole_gpus"].update(cpus_needed_per_gpu=None, ram_mib_needed_per_gpu=None)
    assert from_file == found
    assert "--gres=gpu_mem:41G" in c.out("slurm-fraction", "report", "-j", stepped)
    assert "--gres=gpu_mem:41G" in c.out("slurm-fraction", "why", stepped)
    # INFINITE64, NO_VAL64, three times NVML's "not available", and more than the card has.
    for size in (2**64 - 1, 2**64 - 2, 2**64 - 3, 120000 << 20):
        sql(c, f"update {STEPS} set tres_usage_in_max='{tres}={size}' where {step} and step_name='batch'")
        whole = live(c, "--name=steps")["whole_gpus"]
        assert (whole["jobs"], whole["measured_jobs"], whole["suggestions"]) == (1, 0, [])


def test_fractions_free_no_gpu_whose_cpus_or_ram_are_taken(c):
    gpus = int(re.search(r"gpu:\w+:(\d+)", c.out("sinfo", "-hN", "-o%G"))[1])
    cpus, mib = (int(c.out("sinfo", "-hN", f"-o%{field}").split()[0]) // gpus for field in "cm")
    asks = {"cpus": (f"-c{cpus}", "--mem=1G"), "ram": (f"--mem={mib}",), "light": ("--mem=1G",)}
    jobs = [c.sbatch("--gres=gpu:1", f"-J{name}", *ask, script="true") for name, ask in asks.items()]
    for job in jobs:
        c.wait_ended(job)
        c.wait_accounted(job)
        an_hour = "time_submit=time_end-3600, time_start=time_end-3600"
        sql(c, f"update {JOBS} set admin_comment='{jobstats(5)}', {an_hour} where id_job={job}")
    freed = {name: live(c, f"--name={name}")["whole_gpus"]["gpu_hours_freed"] for name in asks}
    assert freed == {"cpus": 0, "ram": 0, "light": 0.8571}
    assert "CPUs or RAM run out first" in c.out("slurm-fraction", "report", "--name=cpus")
    assert "only on nodes" not in c.out("slurm-fraction", "report", "--name=light")


def test_an_array_gets_one_size_and_the_page_knows_the_cluster(c):
    name = "a|b\n<i>"
    script = "gib=$SLURM_ARRAY_TASK_ID\n" + seen_holding("$gib") + "kill %1"
    array = c.sbatch("--gres=gpu_mem:20G", "--array=2,6", f"-J{name}", script=script)
    wait_for(lambda: [run["end"] for run in live(c, "-j", array)["jobs"]] == ["ok"] * 2, "both records")
    (found,) = live(c, "-j", array, "--by=name")["names"]
    assert (found["name"], found["jobs"], found["next_gres"]) == (name, 2, "gpu_mem:8G")
    partition, qos = (c.sacct(f"{array}_2", field) for field in ("Partition", "QOS"))
    assert [row["partition"] for row in live(c, "--by=partition")["partitions"]] == [partition]
    assert [row["qos"] for row in live(c, "--by=qos")["qos"]] == [qos]
    c.run("slurm-fraction", "report", "--html=page.html")
    page = c.out("cat", "page.html")
    gpus = sum(int(n) for n in re.findall(r"Gres=gpu:\w+:(\d+)", c.out("scontrol", "show", "nodes")))
    assert f"GPU usage: {CLUSTER}" in page
    assert f"capacity, {gpus} GPUs" in page


def test_months_agree_with_sreport(c):
    plain = c.sbatch("--gres=gpu_mem:5G", "-Jmonthly", script="true")
    c.record(plain)
    c.wait_accounted(plain)
    # The sandbox has no past, so the job is moved into one: two days around the end of a month.
    this_month = datetime.now().replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    first = (this_month - timedelta(1)).replace(day=1)
    days = [first + timedelta(days) for days in (-2, 0, 2)]
    start, end = (int((first + timedelta(days)).timestamp()) for days in (-1, 1))
    moved = f"time_submit={start}, time_eligible={start}, time_start={start}, time_end={end}"
    sql(c, f"update {JOBS} set {moved} where id_job={plain}")
    sql(c, f"update {EVENTS} set time_start={start - 86400} where node_name=''")
    since, middle, until = (day.isoformat() for day in days)
    c.run("sacctmgr", "-i", "rollup", since, until, user=c.admin)
    for period in ((since, middle), (middle, until), (since, until)):
        report = ("cluster", "AccountUtilizationByUser", f"start={period[0]}", f"end={period[1]}")
        rows = c.out(
            "sreport", "-nP", "-tseconds", "-Tgres/shard", *report, "format=Login,Used", user=c.admin
        )
        shard_seconds = int(dict(row.split("|") for row in rows.splitlines())[c.alice])
        window = ("-S", period[0], "-E", period[1])
        assert live(c, *window)["total"]["gib_hours"] == shard_seconds / 4 / 3600 > 0
        assert len(reported(c, plain, *window)) == 1


def test_a_period_finds_a_runs_record_on_a_row_that_lies_outside_it(c):
    script = '[ "$SLURM_RESTART_COUNT" ] && exit\n' + seen_holding(3) + "wait"
    job = c.sbatch("--gres=gpu_mem:10G", "--requeue", "-wn1", script=script)
    c.wait_output(job, "seen")
    c.stop("agent-n1")  # Its part then arrives after the next run's row.
    c.run("scontrol", "requeue", job)
    c.wait_state(job, "PENDING")
    c.run("scontrol", "update", f"job={job}", "ReqNodeList=n2", "StartTime=now+2", user=c.admin)
    c.wait_ended(job)
    c.wait_accounted(job)
    c.start("agent-n1")
    wait_for(
        lambda: c.out("sacct", "-nXDP", "-j", job, "-oSystemComment").count(";end=") == 2, "both records"
    )
    # No query by time finds a row that has no eligible time, as that of a held job.
    sql(c, f"update {JOBS} set time_eligible=0 where id_job={job} order by time_submit desc limit 1")
    (first,) = [run for run in live(c, "-S", "now-1hour")["jobs"] if run["job_id"] == job]
    assert first["state"] == "REQUEUED"
    assert (first["peak_mib"] or first["seen_mib"]) // GIB == 3
