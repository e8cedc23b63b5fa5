"""The programs that people submit jobs with, from the `clients` extra, each run a limited job."""

from __future__ import annotations

import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support.retries import finish, runs

#: Prints "0 3" in a job that may hold 3G but not 6G.
TRY_LIMIT = """#!/bin/sh
slurm-fraction probe hold 3G >/dev/null 2>&1; within=$?
slurm-fraction probe hold 6G >/dev/null 2>&1; echo $within $?
"""
LIMITED = "0 3"

SUBMITIT = """
import subprocess, sys, submitit

executor = submitit.AutoExecutor(folder="submitit", cluster="slurm")
executor.update_parameters(timeout_min=10, gpus_per_node=1, slurm_gres="gpu_mem:4G,mode:timeslice")
job = executor.submit(subprocess.getoutput, sys.argv[1])
print(job.job_id, job.result())
"""

DASK = """
import subprocess, sys
from dask_jobqueue import SLURMCluster
from distributed import Client

if __name__ == "__main__":
    with SLURMCluster(
        cores=1,
        memory="2GB",
        nanny=False,
        job_extra_directives=["--gres=gpu_mem:4G,mode:timeslice"],
        worker_extra_args=["--host", "127.0.0.1", "--no-dashboard"],
        death_timeout=600,
        scheduler_options={"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False},
    ) as cluster, Client(cluster, timeout=600) as client:
        cluster.scale(jobs=1)
        print(client.submit(subprocess.getoutput, f"echo $SLURM_JOB_ID $({sys.argv[1]})").result())
"""

#: The line from the user's guide goes in at LINE.
PARSL = """
import sys
from parsl.providers import SlurmProvider

provider = SlurmProvider(LINE, init_blocks=0)
provider.script_dir = "."
print(provider.submit(sys.argv[1] + " >$SLURM_JOB_ID.said", 1))
"""

BATCHSPAWNER = """
import subprocess, sys
from batchspawner import SlurmSpawner
from batchspawner.batchspawner import format_template
from traitlets.config import Config

c = Config()
LINE
values = {"homedir": ".", "keepvars": "PATH", "srun": "srun", "cmd": sys.argv[1] + " >$SLURM_JOB_ID.said"}
script = format_template(SlurmSpawner().batch_script, gres=SlurmSpawner(config=c).req_gres, **values)
# From 25.05, Slurm refuses this argument in batchspawner's own template, whatever the job asks for.
script = script.replace("--get-user-env=L", "--get-user-env")
subprocess.run(["sbatch", "--parsable"], input=script, text=True, check=True)
"""

SNAKEFILE = """
rule limited:
    output: "limited.txt"
    resources: gres="gpu_mem:timeslice:4G", slurm_partition="gpu", runtime=10, mem_mb=2000, tasks=1
    shell: "echo $SLURM_JOB_ID $({config[probe]}) > {output}"
"""
SNAKEMAKE = ["-m", "snakemake", "--executor=slurm", "--jobs=1", "--slurm-init-seconds-before-status-checks=1"]
SNAKEMAKE += ["--seconds-between-status-checks=1"]

SNAKEFILE_RETRY = """
rule grows:
    output: "grown.txt"
    resources: gres="vram:auto", slurm_partition="gpu", runtime=10, mem_mb=2000, tasks=1
    shell: "echo $SLURM_FRACTION_REQUEST_MIB > {output}; slurm-fraction probe hold 50G --seconds 0"
"""

SUBMITIT_RETRY = """
import os, subprocess, submitit

def train():
    subprocess.run("slurm-fraction probe hold 5G --seconds 0", shell=True, check=True)
    return os.environ["SLURM_FRACTION_REQUEST_MIB"]

def crash():
    raise ValueError("It is a bug")

executor = submitit.AutoExecutor(folder="retried", cluster="slurm")
executor.update_parameters(timeout_min=10, slurm_gres="gpu_mem:4G,gpu_retry:1")
print(executor.submit(train).result())
print(str(executor.submit(crash).exception()).partition("ValueError: ")[2].splitlines()[0])
"""


def require(module):
    if not importlib.util.find_spec(module):
        pytest.skip(f"{module} is not installed")


@pytest.fixture
def cluster(watched_cluster):
    watched_cluster.write("try-limit", TRY_LIMIT)
    return watched_cluster


def assert_limited(cluster, said):
    job, _, result = said.strip().partition(" ")
    assert result == LIMITED
    assert cluster.record(job).items() >= {"req_mib": "4096", "cap": "watched"}.items()


# These run as the admin, because the other users may be unable to read this Python's packages.
@pytest.mark.parametrize(
    ("module", "program"), [("submitit", SUBMITIT), ("dask_jobqueue", DASK)], ids=["submitit", "dask"]
)
def test_a_python_client_runs_a_limited_job(cluster, module, program):
    require(module)
    script = cluster.write(f"use_{module}.py", program)
    assert_limited(
        cluster,
        cluster.out(sys.executable, script, cluster.work / "try-limit", user=cluster.admin, timeout=280),
    )


def line_for(client):
    guide = (Path(__file__).parents[2] / "docs/user-guide.md").read_text()
    return re.search(rf"(?m)^\| {client} \| `([^`]*)`", guide)[1].replace("20G", "4G")


