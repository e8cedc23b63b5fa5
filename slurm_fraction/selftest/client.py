"""Steering a CUDA process from outside, so that a hang or a sticky error stays in that process."""

from __future__ import annotations

import contextlib
import json
import pwd
import select
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from slurm_fraction.errors import FractionError
from slurm_fraction.nvidia.cuda import OUT_OF_MEMORY, DeviceInfo

#: A first CUDA call can take many seconds on a GPU that is not in persistence mode.
ANSWER_TIMEOUT = 60.0
STEP_MIB = 64


class ClientError(FractionError):
    """The process failed. `code` is CUDA's, if there was one."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class Client:
    """A process that opens its first visible GPU with its first order."""

    def __init__(self, env: Mapping[str, str], user: pwd.struct_passwd | None) -> None:
        identity = [str(user.pw_uid), str(user.pw_gid)] if user else []
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-m", "slurm_fraction.selftest.worker", *identity],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=env,
            cwd="/",
            text=True,
            start_new_session=True,
        )
        self.pid = self._process.pid

    def _order(self, order: str, mib: int = 0) -> dict[str, Any]:
        orders, replies = self._process.stdin, self._process.stdout
        assert orders is not None
        assert replies is not None
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([order, mib]), file=orders, flush=True)
        if not select.select([replies], [], [], ANSWER_TIMEOUT)[0]:
            raise ClientError(f"a CUDA process gave no answer in {ANSWER_TIMEOUT:g} s")
        reply: dict[str, Any] = json.loads(replies.readline() or '{"error": "a CUDA process died"}')
        if "error" in reply:
            raise ClientError(reply["error"], reply.get("code"))
        return reply

    def info(self) -> DeviceInfo:
        return DeviceInfo(**self._order("info"))

    def takes(self, mib: int, *, managed: bool = False) -> bool:
        """Ask for more memory. False means out-of-memory; any other failure is raised."""
        try:
            self._order("allocate_managed" if managed else "allocate", mib)
        except ClientError as error:
            if error.code != OUT_OF_MEMORY:
                raise
            return False
        return True

    def fill(self, most_mib: int) -> int:
        """Take memory in small steps until it is refused, and return how much it got."""
        held = 0
        while held < most_mib and self.takes(STEP_MIB):
            held += STEP_MIB
        return held

    def work(self) -> None:
        """Keep a kernel running from now on."""
        self._order("work")

    def error(self) -> int | None:
        """The CUDA error that its next call meets, if any."""
        try:
            self._order("check")
        except ClientError as error:
            if error.code is None:
                raise
            return error.code
        return None

    def end(self) -> None:
        self._process.kill()
        # A process stuck in the driver outlives SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=ANSWER_TIMEOUT)
