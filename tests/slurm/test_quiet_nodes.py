"""What nodes ask of slurmctld, what `check` sees of them, and what becomes of the site's own values."""

import json
import os
import re
import shlex
import signal
import subprocess
import time
from collections import Counter

import pytest
from support import sites
from support.node import reload_agent

from slurm_fraction.sandbox import services
from slurm_fraction.slurm.nodes import agent_note, node_entry
from slurm_fraction.slurm.nodes.unfit_gpus import RAISED_WEIGHTS

pytestmark = pytest.mark.every_release

#: What slurmd and our look at the counters send.
NOT_THE_AGENTS = ("REQUEST_STATS_INFO", "MESSAGE_NODE_REGISTRATION_STATUS", "ACCOUNTING_REGISTER_CTLD")


@pytest.fixture(scope="module")
def c(make_module_cluster):
    return make_module_cluster(driver=580)


@pytest.fixture(autouse=True)
def announced(c, client):
    """Each test starts from agents that have said all that they have to say."""
    c.wait_for(lambda: all(c.log(f"agent-{node}").count("trial client ran") >= 2 for node in c.nodes))
    c.wait_for(lambda: all(agent_note.running_in(node_entry.read(client, n).extra) for n in c.nodes))


def requests(c):
    found = re.findall(r"(?m)^\s+([A-Z_]+) +\( *\d+\) count:(\d+)", c.out("sdiag", user=c.admin))
    assert "REQUEST_UPDATE_NODE" in dict(found)
    return Counter({name: int(count) for name, count in found if name not in NOT_THE_AGENTS})


def set_on_n1(c, *settings):
    c.run("scontrol", "update", "NodeName=n1", *settings, user=c.admin)


def gpu(c, verb):
    return c.out("slurm-fraction", "gpu", verb, "0", "--node=n1", user=c.admin)


def verdicts(c):
    report = json.loads(c.out("slurm-fraction", "check", "--json", user=c.admin, check=False))
    found = (f for f in report["findings"] if f["code"].startswith(("agent-", "node-weight")))
    return [(f["code"], f["where"], f["severity"]) for f in found]


def after_stop(c):
    """Run what systemd runs after the agent has ended."""
    unit = (c.etc / "fraction" / "slurm-fraction-agent.service").read_text()
    argv = shlex.split(re.search("(?m)^ExecStopPost=-(.*)", unit)[1])
    subprocess.run([*argv, "--node=n1"], env=services.environment(c.sandbox, "n1"), check=True)


# The longer wait outlasts every round of the agent's that could ask slurmctld.
@pytest.mark.parametrize(
    "seconds", [12, pytest.param(660, marks=[pytest.mark.slow, pytest.mark.timeout(900)])]
)
def test_healthy_idle_nodes_send_slurmctld_nothing(c, seconds):
    job = c.out("srun", "--gres=gpu_mem:5G", "printenv", "SLURM_JOB_ID")
    c.wait_ended(job)
    c.record(job)
    time.sleep(3)  # The node tells job_submit of the run while it writes the record.
    before = requests(c)
    time.sleep(seconds)
    assert requests(c) - before == {}


def test_a_node_writes_once_for_each_change_and_never_fetches_the_table_of_nodes(c):
    # With n2 full, Slurm sends fractions to n1 whatever its weight.
    c.wait_state(c.sbatch("--gres=gpu:2", "-w", "n2"), "RUNNING")
    before = requests(c)
    reload_agent(c, "reloaded the settings")
    gpu(c, "drain")
    refused = c.sbatch("--gres=gpu_mem:5G")
    c.wait_for(lambda: f"job {refused}: it waits for another node" in c.log("agent-n1"))
    gpu(c, "resume")
    sent = requests(c) - before
    assert (sent["REQUEST_UPDATE_NODE"], sent["REQUEST_NODE_INFO"]) == (2, 0)


def weight(c, node="n1"):
    return int(re.search(r" Weight=(\d+)", c.out("scontrol", "show", "node", node))[1])


