"""The optional pyslurm gives the same answers as Slurm's commands."""

import pytest

from slurm_fraction.slurm.nodes import partitions, pyslurm_adapter


@pytest.fixture
def c(watched_cluster):
    return watched_cluster


@pytest.fixture(autouse=True)
def _closed_partition(c):
    pyslurm_adapter._is_usable.cache_clear()
    c.run("scontrol", "create", "PartitionName=shut", "State=DOWN", "Hidden=YES", user=c.admin)
    yield
    c.run("scontrol", "delete", "PartitionName=shut", user=c.admin)
    pyslurm_adapter._is_usable.cache_clear()


def test_pyslurm_names_the_closed_partitions(c):
    if c.run(c.sandbox.python, "-c", "import pyslurm", check=False).returncode:
        pytest.skip("needs pyslurm, built for this Slurm")
    code = "from slurm_fraction.slurm import client\n"
    code += "from slurm_fraction.slurm.nodes import pyslurm_adapter as a\n"
    code += "print(*a.closed_partitions(client.SlurmClient()))"
    assert c.out(c.sandbox.python, "-c", code, user=c.admin) == "shut"


def test_a_pyslurm_for_another_release_is_passed_over(client, tmp_path, monkeypatch):
    (tmp_path / "pyslurm-20.11.8.dist-info").mkdir()
    (tmp_path / "pyslurm-20.11.8.dist-info/METADATA").write_text("Name: pyslurm\nVersion: 20.11.8\n")
    (tmp_path / "pyslurm.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    assert partitions.closed(client) == {"shut"}
