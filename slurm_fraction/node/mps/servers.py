"""The MPS servers that `sm` jobs share: choosing one for a job, and replacing one that faults or wedges."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from slurm_fraction.core.commands import CommandError, CommandTimeout
from slurm_fraction.core.errors import FractionError
from slurm_fraction.node.mps.backend import Backend
from slurm_fraction.node.mps.supervisor import Supervisor, TrialClient
from slurm_fraction.node.publish.notices import Notices
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.runtime.settings import Settings
from slurm_fraction.node.state.claims import Claims
from slurm_fraction.node.state.entry import LedgerEntry, Server
from slurm_fraction.node.state.gpus import Gpus
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.node.state.phase import Phase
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


@dataclass
class SharedServers:
    settings: Settings
    ledger: Ledger
    gpus: Gpus
    claims: Claims
    mps: Supervisor
    notices: Notices
    background: Background
    clock: Clock

    def __post_init__(self) -> None:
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
        with self.mps.locked(job):
            if not (backend := self.mps.backend(job)):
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

    def check_soon(self) -> None:
        self.background.start("look after the node's MPS daemon", self.mps.maintain)
        for server in dict.fromkeys(job.server for job in self.ledger.running() if job.servers):
            self.background.start(f"check MPS server {server.name}", functools.partial(self._check, server))

    def _check(self, server: Server) -> None:
        # A trial client needs room for a CUDA context that is guaranteed to nobody.
        choices = [
            (uuid in self._suspect and self.ledger.unallocated_mib(uuid) >= trial.CONTEXT_MIB, uuid, job)
            for job in self.ledger.running_with(server)
            if job.server == server
            for uuid in job.uuids
        ]
        if not choices:
            return
        is_due, uuid, job = max(choices, key=lambda choice: choice[0])
        with self.gpus.locked([uuid]), self.mps.locked(job):
            if job.active and (backend := self.mps.backend(job)):
                self._examine(job, backend, uuid if is_due else None)
                self._end_former_servers(job, backend)

    def _works(self, uuid: str) -> bool:
        with contextlib.suppress(FractionError):
            return not self.gpus.device(uuid).obstacle()
        return False

    def _spare_gpus(self, job: LedgerEntry) -> dict[str, int]:
        """The other GPUs that could take the job's neighbours, with Slurm's index of each."""
        files, found = self.gpus.files(), {}
        types = {file.type for file in files if file.path in {share.device_file for share in job.shares}}
        for index, file in enumerate(files):
            in_pool = self.settings.config.placement == "planner" or file.type in types
            if file.shards and in_pool and not self.gpus.withdrawn(index):
                with contextlib.suppress(FractionError):
                    found[self.gpus.at(index)[1].uuid] = index
        return {
            uuid: index
            for uuid, index in found.items()
            if uuid not in job.uuids and uuid not in self.gpus.failed_trials
        }

    def _span(self, job: LedgerEntry, needed: Collection[str]) -> tuple[str, ...]:
        """The GPUs for a new server. It takes memory on each, so it keeps off those of other kinds of job."""
        config, wanted = self.settings.config, set(needed)
        if config.several_gpus if config.mps.node_server is None else config.mps.node_server:
            for uuid, index in self._spare_gpus(job).items():
                other_mode = any(j.request.mode is not job.request.mode for j in self.ledger.running_on(uuid))
                if not other_mode and not self.claims.on(index) and self._works(uuid):
                    wanted.add(uuid)
            # A server cannot start on a GPU that a trial has filled.
            self.clock.wait_until(lambda: wanted.isdisjoint(self.gpus.filled_by_trial), trial.TIMEOUT)
        return tuple(device.uuid for device in self.gpus.devices() if device.uuid in wanted)

    def _choose(self, job: LedgerEntry) -> None:
        span = self._span(job, job.uuids)
        spanned = (uuid for uuid in self._spare_gpus(job).keys() - span if self.ledger.servers_on(uuid))
        fit = [*span, *filter(self._works, spanned)]
        with self.mps.spanning_locked():
            nearby = [other for other in self.ledger.running() if set(span).intersection(other.uuids)]
            name = _random_name() if len(span) > 1 else str(job.shares[0].index)
            job.servers.append(server_to_join(job.uuids, nearby, fit) or Server(name, span))
        self.ledger.save(job)
        neighbours = {other for uuid in job.uuids for other in self.ledger.running_on(uuid)}
        if apart := sorted(other.id for other in neighbours if other.servers and other.server != job.server):
            cause = "their MPS server lacks one of its GPUs, or has one that is drained or faulty"
            log.warning("job %d: it takes turns with the jobs %s, since %s", job.id, apart, cause)

    def _examine(self, job: LedgerEntry, backend: Backend, try_on: str | None) -> None:
        """Replace the job's server if it takes no clients. `try_on` is a GPU for a trial client."""
        began = self.clock.monotonic()
        if try_on:
            self._suspect.difference_update(job.server.uuids)
        # A server that has yet to start is as good as tried.
        trouble = self._trouble(job.server, backend, try_on)
        if try_on:
            self._tried_at[try_on] = began
        if trouble:
            self.mps.note_lost_server(job, backend)
            self._replace(job, backend, trouble)

    def _trouble(self, server: Server, backend: Backend, try_on: str | None) -> str | None:
        if not (pipe_dir := backend.shared_pipe_dir(server)):
            return None
        patience = _RECOVERY_TIMEOUT if server.spans_gpus else 0
        try:
            if not self.clock.wait_until(lambda: not backend.faulted(server), patience):
                return "faulted"
        except CommandTimeout:
            return "wedged"
        return self._try_client(pipe_dir, try_on) if try_on else None

    def _try_client(self, pipe_dir: Path, uuid: str) -> str | None:
        """A wedged server still lists as ready and logs nothing. Only a new client shows it, by hanging."""
        began = self.clock.now()
        try:
            with contextlib.closing(trial.client_of(pipe_dir, uuid)) as client:
                self.mps.trial_clients.append((client.pid, TrialClient(began, began + trial.TIMEOUT)))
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
        jobs = [job for job in self.ledger.running_with(server) if job.server == server]
        return [job for job in jobs if not server.spans_gpus or all(map(self._works, job.uuids))]

    def _successor_span(self, job: LedgerEntry) -> tuple[str, ...]:
        return self._span(job, {uuid for other in self._to_move(job.server) for uuid in other.uuids})

    def _replace(self, job: LedgerEntry, backend: Backend, trouble: str) -> None:
        """Restart the server, or start a second if it spans GPUs, so that healthy processes live on."""
        old = job.server
        if not (jobs := self._to_move(old)):
            return
        self.mps.expect_repair(jobs)
        if old.spans_gpus:
            new = Server(_random_name(), self._successor_span(job))
            for other in jobs:
                other.servers.append(new)
                self.ledger.save(other)
            remedy = "new processes get another"
        else:
            backend.tear_down(old)
            remedy = "was restarted"
        log.warning("%s: its MPS server was %s, and %s", ", ".join(old.uuids), trouble, remedy)
        for other in jobs:
            self.mps.ensure(other, started=True)
            if other.phase is Phase.LIMITED:
                message = f"the MPS server that job {other.id} shares was {trouble}, and {remedy}"
                self.notices.send(other.id, "its new server", message)
        self._end_former_servers(job, backend)

    def _end_former_servers(self, job: LedgerEntry, backend: Backend) -> None:
        """End the replaced servers of this job and its neighbours, once they have lost their last client."""
        ledger = self.ledger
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
