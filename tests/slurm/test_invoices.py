"""Invoices from real Slurm: two models against sreport, and users' text in sacct's output."""

import json
import re
from datetime import datetime, timedelta

import pytest
from support.cluster import wait_for
from support.database import EVENTS, JOBS, sql

from slurm_fraction.text.table import FREE_TEXT

SHARDS, PRICES = {"h100": 310, "t4": 62}, {"h100": 2.5, "t4": 0.4}
INVOICE = ("--by=account", "--whole-gpus", "--json", *(f"--price={m}={p}" for m, p in PRICES.items()))


@pytest.fixture(scope="module")
def c(make_module_cluster):
    """Accounting tracks the type of n1's GPUs, so only sinfo can tell that of n2's."""

    def second_model(sandbox):
        for path in (sandbox.slurm_conf, sandbox.etc / "gres.conf"):
            path.write_text(re.sub(r"(NodeName=n2 .*)h100", r"\1t4", path.read_text()))

    c = make_module_cluster(
        nodes=2,
        gpus=3,
        edit=second_model,
        slurm_conf="AccountingStorageTRES=gres/gpu,gres/gpu:h100\nAccountingStoreFlags=job_comment",
        fraction={"models": {"t4": {"memory": "16G"}}},
    )
    c.run("sacctmgr", "-i", "add", "account", "bio,chem", user=c.admin)
    c.run("sacctmgr", "-i", "add", "user", c.alice, "account=bio,chem", user=c.admin, check=False)
    wait_for(lambda: "chem" in c.out("scontrol", "show", "assoc_mgr", f"users={c.alice}", "flags=assoc"))
    return c


def costs(printed):
    found = json.loads(printed)
    assert found["unbilled"] == []
    return {row["account"]: row["cost"] for row in found["accounts"]}


def by_sreport(c, since, until):
    tres = ",".join(f"gres/{name}{kind}" for name in ("gpu", "shard") for kind in ("", ":h100"))
    report = ("cluster", "AccountUtilizationByUser", f"start={since}", f"end={until}")
    text = c.out("sreport", "-nP", "-tseconds", f"-T{tres}", *report, "format=Account,Login,TresName,Used")
    used = {}
    for account, login, name, seconds in (line.split("|") for line in text.splitlines()):
        if login:
            used.setdefault(account, {})[name.removeprefix("gres/")] = int(seconds)
    due = {}
    for account, of in used.items():
        h100 = of["gpu:h100"] + of["shard:h100"] / SHARDS["h100"]
        t4 = of["gpu"] - of["gpu:h100"] + (of["shard"] - of["shard:h100"]) / SHARDS["t4"]
        due[account] = (h100 * PRICES["h100"] + t4 * PRICES["t4"]) / 3600
    return due


def safe_command(c):
    """The one that `report` gives when it refuses a file."""
    saved = c.out("sacct", "-aXP", "-oJobID,JobName,Account,AllocTRES,SystemComment")
    refused = c.run("slurm-fraction", "report", "-", "--price=1", input=saved, check=False)
    assert (refused.returncode, refused.stdout) == (1, "")
    return refused.stderr.splitlines()[-1]


