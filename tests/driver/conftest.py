"""Fixtures for tests that need only the simulated driver. support/rig.py explains them."""

import contextlib

import pytest
from support.cluster import wait_for
from support.rig import Rig, start_rig


@pytest.fixture
def make_rig():
    """For a test that leaves its driver changed."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(start_rig(**options))


@pytest.fixture(scope="module")
def shared_rig(request):
    with start_rig(branch=getattr(request.module, "BRANCH", 615)) as rig:
        yield rig


@pytest.fixture
def rig(shared_rig):
    """The module's driver, of the branch that its BRANCH names, with idle GPUs."""
    wait_for(lambda: not shared_rig.gpu(0)["used_mib"] + shared_rig.gpu(1)["used_mib"], "idle GPUs")
    with Rig(shared_rig.driver) as own:
        yield own
