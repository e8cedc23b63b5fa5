"""The file that the planner rewrites after each pass, by which `status` and `check` see that it is down."""

from __future__ import annotations

import json
import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from slurm_fraction.core import text_file
from slurm_fraction.core.config import Config

_VERSION = 1
_LONGEST = 1 << 20
#: A pass may wait this long for a busy slurmctld without being taken for dead.
_GRACE_SECONDS = 120


@dataclass(frozen=True)
class Health:
    state: Literal["up", "down", "unknown"]
    message: str


def path_of(config: Config) -> Path:
    if config.planner.heartbeat:
        return Path(config.planner.heartbeat)
    # This lies beside the agent's directory, since only root can enter that.
    return Path(f"{config.paths.on_node('planner').state_dir}-planner", "planner.json")


def beat(config: Config, *, problem: str | None = None, stopped: bool = False) -> None:
    """Note that a pass has ended, and what kept it from working, if anything."""
    note = {
        "version": _VERSION,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "time": time.time(),
        "problem": problem,
        "stopped": stopped,
    }
    text_file.replace(path_of(config), json.dumps(note) + "\n")


def health(config: Config) -> Health | None:
    """Whether the planner works, as far as this host can see. None where the site does not use it."""
    if config.placement != "planner" and not config.planner.order:
        return None
    path = path_of(config)
    try:
        with path.open() as file:
            note = json.loads(file.read(_LONGEST))
        host, pid, age = str(note["host"]), int(note["pid"]), time.time() - float(note["time"])
        problem, stopped = note["problem"], note["stopped"]
    except FileNotFoundError:
        if config.planner.heartbeat:
            return _down(config, f"it has never written {path}")
        return Health(
            "unknown",
            f"The planner has never run on this host ({path} is missing). Start it beside slurmctld; "
            "to see it from other hosts, put planner.heartbeat on a shared file system.",
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        return Health("unknown", f"The planner's heartbeat {path} cannot be read: {error}.")
    if stopped:
        return _down(config, f"it was stopped {age:.0f} s ago")
    if host == socket.gethostname() and not _alive(pid):
        return _down(config, f"its process {pid} has gone")
    if age > _GRACE_SECONDS + config.planner.interval:
        return _down(config, f"its last pass on {host} was {age:.0f} s ago")
    if problem:
        return _down(config, f"its last pass failed: {problem}")
    return Health("up", f"The planner is up on {host}.")


def _down(config: Config, cause: str) -> Health:
    remedy = "Start slurm-fraction-planner.service, or see its log."
    if config.placement == "planner":
        remedy += " New fractions wait until then, unless `slurm-fraction planner release` frees them."
    return Health("down", f"The planner is down: {cause}. {remedy}")


def _alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return True
