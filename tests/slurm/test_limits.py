"""Adoption, another shard size and removal keep the worth of the limits in slurmdbd."""

import json
import re

from slurm_fraction.sandbox import host, services

QOS_FIELDS = (
    *("GrpTRES", "GrpTRESMins", "GrpTRESRunMins", "MaxTRESPerJob", "MaxTRESPerNode", "MaxTRESMinsPerJob"),
    *("MaxTRESPerUser", "MaxTRESPerAccount"),
    *(("MaxTRESRunMinsPerUser", "MaxTRESRunMinsPerAccount") if host.slurm_release() >= (24, 11) else ()),
)
ENFORCE = "AccountingStorageEnforce=limits,qos"


def sacctmgr(c, *words):
    return c.out("sacctmgr", "-inP", *words, user=c.admin)


def configure(c, *options):
    argv = ("slurm-fraction", "configure", "--config", c.sandbox.fraction_yaml, *options)
    return c.run(*argv, user=c.admin, check=False)


def add_alice(c):
    sacctmgr(c, "add", "account", "lab")
    c.run("sacctmgr", "-i", "add", "user", c.alice, "account=lab", user=c.admin, check=False)


def restart(c):
    c.stop("slurmctld")
    c.restart(*(f"slurmd-{node}" for node in c.nodes))
    c.start("slurmctld")
    services.wait_for_nodes(c.sandbox)


def run_commands(c, text):
    commands = re.findall(r"(?m)^  (sacctmgr .*)", text)
    assert commands
    c.run("sh", "-ec", "\n".join(commands), user=c.admin)


def test_adoption_waits_for_a_limit_on_shards_and_its_remedy_holds_a_user(make_cluster):
    c = make_cluster(site="stock", nodes=1, gpus=3, slurm_conf=ENFORCE)
    add_alice(c)
    sacctmgr(c, "modify", "qos", "normal", "set", "MaxTRESPerUser=gres/gpu=1")
    assert "MaxTRESPerUser=gres/shard=310" in configure(c).stdout

    for options in (["--apply"], ["--apply", "--force"], ["--apply", "--set-limits"]):
        refused = configure(c, *options)
        assert refused.returncode == 1
        assert not (c.etc / "fraction").exists()
    line = re.search(r"AccountingStorageTRES=\S+", refused.stderr)[0]
    conf = c.sandbox.slurm_conf
    conf.write_text(re.sub(r"AccountingStorageTRES=\S+", line, conf.read_text()))
    restart(c)
    assert sacctmgr(c, "show", "qos", "normal", "format=MaxTRESPerUser") == "gres/gpu=1"
    run_commands(c, refused.stderr)
    assert configure(c, "--apply").returncode == 0
    c.start("agent-n1")
    restart(c)

    c.wait_state(c.sbatch("--gres=gpu_mem:70G"), "RUNNING")
    second = c.sbatch("--gres=gpu_mem:70G")
    c.wait_for(lambda: c.squeue(second, "Reason") == "QOSMaxGRESPerUser", "the limit to be the reason")


def test_every_kind_of_limit_is_shown_and_then_set_and_no_other(make_cluster):
    c = make_cluster(nodes=1, slurm_conf=ENFORCE)
    sacctmgr(c, "add", "qos", "all", *(f"{field}=cpu=9,gres/gpu=2" for field in QOS_FIELDS))
    sacctmgr(c, "modify", "account", "root", "set", "GrpTRES=gres/gpu=9")
    sacctmgr(c, "add", "account", "lab", "MaxTRESPerJob=gres/gpu=4")
    for name, more in (
        ("carol", ["GrpTRES=gres/gpu=1"]),
        ("carol", ["partition=gpu"]),
        ("dave", ["partition=gpu", "GrpTRESMins=gres/gpu=1000000"]),
    ):
        sacctmgr(c, "add", "user", name, "account=lab", *more)

    def shards():
        fields = "format=Account,User,Partition,GrpTRES,GrpTRESMins,MaxTRESPerJob"
        rows = (row.split("|", 3) for row in sacctmgr(c, "show", "assoc", "WOPLimits", fields).splitlines())
        return {"/".join(row[:3]): int(n) for row in rows for n in re.findall(r"shard=(\d+)", row[3])}

    shown = json.loads(configure(c, "--json").stdout)["limits"]
    assert len(shown) == len(QOS_FIELDS) + 4
    assert (configure(c, "--apply").returncode, shards()) == (1, {})
    done = configure(c, "--apply", "--set-limits")
    assert (done.returncode, done.stderr.splitlines()) == (0, shown)
    assert shards() == {"root//": 2790, "lab//": 1240, "lab/carol/": 310, "lab/dave/gpu": 310_000_000}
    limits = sacctmgr(c, "show", "qos", "all", f"format={','.join(QOS_FIELDS)}")
    assert limits.split("|") == ["cpu=9,gres/gpu=2,gres/shard=620"] * len(QOS_FIELDS)
    assert configure(c, "--apply").stdout.startswith("Nothing to change.")

    # A file that cannot be written takes the limits back with it.
    with c.sandbox.fraction_yaml.open("a") as file:
        file.write("shard_size: 512M\n")
    backups = c.etc / "fraction-backup"
    backups.rename(c.etc / "kept")
    backups.touch()
    assert "nothing was changed" in configure(c, "--apply", "--set-limits").stderr
    assert shards()["lab/carol/"] == 310
    backups.unlink()
    assert configure(c, "--apply", "--set-limits").returncode == 0
    assert shards()["lab/carol/"] == 155

    c.stop("slurmdbd")
    assert "start slurmdbd, or give --force" in configure(c, "--apply").stderr
    assert "were not looked at" in configure(c, "--apply", "--force").stdout


