"""Fixtures for tests on real Slurm. support/cluster.py explains them."""

from __future__ import annotations

import contextlib
import gc
import os
import shutil
from pathlib import Path

import pytest
from support.cluster import LIVE, PACKED, public_directory, start_cluster

from slurm_fraction.slurm.client import SlurmClient

_LOG_SIZES = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--list-skipped", type=Path, metavar="FILE", help="write the skipped tests' ids there")
    parser.addoption(
        "--skipped-in", type=Path, metavar="FILE", help="run only the tests in that list, and every_release"
    )


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("list_skipped"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{report.nodeid}\n" for report in terminalreporter.stats.get("skipped", ())))


def pytest_collection_modifyitems(config, items):
    if path := config.getoption("skipped_in"):
        listed = set(path.read_text().splitlines())
        kept = [item for item in items if item.nodeid in listed or item.get_closest_marker("every_release")]
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = kept
    if hasattr(config, "workerinput"):
        items.sort(key=_longest_first)


def _longest_first(item):
    """Workers take files in this order, so that they end together.

    A file's size is a fair guess at how long it takes among those of its kind.
    """
    kind = item.path.parent.name
    return kind != "slurm", kind != "driver", -item.path.stat().st_size, item.path


def pytest_collection_finish():
    # Every full garbage collection would otherwise visit the thousands of collected tests.
    gc.freeze()


@pytest.fixture(scope="session")
def watched_cluster():
    with start_cluster(driver=580, fraction=PACKED) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def hard_cluster():
    with start_cluster(driver=615, sm_gpus=1, fraction=PACKED) as cluster:
        yield cluster


def _factory():
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(start_cluster(**settings))


make_cluster = pytest.fixture(_factory, name="make_cluster")
make_module_cluster = pytest.fixture(_factory, name="make_module_cluster", scope="module")


@pytest.fixture
def client(c, monkeypatch):
    """Slurm's commands, as the test's own process runs them on its module's cluster `c`."""
    for name, value in c.sandbox.variables().items():
        monkeypatch.setenv(name, f"{value}:{os.environ[name]}" if name == "PATH" else value)
    return SlurmClient()


@pytest.fixture
def public_tmp():
    path = public_directory()
    path.chmod(0o1777)
    yield path
    shutil.rmtree(path, ignore_errors=True)


def _logs():
    return [path for cluster in LIVE for path in sorted(cluster.dir.glob("log/*.log"))]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    item.stash[_LOG_SIZES] = {path: path.stat().st_size for path in _logs()}
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Show what the daemons logged during a failed test."""
    report = yield
    if report.failed:
        for path in _logs():
            new = path.read_bytes()[item.stash.get(_LOG_SIZES, {}).get(path, 0) :]
            if new:
                report.sections.append(
                    (str(path), "\n".join(new.decode(errors="replace").splitlines()[-40:]))
                )
    return report


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_teardown():
    """Reset the clusters that outlive the test, once the test's own fixtures are gone."""
    try:
        return (yield)
    finally:
        for cluster in LIVE:
            if cluster.used:
                cluster.reset()
