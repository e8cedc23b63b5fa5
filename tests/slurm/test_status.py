"""`status` and `report` as an ordinary user runs them, on real Slurm."""

import contextlib
import json
import os
import signal
import socket
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.cluster import PACKED, wait_for
from support.holding import seen_holding

from slurm_fraction.core.proc_files import read_proc
from slurm_fraction.core.processes import Process

GIB = 1024
TOTAL = 79360


def status(c, *options, **how):
    return json.loads(c.out("slurm-fraction", "status", "--json", *options, **how))


def running(c, gres, *options, **how):
    job = c.sbatch(f"--gres={gres}", *options, **how)
    c.wait_state(job, "RUNNING")
    return job


def test_each_gpu_its_jobs_the_room_and_why_a_job_waits(hard_cluster):
    c = hard_cluster
    own = running(c, "gpu_mem:50G", "-wn1")
    other = running(c, "gpu_mem:10G", "-wn1", user=c.bob)
    shared = running(c, "gpu_mem:8G,mode:sm", "-wn1")
    whole = running(c, "gpu:1", "-wn2")
    waiting = c.sbatch("--gres=gpu_mem:30G", "-wn1")
    c.sbatch("--gres=gpu_mem:30G", "--hold", user=c.bob)
    wait_for(lambda: c.squeue(waiting, "Reason") != "None", "the scheduler to pass the job over")

    seen = status(c)
    assert [
        (gpu["node"], gpu["mode"], gpu["free_mib"], [(job["job_id"], job["mib"]) for job in gpu["jobs"]])
        for gpu in seen["gpus"]
    ] == [
        ("n1", "timeslice", TOTAL - 60 * GIB, [(own, 50 * GIB), (other, 10 * GIB)]),
        ("n1", "sm", TOTAL - 8 * GIB, [(shared, 8 * GIB)]),
        ("n2", "timeslice", 0, [(whole, None)]),
        ("n2", "sm", TOTAL, []),
    ]
    assert [wait["job_id"] for wait in seen["waiting"]] == [waiting]
    assert "needs 30G on one timeslice GPU; the most that is free is 17.5G" in seen["waiting"][0]["why"]
    assert [gpu["node"] for gpu in status(c, "-j", whole)["gpus"]] == ["n2"]

    # What it offers does start.
    c.cancel(waiting)
    offers = [word for word in c.out("slurm-fraction", "status").split() if word.startswith("--gres=")]
    assert offers == ["--gres=gpu_mem:17.5G,mode:timeslice", "--gres=gpu_mem:77.5G,mode:sm"]
    for offer in offers:
        c.wait_state(c.sbatch(offer), "RUNNING")
    assert status(c)["largest"][0]["mib"] == 0


def test_inside_a_job_it_shows_the_limit_and_live_use(hard_cluster):
    c = hard_cluster
    job = running(c, "gpu_mem:20G", "-wn1", script="slurm-fraction probe hold 7G --seconds 600")
    running(c, "gpu_mem:10G", "-wn1")
    inside = ("srun", "--overlap", f"--jobid={job}", "slurm-fraction", "status")

    def holding():
        (fraction,) = json.loads(c.out(*inside, "--json"))["fractions"]
        return (fraction["used_mib"] or 0) >= 7 * GIB and fraction

    fraction = wait_for(holding, "the agent to see the memory")
    assert (fraction["limit_mib"], fraction["level"]) == (20 * GIB, "hard")
    assert "Limit   20G, hard" in c.out(*inside)
    c.stop("agent-n1")
    blind = c.out(*inside)
    assert "Limit   20G, hard" in blind
    assert "Used    not measured" in blind


def test_a_jobs_name_forges_no_row(hard_cluster):
    c = hard_cluster
    honest = running(c, "gpu_mem:20G", "-wn1")
    record = "sf1:mode=sm;cap=hard;gpus=1;req_mib=1;limit_mib=1;peak_mib=1;avg_mib=1;sm_pct=1;end=ok"
    name = (
        f"a|b\nJobId={honest} JobName=x\n   JOB_GRES=shard:9\n999|x|root||COMPLETED|1|1|1||{record}|\x1b[2J"
    )
    running(c, "none", f"--job-name={name}", f"--comment={record}")
    odd = running(c, "gpu_mem:10G", "-wn1", "--job-name==a|b\x1b[2J[red]")
    held = [(job["job_id"], job["mib"]) for gpu in status(c)["gpus"] for job in gpu["jobs"]]
    assert held == [(honest, 20 * GIB), (odd, 10 * GIB)]

    c.cancel()
    c.record(honest), c.record(odd)
    asked = f"--jobs={honest},{int(honest) + 1},{odd}"
    jobs = json.loads(c.out("slurm-fraction", "report", "--json", asked))["jobs"]
    assert [(job["job_id"], job["name"]) for job in jobs] == [(honest, "sbatch"), (odd, "=a|b\x1b[2J[red]")]
    assert r"=a|b\x1b[2J[red]" in c.out("slurm-fraction", "report", asked)


