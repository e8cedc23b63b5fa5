"""When Slurm runs the prolog. It must be at allocation, so that every node of a job admits and records it."""

from __future__ import annotations

from slurm_fraction.site.edits import Editor
from slurm_fraction.slurm.conf import SlurmConf

_IMPLY_ALLOC = ("Alloc", "Contain", "ForceRequeueOnFail", "NoHold", "RunInJob", "X11")
#: Earlier, RunInJob tells the prolog of a job's GPUs only on the job's first node.
RUN_IN_JOB_WORKS = (26, 5)
#: Under NoHold a launch waits for the prolog, which may have to evict a borrower or restart an MPS server.
LAUNCH_SECONDS = 60


def runs_at_allocation(conf: SlurmConf) -> bool:
    return any(conf.has("PrologFlags", flag) for flag in _IMPLY_ALLOC)


def launch_is_impatient(conf: SlurmConf) -> bool:
    seconds = conf.get("BatchStartTimeout") or ""
    return not seconds.isdecimal() or int(seconds) < LAUNCH_SECONDS


def edit(editor: Editor, conf: SlurmConf) -> None:
    """With Alloc alone every srun would poll for the prolog's end. A site that has that already keeps it."""
    if not runs_at_allocation(conf):
        editor.extend("PrologFlags", ["NoHold"])
        if launch_is_impatient(conf):
            editor.set("BatchStartTimeout", str(LAUNCH_SECONDS))
