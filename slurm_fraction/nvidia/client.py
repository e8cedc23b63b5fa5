"""Steering a CUDA process from outside, so that a hang or a sticky error stays in that process."""

from __future__ import annotations

import contextlib
import json
import pwd
import select
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.resources import PACKAGE_DIR
from slurm_fraction.nvidia.cuda import OUT_OF_MEMORY, Allocator, DeviceInfo

#: A first CUDA call can take many seconds on a GPU that is not in persistence mode.
ANSWER_TIMEOUT = 60.0
STEP_MIB = 64

# However this package was installed, the worker imports this very copy and nothing else.
_WORKER = "import sys; sys.path.append(sys.argv.pop(1)); import slurm_fraction.nvidia.worker as w; w.main()"


class ClientError(FractionError):
    """The process failed. `code` is CUDA's, if there was one."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class ClientHangs(ClientError):
    """The process gave no answer in time."""


class Client:
    """A CUDA process, started under `launcher`. It opens its first visible GPU when it gets an order."""

    def __init__(
        self,
        env: Mapping[str, str],
        user: pwd.struct_passwd | None = None,
        *,
        timeout: float = ANSWER_TIMEOUT,
        launcher: Sequence[str] = (),
    ) -> None:
        self._timeout = timeout
        identity = [str(user.pw_uid), str(user.pw_gid)] if user else []
        self._process = subprocess.Popen(
            [*launcher, sys.executable, "-IS", "-c", _WORKER, str(PACKAGE_DIR.parent), *identity],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=env,
            cwd="/",
            text=True,
            start_new_session=True,
        )
        self.pid = self._process.pid

    def _order(self, order: str, *arguments: object) -> dict[str, Any]:
        orders, replies = self._process.stdin, self._process.stdout
        assert orders is not None
        assert replies is not None
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([order, *arguments]), file=orders, flush=True)
        if not select.select([replies], [], [], self._timeout)[0]:
            raise ClientHangs(f"a CUDA process gave no answer in {self._timeout:g} s")
        reply: dict[str, Any] = json.loads(replies.readline() or '{"error": "a CUDA process died"}')
        if "error" in reply:
            raise ClientError(reply["error"], reply.get("code"))
        return reply

    def info(self) -> DeviceInfo:
        return DeviceInfo(**self._order("info"))

    def takes(self, mib: int, allocator: Allocator = "plain") -> bool:
        """Ask for more memory. False means out-of-memory; any other failure is raised."""
        try:
            self._order("allocate", mib, allocator)
        except ClientError as error:
            if error.code != OUT_OF_MEMORY:
                raise
            return False
        return True

    def fill(self, most_mib: int, allocator: Allocator = "plain") -> int:
        """Take memory until even one page of 2 MiB is refused, and return how much it got."""
        held = 0
        for step in (STEP_MIB, 2):
            while held < most_mib and self.takes(step, allocator):
                held += step
        return held

    def work(self) -> None:
        """Keep a kernel running from now on."""
        self._order("work")

    def launch(self, seconds: float) -> None:
        """Start one kernel. `error` waits for it."""
        self._order("launch", seconds)

    def fault(self) -> None:
        self._order("fault")

    def error(self) -> int | None:
        """Return the CUDA error that the process's next call gets, if any."""
        try:
            self._order("check")
        except ClientError as error:
            if error.code is None:
                raise
            return error.code
        return None

    def close(self) -> None:
        """Close the process's input so that it exits, and kill it if it does not."""
        if self._process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=1)
            self._process.kill()
            # A process stuck in the driver outlives SIGKILL.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(self._timeout)
