"""What a job gets, from what Slurm has allocated and the driver offers."""

from dataclasses import replace

import pytest

from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.request import Level, Mode, Request
from slurm_fraction.node.admit import admission
from slurm_fraction.node.mps.servers import server_to_join
from slurm_fraction.node.mps.v3 import turn_pct
from slurm_fraction.node.state.entry import Layout, LedgerEntry, Server
from slurm_fraction.nvidia.mps_features import MpsFeatures
from slurm_fraction.slurm.local.slurmd import GpuFile

GPU = admission.Gpu(1, GpuFile("/dev/nvidia3", 310), "GPU-a", 81408)
R535, R580 = MpsFeatures(), MpsFeatures(multiuser=True)
R615, R620 = MpsFeatures(True, v3=True), MpsFeatures(True, v3=True, weights=True)
SM = Request(Mode.SM)


def share(shards, **options):
    return admission.share_of(GPU, shards, 256, Request(**options))


@pytest.mark.parametrize(("burst", "limit"), [(None, 20480), (1024, 20480), (40960, 40960), (10**6, 79360)])
def test_the_size_is_the_shards_and_a_burst_ends_at_the_gpus(burst, limit):
    assert (share(80, burst_mib=burst).mib, share(80, burst_mib=burst).limit_mib) == (20480, limit)


@pytest.mark.parametrize(
    ("shards", "mode", "conflict"),
    [
        (110, Mode.TIMESLICE, None),
        (111, Mode.TIMESLICE, "GPU 1 of n1 has only 27.5G left; its shard count may be too high"),
        (4, Mode.SM, "GPU 1 of n1 is running mode:timeslice jobs"),
    ],
)
def test_a_gpu_is_never_overbooked_nor_in_two_modes(shards, mode, conflict):
    running = LedgerEntry(None, 1, Request(), Level.HARD, Layout.NONE, [share(200)], "b", 0)
    assert admission.conflict([share(shards)], mode, [running], "n1") == conflict


@pytest.mark.parametrize(
    ("wanted", "level", "features", "layout"),
    [
        (Request(), Level.WATCHED, R535, Layout.OWN_DAEMON),
        (Request(), Level.HARD, R615, Layout.OWN_SERVER),
        (Request(), Level.WATCHED, R615, Layout.OWN_DAEMON),
        (Request(), Level.HARD, R580, Layout.OWN_DAEMON),
        (Request(), Level.WATCHED, R620, Layout.OWN_SERVER),
        (Request(), Level.HARD, R620, Layout.OWN_SERVER),
        (SM, Level.WATCHED, R580, Layout.GPU_DAEMON),
        (SM, Level.HARD, R615, Layout.GPU_SERVER),
    ],
)
def test_the_layout_follows_the_driver(wanted, level, features, layout):
    assert admission.layout(wanted, level, features, Config()) is layout


@pytest.mark.parametrize(
    ("wanted", "features", "cause"),
    [(SM, R535, "r555"), (Request(weight=2), R615, "r620")],
)
def test_what_the_node_cannot_honour_is_refused(wanted, features, cause):
    with pytest.raises(FractionError, match=cause):
        admission.layout(wanted, Level.HARD, features, Config())


@pytest.mark.parametrize(
    ("shards", "weight", "max_weight", "percent"),
    [
        (80, 1, 4, 6),
        (160, 1, 4, 13),
        (80, 3, 4, 18),
        (80, 1, 1, 26),
        (4, 1, 4, 1),
        (4, 2, 4, 2),
        (310, 3, 3, 99),
    ],
)
def test_a_turn_follows_the_size_and_a_weight_multiplies_it_exactly(shards, weight, max_weight, percent):
    assert turn_pct(share(shards), weight, max_weight) == percent


def on(server, *uuids):
    shares = [replace(share(8), uuid=uuid) for uuid in uuids]
    servers = [Server(server, tuple(server))]
    return LedgerEntry(None, 1, SM, Level.HARD, Layout.GPU_SERVER, shares, "b", 0, servers=servers)


@pytest.mark.parametrize(
    ("uuids", "others", "fit", "chosen"),
    [
        ("a", [on("abc", "c")], "abc", "abc"),
        ("ab", [on("a", "a"), on("b", "b")], "abc", None),
        ("a", [on("a", "a"), on("a", "a"), on("ab", "a", "b")], "abc", "ab"),
        ("a", [on("abc", "c"), on("a", "a")], "abc", "a"),
        ("a", [on("abc", "c")], "ac", None),
    ],
    ids=["has its GPU", "none has both", "the wider", "a neighbour's", "has an unfit GPU"],
)
def test_an_sm_job_joins_a_server_that_has_its_gpus(uuids, others, fit, chosen):
    server = server_to_join(list(uuids), others, list(fit))
    assert (server and server.name) == chosen
