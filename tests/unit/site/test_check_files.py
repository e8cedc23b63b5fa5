"""`check --slurm-conf` passes each sound site and names each planted fault."""

import json
import os
import shutil

import pytest
from support.sites import SHAPES

BILLED = "PartitionName=paid Nodes=n1 TRESBillingWeights=gres/gpu=100\n"
JOBSTATS = '#!/bin/sh\nsacctmgr -i update job where jobid=$JOB set AdminComment="$STATS"\n'


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_sound_site_passes(shape, make_site):
    assert make_site(shape).apply().findings() == []


def test_a_host_without_lua_posix_is_warned_of(make_site, monkeypatch, tmp_path):
    monkeypatch.setattr("slurm_fraction.site.check.installed_hooks._LUA_POSIX", [f"{tmp_path}/*/posix*"])
    assert [(f["code"], f["severity"]) for f in make_site().apply().findings()] == [("lua-posix", "warning")]


def test_output_can_be_checked_before_it_is_applied(make_site, tmp_path):
    site = make_site()
    site.configure("--output", tmp_path / "review")
    site.slurm_conf = tmp_path / "review" / "slurm.conf"
    assert site.findings() == []


def with_file(line, name, text):
    def plant(site):
        site.append(line.format(site.etc / name))
        site.append(text, name)

    return plant


def setting(text):
    return lambda site: site.append(text + "\n", "fraction/fraction.yaml")


FAULTS = [
    ("select-type", lambda s: s.edit("cons_tres", "cons_res")),
    ("mps-beside-shard", lambda s: s.edit("gpu:h100:2", "gpu:h100:2,mps:200")),
    ("untyped-shards", lambda s: s.edit("shard:h100:620", "shard:620")),
    ("shard-count", lambda s: s.edit("shard:h100:620", "shard:h100:640")),
    ("shard-count", lambda s: s.edit("80G", "40G", "fraction/fraction.yaml")),
    ("shard-count", setting("shard_size: 1G")),
    ("shards-on-mig", lambda s: s.edit("Type=h100", "Type=h100 Flags=amd_gpu_env", "gres.conf")),
    ("node-weight", lambda s: s.append("NodeName=cpu Weight=1300000000\n")),
    ("gres-types", lambda s: s.edit(",vram", "")),
    ("constrain-devices", lambda s: s.edit("yes", "no", "cgroup.conf")),
    ("constrain-devices", lambda s: (s.etc / "cgroup.conf").unlink()),
    ("constrain-devices", lambda s: s.edit("task/cgroup", "task/affinity")),
    ("writable", lambda s: (s.install / "prolog.d/50-slurm-fraction").chmod(0o757)),
    ("writable", lambda s: (s.install / "lua").chmod(0o777)),
    ("writable", lambda s: s.etc.chmod(0o777)),
    ("writable", lambda s: (with_file("Prolog={}\n", "mine", "")(s), (s.etc / "mine").chmod(0o777))),
    ("file-mode", lambda s: (s.install / "task_prolog").chmod(0o744)),
    ("file-missing", lambda s: (s.install / "hooks.env").unlink()),
    ("file-missing", lambda s: shutil.rmtree(s.install)),
    ("hook-not-run", lambda s: s.append("TaskProlog=/site/new\n")),
    ("hook-not-run", lambda s: s.append("JobSubmitPlugins=throttle\n")),
    ("hook-not-run", lambda s: (s.etc / "job_submit.lua").write_text("-- put back by Puppet\n")),
    ("not-configured", lambda s: s.configure("--remove")),
    ("prolog-flags", lambda s: s.append("PrologFlags=Serial\n")),
    ("prolog-flags", lambda s: s.edit("PrologFlags=NoHold", "PrologFlags=NoHold,Contain")),
    ("jobstats", with_file("EpilogSlurmctld={}\n", "slurmctldepilog.sh", JOBSTATS)),
    ("jobstats", lambda s: s.append("EpilogSlurmctld=/opt/jobstats/epilog.sh\n")),
    ("gpu-billing", lambda s: s.append(BILLED)),
    ("shard-tracking", lambda s: s.append("AccountingStorageTRES=gres/gpu\n")),
    ("comment-not-stored", setting("record_field: Comment")),
    (
        "private-tmp",
        lambda s: (
            s.append("JobContainerType=job_container/tmpfs\n"),
            s.append("Dirs=/run\n", "job_container.conf"),
        ),
    ),
    (
        "private-shm",
        lambda s: (
            setting("nodes: [{names: n1, driver: 570}]")(s),
            s.append("JobContainerType=job_container/tmpfs\n"),
        ),
    ),
    (
        "planner-setup",
        lambda s: (setting("planner: {order: true}")(s), s.append("PriorityType=priority/basic\n")),
    ),
    ("byte-order-mark", lambda s: s.edit("Name=gpu", "\ufeffName=gpu", "gres.conf")),
    ("out-of-date", lambda s: s.append("min_size: 2G\n", "fraction.yaml")),
    ("out-of-date", lambda s: s.append("NodeName=n4 Gres=gpu:h100:2\n")),
    ("harmful-setting", lambda s: s.append("PrologEpilogTimeout=30\n")),
    ("harmful-setting", lambda s: s.append("SlurmctldHost=head\n") or s.edit("SlurmctldHost=localhost", "")),
    ("harmful-setting", lambda s: s.append("ConstrainDeviceMemory=yes\n", "cgroup.conf")),
    ("unreadable", lambda s: s.append("Include slurm.conf\n")),
    ("unreadable", setting("shardsize: 1G")),
]


