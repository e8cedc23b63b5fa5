"""What each MPS protocol does for the jobs in its layouts."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from slurm_fraction.core.processes import Process
from slurm_fraction.node.state.entry import LedgerEntry, Server
from slurm_fraction.nvidia.daemon import Daemon

#: Ending a client waits for its kernels. After this it is killed all the same.
TERMINATE_TIMEOUT = 5.0


class Backend(Protocol):
    """Every step can be repeated, so that an agent can take over wherever another was killed."""

    def ensure(self, job: LedgerEntry, started: bool) -> list[Process]:
        """Set up whatever is missing, and return the processes that must stay alive."""

    def daemon(self, job: LedgerEntry) -> Daemon: ...

    def pipe_dir(self, job: LedgerEntry) -> Path: ...

    def remove(self, job: LedgerEntry) -> None: ...

    def end_clients(self, job: LedgerEntry, pids: Collection[int]) -> None:
        """Take these processes' work off the GPU. Killing a client in mid-kernel can wedge its server."""

    def serves_only(self, job: LedgerEntry, process: Process) -> bool:
        """Whether the process is an MPS server of this job alone."""

    def shared_pipe_dir(self, server: Server) -> Path | None:
        """Where root can reach the server, if it has been started."""

    def server_names(self) -> list[str]:
        """The shared servers that have files on the node."""

    def is_running(self, server: Server) -> bool: ...

    def faulted(self, server: Server) -> bool:
        """Whether the server says that it takes no clients."""

    def has_clients(self, server: Server) -> bool: ...

    def tear_down(self, server: Server) -> None:
        """End the server. `ensure` starts it again for a job that still has it."""
