"""The project as users first meet it: installed outside the checkout, and in the demo."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.cluster import wait_for
from support.leftovers import processes_naming
from support.users import ordinary_users

CHECKOUT = Path(__file__).resolve().parents[2]
SOURCES = ("LICENSE", "README.md", "epilog.d", "etc", "prolog.d", "pyproject.toml", "slurm_fraction")

pytestmark = pytest.mark.timeout(900)


def run(*argv, status=0, **how):
    done = subprocess.run([*map(str, argv)], capture_output=True, text=True, stdin=subprocess.DEVNULL, **how)
    print(*argv, f"[exit {done.returncode}]\n{done.stdout}{done.stderr}")
    assert done.returncode == status
    return done.stdout


def as_wheel(source):
    # This builds the source archive first and the wheel from that, so it tests both.
    run(sys.executable, "-m", "build", source)
    return next(source.glob("dist/*.whl"))


def as_git_url(source):
    git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    run(*git, "init", "--quiet")
    run(*git, "add", ".")
    run(*git, "commit", "--quiet", "--no-verify", "--no-gpg-sign", "--message=Everything")
    return f"git+file://{source}"


# An installation that other users cannot read makes the sandbox copy it, so one of each is tried.
@pytest.mark.parametrize(("package", "mode"), [(as_wheel, 0o755), (as_git_url, 0o700)])
def test_an_installed_copy_runs_the_main_job(public_tmp, tmp_path, package, mode):
    source, venv, box = tmp_path / "source", public_tmp / "home" / "venv", public_tmp / "box"
    shutil.copytree(CHECKOUT, source, ignore=lambda where, names: _not_sources(Path(where), names))
    venv.parent.mkdir(mode)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--quiet", package(source))
    shutil.rmtree(source)

    command, user = [venv / "bin/slurm-fraction", "sandbox"], ordinary_users()[0]
    inside = [*command, "exec", box, "--user", user, "--"]
    run(*command, "up", box, "--nodes", 1, cwd=public_tmp)
    try:
        script = "slurm-fraction probe hold 7G && slurm-fraction probe hold 30G"
        job = ["sbatch", "--gres=gpu_mem:20G,mode:timeslice", "--wrap", script]
        run(*inside, *job, cwd=public_tmp)

        def ended():
            line = run(*inside, "sacct", "-nXP", "--jobs=1", "--format=ExitCode,AdminComment")
            return ";end=" in line and line

        assert wait_for(ended, "the record").startswith(
            "3:0|sf1:mode=timeslice;cap=hard;gpus=1;req_mib=20480;"
        )
        assert str(CHECKOUT) not in (box / "etc/fraction/hooks.env").read_text()
    finally:
        run(*command, "down", box)


def _not_sources(directory, names):
    return [
        name for name in names if name == "__pycache__" or (directory == CHECKOUT and name not in SOURCES)
    ]


def test_the_demo_shows_a_job_that_finds_its_size_and_outgrows_it_and_a_refusal_beside_neighbours():
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    shown = run(CHECKOUT / "scripts/demo", env={**os.environ, "PATH": path})
    assert "SIMULATED" in shown
    assert len(re.findall(r"\|COMPLETED\|0:0\|sf1:.*;peak_mib=\d+;.*;end=ok", shown)) == 4
    assert re.findall(r"gpu_mem:auto is (\S+):", shown)[:2] == ["38.75G", "9G"]
    assert re.search(r"now runs again with (17.5|18)G\n.*holding 12G", shown)
    assert re.findall(r"(?m)^\d+ +train +(\w+) +billing", shown) == ["REQUEUED", "COMPLETED"]
    assert "|greedy|FAILED|3:0|sf1:" in shown
    directory = re.search(r"/tmp/slurm-fraction-demo\.\w+", shown)[0]
    assert not processes_naming(directory)
    assert not Path(directory).exists()