def test_report_reads_sacct_and_its_saved_output_alike_and_its_advice_runs(hard_cluster):
    c = hard_cluster
    job = c.sbatch("--gres=gpu_mem:40G", "--job-name=sized", script=seen_holding(9))
    peak = int(c.record(job)["peak_mib"])
    filters = ("--name=sized", "-s", "CD", "-u", c.alice)
    (live,) = json.loads(c.out("slurm-fraction", "report", "--json", *filters))["jobs"]
    assert (live["job_id"], live["req_mib"], live["peak_mib"]) == (job, 40 * GIB, peak)
    columns = "JobID,JobName,User,Account,QOS,Partition,State,Submit,Start,End,AllocTRES,AdminComment"
    saved = c.out("sacct", "-P", "-j", job, "-o", columns)
    assert json.loads(c.out("slurm-fraction", "report", "-", "--json", input=saved))["jobs"] == [live]
    assert live["next_gres"] == "gpu_mem:11G"
    assert c.wait_ended(c.sbatch("--gres=gpu_mem:11G", script="slurm-fraction probe hold 9G")) == "COMPLETED"


@pytest.fixture(scope="module")
def private(make_module_cluster):
    with socket.create_server(("127.0.0.1", 0)) as free:
        listen = f"127.0.0.1:{free.getsockname()[1]}"
    fraction = {"metrics_listen": listen, **PACKED}
    c = make_module_cluster(nodes=1, slurm_conf="PrivateData=jobs", fraction=fraction)

    def is_served():
        with contextlib.suppress(OSError):
            return scrape(listen, "gpu_ready")

    wait_for(is_served, "the metrics")
    return c, listen


def test_privatedata_hides_others_jobs_but_not_the_room(private):
    c, _ = private
    own = running(c, "gpu_mem:20G")
    other = running(c, "gpu_mem:10G", user=c.bob)
    gpu = status(c)["gpus"][0]
    assert (gpu["free_mib"], [job["job_id"] for job in gpu["jobs"]]) == (TOTAL - 30 * GIB, [own])
    text = c.out("slurm-fraction", "status")
    assert gpu["exact"] == (c.release >= (23, 11))
    assert ("others 10G" if gpu["exact"] else "47.5G+") in text
    assert c.bob not in text
    assert "not yours to see" in c.run("slurm-fraction", "status", "-j", other, check=False).stderr


def scrape(listen, name, label="gpu"):
    """One metric's values, by a label."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{listen}/metrics") as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    return {
        s.labels[label]: s.value for f in families if f.name == f"slurm_fraction_{name}" for s in f.samples
    }


def used_bytes(listen):
    """Each GPU's figure. A scrape leaves out a GPU that takes over a second to answer."""
    return wait_for(
        lambda: len(used := scrape(listen, "gpu_memory_used_bytes")) == 2 and used, "both figures"
    )


@pytest.mark.parametrize("hidden", [False, True])
def test_a_gpu_stays_taken_when_one_of_its_jobs_ends(private, hidden):
    c, _ = private
    owner = c.bob if hidden else c.alice
    running(c, "gpu_mem:70G", user=owner)
    small = running(c, "gpu_mem:5G", user=owner)
    running(c, "gpu_mem:75G")
    c.cancel(small)
    seen = status(c)
    assert seen["gpus"][0]["free_mib"] == 7.5 * GIB
    assert [room["mib"] for room in seen["largest"]] == [7.5 * GIB]
    c.wait_state(c.sbatch(seen["largest"][0]["options"]), "RUNNING")


def test_the_metrics_are_served_without_root(private):
    c, listen = private
    child = c.wait_for(
        lambda: [p for p in Process.all() if f"metrics\0{listen}" in read_proc(p.pid, "cmdline")]
    )
    assert [(p.parent, p.real_uid()) for p in child] == [(c.pid("agent-n1"), os.getuid() or 65534)]