@pytest.mark.parametrize(("code", "plant"), FAULTS, ids=[code for code, _ in FAULTS])
def test_planted_fault_is_named(code, plant, make_site):
    site = make_site().apply()
    plant(site)
    found = [finding for finding in site.findings() if finding["severity"] == "error"]
    assert code in [finding["code"] for finding in found]
    assert all(finding["remedy"] and finding["where"] for finding in found)


WARNINGS = [
    ("no-accounting", {"more": "AccountingStorageType=accounting_storage/none\n"}),
    ("prolog-flags", {"more": "PrologFlags=RunInJob\n"}),
    ("exclusive-partition", {"more": "PartitionName=whole Nodes=n1 OverSubscribe=EXCLUSIVE\n"}),
    ("compute-mode-plugin", {"files": {"plugstack.conf": "required gpu_cmode.so\n"}}),
    ("epilog-kills", {"more": "Epilog=e\n", "files": {"e": "#!/bin/sh\npkill -u $SLURM_JOB_UID\n"}}),
]


@pytest.mark.parametrize(("code", "site"), WARNINGS, ids=[code for code, _ in WARNINGS])
def test_warning_is_named_and_does_not_fail(code, site, make_site):
    findings = make_site(**site).apply().findings()
    assert [(finding["code"], finding["severity"]) for finding in findings] == [(code, "warning")]


@pytest.mark.parametrize("line", ["DefMemPerGPU=1024", "DefMemPerCPU=0", "DefMemPerNode=UNLIMITED"])
def test_default_memory_that_does_not_hold_a_fraction(line, make_site):
    site = make_site()
    site.edit("DefMemPerCPU=1024", line)
    assert [finding["code"] for finding in site.apply().findings()] == ["default-memory"]


def test_the_remedies_work(make_site):
    site = make_site().apply()
    site.append(BILLED + "TaskProlog=/site/new\n")
    with_file("EpilogSlurmctld={}\n", "slurmctldepilog.sh", JOBSTATS)(site)
    assert len(site.findings()) == 3
    assert site.apply().findings() == []


@pytest.mark.skipif(os.geteuid(), reason="needs root, to give a file away")
def test_hook_owned_by_a_user_is_named(make_site):
    site = make_site().apply()
    os.chown(site.install / "hooks.env", 12345, 0)
    assert [finding["remedy"] for finding in site.findings()] == [f"chown root {site.install}/hooks.env"]


def test_text_gives_place_problem_and_remedy_and_a_code_can_be_ignored(make_site):
    site = make_site().apply()
    site.edit("yes", "no", "cgroup.conf")
    text = site.run("check").output
    assert f"error [constrain-devices] {site.etc}/cgroup.conf:1: ConstrainDevices is off" in text
    assert "remedy: set ConstrainDevices=yes" in text
    assert json.loads(site.run("check", "--ignore", "constrain-devices", "--json").output)["ok"]


@pytest.mark.parametrize(("seconds", "raised"), [(10, "60"), (90, "90")])
def test_no_hold_needs_a_patient_launch(seconds, raised, make_site):
    site = make_site(more=f"PrologFlags=NoHold\nBatchStartTimeout={seconds}\n").apply()
    assert (site.conf().get("BatchStartTimeout"), site.findings()) == (raised, [])
    site.append("BatchStartTimeout=5\n")
    assert "srun gives up" in site.findings()[0]["problem"]
