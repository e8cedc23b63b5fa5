"""An admin's everyday work on one cluster: a pilot, changes, a GPU under repair, a class and scavengers."""

import dataclasses
import json
import re
import shutil
import socket
import subprocess
import urllib.request

import pytest
import yaml
from support import sites
from support.cluster import PACKED
from support.guide import commands, follow, systemctl
from support.node import reload_agent

from slurm_fraction.sandbox import services, supervisor

PREEMPTION = "PreemptType=preempt/qos\nPreemptMode=REQUEUE\nAccountingStorageEnforce=limits,qos"


@pytest.fixture(scope="module")
def c(make_module_cluster):
    with socket.create_server(("127.0.0.1", 0)) as free:
        listen = f"127.0.0.1:{free.getsockname()[1]}"
    fraction = {"metrics_listen": listen, **PACKED}
    cluster = make_module_cluster(nodes=1, slurm_conf=PREEMPTION, fraction=fraction)
    cluster.listen = listen
    cluster.run("sacctmgr", "-i", "add", "account", "lab", user=cluster.admin)
    cluster.run(
        "sacctmgr", "-i", "add", "user", cluster.alice, "account=lab", user=cluster.admin, check=False
    )
    cluster.wait_for(lambda: not cluster.run("sbatch", "--test-only", "--wrap=true", check=False).returncode)
    return cluster


def findings(c, code):
    done = c.run("slurm-fraction", "check", "--json", user=c.admin, check=False)
    report = json.loads(done.stdout)
    return [finding for finding in report["findings"] if finding["code"] == code]


def change(c, **settings):
    path = c.sandbox.fraction_yaml
    path.write_text(yaml.safe_dump({**yaml.safe_load(path.read_text()), **settings}))
    done = json.loads(c.out("slurm-fraction", "configure", "--apply", "--json", user=c.admin))
    return [step["action"] for step in done["steps"]]


def metrics(c):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://{c.listen}/metrics", timeout=60) as answer:
            return answer.read().decode()
    except OSError:
        return ""


def test_a_reload_takes_up_settings_and_harms_no_job(c):
    script = "echo up; until [ -e go ]; do sleep 0.1; done; slurm-fraction probe hold 30G; echo exit $?"
    job, agent = c.sbatch("--gres=gpu_mem:20G", script=script), c.pid("agent-n1")
    c.wait_output(job, "up")
    assert "user=" not in c.wait_for(lambda: f'job_id="{job}"' in (text := metrics(c)) and text)

    assert change(c, metrics_labels=["user", "account"]) == ["copy", "reload-agent", "check"]
    assert "agent-stale" in sites.errors(c, "slurm-fraction", "check", "--node=n1")
    reload_agent(c, "reloaded the settings")
    assert re.search(f'account="{c.squeue(job, "Account")}".*user="{c.alice}"', metrics(c))

    good = c.sandbox.installed_yaml.read_text()
    c.sandbox.installed_yaml.write_text(good + "enforcment: hard\n")
    reload_agent(c, "keeping the old settings")
    c.sandbox.installed_yaml.write_text(good)

    change(c, record_field="SystemComment")
    reload_agent(c, "with 1 jobs taken over")
    assert c.pid("agent-n1") == agent
    assert findings(c, "agent-stale") == findings(c, "agent-down") == []
    c.write("go", "")
    c.wait_output(job, "exit 3")
    assert c.record(job, "SystemComment")["end"] == "ok"
    assert c.sacct(job, "AdminComment") == ""


def test_a_gpu_is_taken_out_and_put_back(c):
    drain, resume = commands(c, "Take a GPU out of sharing")
    running = c.sbatch("--gres=gpu_mem:5G", script="echo up; sleep 600")
    c.wait_output(running, "up")
    assert f"run on until they end: {running}" in c.out("sh", "-c", f"{drain} --node n1", user=c.admin)
    assert re.search("n1 GPU 0 takes no fractions: .*ECC errors", c.out("slurm-fraction", "status"))
    assert [(f["where"], f["severity"]) for f in findings(c, "gpu-drained")] == [("n1 GPU 0", "warning")]
    refused = c.sbatch("--gres=gpu_mem:5G")
    c.wait_for(lambda: "ECC errors" in c.squeue(refused, "Comment"))
    scraped = c.wait_for(lambda: metrics(c))
    assert 'slurm_fraction_refusals_total{node="n1"} 1.0' in scraped
    assert re.search(r'gpu_ready{gpu="0".* 0.0', scraped)
    assert re.search(r'gpu_healthy{gpu="0".* 1.0', scraped)
    assert c.state(running) == "RUNNING"

    assert "shared again" in c.out("sh", "-c", f"{resume} --node n1", user=c.admin)
    assert " Weight=1 " in c.out("scontrol", "show", "node", "n1")
    c.run("srun", "--gres=gpu_mem:5G", "true")
    wrong = c.run("slurm-fraction", "gpu", "drain", "7", "--node=n1", user=c.admin, check=False)
    assert "it shares 0, 1" in wrong.stderr


