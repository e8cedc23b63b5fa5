"""What `configure` learns from the running cluster, and mends or refuses."""

import json
import re

import pytest
import yaml
from support import sites
from support.database import sql


@pytest.fixture(scope="module")
def c(make_module_cluster):
    """With DeferBatch, and a prolog that the test can hold up on the second node."""
    prolog = '#!/bin/sh\nwhile [ "$SLURMD_NODENAME" = n2 ] && [ -e @DIR@/work/hold ]; do sleep 0.05; done\n'
    return make_module_cluster(
        driver=580, slurm_conf="PrologFlags=DeferBatch\nProlog=@ETC@/prolog", files={"prolog": prolog}
    )


def configure(c, *options, check=True):
    return c.run("slurm-fraction", "configure", *options, user=c.admin, check=check)


def test_defer_batch_still_holds_a_script_until_every_prolog_has_ended(c):
    hold = c.write("hold", "")
    job = c.sbatch("--nodes=2", "--gres=gpu_mem:2G", script=f"test ! -e {hold}")
    c.wait_for((c.sandbox.run_dir("n1") / "jobs" / job / "env").exists, "the first node's prolog")
    # A later job on that node shows that there was time to launch this one.
    c.wait_ended(c.sbatch("-wn1", script="true"))
    hold.unlink()
    assert c.wait_ended(job) == "COMPLETED"


def test_jobstats_is_found_by_what_it_wrote_and_is_not_forgotten(c):
    job = c.sbatch(script="true")
    c.wait_accounted(job)
    modify = ("sacctmgr", "-i", "modify", "job", "where", f"jobid={job}", "cluster=sandbox", "set")
    c.run(*modify, "AdminComment=JS1:Short", user=c.admin)
    configure(c, "--apply")
    assert yaml.safe_load(c.sandbox.installed_yaml.read_text())["record_field"] == "SystemComment"
    c.run(*modify, "AdminComment=none", user=c.admin)
    assert json.loads(configure(c, "--json").stdout)["changes"] == []
    c.restart("agent-n1", "agent-n2")


def test_snapshot_isolation_is_refused(c):
    if not sql(c, "show variables like 'innodb_snapshot_isolation'"):
        pytest.skip("needs a MariaDB that has the setting")
    sql(c, "set global innodb_snapshot_isolation=ON")
    refused, found = configure(c, "--apply", check=False), sites.errors(c, "slurm-fraction", "check")
    sql(c, re.search("`(SET GLOBAL .*)`", refused.stderr)[1])
    assert (refused.returncode, "snapshot-isolation" in found) == (1, True)
    configure(c, "--apply")


def test_gpus_get_new_types_only_on_drained_nodes(c):
    with c.sandbox.fraction_yaml.open("a") as file:
        file.write("nodes: [{names: n2, sm_gpus: [1]}]\n")
    before = sites.contents(c.etc)
    refused = configure(c, "--apply", check=False)
    assert "types of n2 while jobs can start there" in refused.stderr
    assert sites.contents(c.etc) == before

    c.run("sh", "-c", refused.stderr.splitlines()[-1], user=c.admin)
    configure(c, "--apply")
    c.stop("slurmctld")
    c.stop("slurmd-n2")
    c.restart("agent-n2")
    c.start("slurmctld", "slurmd-n2")
    drained = c.wait_for(lambda: sites.errors(c, "slurm-fraction", "check").get("node-drained"))
    c.run("sh", "-c", drained["remedy"], user=c.admin)
    assert c.out("srun", "--gres=gpu_mem:4G,mode:sm", "printenv", "SLURMD_NODENAME") == "n2"

    # A tool writes the files anew, while Slurm runs with our types.
    for name in ("slurm.conf", "gres.conf"):
        (c.etc / name).write_bytes(before[name][1])
    configure(c, "--apply")