def test_privatedata_keeps_single_jobs_out_of_the_metrics(private):
    c, listen = private
    c.wait_output(running(c, "gpu_mem:20G", script="echo in; sleep 600"), "in")
    wait_for(lambda: scrape(listen, "gpu_fractions").get("0") == 1, "the fraction")
    assert scrape(listen, "job_memory_request_bytes", "job_id") == {}


@pytest.fixture
def labelled(private):
    """The site has chosen to show single jobs."""
    c, _ = private
    settings = c.etc / "fraction/fraction.yaml"
    text = settings.read_text()

    def reload_with(more):
        reloads = c.log("agent-n1").count("reloaded")
        settings.write_text(text + more)
        os.kill(c.pid("agent-n1"), signal.SIGHUP)
        wait_for(lambda: c.log("agent-n1").count("reloaded") > reloads, "the reload")

    reload_with("\nmetrics_labels: [user]\n")
    yield private
    reload_with("")


def test_the_agent_serves_its_jobs_metrics(labelled):
    c, listen = labelled
    job = running(c, "gpu_mem:20G", script="slurm-fraction probe hold 7G --seconds 600")
    wait_for(lambda: scrape(listen, "job_memory_used_bytes", "job_id").get(job, 0) >= 7 << 30, "the memory")


def test_a_whole_gpu_shows_its_use_and_is_not_ready(private):
    c, listen = private
    wait_for(lambda: scrape(listen, "gpu_ready") == {"0": 1, "1": 1}, "both GPUs to be ready")
    c.run("srun", "--gres=gpu_mem:5G", "slurm-fraction", "probe", "hold", "1G")
    c.cancel()
    whole = running(c, "gpu:1", script="slurm-fraction probe hold 70G --seconds 600")
    c.wait_output(whole, "\n")
    used = used_bytes(listen)
    assert (used["0"] // 2**30, used["1"]) == (70, 0)
    assert scrape(listen, "gpu_ready") == {"0": 0, "1": 1}
    assert scrape(listen, "gpu_healthy") == {"0": 1, "1": 1}

    c.wait_output(running(c, "gpu_mem:77G", script="echo in; sleep 600"), "in")
    assert scrape(listen, "gpu_ready") == {"0": 0, "1": 0}
    c.cancel()
    assert scrape(listen, "gpu_ready") == {"0": 1, "1": 1}
    assert used_bytes(listen) == {"0": 0, "1": 0}


def test_a_gpu_has_one_number_and_its_fault_shows_under_a_running_fraction(labelled):
    c, listen = labelled
    job = running(c, "gpu_mem:5G", script="slurm-fraction probe hold 1G --seconds 600")
    c.wait_output(job, "\n")
    gpu = c.driver.gpu("n1", 0)
    assert gpu["nvml_index"] != 0
    assert [found["index"] for found in status(c, "-j", job)["gpus"]] == [0]
    assert list(scrape(listen, "job_share_ratio")) == ["0"]
    assert list(scrape(listen, "job_share_ratio", "uuid")) == [gpu["uuid"]]
    c.driver.set_exclusive("n1", 0)
    try:
        report = c.run("slurm-fraction", "check", "--node=n1", user=c.admin, check=False).stdout
        assert f"[gpu-unfit] n1 GPU 0 ({gpu['uuid']})" in report
        wait_for(lambda: scrape(listen, "gpu_healthy") == {"0": 0, "1": 1}, "the fault in the metrics")
        assert used_bytes(listen)["0"] >= 1 << 30
    finally:
        c.driver.set_exclusive("n1", 0, False)


def test_a_hung_gpu_has_no_figure_and_holds_up_no_other(private):
    c, listen = private
    c.driver.set_hung("n1", 0)
    try:
        wait_for(lambda: scrape(listen, "gpu_memory_used_bytes") == {"1": 0}, "only GPU 1 to have a figure")
    finally:
        c.driver.set_hung("n1", 0, False)


def test_privatedata_may_hide_the_nodes_too(make_cluster):
    c = make_cluster(nodes=1, slurm_conf="PrivateData=jobs,nodes,partitions")
    if c.alice == c.admin:
        pytest.skip("needs a user who is not Slurm's administrator")
    held = c.sbatch("--gres=gpu_mem:20G", "--hold")
    seen = status(c)
    assert (seen["gpus"], [wait["job_id"] for wait in seen["waiting"]]) == ([], [held])
    assert "PrivateData" in seen["notes"][0]
