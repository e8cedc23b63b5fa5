"""Running another program, always with a time limit."""

from __future__ import annotations

import contextlib
import os
import shlex
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence

from slurm_fraction.core.errors import FractionError

_NOBODY = 65534


class CommandError(FractionError):
    """A program could not be started, or failed."""

    def __init__(self, argv: Sequence[str], problem: str, output: str = "", *, stdout: str = "") -> None:
        self.output = output.strip()
        #: What a program that failed had printed by then.
        self.stdout = stdout
        super().__init__(f"`{shlex.join(argv)}` {problem}" + (f": {self.output}" if self.output else ""))


class CommandTimeout(CommandError):
    """A program did not finish in time, and was killed."""


def run(
    argv: Sequence[str],
    *,
    timeout: float,
    env: Mapping[str, str] | None = None,
    stdin: str = "",
    check: bool = True,
    decode: Callable[[bytes], str] = lambda output: output.decode(errors="replace"),
) -> subprocess.CompletedProcess[str]:
    """Run a program and capture its output. With `check`, a non-zero exit is a `CommandError`."""
    pipe = subprocess.PIPE
    try:
        child = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env)
    except OSError as error:
        raise CommandError(argv, f"cannot be started ({error.strerror})") from None
    try:
        stdout, stderr = map(decode, child.communicate(stdin.encode(errors="replace"), timeout))
    except subprocess.TimeoutExpired:
        child.kill()
        # A process stuck in a driver call outlives SIGKILL, so even this wait needs a limit.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=1)
        raise CommandTimeout(argv, f"gave no answer in {timeout:g} s") from None
    if check and child.returncode:
        raise CommandError(argv, f"exited {child.returncode}", stderr or stdout, stdout=stdout)
    return subprocess.CompletedProcess(argv, child.returncode, stdout, stderr)


def as_nobody(groups: Iterable[int] = ()) -> list[str]:
    """What to put before a command so that it runs without root."""
    listed = ",".join(str(group) for group in groups if group)
    identity = [f"--reuid={_NOBODY}", f"--regid={_NOBODY}", f"--groups={listed or _NOBODY}"]
    return [] if os.getuid() else ["setpriv", *identity, "--inh-caps=-all"]


def as_user(uid: int, gid: int) -> list[str]:
    """What to put before a command so that it has only this user's rights, whom the node need not know."""
    if uid == os.getuid():
        return []
    return ["setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups", "--inh-caps=-all"]
