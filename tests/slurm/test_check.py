"""`check` on a running cluster, and as its health check."""

import contextlib
import re
import shutil

import pytest
import yaml
from support import sites


@pytest.fixture(scope="module")
def c(make_module_cluster):
    return make_module_cluster(nodes=1, driver=580)


def errors(c, *options, user=None):
    return sites.errors(c, "slurm-fraction", "check", "--node=n1", *options, user=user)


def reason(c):
    return c.out("sinfo", "--noheader", "--format=%E")


def test_sound_cluster_passes_for_anyone(c):
    assert errors(c) == errors(c, user=c.alice) == {}


@pytest.mark.parametrize(
    ("switch", "code", "text"),
    [
        ("set_exclusive", "gpu-unfit", "-c DEFAULT"),
        ("set_mig", "gpu-unfit", "MIG"),
        ("set_lost", "gpu-missing", "nvidia2"),
    ],
)
def test_unfit_gpu(switch, code, text, c):
    getattr(c.driver, switch)("n1", 1)
    try:
        assert text in str(errors(c)[code])
    finally:
        getattr(c.driver, switch)("n1", 1, False)


def test_gpu_too_old_to_share(c):
    c.driver.set_capability("n1", 0, 6, 1)
    found = errors(c)
    c.driver.set_capability("n1", 0, 9, 0)
    assert "needs Volta" in found["gpu-unfit"]["problem"]


def test_persistence_mode_off_is_a_warning(c):
    c.driver.set_persistent("n1", 0, False)
    report = c.run("slurm-fraction", "check", "--node=n1", user=c.admin, check=False).stdout
    c.driver.set_persistent("n1", 0)
    assert report.count("warning [persistence-mode]") == 1


def test_new_driver_without_cgroups_is_a_warning(hard_cluster):
    assert (
        "warning [proctrack]" in hard_cluster.run("slurm-fraction", "check", "--node=n1", check=False).stdout
    )


def test_settings_that_the_node_cannot_keep(c):
    wrong = c.sandbox.fraction_yaml.read_text().replace("driver: 580", "driver: 615") + "shard_size: 512M\n"
    found = errors(c, "--config", c.write("wrong.yaml", wrong))
    assert "but 580" in found["driver-version"]["problem"]
    assert "310 shards stand for 155G" in found["shard-count"]["problem"]


def test_missing_mps_programs(c, public_tmp):
    settings = yaml.safe_load(c.sandbox.fraction_yaml.read_text())
    settings["paths"]["mps_bin"] = str(public_tmp)
    assert "mps-missing" in errors(c, "--config", c.write("no-mps.yaml", yaml.safe_dump(settings)))


@contextlib.contextmanager
def fewer_shards(path):
    text = path.read_text()
    path.write_text(re.sub(r"(shard:h100:|Count=)620", r"\g<1>600", text))
    try:
        yield
    finally:
        path.write_text(text)


def test_controller_with_older_files(c):
    with fewer_shards(c.etc / "slurm.conf"):
        assert "stop slurmctld" in errors(c)["restart-needed"]["remedy"]


def test_node_that_ran_with_other_files_is_named_until_it_is_resumed(c):
    with fewer_shards(c.etc / "slurm.conf"), fewer_shards(c.etc / "gres.conf"):
        c.restart("slurmd-n1")
        c.wait_for(lambda: c.node_state("n1").startswith("inval"), "slurmctld to reject the node")
    assert list(errors(c)) == ["node-invalid"]
    c.restart("slurmd-n1")
    c.wait_for(lambda: c.node_state("n1").startswith("drain"), "the node to register again")
    c.run("sh", "-c", errors(c)["node-drained"]["remedy"], user=c.admin)
    c.wait_for(lambda: c.node_state("n1") == "idle", "the node to resume")


def test_gpu_limit_is_named_and_its_remedy_works(c):
    for change in (["qos", "capped", "MaxTRESPerUser=gres/gpu=2"], ["account", "lab", "GrpTRES=gres/gpu=1"]):
        c.run("sacctmgr", "-i", "add", *change, user=c.admin)
        remedy = errors(c)["gpu-limit"]["remedy"]
        assert remedy.endswith(f"gres/shard={310 * int(change[2][-1])}")
        c.run("sh", "-c", remedy, user=c.admin)
    assert errors(c) == {}


def test_jobstats_is_recognised_by_what_it_wrote(c):
    job = c.sbatch(script="true")
    c.wait_accounted(job)
    modify = ("sacctmgr", "-i", "modify", "job", "where", f"jobid={job}", "cluster=sandbox", "set")
    c.run(*modify, "AdminComment=JS1:Short", user=c.admin)
    found = errors(c)
    c.run(*modify, "AdminComment=none", user=c.admin)
    assert "record_field: SystemComment" in found["jobstats"]["remedy"]


def test_health_check_drains_for_a_dead_agent_and_resumes_only_its_own_drain(c):
    def health_check():
        environment = {"SLURMD_NODENAME": "n1"}
        return c.run(
            c.etc / "fraction/health_check.sh", user=c.admin, env=environment, check=False
        ).returncode

    c.stop("agent-n1")
    assert health_check() == 1
    assert c.node_state("n1") == "drained"
    assert reason(c).startswith("slurm-fraction: agent-down")
    c.start("agent-n1")
    assert health_check() == 0
    assert c.node_state("n1").startswith("idle")

    c.run("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=new fans", user=c.admin)
    assert health_check() == 0
    assert (c.node_state("n1").rstrip("*"), reason(c)) == ("drained", "new fans")


def test_configure_measures_this_nodes_gpus(c, public_tmp):
    empty = c.write("empty.yaml", "")
    etc = shutil.copytree(c.etc, public_tmp / "etc", ignore=shutil.ignore_patterns("fraction*"))
    argv = ["--config", empty, "--slurm-conf", etc / "slurm.conf", "--output", public_tmp / "new"]
    c.run("slurm-fraction", "configure", *argv, user=c.admin, env={"SLURMD_NODENAME": "n1"})
    assert "memory: 81920M" in (public_tmp / "new/fraction/fraction.yaml").read_text()
    assert "shard:h100:620" in (public_tmp / "new/slurm.conf").read_text()
