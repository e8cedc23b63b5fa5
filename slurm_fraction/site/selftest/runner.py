"""Choosing an idle GPU, and running every check on it."""

from __future__ import annotations

import contextlib
import os
import platform
import pwd
import signal
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from slurm_fraction import __version__
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.nvidia.cgroups import Hierarchy
from slurm_fraction.nvidia.daemon import MpsMissing
from slurm_fraction.nvidia.mps_features import MpsFeatures, probe_mps
from slurm_fraction.nvidia.nvml import Device, Driver
from slurm_fraction.site.selftest import cap_checks, limit_checks, mps_checks, sharing_checks
from slurm_fraction.site.selftest.bench import LIMIT_MIB, Bench, BenchSetup, Unavailable

REPORT_VERSION = 1

_LEAST_MIB = 2 * LIMIT_MIB + 1024
_SETTLE_SECONDS = 15.0

#: Each check's name, claim and function. A claim that ends in `?` is an open question, so any answer is only
#: noted.
CHECKS: tuple[tuple[str, str, Callable[[Bench], str]], ...] = (
    ("nvml_memory", "NVML shows what a process holds", mps_checks.process_memory),
    ("nvml_utilization", "NVML shows that a process works", mps_checks.process_utilization),
    ("mps_features", "MPS offers what this driver's branch should", mps_checks.features),
    ("mps_memory", "NVML shows what an MPS client holds", mps_checks.client_memory),
    ("mps_utilization", "Whom does NVML credit with a client's work?", mps_checks.client_utilization),
    ("mps_limit", "An MPS limit refuses memory past it", mps_checks.limit),
    ("mps_full", "The watchdog spares a client that has filled its limit", limit_checks.full),
    ("mps_limit_variable", "A limit in the client's variable holds", limit_checks.variable),
    ("mps_limit_step", "A step's variable lowers its daemon's limit", limit_checks.step),
    ("mps_limit_live", "A running server takes a limit", limit_checks.live_server),
    ("mps_limit_async", "An MPS limit counts cudaMallocAsync", limit_checks.asynchronous),
    ("mps_limit_virtual", "An MPS limit counts cuMemCreate", limit_checks.virtual),
    ("mps_limit_shown", "A client sees its limit as free, not as total", limit_checks.shown),
    ("mps_limit_exact", "An MPS limit is not rounded to GiB", mps_checks.limit_exact),
    ("mps_limit_scope", "How is an MPS limit counted?", mps_checks.limit_scope),
    ("mps_limit_escape", "Does naming an absent GPU cancel it?", mps_checks.limit_escape),
    ("mps_user", "An ordinary user's client is limited", mps_checks.user_client),
    ("mps_closed_pipes", "Directory permissions keep a user out", mps_checks.closed_pipes),
    ("mps_access_list", "An access list lets one user in", mps_checks.access_list),
    ("mps_status", "A working server reports no fault", mps_checks.server_status),
    ("mps_number", "A client's device 0 is its daemon's first GPU", limit_checks.number),
    ("mps_private_shm", "Can a client have a /dev/shm of its own?", mps_checks.private_shm),
    ("mps_shm_cleanup", "A daemon leaves others' files in /dev/shm", mps_checks.shm_cleanup),
    ("mps_two_daemons", "Two users' daemons share the GPU", mps_checks.two_daemons),
    ("mps_shared_server", "Two users share one server", mps_checks.shared_server),
    ("mps_settings", "A user can neither raise limits nor end clients", mps_checks.user_cannot_command),
    ("mps_sm_variable", "A client's own SM ceiling applies", mps_checks.sm_variable),
    ("mps_terminate", "Ending a busy client spares its neighbour", mps_checks.terminate),
    ("mps_turns", "A job's processes take one turn together", sharing_checks.turns),
    ("mps_link", "A link sends new clients to another server", sharing_checks.link),
    ("cap", "A cgroup cap holds without MPS", cap_checks.cap),
    ("cap_full", "The watchdog spares a task that has filled it", cap_checks.cap_full),
    ("cap_summed", "It counts a job's steps together", cap_checks.cap_summed),
    ("cap_shown", "A task sees the cap as the GPU's size", cap_checks.cap_shown),
    ("cap_under_mps", "It holds for a client of a shared server", cap_checks.cap_under_mps),
    ("cap_moved", "It can be raised and lowered under a process", cap_checks.cap_moved),
    ("cap_step", "A step's variable limits a process below it", cap_checks.step_under_cap),
    ("cap_cleared", "A cleared cap leaves nothing behind", cap_checks.cap_cleared),
    (
        "cap_without_controller",
        "What becomes of a cap without the controller?",
        cap_checks.cap_without_controller,
    ),
    ("eviction", "A borrower is evicted for a guarantee", cap_checks.eviction),
    ("eviction_without_mps", "Is a borrower that avoids MPS evicted too?", cap_checks.eviction_of_stranger),
    ("eviction_log", "The daemon's log names only the evicted process", cap_checks.eviction_log),
    ("eviction_shown", "Does a lender see what it has lent as free?", cap_checks.eviction_shown),
    ("eviction_room", "A server and a client start in what a loan leaves", cap_checks.eviction_room),
    ("namespace_step", "A step's variables lower a namespace's limits", cap_checks.step_in_namespace),
    ("namespace_ceiling", "A client cannot raise a namespace's SM ceiling", cap_checks.namespace_ceiling),
    ("namespace_number", "A client's device 0 is its server's first GPU", cap_checks.namespace_number),
    ("namespace_user", "An ordinary user's client joins a namespace", cap_checks.namespace_user),
    ("namespace_limit_scope", "How is a namespace's memory limit counted?", cap_checks.namespace_limit_scope),
    (
        "namespace_settings",
        "A user can neither raise a ceiling nor end clients",
        cap_checks.user_cannot_command,
    ),
    ("v3_error", "How does MPS v3 report an unknown server?", cap_checks.v3_error),
    ("weights", "A server's turn follows its weight", sharing_checks.weights),
    ("sm_partition", "A namespace is held to its SM partition", cap_checks.partition),
    ("sm_remainder", "One partition gets the SMs that are left over", sharing_checks.remainder),
    ("mps_fault", "A fault stays in its server, which then recovers", sharing_checks.fault),
    # Managed memory can hang a GPU, so these come last.
    ("mps_limit_managed", "Does managed memory get past an MPS limit?", limit_checks.managed),
    ("cap_managed", "Does managed memory get past a cap?", cap_checks.managed_memory),
)