@pytest.mark.slow
def test_a_class(c, request):
    request.addfinalizer(
        lambda: (c.cancel(), c.run("scontrol", "delete", "ReservationName=cs101", user=c.admin))
    )
    follow(c, "Run a class")
    options = ("-A", "cs101", "--reservation=cs101")
    first = c.wait_for(
        lambda: c.run(
            "sbatch", *options, "--gres=gpu_mem:lab", "--parsable", "--wrap=sleep 600", check=False
        ).stdout.strip()
    )
    second = c.sbatch(*options, "--gres=gpu_mem:lab")
    c.wait_state(first, "RUNNING")
    c.wait_for(lambda: c.squeue(second, "Reason").startswith("QOSMax"))
    assert c.run("sbatch", *options, "--gres=gpu_mem:9G", "--wrap=true", check=False).returncode

    def offers():
        return [
            room["options"] for room in json.loads(c.out("slurm-fraction", "status", "--json"))["largest"]
        ]

    assert "cs101" not in str(offers())
    c.run("sacctmgr", "-i", "modify", "user", c.alice, "set", "DefaultAccount=cs101", user=c.admin)
    c.wait_for(lambda: "--reservation=cs101 --gres=gpu_mem:8G,mode:timeslice" in offers())
    c.run("sacctmgr", "-i", "modify", "user", c.alice, "set", "DefaultAccount=lab", user=c.admin)


def test_scavengers_make_way_all_at_once(c):
    follow(c, "Make fractions preemptible")
    c.wait_for(
        lambda: not c.run("sbatch", "--test-only", "--qos=scavenger", "--wrap=true", check=False).returncode
    )
    array = c.sbatch("--qos=scavenger", "--gres=gpu_mem:19G", "--array=1-8")
    c.wait_state(array, "RUNNING")
    job = c.sbatch("--gres=gpu_mem:77G", script="echo ran")
    # One at a time, the four on a GPU would take a minute and a half.
    c.wait_output(job, "ran", timeout=80)
    assert c.state(array).split().count("PENDING") >= 4


@pytest.mark.slow
def test_a_minimum_of_gpus_is_named_and_its_remedy_works(c):
    c.run("sacctmgr", "-i", "modify", "qos", "normal", "set", "MinTRESPerJob=gres/gpu=1", user=c.admin)
    (found,) = findings(c, "gpu-minimum")
    c.run("sh", "-c", found["remedy"], user=c.admin)
    assert (found["severity"], findings(c, "gpu-minimum")) == ("error", [])


@pytest.mark.slow
def test_the_controller_sees_every_node(make_cluster):
    c = make_cluster(nodes=4, gpus=1, driver=580)

    c.wait_for(lambda: c.out("scontrol", "show", "node").count("slurm_fraction") == 4)
    c.stop("agent-n1")
    c.stop("agent-n2")
    c.stop("agent-n4")
    c.stop("slurmd-n4")
    c.run("scontrol", "update", "NodeName=n4", "State=DOWN", "Reason=off", user=c.admin)
    c.driver.set_exclusive("n3", 0)
    change(c, enforcement="hard", shard_size="512M")
    report = json.loads(c.out("slurm-fraction", "check", "--json", user=c.admin, check=False))
    found = {(f["code"], f["where"]) for f in report["findings"]}
    assert found >= {("agent-down", "n[1-2]"), ("agent-stale", "n3")}
    assert found >= {("restart-needed", "slurmctld"), ("slurmd-stale", "n[1-3]")}
    assert not any("n4" in where for _, where in found)
    c.wait_for(lambda: "is unfit" in c.out("scontrol", "show", "node", "n3"))
    assert [f["where"] for f in findings(c, "gpu-unfit")] == ["n3 GPU 0"]


def only_paths(sandbox):
    paths = yaml.safe_load(sandbox.fraction_yaml.read_text())["paths"]
    sandbox.fraction_yaml.write_text("")
    (sandbox.root / "paths.json").write_text(json.dumps(paths))


