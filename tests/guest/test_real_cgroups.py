"""Hard caps on the kernel's own cgroup v2 under systemd, with the agent run from its real unit.

These tests change the machine's cgroups and units, so they run only in `scripts/in-guest`.
The driver is still the simulated one, which reads the real tree.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import sqlite3
from pathlib import Path

import pytest
from support.cluster import PATIENCE, start_cluster

from slurm_fraction.sandbox import services

pytestmark = pytest.mark.skipif(
    "SLURM_FRACTION_TEST_GUEST" not in os.environ,
    reason="needs the guest: scripts/in-guest pytest tests/guest",
)

CGROUPS = Path("/sys/fs/cgroup")
SCOPE = CGROUPS / "system.slice/n1_slurmstepd.scope"
UNIT = "slurm-fraction-agent.service"
TOTAL = "nvidia-smi --query-gpu=memory.total --format=csv,noheader,nounits"
#: slurmstepd gives its own cgroup a second to empty, and says so in the job's output if it hears nothing.
STEPD_TIMEOUT = re.compile(r".*Timeout waiting for \S+/slurm/cgroup\.events to become empty\.")


@pytest.fixture(scope="module", params=["Alloc", "Alloc,Contain,RunInJob"])
def cluster(request):
    with start_cluster(nodes=1, sm_gpus=1, real_cgroups=True) as c:
        c.retire("agent-n1")
        _set_prolog_flags(c, request.param)
        _install_unit(c)
        c.run("systemctl", "start", UNIT, user=c.admin)
        yield c
        c.run("systemctl", "stop", UNIT, user=c.admin)


@pytest.fixture(autouse=True)
def agent_log(cluster):
    yield
    cluster.run("journalctl", "--unit", UNIT, "--lines=30", "--output=cat", user=cluster.admin)


def _set_prolog_flags(c, flags):
    text = c.sandbox.slurm_conf.read_text()
    if not re.search(rf"(?m)^PrologFlags={flags}(\s|$)", text):
        c.sandbox.slurm_conf.write_text(re.sub(r"(?m)^PrologFlags=.*", f"PrologFlags={flags}", text))
        c.restart("slurmctld", "slurmd-n1")
        services.wait_for_nodes(c.sandbox)


def _install_unit(c):
    """The unit as `configure` wrote it, plus what a sandbox's node needs to be told."""
    units, agent = Path("/run/systemd/system"), services.define(c.sandbox, "agent-n1")
    text = (c.etc / "fraction" / UNIT).read_text()
    (units / UNIT).write_text(re.sub(r"(?m)^Exec(Start|StopPost)=.*", r"\g<0> --node n1", text))
    (units / f"{UNIT}.d").mkdir(exist_ok=True)
    variables = [f"Environment={name}={value}" for name, value in agent.env.items()]
    lines = ["[Service]", f"TimeoutStartSec={PATIENCE:.0f}", *variables, ""]
    (units / f"{UNIT}.d" / "sandbox.conf").write_text("\n".join(lines))
    c.run("systemctl", "daemon-reload", user=c.admin)


def limits(c):
    """The hard limits that the driver holds, by cgroup."""
    gpus = c.driver.state()["nodes"]["n1"]["gpus"]
    return {name: limit["hard_mib"] for gpu in gpus for name, limit in gpu["limits"].items()}


def controllers(cgroup):
    return (cgroup / "cgroup.controllers").read_text().split()


def test_the_limit_is_on_the_jobs_directory_before_its_task_starts(cluster):
    c = cluster
    job = c.sbatch("--gres=gpu_mem:10G", script=f"{TOTAL}; cat /proc/self/cgroup; echo ready; sleep 3600")
    total, membership, _ = c.wait_output(job, "ready").splitlines()
    assert int(total) == 10240

    task = CGROUPS / membership.removeprefix("0::/")
    directory = SCOPE / task.relative_to(SCOPE).parts[0]
    assert limits(c) == {f"/{directory.relative_to(CGROUPS)}": 10240}
    assert "misc" in controllers(directory)
    assert not [below for below in directory.glob("*/**/") if "misc" in controllers(below)]

    c.cancel(job)
    assert c.record(job)["cap"] == "hard"


def test_the_limit_holds_for_steps_that_come_and_go(cluster):
    totals = cluster.out("salloc", "--gres=gpu_mem:12G", "sh", "-c", f"srun {TOTAL}; sleep 3; srun {TOTAL}")
    assert totals.split() == ["12288", "12288"]


