"""Asking slurmd for a node's GPUs must leave the running slurmd alone, and outlast a typo."""

from __future__ import annotations

import shutil

import pytest

from slurm_fraction.core.errors import FractionError
from slurm_fraction.node.state.gpus import GpuFiles
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.local.slurmd import gpu_files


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


@pytest.fixture
def etc(hard_cluster, public_tmp, monkeypatch):
    """A copy of the cluster's files, which Slurm's commands now read."""
    shutil.copytree(hard_cluster.etc, public_tmp / "etc")
    monkeypatch.setenv("SLURM_CONF", str(public_tmp / "etc" / "slurm.conf"))
    monkeypatch.setenv("PATH", "/usr/sbin:/usr/local/sbin", prepend=":")
    return public_tmp / "etc"


@pytest.mark.parametrize(("old", "new"), [("KillWait=", "KilWait="), ("RealMemory=", "RealMemroy=")])
def test_a_typo_in_slurm_conf_changes_nothing(etc, old, new):
    before = gpu_files(SlurmClient(), "n2")
    (etc / "slurm.conf").write_text(text := (etc / "slurm.conf").read_text().replace(old, new))
    assert gpu_files(SlurmClient(), "n2") == before
    assert (etc / "slurm.conf").read_text() == text


def test_the_last_answer_outlasts_a_typo_in_gres_conf(etc):
    gpus = GpuFiles(SlurmClient(), "n2")
    before = gpus.current()
    (etc / "gres.conf").write_text((etc / "gres.conf").read_text().replace("File=", "Flie="))
    with pytest.raises(FractionError):
        gpu_files(SlurmClient(), "n2")
    assert gpus.current() == before


def test_slurmd_stays_in_the_foreground_and_off_the_sack_socket(etc, monkeypatch):
    """The releases that need this are not among those that the tests can install."""
    (spy := etc / "slurmd").write_text(
        f'#!/bin/sh\necho "$* $SLURM_CONFIG_FETCH $SLURM_SACK_SOCKET" >{etc}/call\n'
        f'exec {shutil.which("slurmd")} "$@"\n'
    )
    spy.chmod(0o755)
    monkeypatch.setenv("SLURM_SACK_SOCKET", str(etc / "sack"))
    assert gpu_files(SlurmClient(etc), "n2")
    assert (etc / "call").read_text() == f"-G -D -N n2 1 {etc}/sack\n"