@pytest.mark.parametrize(
    ("client", "module", "program"),
    [("Parsl", "parsl", PARSL), ("JupyterHub's batchspawner", "batchspawner", BATCHSPAWNER)],
    ids=["parsl", "batchspawner"],
)
def test_the_guides_line_gives_a_limited_job(cluster, client, module, program):
    require(module)
    script = cluster.write(f"use_{module}.py", program.replace("LINE", line_for(client)))
    job = cluster.out(sys.executable, script, cluster.work / "try-limit", user=cluster.admin).split()[-1]
    cluster.wait_ended(job)
    assert_limited(cluster, f"{job} {(cluster.work / f'{job}.said').read_text()}")


def test_the_guides_line_for_nextflow_in_the_header_that_it_writes(cluster):
    options = line_for("Nextflow").split("'")[1]
    header = f"#SBATCH --no-requeue\n#SBATCH --signal B:USR2@30\n#SBATCH -t 10\n#SBATCH {options}\n"
    job = cluster.sbatch(script=f"{header}./try-limit")
    cluster.wait_ended(job)
    assert_limited(cluster, f"{job} {cluster.output(job)}")


def test_the_guides_line_for_open_ondemand_as_it_calls_sbatch(cluster):
    cluster.require_login()
    native = yaml.safe_load(line_for("Open OnDemand"))["native"]
    script = f"PATH={cluster.sandbox.root}/bin:$PATH ./try-limit"
    job = cluster.sbatch("--export=NONE", *native, script=script)
    cluster.wait_ended(job)
    assert_limited(cluster, f"{job} {cluster.output(job)}")


def test_snakemake_runs_a_limited_job(cluster):
    require("snakemake_executor_plugin_slurm")
    directory = cluster.write("snakemake/Snakefile", SNAKEFILE).parent
    argv = [*SNAKEMAKE, "--config", f"probe={cluster.work}/try-limit"]
    env = {"HOME": str(directory)}
    cluster.run(sys.executable, *argv, user=cluster.admin, cwd=directory, env=env, timeout=280)
    assert_limited(cluster, (directory / "limited.txt").read_text())


def through_its_retry(c, client):
    """Let the client's only job be retried at once, and return the job and what the client prints."""
    job = c.wait_for(lambda: c.out("squeue", "--noheader", "--format=%i", user=c.admin))
    assert finish(c, job) == ["COMPLETED"]
    output, errors = client.communicate(timeout=280)
    assert client.returncode == 0, errors
    assert [state for state, _ in runs(c, job, 2)] == ["REQUEUED", "COMPLETED"]
    return job, output


def test_submitit_sees_one_job_that_succeeds(cluster):
    require("submitit")
    script = cluster.write("retry_submitit.py", SUBMITIT_RETRY)
    job, output = through_its_retry(cluster, cluster.popen(sys.executable, script, user=cluster.admin))
    assert output.splitlines() == ["8192", "It is a bug"]
    assert "CalledProcessError" in (cluster.work / "retried" / f"{job}_0_log.err").read_text()


def test_snakemake_sees_one_job_that_succeeds(cluster):
    require("snakemake_executor_plugin_slurm")
    directory = cluster.write("snakemake-retry/Snakefile", SNAKEFILE_RETRY).parent
    how = {"user": cluster.admin, "cwd": directory, "env": {"HOME": str(directory)}}
    job, _ = through_its_retry(cluster, cluster.popen(sys.executable, *SNAKEMAKE, **how))
    assert [record.refusals for _, record in runs(cluster, job, 2)] == [1, 0]
    assert (directory / "grown.txt").read_text() == "79360\n"


def test_slurmrestd_runs_a_limited_job(cluster):
    c = cluster
    if c.alice == c.admin:
        pytest.skip("slurmrestd will not run as root or SlurmUser")
    address = c.work / "rest.sock"
    c.popen("slurmrestd", "-a", "rest_auth/local", f"unix:{address}", stderr=subprocess.DEVNULL)

    def rest(path, *options, **how):
        return c.out("curl", "-s", "--unix-socket", address, *options, f"http://localhost{path}", **how)

    specification = c.work / "openapi.json"
    c.wait_for(lambda: rest("/openapi/v3", "-o", specification, "-w", "%{http_code}", check=False) == "200")
    path = max(
        name for name in json.loads(specification.read_text())["paths"] if name.endswith("/job/submit")
    )

    def submit(gres):
        job = {"current_working_directory": str(c.work), "name": "rest"}
        search = c.out("printenv", "PATH")
        if c.release < (23, 2):
            job.update(gres=gres, environment={"PATH": search})
        else:
            job.update(tres_per_node=gres, environment=[f"PATH={search}"])
        body = json.dumps({"job": job, "script": TRY_LIMIT})
        return json.loads(
            rest(path, "-H", "Content-Type: application/json", "--data-binary", "@-", input=body)
        )

    job = submit("gpu_mem:4G,mode:timeslice")["job_id"]
    c.wait_ended(job)
    assert_limited(c, f"{job} {c.output(job)}")
    assert submit("gpu_mem:4")["errors"]


def test_nothing_of_ours_reaches_the_standard_output_of_sbatch(cluster):
    # On 23.11 and later, this job is accepted with a note.
    assert re.fullmatch(
        r"Submitted batch job \d+\n", cluster.run("sbatch", "-n2", "--gres=vram:2G", "--wrap=true").stdout
    )
