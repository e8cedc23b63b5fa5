"""What the host has: its driver in the vendor's own words, and the frameworks that can use its GPU."""

from __future__ import annotations

import json
import os
import pwd
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gpu_kit.results import attempt, report
from slurm_fraction.nvidia.daemon import CONTROL, SERVER
from slurm_fraction.nvidia.nvml import Driver

#: The jobs' owners. Every Debian and Ubuntu has them, so the kit adds no account.
USERS = ("nobody", "daemon")
_FRAMEWORKS = ("torch", "jax", "cupy")


def raw(
    argv: Sequence[str],
    env: Mapping[str, str] | None = None,
    stdin: str = "",
    timeout: float = 10,
    **how: Any,
) -> dict[str, Any]:
    """Run a program, and keep all that it says."""
    try:
        done = subprocess.run(
            argv, input=stdin, env=env, timeout=timeout, capture_output=True, errors="replace", **how
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return {"argv": argv, "stdin": stdin, "exit": None, "stdout": "", "stderr": str(error)}
    return {
        "argv": argv,
        "stdin": stdin,
        "exit": done.returncode,
        "stdout": done.stdout,
        "stderr": done.stderr,
    }


def identity(user: str) -> dict[str, Any]:
    account = pwd.getpwnam(user)
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}


def user_environment(work: Path, user: str) -> dict[str, str]:
    """The caller's, without the kit's own packages and any choice of GPU, and with a home for caches."""
    home = work / f"home-{user}"
    home.mkdir(exist_ok=True)
    shutil.chown(home, user)
    steering = ("CUDA_VISIBLE", "CUDA_MPS", "SLURM", "XLA_PYTHON_CLIENT")
    env = {name: value for name, value in os.environ.items() if not name.startswith(steering)}
    ours = str(Path(__file__).parents[1])
    env["PYTHONPATH"] = ":".join(entry for entry in env.get("PYTHONPATH", "").split(":") if entry != ours)
    return {**env, "HOME": str(home), "TMPDIR": str(home), "USER": user, "LOGNAME": user}


def frameworks(work: Path) -> dict[str, str]:
    """Each framework that works, with the user who can run it."""
    path = work / "frameworks.json"
    return dict(json.loads(path.read_text())) if path.exists() else {}


def _try_framework(work: Path, name: str) -> tuple[str | None, dict[str, Any]]:
    # An installation may be closed to all but root.
    for user in (USERS[0], "root"):
        env = {**user_environment(work, user), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        argv = [sys.executable, str(work / "workload.py"), name, "version"]
        reply = raw(argv, env, timeout=55, cwd=env["HOME"], **identity(user))
        if reply["exit"] == 0:
            return user, reply
    return None, reply


def run(work: Path) -> None:
    with attempt("host.driver"):
        driver = Driver()
        gpus = [f"{gpu.name}, {gpu.total_mib} MiB ({gpu.usable_mib} usable)" for gpu in driver.devices()]
        report(
            "host.driver", "pass" if gpus else "fail", f"{driver.version()}: {'; '.join(gpus) or 'no GPU'}"
        )
    programs = {name: shutil.which(name) for name in ("nvidia-smi", CONTROL, SERVER, "slurmd")}
    missing = ", ".join(name for name, path in programs.items() if not path)
    questions = (["nvidia-smi"], ["nvidia-smi", "-q"], [CONTROL, "-h"], [CONTROL, "-v"], ["slurmd", "-V"])
    report(
        "host.programs",
        "fail" if missing else "pass",
        missing and f"{missing} cannot be found",
        paths=programs,
        replies=[
            raw(argv, {**os.environ, "CUDA_MPS_PIPE_DIRECTORY": str(work / "none")}) for argv in questions
        ],
    )
    working = {}
    with ThreadPoolExecutor() as pool:
        for name, (user, reply) in zip(_FRAMEWORKS, pool.map(lambda n: _try_framework(work, n), _FRAMEWORKS)):
            said = reply["stdout" if user else "stderr"].strip().rpartition("\n")[2]
            report(f"host.{name}", "note" if user else "skip", said, user=user, reply=reply)
            if user:
                working[name] = user
                (work / "frameworks.json").write_text(json.dumps(working))
