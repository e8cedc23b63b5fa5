"""What each of Slurm's reasons means for a waiting job, and who can do what about it.

squeue prints a reason's code, or in its place the description that slurmctld has given it.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from slurm_fraction.slurm.jobs.queue import QueuedJob


class Explanation(NamedTuple):
    #: One word for the cause. docs/reference/json.md lists these words.
    cause: str
    why: str
    #: None where the cause's usual advice will do.
    advice: str | None = None
    #: Whether someone must act, since waiting alone will not start the job.
    needs_action: bool = False


def _stuck(cause: str, why: str, advice: str) -> Explanation:
    return Explanation(cause, why, advice, needs_action=True)


_RELEASE = "`scontrol release {id}` lets it go."
_ADMIN_RELEASES = "Ask your admin for `scontrol release {id}`, or cancel it and submit it again."
_OTHER_PARTITION = "move it with `scontrol update JobId={id} Partition=NAME`"
_OTHER_ACCOUNT = "Name another with `scontrol update JobId={id} Account=NAME`, or ask your admin."
_OTHER_QOS = "Name another with `scontrol update JobId={id} QOS=NAME`, or ask your admin."
_SHORTEN = "Shorten it with `scontrol update JobId={id} TimeLimit=MINUTES`"
_ASK_FOR_LESS = "Cancel it and submit it again with less, or ask your admin to change the limit."
_WAIT = "Wait."

#: Each key is a pattern for the start of a reason. A code must match to its end.
_OF_THE_JOB = {
    r"JobHeldUser$": _stuck("held", "It is held.", _RELEASE),
    r"job requeued in held state": _stuck("held", "It was requeued and held.", _RELEASE),
    r"job requeued in special exit state": _stuck(
        "held", "It was requeued and held, in the special exit state.", _RELEASE
    ),
    r"launch failed requeued held": _stuck(
        "held",
        "A node could not launch it, or its prolog failed, so Slurm requeued and held it.",
        f"{_RELEASE} Tell your admin if it happens again.",
    ),
    r"user env retrieval failed requeued held": _stuck(
        "held",
        "Its node could not load your login environment, so Slurm requeued and held it.",
        f"See that your shell's start-up files end quickly and ask nothing. Then {_RELEASE}",
    ),
    r"JobHeldAdmin$": _stuck("held", "An admin holds it, or Slurm does after an error.", _ADMIN_RELEASES),
    r"JobHoldMaxRequeue$|launch failure limit exceeded": _stuck(
        "held", "Its launch has failed so often that Slurm holds it.", _ADMIN_RELEASES
    ),
    r"License request .* is no longer valid": _stuck(
        "held", "Slurm holds it, because the licences that it asks for no longer exist.", _ADMIN_RELEASES
    ),
    r"BurstBufferOperation$|(Could not find |Error managing persistent )?[Bb]urst buffer": _stuck(
        "held", "Slurm holds it, because work on its burst buffer failed ({reason}).", _ADMIN_RELEASES
    ),
    r"ReservationDeleted$|Reservation .* was deleted": _stuck(
        "reservation",
        "Its reservation has ended or was deleted, so Slurm holds it.",
        "`scontrol release {id}` lets it run without one. Otherwise cancel it.",
    ),
    r"ReservationInvalid$|Reservation .* is invalid": _stuck(
        "reservation", "It may no longer use its reservation, so Slurm holds it.", _ADMIN_RELEASES
    ),
    r"Reservation$": Explanation(
        "reservation",
        "Its reservation has not begun, or is full.",
        "Wait; `scontrol show reservation` gives the times.",
    ),
    r"Dependency$": Explanation("dependency", "It depends on {dependency}."),
    r"DependencyNeverSatisfied$": _stuck(
        "dependency",
        "Its dependency {dependency} can never be met.",
        "Cancel it, or let it run regardless with `scontrol update JobId={id} Dependency=`.",
    ),
    r"JobArrayTaskLimit$": Explanation(
        "limit",
        "Its array already runs as many tasks as it may.",
        "Wait, or allow more with `scontrol update JobId={array} ArrayTaskThrottle=COUNT`.",
    ),
    r"InvalidAccount$": _stuck(
        "invalid_request", "Its account {account} is gone, or its owner may no longer use it.", _OTHER_ACCOUNT
    ),
    r"InvalidQOS$": _stuck("invalid_request", "Its QOS is gone, or it may no longer use it.", _OTHER_QOS),
    r"BadConstraints$": _stuck(
        "invalid_request",
        "No nodes of its partition can give it what it asks for, such as its features, memory or GPUs.",
        "Change that with `scontrol update JobId={id}`, or cancel it and submit it again.",
    ),
    r"Constraints$": Explanation(
        "unavailable",
        "No node meets its constraints at present.",
        "It starts only if a node comes to meet them, so check its --constraint, --prefer and --extra.",
    ),
    r"QOSUsageThreshold$": Explanation(
        "limit",
        "Its owner's fair share is below the threshold of QOS {qos}.",
        "It starts only if that recovers; `sshare -U` shows it. "
        "`scontrol update JobId={id} QOS=NAME` names another QOS.",
    ),
    r"AccountingPolicy$": Explanation(
        "limit", "A limit of its QOS or association holds it back.", "Ask your admin which, if it lasts."
    ),
    r"Licenses$": Explanation(
        "other_resources", "It waits for a licence.", "Wait; see `scontrol show licenses`."
    ),
    r"BurstBufferResources$": Explanation("other_resources", "It waits for room in the burst buffer.", _WAIT),
    r"BurstBufferStageIn$": Explanation(
        "other_resources", "Its files are being copied to the burst buffer.", _WAIT
    ),
    r"MpiPortsBusy$": Explanation(
        "other_resources", "Other jobs have the ports that it reserves for MPI.", _WAIT
    ),
    r"NvidiaImexChannels$": Explanation(
        "other_resources", "Other jobs have all NVIDIA IMEX channels.", _WAIT
    ),
    r"PowerNotAvail$|PowerReserved$|MaxPoweredUpNodes$": Explanation(
        "other_resources", "The site's cap on power, or on nodes that are powered up, holds it back.", _WAIT
    ),
    r"FrontEndDown$|BlockMaxError$|BlockFreeAction$": Explanation(
        "unavailable",
        "A part of the machine that it needs is out of service ({reason}).",
        "Ask your admin, if it lasts.",
    ),
    r"Cleaning$": Explanation("scheduler", "Its last run is still being cleaned up."),
    r"Prolog$": Explanation("scheduler", "Its prolog is still running."),
    r"FedJobLock$": Explanation("scheduler", "The federation's clusters are settling which of them runs it."),
    # A requeued job can show these until the scheduler next looks at it.
    r"(NodeDown|SystemFailure|JobLaunchFailure|NonZeroExitCode|TimeLimit|InactiveLimit|OutOfMemory|DeadLine)$"
    r"|RaisedSignal|Job is at or exceeds|Reservation .* has ended"
    r"|Unable to load job|Memory resize": Explanation(
        "scheduler", "The scheduler has yet to get to it, and shows how its last run ended ({reason})."
    ),
}

#: A job with several partitions shows the reason of only one.
_OF_A_PARTITION = {
    r"PartitionDown$|PartitionInactive$": _stuck(
        "unavailable",
        "Its partition is closed ({reason}), and only an admin can open it.",
        f"Ask your admin when it opens, or {_OTHER_PARTITION}.",
    ),
    r"PartitionTimeLimit$": _stuck(
        "limit", "Its time limit is longer than its partition allows.", f"{_SHORTEN}, or {_OTHER_PARTITION}."
    ),
    r"PartitionNodeLimit$": _stuck(
        "limit",
        "It asks for more or fewer nodes than its partition allows, or has in service.",
        "Submit it again with another count of nodes or another partition; `sinfo -l` shows the limits.",
    ),
    r"MaxMemPerLimit$": _stuck(
        "limit",
        "It asks for more of the host's memory than MaxMemPerCPU or MaxMemPerNode allows.",
        _ASK_FOR_LESS,
    ),
    r"PartitionConfig$": _stuck(
        "invalid_request",
        "Its partition's settings do not allow it, for example its count of CPUs, its account or its QOS.",
        f"Compare it with `scontrol show partition`, and submit it again or {_OTHER_PARTITION}.",
    ),
    r"QOSNotAllowed$|Job's QOS not": _stuck(
        "invalid_request", "Its partition does not allow its QOS {qos}.", _OTHER_QOS
    ),
    r"AccountNotAllowed$|Job's account not": _stuck(
        "invalid_request", "Its partition does not allow its account {account}.", _OTHER_ACCOUNT
    ),
    r"uid \d+ not in group permitted": _stuck(
        "invalid_request",
        "Its owner is in no group that its partition allows.",
        f"Ask your admin for access, or {_OTHER_PARTITION}.",
    ),
}

#: These say only that there is no room. For a fraction, the GPUs can tell more.
_FOR_ROOM = {
    r"Resources$": Explanation("no_room", "No node that it may use has enough free for it."),
    r"Priority$": Explanation("priority", "Jobs of higher priority go first."),
    r"None$|SchedDefer$|$": Explanation("scheduler", "The scheduler has yet to get to it."),
    r"ReqNodeNotAvail, Reserved for maintenance": Explanation(
        "reservation", "Its nodes are reserved for maintenance."
    ),
    r"ReqNodeNotAvail, May be reserved": Explanation(
        "other_resources",
        "Nodes that it needs are kept for another job or a reservation.",
        "Wait; a shorter time limit may let it start before that.",
    ),
    r"ReqNodeNotAvail": Explanation(
        "unavailable", "Nodes that it needs are down, drained or reserved ({reason})."
    ),
    r"Nodes required for job are DOWN": Explanation(
        "unavailable", "The nodes that it needs are down, drained, or kept for partitions of higher priority."
    ),
    r"Required nodes |No suitable topology|Insufficient resources in topology|Weight-based selection"
    r"|Exceeded maximum node limit|No available nodes in topology": Explanation(
        "no_room",
        "The free nodes do not fit the network's topology ({reason}).",
        "It starts only once nodes that fit are free. If that lasts, check its --nodelist and --segment.",
    ),
}

#: The limits of a QOS or an association. The first pattern that is found in the code tells its kind.
_LIMITS = {
    r"^QOSMin": _stuck(
        "limit",
        "It asks for less than a minimum of {whose}: {reason}.",
        "Cancel it and submit it again with more, or with another QOS or partition.",
    ),
    r"(WallDuration|Minutes)PerJob|TimeLimit": _stuck(
        "limit",
        "Its time limit is too long for a limit of {whose} on each job: {reason}.",
        f"{_SHORTEN}, or ask your admin to change the limit.",
    ),
    r"PerJob|PerNode": _stuck(
        "limit",
        "{limit} of {whose} allows one job less than it asks for: {reason}.",
        _ASK_FOR_LESS,
    ),
    r"(?<!Run)Minutes|GrpWall": Explanation(
        "limit",
        "Too little is left of a budget of time of {whose}: {reason}.",
        "A shorter time limit may fit what is left. Otherwise it starts only if past use decays or is reset, "
        "or your admin grants more.",
    ),
    r"Jobs|Job(Limit|Per)": Explanation(
        "limit",
        "{limit} of {whose} on the number of jobs holds it back: {reason}.",
        "It starts when other jobs under that limit have ended. If there are none, ask your admin.",
    ),
    r"": Explanation(
        "limit",
        "{limit} of {whose} holds it back: {reason}.",
        "It starts when other jobs under that limit have ended, unless it passes the limit by itself. "
        "In that case ask for less.",
    ),
}
_LIMIT = re.compile(r"(QOS(Grp|Max|Min|Job|Resource|Time)|Assoc|Max\w+Per(Account|User))\w*$")
#: squeue joins an array's waiting tasks in one row, and adds the code of each that has another reason.
_OTHER_TASKS = re.compile(r"(,[A-Z][A-Za-z]{3,50}){1,20}$")


def split(job: QueuedJob) -> tuple[str, str]:
    """The job's reason, and for a range of tasks the further reasons of some of them."""
    others = _OTHER_TASKS.search(job.reason) if "[" in job.address else None
    return (job.reason[: others.start()], others[0][1:]) if others else (job.reason, "")


