"""Draining a node that the health check has found faulty, and resuming it."""

from __future__ import annotations

from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.nodes import node_entry

_OUR_REASON = "slurm-fraction: "


def drain_or_resume(slurm: SlurmClient, node: str, fault: str | None) -> str | None:
    """Returns `drained`, `resumed` or None. A node that someone else has taken out is left alone."""
    entry = node_entry.from_sinfo(slurm, node)
    reason = entry.reason.strip() if entry else ""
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
