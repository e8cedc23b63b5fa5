"""An agent's sign of life, in its node's `Extra` beside whatever the site keeps there."""

from __future__ import annotations

import contextlib
import json
import re
from typing import NamedTuple

from slurm_fraction.slurm import unfit_gpus
from slurm_fraction.slurm.client import SlurmClient

#: Seconds between an agent's beats.
INTERVAL = 120.0
_END = "|end-of-extra|"
_KEY = "slurm_fraction"


class Beat(NamedTuple):
    version: str
    #: A digest of the settings in force.
    settings: str
    time: int


def beat_in(description: str) -> Beat | None:
    """From the node as `scontrol show node` prints it."""
    found = re.search(r"agent (\S+) with (\w+) at (\d+)", unfit_gpus.field("Extra", description))
    return Beat(found[1], found[2], int(found[3])) if found else None


def with_beat(extra: str, beat: Beat | None) -> str:
    """JSON stays JSON, which Slurm demands under `extra_constraints`."""
    notes = ["agent {} with {} at {}".format(*beat)] if beat else []
    with contextlib.suppress(ValueError):
        if isinstance(data := json.loads(extra or "{}"), dict):
            data.pop(_KEY, None)
            data.update((_KEY, note) for note in notes)
            return json.dumps(data, ensure_ascii=False) if data else ""
    return unfit_gpus.with_notes(extra, notes)


def _extra(slurm: SlurmClient, node: str) -> str:
    """scontrol would fetch every node, so it is asked only about one that is in no partition."""
    options = ("--all", "--noheader", "--Node", f"--nodes={node}", f"--Format=Extra:0{_END}")
    extra, listed, _ = slurm.run("sinfo", *options).partition(_END)
    if not listed:
        return unfit_gpus.field("Extra", slurm.run("scontrol", "show", "node", node))
    return "" if extra == "(null)" else extra


def publish(slurm: SlurmClient, node: str, beat: Beat | None) -> None:
    extra = _extra(slurm, node)
    slurm.run("scontrol", "update", f"NodeName={node}", f"Extra={with_beat(extra, beat)}")
