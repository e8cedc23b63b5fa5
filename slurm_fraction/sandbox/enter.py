"""Running a command in a sandbox."""

from __future__ import annotations

import os
import pwd
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from slurm_fraction.core.errors import FractionError
from slurm_fraction.sandbox import supervisor
from slurm_fraction.sandbox.layout import Sandbox, closed_to_others, extend

# These would send a command to another cluster.
_ELSEWHERE = ("SLURM_CLUSTERS", "SLURM_CONF_SERVER", "SLURM_JWT", "SBATCH_CLUSTERS", "SALLOC_CLUSTERS")


def environment(sandbox: Sandbox, outer: Mapping[str, str], user: pwd.struct_passwd | None) -> dict[str, str]:
    """Return the environment of a command in the sandbox, given its caller's."""
    env = {name: value for name, value in outer.items() if name not in _ELSEWHERE}
    if "SLURM_JOB_ID" in env and env.get("SLURM_CONF", str(sandbox.slurm_conf)) != str(sandbox.slurm_conf):
        # The caller is in a job of another cluster, which srun would look for here.
        env = {name: value for name, value in env.items() if not name.startswith(("SLURM_", "SLURMD_"))}
    if user:
        env.update(HOME=user.pw_dir, USER=user.pw_name, LOGNAME=user.pw_name, SHELL=user.pw_shell)
    env.setdefault("PATH", os.defpath)
    return extend(env, sandbox.variables())


def execute(sandbox: Sandbox, argv: Sequence[str], user_name: str | None) -> NoReturn:
    """Become the command, so that it gets the caller's streams and signals and gives its own status."""
    user = _other_user(sandbox, user_name)
    if sandbox.owner not in (0, user.pw_uid if user else os.geteuid()):
        # The command would load that user's libraries, and munged would not answer it.
        raise FractionError(
            f"the sandbox in {sandbox.root} belongs to uid {sandbox.owner}, who alone can use it"
        )
    if sandbox.owner == os.geteuid():
        supervisor.running(sandbox)
    elif not sandbox.sockets.exists():
        raise supervisor.NotRunning(f"the sandbox in {sandbox.root} is not running")
    env = environment(sandbox, os.environ, user)
    if user:
        os.initgroups(user.pw_name, user.pw_gid)
        os.setgid(user.pw_gid)
        os.setuid(user.pw_uid)
        # With a closed directory on PATH, a missing command would be reported as "Permission denied".
        env["PATH"] = ":".join(entry for entry in env["PATH"].split(":") if os.access(entry, os.X_OK))
        if not os.access(env.get("TMPDIR", "/tmp"), os.W_OK):
            env.pop("TMPDIR", None)
    try:
        os.chdir(os.getcwd())
    except OSError:
        os.chdir(sandbox.work)
        env["PWD"] = str(sandbox.work)
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], list(argv), env)
    except (OSError, ValueError) as error:
        print(f"slurm-fraction: cannot run {argv[0]!r}: {getattr(error, 'strerror', error)}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def _other_user(sandbox: Sandbox, name: str | None) -> pwd.struct_passwd | None:
    if name is None:
        return None
    try:
        user = pwd.getpwnam(name)
    except KeyError:
        raise FractionError(f"this host has no user {name!r}") from None
    if user.pw_uid == os.geteuid():
        return None
    if os.geteuid():
        raise FractionError(f"only root can run a command as {name}")
    closed = closed_to_others(sandbox.slurm_conf) if sandbox.owner == 0 else None
    if closed and closed.stat().st_uid != user.pw_uid:
        raise FractionError(f"{name} cannot enter {closed}; start the sandbox elsewhere, such as under /tmp")
    return user