def address(job: QueuedJob) -> str:
    """The job's address for scontrol. The raw id of a range of tasks would mean the whole array."""
    return re.sub(r"%\d+", "", job.address)


def _match(table: dict[str, Explanation], reason: str) -> Explanation | None:
    """Look a reason up. Some of Slurm's outputs have underscores in place of a description's spaces."""
    words = reason.replace("_", " ")
    return next((finding for pattern, finding in table.items() if re.match(pattern, words)), None)


def _filled(finding: Explanation, job: QueuedJob) -> Explanation:
    is_shards = job.shard_types and "GRES" in job.reason
    values = {
        "id": address(job),
        "array": job.address.partition("_")[0],
        "reason": job.reason[:200],
        "dependency": job.dependency,
        "account": job.account,
        "qos": job.qos,
        "limit": "A limit on GPU memory (gres/shard)" if is_shards else "A limit",
        "whose": "its association"
        if job.reason.startswith("Assoc")
        else f"QOS {job.qos} or of its partition",
    }
    advice = finding.advice and finding.advice.format(**values)
    return finding._replace(why=finding.why.format(**values), advice=advice)


def in_one_partition(finding: Explanation, job: QueuedJob) -> Explanation:
    """Complete a finding that rests on one partition, its QOS or its association."""
    if not finding.needs_action:
        return finding
    if len(job.partitions) > 1:
        also = "That is so in at least one of its partitions, and it may still start in another."
        return finding._replace(why=f"{finding.why} {also}", needs_action=False)
    never = "" if finding.cause == "unavailable" else " It can never start as things are."
    return finding._replace(why=finding.why + never)


def obstacle(job: QueuedJob) -> Explanation | None:
    """What keeps the job from starting even where there is room, if its reason names that."""
    if found := _match(_OF_THE_JOB, job.reason):
        return _filled(found, job)
    found = _match(_OF_A_PARTITION, job.reason)
    if not found and _LIMIT.match(job.reason):
        found = next(finding for pattern, finding in _LIMITS.items() if re.search(pattern, job.reason))
    return found and in_one_partition(_filled(found, job), job)


def lack_of_room(job: QueuedJob) -> Explanation | None:
    found = _match(_FOR_ROOM, job.reason)
    return found and _filled(found, job)


def unknown(job: QueuedJob) -> Explanation:
    """Explain a reason that we do not know, from a later release or a site's plugin.

    A priority of 0 shows that the job is held, whatever the reason says.
    """
    why = f"Slurm's reason is {job.reason[:200]}."
    if job.priority:
        return Explanation("other", why)
    advice = f"Try `scontrol release {address(job)}`, and ask your admin if that is refused."
    return _stuck("held", f"It is held. {why}", advice)
