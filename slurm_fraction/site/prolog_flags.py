"""When Slurm runs the prolog: at allocation, and if possible without making `srun` poll for its end."""

from __future__ import annotations

from slurm_fraction.site.edits import Editor
from slurm_fraction.site.survey import Release
from slurm_fraction.slurm.conf import SlurmConf

#: Each of these has Slurm run the prolog at allocation.
_IMPLY_ALLOC = ("Alloc", "Contain", "ForceRequeueOnFail", "NoHold", "RunInJob", "X11")
#: Slurm's daemons do not start with one of these beside NoHold.
RULE_OUT_NO_HOLD = ("Contain", "RunInJob", "X11")
#: Earlier, a step that overtakes the prolog under NoHold makes slurmd skip it. Only ours is made up for.
NO_HOLD_IS_SAFE = (23, 11)
#: Earlier, RunInJob tells the prolog of a job's GPUs only on the job's first node.
RUN_IN_JOB_WORKS = (26, 5)
#: Under NoHold a launch waits for the prolog, which may have to evict a borrower or restart an MPS server.
LAUNCH_SECONDS = 60


def runs_at_allocation(conf: SlurmConf) -> bool:
    return any(conf.has("PrologFlags", flag) for flag in _IMPLY_ALLOC)


def launch_is_impatient(conf: SlurmConf) -> bool:
    seconds = conf.get("BatchStartTimeout") or ""
    return not seconds.isdecimal() or int(seconds) < LAUNCH_SECONDS


def edit(editor: Editor, conf: SlurmConf, release: Release) -> None:
    """A site that runs its prolog at allocation already keeps its flags."""
    adds_no_hold = not runs_at_allocation(conf) and (release >= NO_HOLD_IS_SAFE or not conf.get("Prolog"))
    if not runs_at_allocation(conf):
        editor.extend("PrologFlags", ["Alloc", "NoHold"] if adds_no_hold else ["Alloc"])
    if (adds_no_hold or conf.has("PrologFlags", "NoHold")) and launch_is_impatient(conf):
        editor.set("BatchStartTimeout", str(LAUNCH_SECONDS))
