"""Having Slurm run the prolog at allocation, so that every node of a job admits and records it."""

from __future__ import annotations

from slurm_fraction.site.files.edits import Editor
from slurm_fraction.site.inventory.cluster_gpus import Release
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.conf.files import SlurmConf

_IMPLY_ALLOC = ("Alloc", "Contain", "ForceRequeueOnFail", "NoHold", "RunInJob", "X11")
#: Under NoHold a launch waits for the prolog, which may have to evict a borrower or restart an MPS server.
LAUNCH_SECONDS = 60


def runs_at_allocation(conf: SlurmConf, release: Release | None) -> bool:
    if conf.has("PrologFlags", "DeferBatch") and release and release >= releases.DEFER_BATCH_IMPLIES_ALLOC:
        return True
    return any(conf.has("PrologFlags", flag) for flag in _IMPLY_ALLOC)


def launch_is_impatient(conf: SlurmConf) -> bool:
    """Whether `BatchStartTimeout` is too short for a launch that waits for our prolog."""
    seconds = conf.get("BatchStartTimeout") or ""
    return not seconds.isdecimal() or int(seconds) < LAUNCH_SECONDS


def edit(editor: Editor, conf: SlurmConf, release: Release) -> None:
    """Add NoHold to PrologFlags, unless the site's flags already run the prolog at allocation.

    Alloc would do that too, but every srun would then poll for the prolog's end.
    """
    no_hold = conf.has("PrologFlags", "NoHold")
    if not runs_at_allocation(conf, release):
        # Under NoHold slurmctld does not track the prologs, so DeferBatch would have none to wait for.
        no_hold = not conf.has("PrologFlags", "DeferBatch")
        editor.extend("PrologFlags", ["NoHold" if no_hold else "Alloc"])
    if no_hold and launch_is_impatient(conf):
        editor.set("BatchStartTimeout", str(LAUNCH_SECONDS))