@pytest.mark.parametrize("own", [0, 1300007, 12345678, 3_000_000_000])
def test_a_weight_comes_back_although_sinfo_may_cut_it_short(c, own):
    set_on_n1(c, f"Weight={own}")
    gpu(c, "drain")
    assert weight(c) >= max(own, len(RAISED_WEIGHTS))
    gpu(c, "resume")
    assert weight(c) == own
    set_on_n1(c, "Weight=1")


def test_the_sites_values_come_back_whoever_wrote_in_between(c, client):
    set_on_n1(c, "Weight=7")
    gpu(c, "drain")
    assert weight(c) == RAISED_WEIGHTS[7]
    ticket = os.fsdecode(b' "ticket" 4711, caf\xe9\r\n   second line ')
    client.run("scontrol", "update", "NodeName=n1", f"Comment={ticket}")
    assert verdicts(c) == [("node-weight", "n1", "warning")]
    c.restart("agent-n1")
    c.wait_for(lambda: "is unfit" in node_entry.read(client, "n1").comment)
    client.run("scontrol", "update", "NodeName=n1", f"Comment={ticket}")
    gpu(c, "resume")
    c.wait_for(lambda: node_entry.read(client, "n1").weight == 7)
    gpu(c, "drain")
    gpu(c, "resume")
    entry = node_entry.read(client, "n1")
    assert (entry.weight, entry.comment) == (7, ticket)
    set_on_n1(c, "Weight=1", "Comment=")


def test_check_finds_an_agent_that_has_crashed_or_is_old(c, client):
    assert verdicts(c) == []
    running = agent_note.running_in(node_entry.read(client, "n1").extra)
    c.stop("agent-n1", signal.SIGKILL)
    after_stop(c)
    assert verdicts(c) == [("agent-down", "n1", "error")]
    before = requests(c)
    after_stop(c)
    assert requests(c) == before

    set_on_n1(c, f"Extra={agent_note.with_note('', str(running._replace(version='0.1.0')))}")
    assert verdicts(c) == [("agent-version", "n1", "warning")]
    set_on_n1(c, f"Extra={agent_note.with_note('', str(running._replace(time=1)))}")
    assert verdicts(c) == [("agent-down", "n1", "error")]


def test_a_stop_is_seen_just_after_slurmctld_has_started_and_outside_all_partitions(c, client):
    c.wait_state(c.sbatch("--gres=gpu_mem:5G", "-w", "n1"), "RUNNING")
    gpu(c, "drain")
    c.restart("slurmctld")
    c.stop("agent-n1")
    assert "GPU 0 is unfit" in node_entry.read(client, "n1").comment
    assert sites.errors(c, "slurm-fraction", "check").keys() == {"agent-down"}

    c.cancel()
    c.run("scontrol", "update", "PartitionName=gpu", "Nodes=n2", user=c.admin)
    c.start("agent-n1")
    assert "shared again" in gpu(c, "resume")
    assert (verdicts(c), weight(c)) == ([], 1)
    c.stop("agent-n1")
    c.run("scontrol", "update", "PartitionName=gpu", "Nodes=n1,n2", user=c.admin)
    assert verdicts(c) == [("agent-down", "n1", "error")]


def test_an_overwritten_note_is_unknown_and_removal_needs_no_agent(c, client):
    own = '{"rev": 1.10,"name":"\\u00e9" }'
    set_on_n1(c, f"Extra={own}", "Weight=7", "Comment=rack 4")
    assert verdicts(c) == [("agent-unknown", "n1", "warning")]
    reload_agent(c, "reloaded the settings")
    c.wait_for(lambda: verdicts(c) == [])
    assert json.loads(node_entry.read(client, "n1").extra)["rev"] == 1.1

    gpu(c, "drain")
    c.retire("agent-n1")
    assert ("agent-down", "n1", "error") in verdicts(c)
    c.run("slurm-fraction", "configure", "--remove", user=c.admin)
    first, second = (node_entry.read(client, node) for node in c.nodes)
    assert (first.weight, first.comment, first.extra) == (7, "rack 4", own)
    assert (second.weight, second.comment, second.extra) == (1, "", "")
