"""Setting a server's time slice on driver 620."""

import pytest

from slurm_fraction.nvidia.mps3 import Mps3

BRANCH = 620


@pytest.fixture
def mps(rig, monkeypatch, public_tmp):
    for name, value in rig.env().items():
        monkeypatch.setenv(name, value)
    mps = Mps3(public_tmp / "mps")
    mps.start()
    mps.create_server("s", rig.uuids[:1])
    yield mps
    mps.stop()


def test_a_turn_that_is_too_short_for_mps_is_made_longer(rig, mps):
    assert mps.ensure_turn("s", 2) == rig.gpu()["servers"][0]["timeslice_pct"] == 8


def test_a_turn_that_is_right_is_kept_even_if_a_client_comes_unseen(rig, mps, monkeypatch):
    assert mps.ensure_turn("s", 25) == 25
    assert rig.client(mps.namespace_dir("s", "default")).takes(256)
    monkeypatch.setattr(mps, "has_clients", lambda server: False)
    assert mps.ensure_turn("s", 25) == 25


def test_a_server_with_clients_keeps_its_turn(rig, mps):
    assert mps.ensure_turn("s", 25) == 25
    assert rig.client(mps.namespace_dir("s", "default")).takes(256)
    assert mps.ensure_turn("s", 6) == rig.gpu()["servers"][0]["timeslice_pct"] == 25
