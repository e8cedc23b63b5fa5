"""Each node's state and reason, and draining a node."""

from __future__ import annotations

import re
from typing import NamedTuple

from slurm_fraction.slurm.client import SlurmClient

_OUR_REASON = "slurm-fraction: "


class NodeSummary(NamedTuple):
    name: str
    #: In sinfo's short form, such as `mix` or `drain*`.
    state: str
    gres: str
    reason: str


def summaries(slurm: SlurmClient, *options: str) -> list[NodeSummary]:
    text = slurm.run("sinfo", "--all", "--noheader", "--Node", *options, "--format=%N|%t|%G|%E")
    return list(map(NodeSummary._make, re.findall(r"(?m)^(.*?)\|(.*?)\|(.*?)\|(.*)$", text)))


def drain_or_resume(slurm: SlurmClient, node: str, fault: str | None) -> str | None:
    """Say which was done. A node that is out of service for someone else's reason is left alone."""
    reason = next((found.reason.strip() for found in summaries(slurm, f"--nodes={node}")), "")
    is_ours = reason.startswith(_OUR_REASON)
    if fault and (is_ours or reason in ("none", "")):
        wanted = f"{_OUR_REASON}{fault}".replace('"', "'")[:200]
        if wanted.strip() != reason:
            slurm.run("scontrol", "update", f"NodeName={node}", "State=DRAIN", f"Reason={wanted}")
        return "drained"
    if is_ours and not fault:
        slurm.run("scontrol", "update", f"NodeName={node}", "State=UNDRAIN")
        return "resumed"
    return None
