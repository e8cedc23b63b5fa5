"""Checks of cgroup limits and MPS v3, which the `hard` level rests on. See `runner.CHECKS` for the claims."""

from __future__ import annotations

import time
from pathlib import Path

from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.config import SmPartition
from slurm_fraction.node.limit.burst import ROOM_MIB
from slurm_fraction.nvidia.client import STEP_MIB, Client
from slurm_fraction.nvidia.daemon import COMMAND_TIMEOUT
from slurm_fraction.nvidia.eviction import try_eviction
from slurm_fraction.nvidia.mps3 import Mps3
from slurm_fraction.nvidia.nvml import NO_LIMIT, Limit, NvmlError
from slurm_fraction.nvidia.trial import CONTEXT_MIB
from slurm_fraction.site.selftest.bench import (
    LIMIT_MIB,
    MANAGED_MIB,
    OVER_HALF_MIB,
    STEP_LIMIT_MIB,
    Bench,
    require,
)
from slurm_fraction.site.selftest.limit_checks import (
    excess_when_full,
    managed_past_limit,
    require_first_device,
)
from slurm_fraction.site.selftest.mps_checks import SM_PCT, require_ceiling, require_limit, summed

_STRICT = Limit(LIMIT_MIB, LIMIT_MIB)
_SERVER, _NAMESPACE = "selftest", "j1"
_PINNED = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"


def cap(bench: Bench) -> str:
    held = require_limit(bench.task(bench.job(bench.parent_cgroup(), _STRICT)))
    return f"got {held} of {LIMIT_MIB} MiB, under {bench.cgroups.controller()}"


def cap_summed(bench: Bench) -> str:
    job = bench.job(bench.parent_cgroup(), _STRICT)
    first, second = bench.task(job), bench.task(job)
    require(summed(first, second) == "summed", f"two steps took {OVER_HALF_MIB} MiB each under {LIMIT_MIB}")
    require(first.error() is None, "the first step was harmed")
    return ""


def cap_shown(bench: Bench) -> str:
    total = bench.task(bench.job(bench.parent_cgroup(), _STRICT)).info().total_mib
    require(total == LIMIT_MIB, f"a task sees {total} MiB under a cap of {LIMIT_MIB}")
    return ""


def cap_cleared(bench: Bench) -> str:
    parent = bench.parent_cgroup()
    bench.cgroups.clear(bench.job(parent, _STRICT), [bench.device])
    require(not bench.device.limit(parent).soft_mib, "the parent kept the job's reservation")
    # The kernel is likely to put these where the removed cgroups were.
    for number in range(8):
        later = bench.cgroup(parent, f"later_{number}")
        require((found := bench.device.limit(later)) == NO_LIMIT, f"a new cgroup started with {found}")
    require(bench.task(later).takes(LIMIT_MIB + STEP_MIB), "a process in a new cgroup met a limit")
    return ""


def cap_without_controller(bench: Bench) -> str:
    group = bench.cgroup(bench.parent_cgroup(), "bare")
    try:
        bench.device.set_limit(group, _STRICT)
    except NvmlError:
        return "refused"
    bench.callback(bench.device.set_limit, group, NO_LIMIT)
    enforced = not bench.client(cgroup=group).takes(LIMIT_MIB + STEP_MIB)
    return "accepted and enforced" if enforced else "accepted, but not enforced"


def managed_memory(bench: Bench) -> str:
    job = bench.job(bench.parent_cgroup(), Limit(MANAGED_MIB, MANAGED_MIB))
    return managed_past_limit(bench, bench.task(job))


def cap_full(bench: Bench) -> str:
    return excess_when_full(bench, bench.task(bench.job(bench.parent_cgroup(), _STRICT)))


def cap_moved(bench: Bench) -> str:
    job = bench.job(bench.parent_cgroup(), Limit(CONTEXT_MIB, LIMIT_MIB))
    task = bench.task(job)
    require_limit(task)
    bench.cgroups.limit(job, bench.device, Limit(CONTEXT_MIB, 2 * LIMIT_MIB))
    require(task.takes(CONTEXT_MIB), "a running process did not get its higher cap")
    bench.cgroups.limit(job, bench.device, Limit(CONTEXT_MIB, LIMIT_MIB + CONTEXT_MIB + STEP_MIB))
    require(not task.takes(CONTEXT_MIB), "a running process did not get its lower cap")
    return ""


def eviction(bench: Bench) -> str:
    parent, began = bench.parent_cgroup(), time.monotonic()
    bench.require_v3()
    try_eviction(bench.new_path(), bench.cgroups, parent, bench.device, lambda: False)
    return f"from another server and from another namespace; the trial took {time.monotonic() - began:.1f} s"


def _lender(bench: Bench, borrower_meets_mps: bool = True) -> tuple[Mps3, Client]:
    """Have one job borrow all of the GPU. Return the daemon, and a task of a second job with a guarantee."""
    parent, mps = bench.parent_cgroup(), bench.mps3()
    pipes, ceiling = mps.daemon.pipe_dir, bench.device.usable_mib - 256
    borrower = bench.task(
        bench.job(parent, Limit(CONTEXT_MIB, ceiling)), pipes if borrower_meets_mps else None
    )
    require(borrower.takes(borrower.info().free_mib - CONTEXT_MIB), "a job could not borrow idle memory")
    return mps, bench.task(bench.job(parent, _STRICT), pipes)


