"""slurmctld through pyslurm.

pyslurm runs in a process of its own. It holds the interpreter's lock while it waits for slurmctld, which
would stop the caller's other threads, and Slurm's library exits the process on a bad slurm.conf.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import re
import select
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from slurm_fraction.core.errors import FractionError
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.gres_detail import parse_gres_detail
from slurm_fraction.slurm.jobs import CommandController, Job, OnNode

_TIMEOUT = 20.0
_WORKER = Path(__file__).with_name("pyslurm_worker.py")


class _Crashed(FractionError):
    """pyslurm reads Slurm's private structures, which can differ between updates of one release."""


def connect(client: SlurmClient) -> PyslurmController | None:
    """None unless pyslurm is installed, fits this Slurm and loads."""
    if not _matches(client):
        return None
    controller = PyslurmController(client)
    return controller if controller.works() else None


def _matches(client: SlurmClient) -> bool:
    """Whether pyslurm is installed, and was built for the release of Slurm that is."""
    try:
        built_for = importlib.metadata.version("pyslurm")
        return _release(built_for) == _release(client.run("scontrol", "--version"))
    except (importlib.metadata.PackageNotFoundError, FractionError):
        return False


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


class PyslurmController:
    def __init__(self, client: SlurmClient) -> None:
        self._client = client
        self._commands = CommandController(client)
        self._lock = threading.Lock()
        self._worker: subprocess.Popen[bytes] | None = None

    def works(self) -> bool:
        try:
            return bool(self._call("ready"))
        except FractionError:
            return False

    def job(self, job_id: int, told: OnNode | None = None) -> Job | None:
        try:
            found = self._call("job", job_id)
        except _Crashed:
            return self._commands.job(job_id, told)
        if found is None:
            return None
        # For the id that an array goes by, Slurm may answer with another of its tasks.
        if found["id"] != job_id or found["gres"] is None:
            return self._commands.job(job_id, told)
        try:
            placed = {node: parse_gres_detail(gres) for node, gres in found.pop("gres").items()}
        except FractionError:
            return self._commands.job(job_id, told)
        # pyslurm does not show TresPerSocket, which holds a fraction's request.
        if any(shards for shards, _ in placed.values()):
            return self._commands.job(job_id, told)
        return Job(
            submitted_record="",
            shards={},
            whole_gpus={node: whole for node, (_, whole) in placed.items() if whole},
            **found,
        )

    def requeue(self, address: str) -> None:
        # pyslurm takes only a bare id, which would mean a whole array or heterogeneous job.
        self._commands.requeue(address)

    def cancel(self, address: str) -> None:
        self._commands.cancel(address)

    def cancel_unstarted(self, address: str) -> None:
        self._commands.cancel_unstarted(address)

    def notify(self, job_id: int, message: str, timeout: float = _TIMEOUT) -> None:
        self._call("notify", job_id, message, timeout=timeout)

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.kill()
            with contextlib.suppress(OSError), worker:
                pass

    def _call(self, *request: object, timeout: float = _TIMEOUT) -> Any:
        deadline = time.monotonic() + timeout
        if not self._lock.acquire(timeout=timeout):
            raise FractionError(f"slurmctld gave pyslurm no answer in {timeout:g} s")
        try:
            reply = json.loads(self._exchange(json.dumps(request).encode() + b"\n", deadline))
        except TimeoutError:
            self.close()
            raise FractionError(f"slurmctld gave pyslurm no answer in {timeout:g} s") from None
        except (OSError, ValueError):
            self.close()
            raise _Crashed("pyslurm stopped without an answer; uninstall it if this recurs") from None
        finally:
            self._lock.release()
        if "error" in reply:
            raise FractionError(f"pyslurm: {reply['error']}")
        return reply["result"]

    def _exchange(self, request: bytes, deadline: float) -> bytes:
        if self._worker is None or self._worker.poll() is not None:
            self.close()
            pipe, env = subprocess.PIPE, self._client.environment()
            argv = [sys.executable, "-I", str(_WORKER), *sys.path]
            self._worker = subprocess.Popen(argv, stdin=pipe, stdout=pipe, env=env, bufsize=0)
        stdin, stdout = self._worker.stdin, self._worker.stdout
        assert stdin
        assert stdout
        stdin.write(request)
        waiting = select.poll()
        waiting.register(stdout, select.POLLIN)
        reply = b""
        while not reply.endswith(b"\n"):
            if not waiting.poll(max(0, deadline - time.monotonic()) * 1000):
                raise TimeoutError
            if not (chunk := stdout.read(1 << 16)):
                raise BrokenPipeError
            reply += chunk
        return reply
