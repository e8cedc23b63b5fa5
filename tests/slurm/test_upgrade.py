"""The package is upgraded from the last release under a running job, while its hooks and unit stay."""

import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support.node import Console, attempt, gpu_of, paths, wait_until_clean

from slurm_fraction.sandbox import services, supervisor

CHECKOUT = Path(__file__).parents[2]
SHIPPED = ("slurm_fraction", "etc", "prolog.d", "epilog.d")


@pytest.fixture
def installed(public_tmp, release):
    """A virtual environment with the release's package and our libraries, and the package's directory."""
    git = ["git", "-c", "safe.directory=*", "-C", CHECKOUT, "archive", release, *SHIPPED]
    archive = subprocess.run(git, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone that has the commit {release}")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", public_tmp / "venv"], check=True)
    site = next(public_tmp.glob("venv/lib/python*/site-packages"))
    subprocess.run(["tar", "-x", "-C", site], input=archive.stdout, check=True)
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return public_tmp / "venv/bin/python", site / "slurm_fraction"


@pytest.mark.parametrize(
    ("release", "driver", "level", "mode"),
    [
        ("68be78a", 570, "watched", "timeslice"),
        pytest.param("68be78a", 615, "hard", "sm", marks=pytest.mark.slow),
        pytest.param("19a7c83", 570, "watched", "timeslice", marks=pytest.mark.slow),
        pytest.param("19a7c83", 615, "hard", "timeslice", marks=pytest.mark.slow),
    ],
)
def test_a_running_job_keeps_its_limit_and_gets_its_record(
    make_cluster, installed, release, driver, level, mode
):
    python, package = installed
    c = make_cluster(nodes=1, driver=driver, site="stock", sm_gpus=int(mode == "sm"))
    settings = c.sandbox.fraction_yaml
    text = settings.read_text()
    if release == "19a7c83":
        settings.write_text(text.replace("mix_whole_gpus: true\n", ""))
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
    job = Console(c, f"--gres=gpu_mem:10G,mode:{mode}")
    holder = job.start_holding("6G")
    server = gpu_of(c, holder)[1]["server"]
    c.wait_for(lambda: '"peak_mib": 6' in job.run("slurm-fraction status --json"), "a sample")

    for name in SHIPPED:
        shutil.rmtree(package.parent / name)
        shutil.copytree(CHECKOUT / name, package.parent / name)
    c.kill("agent-n1")
    c.wait_for(lambda: "with 1 jobs taken over" in c.log("agent-n1"))

    assert "slurm_fraction.node" in Path(f"/proc/{c.pid('agent-n1')}/cmdline").read_text()
    assert job.run(attempt("11G")) == "11G=3"
    later = Console(c, "--gres=gpu_mem:4G")
    assert later.run(f"{attempt('5G')}; {attempt('2G')}") == "5G=3\n2G=0"
    pipes = job.run("echo $CUDA_MPS_PIPE_DIRECTORY")
    step = "srun --overlap printenv CUDA_MPS_PIPE_DIRECTORY"
    assert job.run(step) == pipes
    assert Console(c, "--gres=gpu_mem:4G").record()["end"] == "ok"

    # The new hooks serve the jobs that the old ones have started.
    settings.write_text(text)
    c.run(python, "-I", "-m", "slurm_fraction", "configure", "--config", settings, "--apply", user=c.admin)
    assert c.out("srun", "--gres=gpu_mem:4G", "bash", "-c", attempt("5G")) == "5G=3"
    assert job.run(step) == pipes
    installed_lua = {path.name for path in (c.etc / "fraction/lua").iterdir()}
    generated = {"settings.lua", "job_submit_entry.lua", "cli_filter_entry.lua"}
    assert installed_lua - generated == {path.name for path in (CHECKOUT / "etc/lua").iterdir()}
    assert gpu_of(c, holder)[1]["server"] == server
    record = job.record()
    c.wait_for(lambda: not (paths(c).run_dir / "jobs").stat().st_mode & 0o077, "the job ids to be hidden")
    assert later.run(f"srun bash -c '{attempt('5G')}'") == "5G=3"
    assert (record["cap"], record["req_mib"], record["end"]) == (level, "10240", "ok")
    assert int(record.get("seen_mib", record["peak_mib"])) >= 6144
    assert "slowdown" not in record
    # No trial client has run beside the old job, and the log serves all the same.
    assert (later.record()["req_mib"], c.record(later.job).get("oom")) == (
        "4096",
        "1" if driver >= 575 else None,
    )
    # The old agent's socket for the hooks is dead, and goes with the next reboot.
    (c.sandbox.run_dir("n1") / "hooks.sock").unlink()
    wait_until_clean(c)