def eviction_of_stranger(bench: Bench) -> str:
    _, lender = _lender(bench, borrower_meets_mps=False)
    return "yes" if lender.takes(LIMIT_MIB - CONTEXT_MIB) else "no"


def eviction_log(bench: Bench) -> str:
    """The agent takes any bursting job that the log names for evicted, so it must not name the lender."""
    mps, lender = _lender(bench)
    require(lender.takes(LIMIT_MIB - CONTEXT_MIB), "the newcomer ran out of memory within its guarantee")
    require(not mps.daemon.logged_eviction(lender.pid), "it names the process that asked for memory too")
    return ""


def eviction_shown(bench: Bench) -> str:
    free_mib = _lender(bench)[1].info().free_mib
    return f"{'yes' if free_mib >= LIMIT_MIB - CONTEXT_MIB else 'no'}: {free_mib} of {LIMIT_MIB} MiB"


def eviction_room(bench: Bench) -> str:
    mps, filler = bench.mps3(), bench.client()
    require(filler.takes(filler.info().free_mib - ROOM_MIB), "a process could not fill the GPU")
    mps.create_server(_SERVER, [bench.device.uuid])
    client = bench.client(mps.namespace_dir(_SERVER, "default"))
    require((code := client.error()) is None, f"with {ROOM_MIB} MiB free, a client got CUDA error {code}")
    require(client.pid in mps.all_clients(COMMAND_TIMEOUT), "the daemon does not list its server's client")
    return ""


def _namespace(bench: Bench, sm_pct: int | None, mib: int | None) -> Path:
    mps = bench.mps3()
    mps.create_server(_SERVER, [bench.device.uuid])
    mps.ensure_namespace(_SERVER, _NAMESPACE, sm_pct, mib)
    return mps.namespace_dir(_SERVER, _NAMESPACE)


def namespace_ceiling(bench: Bench) -> str:
    wish = {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "100"}
    return require_ceiling(bench, bench.client(_namespace(bench, SM_PCT, None), env=wish))


def namespace_number(bench: Bench) -> str:
    return require_first_device(bench, _namespace(bench, None, None))


def namespace_user(bench: Bench) -> str:
    user = bench.user
    return require_ceiling(bench, bench.client(_namespace(bench, SM_PCT, None), user=user))


def user_cannot_command(bench: Bench) -> str:
    user, pipes = bench.user, _namespace(bench, SM_PCT, None)
    # A job can reach the main socket, and its own namespace's.
    sockets = (pipes.parents[1], pipes)
    raising = ("namespace", "set", _NAMESPACE, f"--server={_SERVER}", "--active-thread-percentage=100")
    for socket in sockets:
        bench.command_as_user(socket, *raising)
    neighbour = bench.client(pipes)
    require_ceiling(bench, neighbour)
    for socket in sockets:
        bench.command_as_user(socket, "client", "terminate", str(neighbour.pid))
    require(neighbour.error() is None, f"{user.pw_name} ended another user's client")
    return ""


def v3_error(bench: Bench) -> str:
    try:
        said = bench.mps3().daemon.command("server", "get", "absent", "status")
    except CommandError as error:
        return str(error).partition("` ")[2]
    return f"exited 0: {said}"


def namespace_limit_scope(bench: Bench) -> str:
    pipes = _namespace(bench, None, LIMIT_MIB)
    return summed(bench.client(pipes), bench.client(pipes))


def cap_under_mps(bench: Bench) -> str:
    job = bench.job(bench.parent_cgroup(), _STRICT)
    require_limit(bench.task(job, _namespace(bench, None, None)))
    return ""


def step_under_cap(bench: Bench) -> str:
    job, pipes = bench.job(bench.parent_cgroup(), _STRICT), _namespace(bench, None, None)
    step = bench.task(job, pipes, env={_PINNED: f"0={STEP_LIMIT_MIB}M"})
    require_limit(step, STEP_LIMIT_MIB)
    require((total := step.info().total_mib) == LIMIT_MIB, f"it sees {total} MiB under a cap of {LIMIT_MIB}")
    step.close()
    # An entry for a GPU that is not there cancels the variable, and must not cancel the cap.
    stray = bench.task(job, pipes, env={_PINNED: f"0={STEP_LIMIT_MIB}M,1={STEP_LIMIT_MIB}M"})
    require(not stray.takes(LIMIT_MIB + STEP_MIB), "an entry for an absent GPU has cancelled the cap")
    return ""


def step_in_namespace(bench: Bench) -> str:
    lower = {_PINNED: f"0={STEP_LIMIT_MIB}M", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(SM_PCT)}
    step = bench.client(_namespace(bench, 2 * SM_PCT, LIMIT_MIB), user=bench.user, env=lower)
    require_limit(step, STEP_LIMIT_MIB)
    return require_ceiling(bench, step)


def partition(bench: Bench) -> str:
    mps, uuid = bench.mps3(weights=True), bench.device.uuid
    mps.create_server(_SERVER, [uuid])
    mps.ensure_partition(_SERVER, uuid, SmPartition("part", chunks=1))
    mps.ensure_namespace(_SERVER, _NAMESPACE, None, None)
    mps.bind_partition(_SERVER, _NAMESPACE, uuid, "part")
    allowed = bench.client(mps.namespace_dir(_SERVER, _NAMESPACE)).info().sm_count
    whole = bench.client().info().sm_count
    require(allowed < whole, f"a client of one chunk sees all {whole} SMs")
    return f"one chunk gave {allowed} of {whole} SMs"
