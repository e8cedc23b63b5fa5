"""Asking slurmd for a node's GPUs must not set Slurm's cgroup plugin to work."""

from __future__ import annotations

import shutil

from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.node import gpu_files


def test_the_sites_cgroup_plugin_is_not_loaded(hard_cluster, tmp_path, monkeypatch):
    etc = tmp_path / "etc"
    shutil.copytree(hard_cluster.etc, etc)
    (etc / "slurm.conf").rename(tmp_path / "shared.conf")
    shared = (tmp_path / "shared.conf").read_text()
    (tmp_path / "shared.conf").write_text(shared.replace("/linuxproc", "/cgroup").replace("/none", "/cgroup"))
    (etc / "slurm.conf").write_text("Include ../shared.conf\n")
    # Loading the real one would change this machine's cgroups. Loading this one fails.
    (etc / "cgroup.conf").write_text("CgroupPlugin=cgroup/nonesuch\n")
    monkeypatch.setenv("SLURM_CONF", str(etc / "slurm.conf"))
    monkeypatch.setenv("PATH", "/usr/sbin:/usr/local/sbin", prepend=":")

    found = gpu_files(SlurmClient(), "n2")

    assert [gpu.path for gpu in found] == [str(file) for file in hard_cluster.driver.device_files("n2")]