@dataclass(frozen=True)
class Result:
    name: str
    claim: str
    status: Literal["pass", "fail", "skip", "note"]
    detail: str


@dataclass(frozen=True)
class SelftestReport:
    version: int
    slurm_fraction: str
    kernel: str
    driver: str
    gpu: dict[str, str | int]
    root: bool
    passed: bool
    checks: list[Result]


def run(
    gpu: str | None,
    user: str,
    cgroup_root: Path,
    on_result: Callable[[Result], None],
    only: Collection[str] | None = None,
    scratch: Path = Path("/tmp"),
) -> SelftestReport:
    """Check the claims on the GPU with this NVML index or UUID, or on the first idle GPU if it is None.

    Once the first check has begun there is always a report, in which a check that was not reached has failed.
    The daemons' files lie below `scratch`, which `user` must be able to enter.
    """
    driver = Driver()
    device, account = _choose(driver.devices(), gpu), _account(user)
    results: list[Result] = []
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(_deferred_signals())
        # The ordinary user must reach our pipes, whatever root's umask and TMPDIR are.
        stack.callback(os.umask, os.umask(0o022))
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sf-selftest-", dir=scratch)))
        directory.chmod(0o755)
        features, trouble = _probe(directory, device)
        setup = BenchSetup(driver.version(), device, features, Hierarchy(cgroup_root), account)
        stop = None
        for name, claim, check in CHECKS:
            if only is not None and name not in only:
                continue
            if stop := stop or _reason_to_stop(device, signals):
                results.append(Result(name, claim, "fail", f"not tried: {stop}"))
            elif trouble and name == "mps_features":
                results.append(Result(name, claim, "fail", trouble))
            else:
                results.append(_try(name, claim, check, Bench(setup, directory)))
            on_result(results[-1])
    return SelftestReport(
        version=REPORT_VERSION,
        slurm_fraction=__version__,
        kernel=platform.release(),
        driver=setup.driver,
        gpu={"index": device.index, "uuid": device.uuid, "name": device.name, "total_mib": device.total_mib},
        root=os.geteuid() == 0,
        passed=all(result.status != "fail" for result in results),
        checks=results,
    )


def _probe(directory: Path, device: Device) -> tuple[MpsFeatures | str, str | None]:
    """Return what MPS offers or why it cannot be checked, and the error if that counts as a failure."""
    try:
        return probe_mps(directory / "probe", device.uuid), None
    except MpsMissing as error:
        return str(error), None
    except (FractionError, OSError) as error:
        return "no MPS daemon starts", describe(error)


def _reason_to_stop(device: Device, signals: list[int]) -> str | None:
    if signals:
        return f"stopped by {signal.Signals(signals[0]).name}"
    try:
        # Nothing keeps Slurm from starting a job here meanwhile, and some checks fill the GPU.
        return None if wait_until(lambda: not device.processes(), _SETTLE_SECONDS) else _obstacle(device)
    except FractionError as error:
        return describe(error)


def _try(name: str, claim: str, check: Callable[[Bench], str], bench: Bench) -> Result:
    question = claim.endswith("?")
    try:
        with bench:
            return Result(name, claim, "note" if question else "pass", check(bench))
    except Unavailable as reason:
        return Result(name, claim, "skip", str(reason))
    except Exception as error:
        return Result(name, claim, "note" if question else "fail", describe(error))


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect signals in place of stopping. A check that is cut short could leave a limit in the driver."""
    received: list[int] = []
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.signal(number, lambda n, _: received.append(n)))
        yield received


def _account(name: str) -> pwd.struct_passwd | None:
    if os.geteuid():
        return None
    try:
        account = pwd.getpwnam(name)
    except KeyError:
        raise FractionError(f"there is no user {name!r}: name an ordinary user with --user") from None
    if account.pw_uid == 0:
        raise FractionError(f"{name} has uid 0: name an ordinary user with --user")
    return account


def _obstacle(device: Device) -> str | None:
    if pids := device.processes():
        listed = ", ".join(map(str, sorted(pids)))
        return f"{device.uuid} is in use (pid {listed}); drain the node, or choose another with --gpu"
    if device.usable_mib < _LEAST_MIB:
        return f"{device.uuid} has {device.usable_mib} MiB, and the checks need {_LEAST_MIB}"
    problem = device.obstacle()
    return problem and f"{device.uuid} cannot be shared: {problem}"


def _choose(devices: list[Device], name: str | None) -> Device:
    if not devices:
        raise FractionError("NVML shows no GPU that answers")
    named = [device for device in devices if name in (None, str(device.index), device.uuid)]
    if not named:
        known = ", ".join(f"{device.index} ({device.uuid})" for device in devices)
        raise FractionError(f"there is no GPU {name!r}: choose from {known}")
    obstacles = []
    for device in named:
        if not (obstacle := _obstacle(device)):
            return device
        obstacles.append(obstacle)
    raise FractionError(". ".join(obstacles))