@pytest.mark.every_release
def test_an_invoice_for_two_models_agrees_with_sreport(c):
    def submit(account, nodes, gres, script="true"):
        return c.sbatch(f"-A{account}", f"-w{nodes}", f"--gres={gres}", "-Jmonthly", script=script)

    ended = [
        submit("bio", "n1", "gpu_mem:7.75G"),
        submit("bio", "n2", "gpu_mem:7.75G"),
        submit("chem", "n1,n2", "gpu_mem:4G"),
        lost := submit("chem", "n2", "gpu_mem:12G"),
        damaged := submit("bio", "n1", "gpu_mem:30G"),
    ]
    for job in ended:
        c.record(job, "SystemComment")
    whole = [submit("chem", "n1", "gpu:1"), submit("bio", "n2", "gpu:2")]
    for job in whole:
        c.wait_ended(job)
        c.wait_accounted(job)
    running = [
        submit("bio", "n1", "gpu:2,gpu_mem:60G" if c.release >= (23, 11) else "gpu_mem:60G", "sleep 600"),
        submit("chem", "n2", "gpu_mem:5G", "sleep 600"),
    ]
    for job in running:
        wait_for(lambda job=job: c.sacct(job, "State") == "RUNNING", "the start to be accounted")
    wait_for(lambda: not list(c.sandbox.root.glob("**/spool/*.json")), "the records to be read back")

    # The sandbox has no past, so the jobs are moved into one.
    first = datetime.now().replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(4)
    for number, job in enumerate([*ended, *whole, *running]):
        start = int(first.timestamp()) + (number - 2) * 4000
        moved = f"time_submit={start}, time_eligible={start}, time_start={start}"
        moved += f", time_end={start + 30_000 + 9000 * number}" * (job not in running)
        moved += f", system_comment=regexp_replace(system_comment, 'run=[0-9]+', 'run={start}')"
        moved += ", admin_comment=''"
        sql(c, f"update {JOBS} set {moved} where id_job={job}")
    sql(c, f"update {JOBS} set system_comment='' where id_job={lost}")
    sql(
        c,
        f"update {JOBS} set system_comment=left(system_comment, 40) where id_job={damaged}",
    )
    sql(c, f"update {EVENTS} set time_start={int(first.timestamp()) - 86400} where node_name=''")
    since, until = first.isoformat(), (first + timedelta(1)).isoformat()
    c.run("sacctmgr", "-i", "rollup", since, until, user=c.admin)

    due = pytest.approx(by_sreport(c, since, until), abs=0.0001)
    assert set(due.expected) == {"bio", "chem"}
    period = ("-S", since, "-E", until)
    assert costs(c.out("slurm-fraction", "report", *INVOICE, *period)) == due
    one = c.out("slurm-fraction", "report", *INVOICE, *period, "-j", lost)
    assert costs(one) == {"chem": pytest.approx(48 / 62 * 57_000 / 3600 * 0.4, abs=0.0001)}

    # Two exports that overlap, saved and joined as the docs say. Other jobs' records tell n2's model.
    c.run("bash", "-ec", f"for each in a b; do {safe_command(c)}; mv jobs.txt $each; done; cat a b >jobs.txt")
    assert costs(c.out("slurm-fraction", "report", "jobs.txt", *INVOICE, *period)) == due
    partial = c.run("slurm-fraction", "report", *period, "--price=h100=2.5", "--csv", check=False)
    assert partial.returncode == 1
    assert f"{lost} (chem, t4)" in partial.stderr


@pytest.mark.every_release
def test_a_jobs_text_reaches_only_the_columns_that_an_invoice_distrusts(c):
    row = "\n999|x|victim|victim|COMPLETED|1767225600|1770681600|gres/gpu=1|\nmark"
    directory = c.work / "dir\nmark"
    c.run("mkdir", directory)
    texts = [f"--{option}={row}" for option in ("job-name", "comment", "wckey")]
    paths = [f"--{option}={directory}/{option}" for option in ("output", "error", "input")]
    c.run("touch", directory / "input")
    job = c.sbatch("-Abio", "--gres=gpu_mem:10G", f"--chdir={directory}", *texts, *paths, script="sleep 1")
    c.record(job, "SystemComment")
    names, values = c.out("sacct", "-Xp", "--delimiter=|@@|", "-j", job, "-oALL").split("\n", 1)
    marked = {name.lower() for name, text in zip(names.split("|@@|"), values.split("|@@|")) if "mark" in text}
    assert {"jobname", "comment", "workdir"} <= marked <= FREE_TEXT

    c.run("bash", "-ec", safe_command(c))
    found = json.loads(
        c.out("slurm-fraction", "report", "jobs.txt", "--price=1", "--json", "-j", f"{job},999")
    )
    assert [(each["job_id"], each["name"], each["account"]) for each in found["jobs"]] == [
        (job, row.strip(), "bio")
    ]


def test_whole_gpus_are_not_billed_as_nothing_where_accounting_does_not_track_them(make_cluster):
    c = make_cluster(nodes=1, gpus=1, slurm_conf="AccountingStorageTRES=gres/shard")
    refused = c.run("slurm-fraction", "report", "--whole-gpus", "--price=1", check=False)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "add gres/gpu to AccountingStorageTRES" in refused.stderr
