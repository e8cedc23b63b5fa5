"""A fraction keeps its request on its way to another cluster of a federation."""

from __future__ import annotations

import re
import shutil
import socket

from slurm_fraction.core.request import Mode, read_submitted
from slurm_fraction.sandbox import host


def start_sibling(c):
    """A second slurmctld for the same nodes, with the same slurmdbd. Returns the variables that reach it."""
    etc = shutil.copytree(c.etc, c.dir / "sibling")
    (etc / "state").mkdir()
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    own = {"ClusterName": "sibling", "SlurmctldPort": port, "StateSaveLocation": etc / "state"}
    own |= {"SlurmctldPidFile": etc / "pid", "SlurmctldLogFile": c.sandbox.log("sibling")}
    text = (etc / "slurm.conf").read_text()
    for key, value in own.items():
        text = re.sub(rf"(?m)^{key}=.*", f"{key}={value}", text)
    (etc / "slurm.conf").write_text(text)
    env = {"SLURM_CONF": str(etc / "slurm.conf")}
    c.run("sacctmgr", "-i", "add", "cluster", "sibling", user=c.admin)
    c.popen(host.program("slurmctld"), "-D", user=c.admin, env=env)
    return env


def test_a_released_fraction_reaches_the_sibling_in_its_mode(make_cluster):
    c = make_cluster(nodes=2, gpus=1, fraction={"nodes": [{"names": "n2", "sm_gpus": "all"}]})
    env = start_sibling(c)
    c.wait_for(lambda: "UP" in c.out("scontrol", "ping", user=c.admin, env=env, check=False), "the sibling")
    c.run("sacctmgr", "-i", "add", "federation", "both", "clusters=sandbox,sibling", user=c.admin)
    c.wait_for(lambda: "Yes/Yes" in c.out("scontrol", "show", "federation"), "the clusters to meet")

    # Slurm sends a job that was held as this cluster has rewritten it.
    job = c.sbatch("--hold", "--begin=now+3600", "--gres=gpu_mem:20G,mode:sm,gpu_sm:30")
    c.run("scontrol", "release", job)

    def there(option):
        return c.out("squeue", "--local", "--noheader", option, user=c.admin, env=env)

    request = c.wait_for(lambda: there("--Format=tres-per-socket:400"), "the job to reach the sibling")
    assert read_submitted(request, "").request.mode is Mode.SM
    assert "sm_max/30" in request
    assert there("--format=%x") == "n1"