def test_a_sites_own_shards_keep_their_price_and_limits_there_and_back(make_cluster):
    def own_shards(sandbox):
        text = sandbox.slurm_conf.read_text().replace("Gres=gpu:h100:2", "Gres=gpu:h100:2,shard:h100:8")
        sandbox.slurm_conf.write_text(
            text.replace("Default=YES", "Default=YES TRESBillingWeights=GRES/shard=25")
        )

    c = make_cluster(
        site="stock",
        nodes=1,
        slurm_conf="GresTypes=gpu,shard\nAccountingStorageTRES=gres/gpu,gres/shard",
        gres_conf="Name=shard Type=h100 Count=8",
        edit=own_shards,
    )
    sacctmgr(c, "modify", "qos", "normal", "set", "MaxTRESPerUser=gres/shard=5")

    def limit():
        return sacctmgr(c, "show", "qos", "normal", "format=MaxTRESPerUser")

    def bill(gres):
        job = c.sbatch(f"--gres={gres}")
        c.wait_state(job, "RUNNING")
        found = re.search(r"billing=(\d+)", c.squeue(job, "tres-alloc"))[1]
        c.cancel()
        return found

    assert (bill("shard:4"), bill("shard:2")) == ("100", "50")
    refused = configure(c, "--apply")
    assert (refused.returncode, limit()) == (1, "gres/shard=5")
    assert "MaxTRESPerUser=gres/shard=387" in refused.stderr
    for _ in range(2):
        assert (configure(c, "--apply", "--set-limits").returncode, limit()) == (0, "gres/shard=387")
    c.start("agent-n1")
    restart(c)
    assert (bill("gpu_mem:77.5G"), bill("gpu_frac:50")) == ("100", "50")

    assert configure(c, "--remove").returncode == 1
    assert (configure(c, "--remove", "--set-limits").returncode, limit()) == (0, "gres/shard=5")


def test_the_remedy_for_coarse_weights_bills_fractions_and_keeps_billing_limits(make_cluster):
    def coarse(sandbox):
        text = sandbox.slurm_conf.read_text()
        sandbox.slurm_conf.write_text(
            text.replace("Default=YES", 'Default=YES TRESBillingWeights="CPU=0,GRES/gpu=1"')
        )

    c = make_cluster(site="stock", nodes=1, edit=coarse)
    sacctmgr(c, "modify", "qos", "normal", "set", "GrpTRESMins=billing=600")
    refused = configure(c, "--apply")
    assert refused.returncode == 1
    conf, pattern = c.sandbox.slurm_conf, r'TRESBillingWeights=".*"'
    conf.write_text(re.sub(pattern, re.search(pattern, refused.stderr)[0], conf.read_text()))
    run_commands(c, refused.stderr)
    assert sacctmgr(c, "show", "qos", "normal", "format=GrpTRESMins") == "billing=60000"
    assert configure(c, "--apply").returncode == 0
    c.start("agent-n1")
    restart(c)
    for gres, bill in (("gpu_mem:70G", 90), ("gpu_mem:1G", 1), ("gpu:1", 100)):
        job = c.sbatch(f"--gres={gres}")
        c.wait_state(job, "RUNNING")
        assert f"billing={bill}," in c.squeue(job, "tres-alloc")
        c.cancel(job)
