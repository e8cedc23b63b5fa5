"""How often MPS is tried, with a client or after an error, before jobs start."""

import threading
import time
from unittest.mock import MagicMock

import pytest
from support.agent_parts import part

from slurm_fraction.core.commands import CommandError, CommandTimeout
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.request import Level, Mode, Request
from slurm_fraction.node.limit.enforcer import Enforcer
from slurm_fraction.node.mps.servers import SharedServers
from slurm_fraction.node.state.entry import Server


class Node:
    def __init__(self):
        self.trials, self.broken = [], False
        self.supervisor = MagicMock()
        self.supervisor.backend().faulted.return_value = False
        self.supervisor.locked.return_value = threading.RLock()
        watchdog = MagicMock()
        watchdog.is_crowded.return_value = False
        servers = part(SharedServers, mps=self.supervisor)
        servers._try_client = self._try_client
        self._enforcer = part(Enforcer, mps=self.supervisor, watchdog=watchdog, servers=servers)

    def _try_client(self, pipe_dir, uuid):
        if self.broken:
            raise FractionError("the client cannot be started")
        self.trials.append(self._job_id)

    def enforce(self, job_id, arrived_at=0.0, gpu="GPU-1"):
        job = MagicMock(id=job_id, uid=0, uuids=[gpu], cgroup=None, level=Level.HARD)
        self._job_id, job.server = job_id, Server(gpu, (gpu,))
        job.request = Request(mode=Mode.SM)
        self._enforcer.set_up(job, arrived_at)


@pytest.fixture
def node():
    return Node()


def test_jobs_that_arrive_together_share_a_trial_of_their_gpu(node):
    together = time.monotonic()
    for job in (1, 2, 3):
        node.enforce(job, together)
    node.enforce(4, together, gpu="GPU-2")
    node.enforce(5, time.monotonic())
    assert node.trials == [1, 4, 5]


def test_jobs_taken_over_from_an_earlier_agent_share_a_trial(node):
    for job in (1, 2, 3):
        node.enforce(job)
    assert node.trials == [1]


def test_a_trial_that_ended_in_an_error_serves_nobody(node):
    together, node.broken = time.monotonic(), True
    with pytest.raises(FractionError):
        node.enforce(1, together)
    node.broken = False
    node.enforce(2, together)
    assert node.trials == [2]


def test_mps_that_dies_while_a_job_is_set_up_costs_the_job_nothing(node):
    node.supervisor.ensure.side_effect = [CommandError(["control"], "exited 1"), None]
    node.enforce(1)
    assert node.supervisor.ensure.call_count == 2


@pytest.mark.parametrize(("error", "attempts"), [(CommandError, 2), (CommandTimeout, 1)])
def test_mps_that_keeps_failing_or_hangs_refuses_the_job(node, error, attempts):
    node.supervisor.ensure.side_effect = error(["control"], "failed")
    with pytest.raises(error):
        node.enforce(1)
    assert node.supervisor.ensure.call_count == attempts
