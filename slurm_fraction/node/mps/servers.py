"""The MPS servers that `sm` jobs share: choosing one for a job, and replacing one that faults or wedges."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from slurm_fraction.core.commands import CommandError, CommandTimeout
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.node.admit.trials import Trials
from slurm_fraction.node.context import Node
from slurm_fraction.node.measure.peaks import Holder
from slurm_fraction.node.mps.backend import Backend
from slurm_fraction.node.state.claims import Claims
from slurm_fraction.node.state.entry import LedgerEntry, Phase, Server
from slurm_fraction.nvidia import trial
from slurm_fraction.nvidia.client import ClientError, ClientHangs
from slurm_fraction.nvidia.cuda import SERVER_FAILURES

log = logging.getLogger(__name__)

#: A faulted server recovers once the processes that the fault hit have left, as most do at once.
_RECOVERY_TIMEOUT = 5.0


def _random_name() -> str:
    return f"x{os.urandom(4).hex()}"


def server_to_join(
    uuids: Collection[str], others: Iterable[LedgerEntry], fit: Collection[str]
) -> Server | None:
    """Of the servers that these jobs have, the best for a job on `uuids`. All its GPUs must be `fit`.

    Two servers on one GPU take turns, so a neighbour's comes first. Of those the widest does, so that a GPU
    with two is in time left with one.
    """
    able = [job for job in others if job.servers and {*uuids} <= {*job.server.uuids} <= {*fit}]
    best = max(able, key=lambda job: (bool({*uuids} & {*job.uuids}), len(job.server.uuids)), default=None)
    return best.server if best else None


class SharedServers:
    def __init__(self, node: Node, claims: Claims, trials: Trials) -> None:
        self._node, self._claims, self._trials = node, claims, trials
        #: The GPUs that a client has left since their server was last tried.
        self._suspect: set[str] = set()
        #: When the last trial of each GPU's server began.
        self._tried_at: dict[str, float] = {}

    def prepare(self, job: LedgerEntry, started: bool, arrived_at: float) -> None:
        """See to it that the job has a server that can take clients. The caller holds its GPUs' locks.

        A trial client serves every job that had arrived when it began, by the monotonic clock. With one
        each, the jobs of an array would hold the GPU's lock for longer than their tasks wait.
        """
        if not job.servers:
            self._choose(job)
        uuid = job.uuids[0]
        with self._node.mps.locked(job):
            if not (backend := self._node.mps.backend(job)):
                return
            is_down = job.server.spans_gpus and not backend.is_running(job.server)
            # Since it was chosen, one of its GPUs may have been lost, drained or given to another job.
            if is_down and self._successor_span(job) != job.server.uuids:
                self._replace(job, backend, "gone")
            if not started:
                self._examine(job, backend, uuid if self._tried_at.get(uuid, 0.0) <= arrived_at else None)

    def note_departures(self, jobs: Iterable[LedgerEntry]) -> None:
        """A process of these jobs has left, and may have wedged their server."""
        self._suspect.update(uuid for job in jobs if job.servers for uuid in job.uuids)

    def check(self, server: Server) -> None:
        node = self._node
        # A trial client needs room for a CUDA context that is guaranteed to nobody.
        choices = [
            (uuid in self._suspect and node.unallocated_mib(uuid) >= trial.CONTEXT_MIB, uuid, job)
            for job in node.ledger.running_with(server)
            if job.server == server
            for uuid in job.uuids
        ]
        if not choices:
            return
        is_due, uuid, job = max(choices, key=lambda choice: choice[0])
        with node.gpus.locked([uuid]), node.mps.locked(job):
            if job.active and (backend := node.mps.backend(job)):
                self._examine(job, backend, uuid if is_due else None)
                self._end_former_servers(job, backend)

    def _works(self, uuid: str) -> bool:
        with contextlib.suppress(FractionError):
            return not self._node.gpus.device(uuid).obstacle()
        return False

    def _spare_gpus(self, job: LedgerEntry) -> dict[str, int]:
        """The other GPUs that could take the job's neighbours, with Slurm's index of each."""
        node, files, found = self._node, self._node.gpus.files(), {}
        types = {file.type for file in files if file.path in {share.device_file for share in job.shares}}
        for index, file in enumerate(files):
            in_pool = node.config.placement == "planner" or file.type in types
            if file.shards and in_pool and not node.withdrawn(index):
                with contextlib.suppress(FractionError):
                    found[node.gpus.at(index)[1].uuid] = index
        return {
            uuid: index
            for uuid, index in found.items()
            if uuid not in job.uuids and uuid not in self._trials.failures
        }

    def _span(self, job: LedgerEntry, needed: Collection[str]) -> tuple[str, ...]:
        """The GPUs for a new server. It takes memory on each, so it keeps off those of other kinds of job."""
        node, config, wanted = self._node, self._node.config, set(needed)
        if config.several_gpus if config.mps.node_server is None else config.mps.node_server:
            for uuid, index in self._spare_gpus(job).items():
                other_mode = any(j.request.mode is not job.request.mode for j in node.ledger.running_on(uuid))
                if not other_mode and not self._claims.on(index) and self._works(uuid):
                    wanted.add(uuid)
            # A server cannot start on a GPU that a trial has filled.
            wait_until(lambda: wanted.isdisjoint(self._trials.filling), trial.TIMEOUT)
        return tuple(device.uuid for device in node.gpus.devices() if device.uuid in wanted)

    def _choose(self, job: LedgerEntry) -> None:
        node, span = self._node, self._span(job, job.uuids)
        spanned = (uuid for uuid in self._spare_gpus(job).keys() - span if node.ledger.servers_on(uuid))
        fit = [*span, *filter(self._works, spanned)]
        with node.mps.spanning_lock:
            nearby = [other for other in node.ledger.running() if set(span).intersection(other.uuids)]
            name = _random_name() if len(span) > 1 else str(job.shares[0].index)
            job.servers.append(server_to_join(job.uuids, nearby, fit) or Server(name, span))
        node.ledger.save(job)
        neighbours = {other for uuid in job.uuids for other in node.ledger.running_on(uuid)}
        if apart := sorted(other.id for other in neighbours if other.servers and other.server != job.server):
            cause = "their MPS server lacks one of its GPUs, or has one that is drained or faulty"
            log.warning("job %d: it takes turns with the jobs %s, since %s", job.id, apart, cause)

    def _examine(self, job: LedgerEntry, backend: Backend, try_on: str | None) -> None:
        """Replace the job's server if it takes no clients. `try_on` is a GPU for a trial client."""
        began = time.monotonic()
        if try_on:
            self._suspect.difference_update(job.server.uuids)
        # A server that has yet to start is as good as tried.
        trouble = self._trouble(job.server, backend, try_on)
        if try_on:
            self._tried_at[try_on] = began
        if trouble:
            self._node.mps.note_lost_server(job, backend)
            self._replace(job, backend, trouble)

    def _trouble(self, server: Server, backend: Backend, try_on: str | None) -> str | None:
        if not (pipe_dir := backend.shared_pipe_dir(server)):
            return None
        patience = _RECOVERY_TIMEOUT if server.spans_gpus else 0
        try:
            if not wait_until(lambda: not backend.faulted(server), patience):
                return "faulted"
        except CommandTimeout:
            return "wedged"
        return self._try_client(pipe_dir, try_on) if try_on else None

    def _try_client(self, pipe_dir: Path, uuid: str) -> str | None:
        """A wedged server still lists as ready and logs nothing. Only a new client shows it, by hanging."""
        began = time.time()
        try:
            with contextlib.closing(trial.client_of(pipe_dir, uuid)) as client:
                holder = Holder(None, None, began, began + trial.TIMEOUT)
                self._node.mps.trial_clients.append((client.pid, holder))
                client.info()
        except ClientHangs:
            return "wedged"
        except ClientError as error:
            # A new server does not cure a full GPU.
            if error.code in SERVER_FAILURES:
                return "refusing clients"
        return None

    def _to_move(self, server: Server) -> list[LedgerEntry]:
        """The jobs that a new server would serve. It does not start if one of its GPUs is lost."""
        jobs = [job for job in self._node.ledger.running_with(server) if job.server == server]
        return [job for job in jobs if not server.spans_gpus or all(map(self._works, job.uuids))]

    def _successor_span(self, job: LedgerEntry) -> tuple[str, ...]:
        return self._span(job, {uuid for other in self._to_move(job.server) for uuid in other.uuids})

    def _replace(self, job: LedgerEntry, backend: Backend, trouble: str) -> None:
        """One that spans GPUs is not restarted, which would end processes that the fault has not reached."""
        node, old = self._node, job.server
        if not (jobs := self._to_move(old)):
            return
        node.mps.expect_repair(jobs)
        if old.spans_gpus:
            new = Server(_random_name(), self._successor_span(job))
            for other in jobs:
                other.servers.append(new)
                node.ledger.save(other)
            remedy = "new processes get another"
        else:
            backend.tear_down(old)
            remedy = "was restarted"
        log.warning("%s: its MPS server was %s, and %s", ", ".join(old.uuids), trouble, remedy)
        for other in jobs:
            node.mps.ensure(other, started=True)
            if other.phase is Phase.LIMITED:
                text = (
                    f"slurm-fraction: the MPS server that job {other.id} shares was {trouble}, and {remedy}"
                )
                notify = functools.partial(node.slurm.notify, other.id, text)
                node.background.start(f"job {other.id}: tell it of its new server", notify)
        self._end_former_servers(job, backend)

    def _end_former_servers(self, job: LedgerEntry, backend: Backend) -> None:
        """End those that have lost their last client, of this job and of all that share its server."""
        ledger = self._node.ledger
        for server in {former for other in ledger.running_with(job.server) for former in other.servers[:-1]}:
            jobs = ledger.running_with(server)
            # One that cannot be asked may still serve its clients, and ends with its last job.
            with contextlib.suppress(CommandError):
                is_needed = any(other.server == server for other in jobs)
                if not is_needed and backend.shared_pipe_dir(server) and not backend.has_clients(server):
                    backend.tear_down(server)
                    for other in jobs:
                        other.servers.remove(server)
                        ledger.save(other)
