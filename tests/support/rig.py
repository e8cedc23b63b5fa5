"""A simulated driver without Slurm, and ways to use it as the vendor's would be used.

with start_rig(branch=615) as rig:
    job = rig.client(job=7)         # a CUDA process in a step of job 7, on Slurm's GPU 0 of n1
    rig.limit(rig.job_cgroup(7), 2048, 2048)
    assert not job.takes(4096)
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import pwd
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from slurm_fraction.nvidia.client import Client
from slurm_fraction.simulator import SimulatedDriver
from support.cluster import PATIENCE, public_directory, wait_for

CONTROL = "nvidia-cuda-mps-control"
MEMORY_MIB = 81920
CONTEXT_MIB = 448
#: The part of it that an MPS limit counts.
COUNTED_MIB = 352

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as several users")


def account(uid):
    return pwd.struct_passwd(("someone", "*", uid, uid, "", "/", "/bin/sh"))


@contextlib.contextmanager
def start_rig(*, branch=615, **options):
    directory = public_directory()
    try:
        settings = {"nodes": ["n1", "n2"], "gpus": 2, "memory_mib": MEMORY_MIB, **options}
        with (
            SimulatedDriver.install(directory, branch=branch, **settings).running() as driver,
            Rig(driver) as rig,
        ):
            yield rig
    finally:
        shutil.rmtree(directory, ignore_errors=True)


class Rig(contextlib.ExitStack):
    """Processes that it starts end with it. Give each test its own: `with Rig(shared.driver) as rig`."""

    _numbers = itertools.count(1)

    def __init__(self, driver):
        super().__init__()
        self.driver = driver
        self.scope = Path(driver.cgroup_root_pattern.replace("%n", "n1"), "system.slice/n1_slurmstepd.scope")
        self.uuids = [gpu["uuid"] for gpu in driver.state()["nodes"]["n1"]["gpus"]]

    def gpu(self, index=0):
        return self.driver.gpu("n1", index)

    def env(self, pipes=None, node="n1", **extra):
        variables = {"PATH": f"{self.driver.bin_dir}:{os.environ['PATH']}", **self.driver.environment(node)}
        if pipes:
            variables.update(
                CUDA_MPS_PIPE_DIRECTORY=str(pipes), CUDA_MPS_LOG_DIRECTORY=str(Path(pipes).parent)
            )
        return {**variables, **extra}

    def run(self, *argv, input="", user=None, check=True, **env):
        done = subprocess.run(
            list(map(str, argv)),
            input=input,
            env=self.env(**env),
            user=user,
            cwd="/",
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0 or not check, done
        return done

    def popen(self, *argv, **env):
        pipe = subprocess.PIPE
        child = subprocess.Popen(
            list(map(str, argv)),
            env=self.env(**env),
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            text=True,
            start_new_session=True,
        )
        self.enter_context(child)
        self.callback(lambda: child.poll() is None and os.killpg(child.pid, signal.SIGKILL))
        return child

    def cli(self, *argv, **how):
        return self.run(sys.executable, "-m", "slurm_fraction", *argv, **how)

    def nvml(self, expression, **env):
        """Evaluate with the real pynvml's names, and Slurm's GPU 0 as `h`. An NVML error gives `error N`."""
        script = (
            "import json, sys, time; from pynvml import *\n"
            "try:\n"
            "    nvmlInit(); h = nvmlDeviceGetHandleByIndex(nvmlDeviceGetCount() - 1)\n"
            "    r = eval(sys.argv[1])\n"
            "except NVMLError as error: r = f'error {error.value}'\n"
            "print(json.dumps(r))"
        )
        return json.loads(self.run(sys.executable, "-c", script, expression, **env).stdout)

    def client(self, pipes=None, *, job=None, step=0, uid=None, **env):
        """A CUDA process that sees Slurm's GPU 0. It does nothing until it is told to."""
        variables = self.env(pipes, **{"CUDA_VISIBLE_DEVICES": self.uuids[0], **env})
        client = Client(variables, account(uid) if uid else None)
        self.callback(client.close)
        if job:
            self.driver.start_step(client.pid, "n1", job, step)
        return client

    def daemon(self, *flags, **env):
        """Start an MPS daemon on Slurm's GPU 0. Returns its process, with `pipes` added."""
        pipes = self.driver.root / f"mps{next(self._numbers)}" / "p"
        pipes.parent.mkdir()
        pipes.parent.chmod(0o755)
        child = self.popen(
            CONTROL, "-f", *flags, pipes=pipes, **{"CUDA_VISIBLE_DEVICES": self.uuids[0], **env}
        )
        child.pipes = pipes
        wait_for(lambda: (pipes / "control").exists() or child.poll() is not None, "the MPS daemon")
        return child

    def v2(self, daemon, command, **how):
        return self.run(CONTROL, input=f"{command}\n", pipes=daemon.pipes, **how).stdout.strip()

    def v3(self, daemon, command):
        """The reply, or the complaint of a command that exits non-zero."""
        done = self.run(CONTROL, *command.split(), pipes=daemon.pipes, check=False)
        assert bool(done.returncode) == done.stderr.startswith("Error: "), done
        return (done.stdout + done.stderr).strip()

    def job_cgroup(self, job):
        return self.scope / f"job_{job}"

    def write(self, path, text):
        """Write a cgroup file. Returns the error's text, if any."""
        return self.run("dd", f"of={path}", "status=none", input=text, check=False).stderr

    def enable(self, controller, down_to=None):
        """Give the controller to the children of `down_to`, which by default are the jobs."""
        root, last = self.scope.parents[1], down_to or self.scope
        for group in (*reversed(last.parents), last):
            if group.is_relative_to(root):
                assert self.write(group / "cgroup.subtree_control", f"+{controller}") == ""

    def limit(self, cgroup, soft, hard, **how):
        sizes = ("--soft-limit", soft, "--hard-limit", hard)
        return self.run(
            "nvidia-smi", "memory-limits", "--set", "-n", cgroup, *sizes, "-i", self.uuids[0], **how
        )
