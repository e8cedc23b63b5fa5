"""`status` offers only what sbatch accepts from the caller."""

import json
import os

import pytest

BARRED = {
    "excl": "OverSubscribe=EXCLUSIVE",
    "theirs": "AllowAccounts=others",
    "denied": "DenyAccounts=lab,second",
    "reserved": "ReqResv=YES",
    "wide": "MinNodes=2",
    "draining": "State=DRAIN",
}
OPEN = {"open": "", "condo": "AllowAccounts=second"}


@pytest.fixture(scope="module")
def c(make_module_cluster):
    if os.geteuid():
        pytest.skip("needs a user who is not Slurm's administrator")
    lines = [f"PartitionName={name} Nodes=n1 {setting}" for name, setting in {**BARRED, **OPEN}.items()]
    # The driver is too old for mode:sm, although GPU 1 is kept for it.
    c = make_module_cluster(
        nodes=1,
        sm_gpus=1,
        fraction={"driver": 550},
        slurm_conf="\n".join([*lines, "AccountingStorageEnforce=limits,qos"]),
    )
    c.run("sacctmgr", "-i", "add", "account", "lab,second,others", user=c.admin)
    c.run("sacctmgr", "-i", "add", "user", c.alice, "account=lab", user=c.admin, check=False)
    c.run("sacctmgr", "-i", "add", "user", c.alice, "account=second", user=c.admin)
    trial = ("sbatch", "--test-only", "-Asecond", "--wrap=true")
    c.wait_for(lambda: not c.run(*trial, check=False).returncode, "the user")
    return c


def offers(c, *options):
    seen = json.loads(c.out("slurm-fraction", "status", "--json", *options))
    return [room["options"] for room in seen["largest"] if room["mib"]], " ".join(seen["notes"])


def test_each_offer_starts_and_no_other_is_made(c):
    found, notes = offers(c)
    places = ("gpu", "open", "condo -A second")
    assert found == [f"-p {place} --gres=gpu_mem:77.5G,mode:timeslice" for place in places]
    assert notes == ""
    assert c.out("squeue", "--noheader", "--states=all") == ""
    for offer in found:
        assert c.wait_ended(c.sbatch(*offer.split(), script="true")) == "COMPLETED"


def test_a_lone_partition_is_named_unless_it_is_the_default(c):
    assert "  -p open --gres=gpu_mem:77.5G,mode:timeslice  (n1 GPU 0)" in c.out(
        "slurm-fraction", "status", "-popen"
    )
    assert offers(c, "-pgpu")[0] == ["--gres=gpu_mem:77.5G,mode:timeslice"]


def test_without_an_offer_the_cause_is_given(c):
    found, notes = offers(c, "-pexcl")
    assert found == []
    assert "partition 'excl' gives each job whole nodes" in notes
    assert offers(c, "-ptheirs") == ([], "None of your accounts may use partition theirs.")


def test_the_offer_keeps_to_the_callers_limit(c):
    modify = ("sacctmgr", "-i", "modify", "qos", "normal", "set")
    c.run(*modify, "MaxTRESPerJob=gres/shard=161", "Flags=DenyOnLimit", user=c.admin)
    try:
        c.wait_for(lambda: offers(c, "-pgpu")[0] == ["--gres=gpu_mem:40.25G,mode:timeslice"], "the limit")
        assert "QOSMaxGRESPerJob" in offers(c)[1]
        assert c.wait_ended(c.sbatch("--gres=gpu_mem:40.25G", script="true")) == "COMPLETED"
    finally:
        c.run(*modify, "MaxTRESPerJob=gres/shard=-1", user=c.admin)


def test_a_limit_that_holds_a_job_back_is_given_in_gigabytes(c):
    modify = ("sacctmgr", "-i", "modify", "qos", "normal", "set")
    c.run(*modify, "MaxTRESPerUser=gres/shard=80", "Flags=-1", user=c.admin)
    try:
        job = c.sbatch("-pgpu", "--gres=gpu_mem:30G")
        c.wait_for(lambda: c.squeue(job, "Reason") == "QOSMaxGRESPerUser")
        said = c.out("slurm-fraction", "status", "-j", job)
    finally:
        c.run(*modify, "MaxTRESPerUser=gres/shard=-1", user=c.admin)
    assert "It asks for 30G, and QOS normal allows a user's jobs together 20G. It can never start" in said