@pytest.mark.slow
def test_a_pilot_needs_nothing_on_other_nodes(make_cluster):
    c = make_cluster(site="stock", gpu_memory_mib=81559, edit=only_paths)
    # n2 keeps the files that it had, in a directory of its own.
    stock = shutil.copytree(c.etc, c.dir / "stock") / "slurm.conf"
    c.retire("slurmd-n2")
    slurmd = services.define(c.sandbox, "slurmd-n2")
    supervisor.start(c.sandbox, dataclasses.replace(slurmd, env={**slurmd.env, "SLURM_CONF": str(stock)}))
    steps = commands(c, "Pilot")
    assert len(steps) + 2 <= 10
    for step in steps:
        words = step.removeprefix("ssh n1 ").split()
        if words[0] == "systemctl":
            systemctl(c, *words[1:], nodes=["n1"])
        elif words[:2] == ["slurm-fraction", "check"]:
            assert sites.errors(c, *words) == {}
        elif words[0] != "scp":
            paths = (c.dir / "paths.json").read_text()
            c.run("sh", "-ec", step.replace("{models:", f"{{paths: {paths}, models:"), user=c.admin)
    assert c.out("srun", "--gres=gpu_mem:20G", "printenv", "SLURMD_NODENAME") == "n1"

    def whole_gpu_job_runs():
        job = c.sbatch("--gres=gpu:1", script="srun printenv SLURMD_NODENAME")
        assert (c.wait_ended(job), c.output(job)) == ("COMPLETED", "n2\n")

    ours = c.etc / "fraction"
    for hook in ("prolog.d", "epilog.d", "task_prolog"):
        (ours / hook).rename(ours / f"{hook}.away")
    whole_gpu_job_runs()
    for hook in ("prolog.d", "epilog.d", "task_prolog"):
        (ours / f"{hook}.away").rename(ours / hook)
    # Now it has the new ones, and no program.
    c.restart("slurmd-n2")
    (ours / "hooks.env").write_text(
        re.sub("SF_PYTHON=.*", "SF_PYTHON=/absent", (ours / "hooks.env").read_text())
    )
    whole_gpu_job_runs()
    assert c.node_state("n2") == "idle"


@pytest.mark.slow
def test_one_gpu_leaves_the_files_while_fractions_use_another_node(make_cluster):
    c = make_cluster(driver=580)
    here, there = (c.sbatch("--gres=gpu_mem:70G", "-w", node) for node in c.nodes)
    waiting = c.sbatch("--gres=gpu_mem:70G", "-w", "n2", "--hold")
    c.wait_state(f"{here},{there}", "RUNNING")
    conf, gres = c.etc / "slurm.conf", c.etc / "gres.conf"
    conf.write_text(conf.read_text().replace("Gres=gpu:h100:2", "Gres=gpu:h100:1", 1))
    gres.write_text(re.sub("NodeName=n1 Name=gpu .*\n", "", gres.read_text(), count=1))
    refused = c.run("slurm-fraction", "configure", "--apply", user=c.admin, check=False)
    assert f"fractional jobs {here};" in refused.stderr
    c.cancel(here)
    assert "On n1: systemctl restart slurmd" in c.out("slurm-fraction", "configure", "--apply", user=c.admin)
    assert c.state(waiting) == "PENDING"


def all_dynamic(sandbox):
    text = sandbox.slurm_conf.read_text()
    text = re.sub("(?m)^NodeName=.*\n", "", text).replace("Nodes=n1", "Nodes=ALL")
    (sandbox.root / "dynamic.conf").write_text(
        text + f"MaxNodeCount=8\nTreeWidth=65533\nSlurmdPort={sandbox.ports['n1']}\n"
    )


@pytest.mark.slow
def test_only_dynamic_nodes(make_cluster):
    c = make_cluster(site="stock", nodes=1, edit=all_dynamic)
    c.retire("slurmd-n1")
    c.stop("slurmctld")
    (c.etc / "slurm.conf").write_text((c.dir / "dynamic.conf").read_text())
    (c.etc / "fraction-nodes.conf").write_text("NodeName=n[1-4] Gres=gpu:h100:2\n")
    (c.etc / "gres.conf").write_text((c.etc / "gres.conf").read_text().replace("NodeName=n1 ", ""))
    told = c.out("slurm-fraction", "configure", "--apply", "--force", user=c.admin)
    gres = re.search(r"put (Gres=\S+) in the --conf", told)[1]
    c.start("slurmctld")
    service = services.define(c.sandbox, "slurmd-n1")
    conf = f"{gres} NodeAddr=127.0.0.1 RealMemory=4096"
    slurmd = c.popen(
        *service.argv, "-Z", "--conf", conf, user=c.admin, env=service.env, stderr=subprocess.DEVNULL
    )
    c.wait_for(lambda: "shard" in c.out("sinfo", "-h", "-o", "%G"), timeout=20)
    c.start("agent-n1")
    job = c.sbatch("--gres=gpu_mem:20G", script="slurm-fraction probe hold 30G; echo exit $?")
    c.wait_output(job, "exit 3", timeout=30)
    assert c.record(job)["limit_mib"] == "20480"
    assert sites.errors(c, "slurm-fraction", "check") == {}
    assert slurmd.poll() is None
