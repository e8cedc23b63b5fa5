"""Which frameworks the host has, and which user can run each on the bare GPU.

Only an error rules a framework out. One that is slow to load, as from a cold disk, is still used.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gpu_kit.launch import UNFINISHED, Bare, workload
from gpu_kit.programs import USERS
from gpu_kit.results import attempt_together, report
from gpu_kit.step import Step
from slurm_fraction.core import text_file

NAMES = ("torch", "jax", "cupy")


class Framework(NamedTuple):
    name: str
    user: str = USERS[0]
    #: Why it cannot be used.
    obstacle: str | None = None


#: The CUDA driver alone, which needs nothing of the host.
PROBE = Framework("probe")


def find(work: Path, name: str) -> Framework:
    """What is known so far. This imports nothing, so it is quick on any disk."""
    if (path := work / f"framework-{name}.json").exists():
        return Framework(*json.loads(path.read_text()))
    return Framework(name, obstacle=None if importlib.util.find_spec(name) else f"{name} is not installed")


def remember(work: Path, framework: Framework) -> None:
    text_file.replace(work / f"framework-{framework.name}.json", json.dumps(framework))


def _try(step: Step, name: str) -> None:
    if obstacle := find(step.work, name).obstacle:
        report(f"host.{name}", "skip", obstacle)
        return
    outputs = {}
    # An installation may be closed to all but root.
    for user in (USERS[0], "root"):
        remember(step.work, Framework(name, user))
        try:
            launch = Bare(step, f"version-{name}", workload(step, name, "version"), user, {})
        except PermissionError as error:
            outputs[user] = str(error)
            continue
        with contextlib.closing(launch):
            state, said, outputs[user] = launch.wait_ended(), launch.said(), launch.output()
        if state in UNFINISHED:
            report(
                f"host.{name}", "note", "it was still loading, and the later steps use it", outputs=outputs
            )
            return
        if state == "COMPLETED":
            detail = f"{said['version']} works for {user}, and took {said['seconds']:.0f} s to load"
            report(f"host.{name}", "note", detail, user=user, outputs=outputs)
            return
    last_line = outputs["root"].strip().rpartition("\n")[2]
    obstacle = f"{name} fails on the bare GPU: {last_line}"
    remember(step.work, Framework(name, obstacle=obstacle))
    report(f"host.{name}", "fail", obstacle, outputs=outputs)


def run(step: Step) -> None:
    attempt_together({f"host.{name}": partial(_try, step, name) for name in NAMES})
