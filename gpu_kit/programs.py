"""Running other programs, as root or as a job's user, and keeping all that they say."""

from __future__ import annotations

import os
import pwd
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

#: The jobs' owners. Every Debian and Ubuntu has them, so the kit adds no account.
USERS = ("nobody", "daemon")


def raw(
    argv: Sequence[str],
    env: Mapping[str, str] | None = None,
    stdin: str = "",
    timeout: float = 10,
    **how: Any,
) -> dict[str, Any]:
    """Return the program's exit status and output. The status is None if it did not start or did not end."""
    reply = {"argv": argv, "stdin": stdin, "exit": None, "stdout": ""}
    try:
        done = subprocess.run(
            argv, input=stdin, env=env, timeout=timeout, capture_output=True, errors="replace", **how
        )
    except subprocess.TimeoutExpired as error:
        stdout, stderr = ((said or b"").decode(errors="replace") for said in (error.stdout, error.stderr))
        return {**reply, "stdout": stdout, "stderr": f"{stderr}{error}"}
    except OSError as error:
        return {**reply, "stderr": str(error)}
    return {**reply, "exit": done.returncode, "stdout": done.stdout, "stderr": done.stderr}


def identity(user: str) -> dict[str, Any]:
    """The arguments with which `subprocess` runs a program as this user."""
    account = pwd.getpwnam(user)
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}


def home(work: Path, user: str) -> Path:
    path = work / f"home-{user}"
    path.mkdir(exist_ok=True)
    shutil.chown(path, user)
    return path


def user_environment(work: Path, user: str) -> dict[str, str]:
    """The caller's, without the kit's own packages, any choice of GPU and any limit, and with a new home."""
    steering = ("CUDA_VISIBLE", "CUDA_MPS", "CUPY_GPU", "SLURM", "XLA_PYTHON_CLIENT", "PYTHONDONTWRITE")
    env = {name: value for name, value in os.environ.items() if not name.startswith(steering)}
    ours = str(Path(__file__).parents[1])
    env["PYTHONPATH"] = ":".join(entry for entry in env.get("PYTHONPATH", "").split(":") if entry != ours)
    directory = str(home(work, user))
    # An installation may have no byte code and be read-only. Every job would then compile its framework.
    env["PYTHONPYCACHEPREFIX"] = f"{directory}/pycache"
    return {**env, "HOME": directory, "TMPDIR": directory, "USER": user, "LOGNAME": user}