@pytest.mark.parametrize("mode", ["timeslice", "sm"])
def test_the_limit_survives_systemd_reloading_and_the_agent_restarting(cluster, mode):
    c = cluster
    job = c.sbatch(f"--gres=gpu_mem:10G,mode:{mode}", script="slurm-fraction probe hold 7G --seconds 3600")
    c.wait_output(job, "holding")
    before = limits(c)
    assert list(before.values()) == [10240]
    step = ["srun", f"--jobid={job}", "--overlap", "slurm-fraction", "probe"]

    for command in (["daemon-reload"], ["daemon-reexec"], ["restart", UNIT]):
        c.run("systemctl", *command, user=c.admin)
        assert limits(c) == before
        assert c.run(*step, "hold", "7G", check=False).returncode == 3
    assert json.loads(c.out(*step, "info"))["devices"][0]["total_mib"] == 10240
    assert c.state(job) == "RUNNING"


def test_systemd_restarts_a_frozen_agent_and_tells_slurm_of_a_crash(cluster):
    c = cluster
    if "RunInJob" in c.sandbox.slurm_conf.read_text():
        pytest.skip("once is enough, since it runs no job")

    def unit(key):
        return c.out("systemctl", "show", "--value", f"--property={key}", UNIT, user=c.admin)

    def extra():
        return c.out("sinfo", "--noheader", "--Format=Extra:200")

    frozen = unit("MainPID")
    os.kill(int(frozen), signal.SIGSTOP)
    c.wait_for(lambda: unit("MainPID") not in ("0", frozen) and unit("SubState") == "running")
    assert "Fatal Python error: Aborted" in c.out("journalctl", "--unit", UNIT, user=c.admin)
    c.wait_for(lambda: " with " in extra())

    ledger = c.sandbox.state_dir("n1") / "ledger.sqlite"
    with contextlib.closing(sqlite3.connect(ledger)) as database:
        # No agent starts on a ledger of a later release.
        database.execute("PRAGMA user_version = 99")
        os.kill(int(unit("MainPID")), signal.SIGKILL)
        c.wait_for(lambda: "agent stopped" in extra())
        database.execute("PRAGMA user_version = 1")
    c.wait_for(lambda: " with " in extra())


def test_a_hundred_jobs_leave_nothing_behind(cluster):
    c = cluster

    def traces():
        directories = {path.name for path in SCOPE.iterdir() if path.is_dir()} - {"slurmd", "system"}
        node = c.driver.state()["nodes"]["n1"]
        contexts = [process for gpu in node["gpus"] for process in gpu["processes"]]
        words = [path for name in ("jobs", "whole") for path in c.sandbox.run_dir("n1").glob(f"{name}/*")]
        return [*directories, *limits(c), *contexts, *words]

    # The sizes differ, so a limit that outlived its cgroup would show in a later job.
    sizes = {
        c.sbatch(f"--gres=gpu_mem:{gib}G", "--array=1-25%1", script=TOTAL): gib for gib in (9, 12, 15, 18)
    }

    def all_ended():
        assert not c.node_state("n1").startswith("drain"), "the node was drained"
        return not c.out("squeue", "--noheader", "--format=%F")

    c.wait_for(all_ended, "the jobs to end", timeout=4 * PATIENCE)
    for job, gib in sizes.items():
        c.wait_for(lambda job=job: c.sacct(job, "State").split() == ["COMPLETED"] * 25, "sacct to agree")
        outputs = [STEPD_TIMEOUT.sub("", c.output(f"{job}_{task}")) for task in range(1, 26)]
        assert [int(output) for output in outputs] == [gib * 1024] * 25
    c.wait_for(lambda: not traces() or print(traces()), "the jobs' traces to go")
    assert int(c.out("srun", "--gres=gpu:1", *TOTAL.split())) == 81920
    c.wait_for(lambda: c.node_state("n1") == "idle", "the node to be idle")
    assert not traces()


def test_selftest_passes_and_removes_its_cgroups(cluster):
    c = cluster
    if "RunInJob" in c.sandbox.slurm_conf.read_text():
        pytest.skip("once is enough, since it uses no Slurm")
    before = set(CGROUPS.glob("*/"))
    report = json.loads(c.out("slurm-fraction", "selftest", "--json", user=c.admin))
    passed = {check["name"] for check in report["checks"] if check["status"] == "pass"}
    assert report["passed"]
    assert any(name.startswith("cap_") for name in passed)
    assert not {path for path in set(CGROUPS.glob("*/")) - before if "fraction" in path.name}
    assert not limits(c)
