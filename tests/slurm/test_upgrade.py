"""The package is upgraded from the last release under a running job, while its hooks and unit stay."""

import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support.node import Console, attempt, wait_until_clean

from slurm_fraction.sandbox import services, supervisor

CHECKOUT = Path(__file__).parents[2]
RELEASE = "19a7c83"
SHIPPED = ("slurm_fraction", "etc", "prolog.d", "epilog.d")


@pytest.fixture
def installed(public_tmp):
    """A virtual environment with the release's package and our libraries, and the package's directory."""
    git = ["git", "-c", "safe.directory=*", "-C", CHECKOUT, "archive", RELEASE, *SHIPPED]
    archive = subprocess.run(git, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone that has the commit {RELEASE}")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", public_tmp / "venv"], check=True)
    site = next(public_tmp.glob("venv/lib/python*/site-packages"))
    subprocess.run(["tar", "-x", "-C", site], input=archive.stdout, check=True)
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return public_tmp / "venv/bin/python", site / "slurm_fraction"


@pytest.mark.parametrize(
    ("driver", "level"), [(570, "watched"), pytest.param(615, "hard", marks=pytest.mark.slow)]
)
def test_a_running_job_keeps_its_limit_and_gets_its_record(make_cluster, installed, driver, level):
    python, package = installed
    c = make_cluster(nodes=1, driver=driver, site="stock")
    settings = c.sandbox.fraction_yaml
    settings.write_text(settings.read_text().replace("mix_whole_gpus: true\n", ""))
    c.run(python, "-I", "-m", "slurm_fraction", "configure", "--config", settings, "--apply", user=c.admin)
    unit = (c.etc / "fraction/slurm-fraction-agent.service").read_text()
    argv = [*shlex.split(unit.partition("ExecStart=")[2].splitlines()[0]), "--node", "n1"]
    agent = supervisor.Service("agent-n1", argv, services.environment(c.sandbox, "n1"), restart=True)
    c.stop("slurmctld")
    c.restart("slurmd-n1")
    c.start("slurmctld")
    services.wait_for_nodes(c.sandbox)
    supervisor.start(c.sandbox, agent)
    c.wait_for(lambda: "is serving" in c.log("agent-n1"))
    job = Console(c, "--gres=gpu_mem:10G")
    job.start_holding("6G")
    c.wait_for(lambda: '"peak_mib": 6' in job.run("slurm-fraction status --json"), "a sample")

    shutil.rmtree(package)
    shutil.copytree(CHECKOUT / "slurm_fraction", package)
    c.kill("agent-n1")
    c.wait_for(lambda: "with 1 jobs taken over" in c.log("agent-n1"))

    assert "slurm_fraction.node" in Path(f"/proc/{c.pid('agent-n1')}/cmdline").read_text()
    assert job.run(attempt("11G")) == "11G=3"
    later = Console(c, "--gres=gpu_mem:4G")
    assert later.run(f"{attempt('5G')}; {attempt('2G')}") == "5G=3\n2G=0"
    record = job.record()
    assert (record["cap"], record["req_mib"], record["end"]) == (level, "10240", "ok")
    assert int(record.get("seen_mib", record["peak_mib"])) >= 6144
    assert later.record()["req_mib"] == "4096"
    wait_until_clean(c)
