"""A node's CPUs are counted as Slurm counts them."""

import pytest

from slurm_fraction.site.inventory.node_cpus import node_cpus


@pytest.mark.parametrize(
    ("keys", "cpus"),
    [
        ({}, 1),
        ({"CPUs": "64", "Sockets": "2", "CoresPerSocket": "32", "ThreadsPerCore": "2"}, 64),
        ({"Sockets": "2", "CoresPerSocket": "32", "ThreadsPerCore": "2"}, 128),
        ({"Boards": "2", "SocketsPerBoard": "2", "CoresPerSocket": "8"}, 32),
        ({"Procs": "12"}, 12),
    ],
)
def test_cpus_are_stated_or_follow_from_the_sockets(keys, cpus):
    assert node_cpus(keys) == cpus
