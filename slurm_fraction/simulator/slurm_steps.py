"""What Slurm's cgroup plugins would do as steps come and go. `c/spank.c` reports them."""

from __future__ import annotations

import contextlib
import errno
import os
import signal

from slurm_fraction.simulator.cgroups import Cgroup
from slurm_fraction.simulator.monitor import Peer
from slurm_fraction.simulator.processes import Membership
from slurm_fraction.simulator.wire import Refusal
from slurm_fraction.simulator.world import NodeJob, World, operation

EXTERN = str(0xFFFFFFFC)
_STEP_NAMES = {EXTERN: "extern", str(0xFFFFFFFB): "batch", str(0xFFFFFFFA): "interactive"}


def _cgroup(world: World, node: str, job: int, step: str, *below: str) -> Cgroup | None:
    if world.host_tree:
        return None
    tree, group = world.trees[node], world.trees[node].scope
    names = [f"job_{job}", f"step_{_STEP_NAMES.get(step, step)}", *below]
    for name in names[:-1]:
        group = tree.make(group, name, delegate=True)
    return tree.make(group, names[-1])


def _job(world: World, node: str, job: str) -> NodeJob:
    if (node, int(job)) not in world.jobs:
        raise Refusal(errno.ESRCH)
    return world.jobs[node, int(job)]


@operation("slurm.step_start")
def step_start(world: World, peer: Peer, node: str, job: str, step: str) -> str:
    if not peer.privileged or node not in world.gpus:
        raise Refusal(errno.EPERM)
    world.jobs.setdefault((node, int(job)), NodeJob()).steps.append(step)
    membership = Membership(node, int(job), _cgroup(world, node, int(job), step, "slurm"), None)
    _cgroup(world, node, int(job), step, "user", "task_special")
    return str(world.memberships.mark(peer.pid, membership))


def task_membership(world: World, node: str, job: str, step: str, task: str, devices: str) -> Membership:
    """Where a task sits that Slurm gave these GPUs, by its own indices."""
    record = _job(world, node, job)
    gpus = [gpu for gpu in world.gpus[node] if str(gpu.slurm_index) in devices.split(",")]
    record.gpus += [gpu for gpu in gpus if gpu not in record.gpus]
    return Membership(node, int(job), _cgroup(world, node, int(job), step, "user", f"task_{task}"), gpus)


@operation("slurm.task_start")
def _task_start(world: World, peer: Peer, node: str, job: str, step: str, task: str, devices: str) -> str:
    # By now the task runs as its user. What vouches for it is the mark it has from slurmstepd.
    membership = world.memberships.of(peer.pid)
    if membership is None or membership.job != int(job) or membership.gpus is not None:
        raise Refusal(errno.EPERM)
    return str(world.memberships.mark(peer.pid, task_membership(world, node, job, step, task, devices)))


@operation("slurm.may_open")
def _may_open(world: World, peer: Peer, minor: str) -> str:
    """The device cgroup's verdict on a GPU's file."""
    given = world.gpus_of(peer)
    if any(gpu.minor == int(minor) and gpu not in given for gpu in world.gpus[world.node_of(peer.pid)]):
        raise Refusal(errno.EPERM)
    return ""


def adoption_membership(world: World, node: str, job: str) -> Membership:
    """pam_slurm_adopt uses the extern step. Without `PrologFlags=Contain` there is none, so any step does."""
    record = _job(world, node, job)
    step = EXTERN if EXTERN in record.steps else record.steps[0]
    return Membership(
        node, int(job), _cgroup(world, node, int(job), step, "user", "task_special"), record.gpus or None
    )


@operation("slurm.step_end")
def step_end(world: World, peer: Peer, node: str, job: str, step: str) -> str:
    record = _job(world, node, job)
    if not peer.privileged or step not in record.steps:
        raise Refusal(errno.EPERM)
    record.steps.remove(step)
    if not record.steps:
        del world.jobs[node, int(job)]
    tasks = _cgroup(world, node, int(job), step, "user")
    if tasks is None:
        return ""
    # As with proctrack/cgroup, nothing that a step started outlives it.
    for pid in world.memberships.members(tasks, nested=True):
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    _, of_step, of_job, *_ = tasks.upward()
    world.trees[node].remove(of_step)
    # Slurm only tries: another step, or a cgroup that someone else made here, keeps the job's in place.
    if not of_job.children:
        world.trees[node].remove(of_job)
    return ""
