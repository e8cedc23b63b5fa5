"""The simulator's daemon: `python -m slurm_fraction.simulator ROOT`."""

from __future__ import annotations

import contextlib
import importlib
import os
import resource
import socket
import sys
import threading
import traceback
from pathlib import Path

from slurm_fraction.simulator import wire
from slurm_fraction.simulator.monitor import Peer
from slurm_fraction.simulator.settings import Settings
from slurm_fraction.simulator.world import OPERATIONS, World

_MODULES_WITH_OPERATIONS = ("cgroup_files", "controls", "cuda_calls", "mps_program", "slurm_steps", "smi")
_UNKNOWN_ERROR = 999


def _answer(world: World, peer: Peer, request: str) -> None:
    variables, _, call = request.partition(wire.RS)
    name, *arguments = call.split(wire.FS)
    peer.env = dict(entry.partition("=")[::2] for entry in variables.split(wire.FS))
    with world.changed:
        world.reap()
        try:
            code, text = 0, OPERATIONS[name](world, peer, *arguments)
        except wire.Refusal as refusal:
            code, text = refusal.code, refusal.text
        except ConnectionError:
            raise
        except Exception as error:
            traceback.print_exc()
            code, text = _UNKNOWN_ERROR, f"the simulator failed: {error!r}"
        world.changed.notify_all()
    if text is not None:
        wire.send(peer.line, code, text)


def _attend(world: World, line: socket.socket) -> None:
    with line:
        try:
            with contextlib.suppress(OSError):
                peer = Peer(line)
                while True:
                    _answer(world, peer, wire.receive(line)[1])
        finally:
            with world.changed:
                world.hung_up(line.fileno())


class _Attendants:
    """Threads that take turns to accept a line and attend to it.

    Most lines carry one request, and a new thread for each would cost more than the request.
    """

    def __init__(self, world: World, listener: socket.socket) -> None:
        self._world, self._listener = world, listener
        self._lock = threading.Lock()
        self._idle = 1

    def work(self) -> None:
        while True:
            line = self._listener.accept()[0]
            with self._lock:
                # A line can stay open for ever, so another thread must be ready for the next.
                if self._idle == 1:
                    threading.Thread(target=self.work, daemon=True).start()
                else:
                    self._idle -= 1
            _attend(self._world, line)
            with self._lock:
                self._idle += 1


def main(root: Path) -> None:
    for name in _MODULES_WITH_OPERATIONS:
        importlib.import_module(f"{__package__}.{name}")
    os.umask(0o022)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    listener = socket.socket(socket.AF_UNIX)
    with wire.socket_path(root) as path:
        Path(path).unlink(missing_ok=True)
        listener.bind(path)
        os.chmod(path, 0o666)
    listener.listen(1024)
    _Attendants(World(root, Settings.load(root)), listener).work()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
