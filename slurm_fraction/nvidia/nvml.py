"""GPUs through NVML. A call into a sick driver can hang for good, so each has a time limit."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import pynvml

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.sizes import MIB

CALL_TIMEOUT = 10.0
#: Of each GPU's ended processes, the driver keeps only so many accounts, whatever size NVML reports.
ENDED_ACCOUNTS_KEPT = 128

_REREADS = 5
_NO_LIMIT = (1 << 64) - 1
_NOT_OFFERED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

T = TypeVar("T")


class NvmlError(FractionError):
    """NVML failed, or did not answer. `code` is NVML's return value, if there was one."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class _Caller:
    """Makes calls on a thread of its own, so that a hang costs that thread and not the caller's."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._stuck = False
        threading.Thread(target=self._serve, name=f"nvml {subject}", daemon=True).start()

    def _serve(self) -> None:
        while True:
            self._calls.get()()
            self._stuck = False

    def __call__(self, what: str, call: Callable[[], T]) -> T:
        problem = f"{self._subject}: cannot {what}"
        outcome: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def attempt() -> None:
            try:
                outcome.put(call())
            except Exception as error:
                outcome.put(error)

        if self._stuck:
            raise NvmlError(f"{problem}: the driver hangs")
        self._calls.put(attempt)
        try:
            result = outcome.get(timeout=CALL_TIMEOUT)
        except queue.Empty:
            self._stuck = True
            self._calls.put(lambda: None)  # Clears the mark, even if the call has just returned.
            raise NvmlError(f"{problem}: the driver gave no answer in {CALL_TIMEOUT:g} s") from None
        if isinstance(result, pynvml.NVMLError):
            raise NvmlError(f"{problem}: {result}", result.value)
        if isinstance(result, Exception):
            raise result
        return cast(T, result)


def _if_offered(call: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """The call's result, or None where this driver or GPU lacks it."""
    try:
        return call(*args, **options)
    except pynvml.NVMLError as error:
        if error.value in _NOT_OFFERED:
            return None
        raise


@dataclass(frozen=True)
class Limit:
    """A cgroup's memory limit on one GPU. `hard_mib` is None where there is none."""

    soft_mib: int
    hard_mib: int | None


NO_LIMIT = Limit(0, None)


class Account(NamedTuple):
    """The most that a process ever held, and its life in Unix time."""

    peak_mib: int
    start: float
    end: float

    @property
    def running(self) -> bool:
        return self.end == math.inf


class Device:
    """One physical GPU. Raises `NvmlError` when it cannot be reached."""

    def __init__(self, index: int, call: _Caller) -> None:
        self.index = index
        self._call = call
        call("identify it", self._identify)

    def _identify(self) -> None:
        self._handle = handle = pynvml.nvmlDeviceGetHandleByIndex(self.index)
        self.uuid: str = pynvml.nvmlDeviceGetUUID(handle)
        self.name: str = pynvml.nvmlDeviceGetName(handle)
        #: The N of /dev/nvidiaN, which need not be NVML's index or Slurm's.
        self.minor: int = pynvml.nvmlDeviceGetMinorNumber(handle)
        memory = _if_offered(pynvml.nvmlDeviceGetMemoryInfo, handle, version=pynvml.nvmlMemory_v2)
        memory = memory or pynvml.nvmlDeviceGetMemoryInfo(handle)
        self.total_mib: int = memory.total // MIB
        #: Less what the driver keeps for itself.
        self.usable_mib: int = (memory.total - getattr(memory, "reserved", 0)) // MIB

    def obstacle(self) -> str | None:
        """Say what keeps jobs from sharing this GPU now, with the remedy."""
        return self._call("read its settings", self._obstacle)

    def _obstacle(self) -> str | None:
        version = pynvml.nvmlSystemGetDriverVersion()
        if version.startswith("535.") and int(version.split(".")[1]) < 104:
            return f"driver {version} garbles NVML's list of processes; upgrade it to 535.104 or later"
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(self._handle)
        if major < 7:
            return f"it has compute capability {major}.{minor}, and sharing needs Volta (7.0) or later"
        mig = _if_offered(pynvml.nvmlDeviceGetMigMode, self._handle)
        if mig and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            return "it is in MIG mode; give it no shards"
        if pynvml.nvmlDeviceGetComputeMode(self._handle) != pynvml.NVML_COMPUTEMODE_DEFAULT:
            return f"its compute mode is not DEFAULT; run `nvidia-smi -i {self.uuid} -c DEFAULT`"
        return None

    def is_persistent(self) -> bool:
        """Whether the driver keeps this GPU's state, limits included, while no process has it open."""
        mode = self._call(
            "read its persistence", lambda: _if_offered(pynvml.nvmlDeviceGetPersistenceMode, self._handle)
        )
        return bool(mode != pynvml.NVML_FEATURE_DISABLED)

    def used_bytes(self) -> int | None:
        """Far cheaper than `processes`. It has no time limit: call it only on a thread kept for this GPU."""
        try:
            return int(pynvml.nvmlDeviceGetMemoryInfo(self._handle).used)
        except pynvml.NVMLError:
            return None

    def processes(self) -> dict[int, int | None]:
        """MiB held by each pid, or None where the driver does not say."""
        return self._call("list its processes", self._processes)

    def _processes(self) -> dict[int, int | None]:
        held: dict[int, int | None] = {}
        # Drivers differ on which lists an MPS client is in, so merge them by pid and never add them.
        for process in (
            *pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle),
            *(_if_offered(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, self._handle) or ()),
            *(_if_offered(pynvml.nvmlDeviceGetGraphicsRunningProcesses, self._handle) or ()),
        ):
            if process.usedGpuMemory is None:
                held.setdefault(process.pid, None)
            else:
                held[process.pid] = max(held.get(process.pid) or 0, -(-process.usedGpuMemory // MIB))
        return held

    def mps_clients(self) -> set[int]:
        ask = pynvml.nvmlDeviceGetMPSComputeRunningProcesses
        clients = self._call("list its MPS clients", lambda: _if_offered(ask, self._handle))
        return {client.pid for client in clients or ()}

    def sm_use(self, since: float) -> dict[int, float] | None:
        """Each busy pid's mean SM percentage since a Unix time. None if the GPU does not measure it."""
        return self._call("read its utilisation", lambda: self._sm_use(int(since * 1e6)))

    def _sm_use(self, since_us: int) -> dict[int, float] | None:
        try:
            samples = _if_offered(pynvml.nvmlDeviceGetProcessUtilization, self._handle, since_us)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_NOT_FOUND:
                return {}
            raise
        if samples is None:
            return None
        seen: dict[int, list[int]] = {}
        for sample in samples:
            if sample.pid and sample.smUtil <= 100 and sample.timeStamp >= since_us:
                seen.setdefault(sample.pid, []).append(sample.smUtil)
        return {pid: sum(values) / len(values) for pid, values in seen.items()}

    def busy_pct(self) -> int | None:
        """The share of the last second or less in which any kernel ran. None if that is not measured."""
        ask = pynvml.nvmlDeviceGetUtilizationRates
        rates = self._call("read its utilisation", lambda: _if_offered(ask, self._handle))
        return None if rates is None else int(rates.gpu)

    def keeps_accounts(self) -> bool:
        """Whether accounting mode is on."""
        ask = pynvml.nvmlDeviceGetAccountingMode
        return bool(self._call("read its accounting mode", lambda: _if_offered(ask, self._handle)))

    def start_accounts(self) -> None:
        """Turn accounting mode on, where the GPU has it. It lasts until the driver is unloaded."""
        with contextlib.suppress(NvmlError):
            self._call("turn accounting on", lambda: pynvml.nvmlDeviceSetAccountingMode(self._handle, 1))

    def accounts(self) -> dict[int, Account]:
        """By pid, for running and recent processes. An ended one changes if its pid comes back to the GPU."""

        def read() -> dict[int, Account]:
            pids = _if_offered(pynvml.nvmlDeviceGetAccountingPids, self._handle) or ()
            return {pid: self._account(pid) for pid in pids}

        def read_until_whole() -> dict[int, Account]:
            # A process that ends meanwhile makes the driver drop the oldest account that it has just listed.
            for _ in range(_REREADS):
                with contextlib.suppress(pynvml.NVMLError_NotFound):
                    return read()
            return read()

        return self._call("read its accounts", read_until_whole)

    def _account(self, pid: int) -> Account:
        stats = pynvml.nvmlDeviceGetAccountingStats(self._handle, pid)
        if stats.maxMemoryUsage is None:
            raise NvmlError(f"{self.uuid} does not account for memory")
        start = stats.startTime / 1e6
        end = math.inf if stats.isRunning else start + stats.time / 1e3
        return Account(-(-stats.maxMemoryUsage // MIB), start, end)

    def offers_limits(self) -> bool:
        """Whether the driver and pynvml have the calls for cgroup limits. Only setting one shows more."""
        if not hasattr(pynvml, "nvmlDeviceGetMemoryLimits_v1"):
            return False
        asked = pynvml.c_nvmlGetMemoryLimits_v1_t(b"/")
        try:
            self._call("read a limit", lambda: pynvml.nvmlDeviceGetMemoryLimits_v1(self._handle, asked))
        except NvmlError as error:
            return bool(error.code != pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        return True

    def set_limit(self, cgroup: Path, limit: Limit) -> None:
        hard = _NO_LIMIT if limit.hard_mib is None else limit.hard_mib * MIB
        wanted = pynvml.c_nvmlSetMemoryLimits_v1_t(bytes(cgroup), limit.soft_mib * MIB, hard)
        self._call(f"limit {cgroup}", lambda: pynvml.nvmlDeviceSetMemoryLimits_v1(self._handle, wanted))

    def limit(self, cgroup: Path) -> Limit:
        """The limit that the driver applies to a process in this cgroup."""
        found = pynvml.c_nvmlGetMemoryLimits_v1_t(bytes(cgroup))
        try:
            self._call(
                f"read the limit of {cgroup}",
                lambda: pynvml.nvmlDeviceGetMemoryLimits_v1(self._handle, found),
            )
        except NvmlError as error:
            # Under the misc controller the driver answers "not supported" until some limit applies.
            if error.code in (*_NOT_OFFERED, pynvml.NVML_ERROR_NOT_FOUND):
                return NO_LIMIT
            raise
        hard_mib = found.hardLimit // MIB
        return Limit(found.softLimit // MIB, hard_mib if hard_mib < self.total_mib else None)


class Driver:
    """The node's NVIDIA driver. It is loaded on first use, and tried again after a failure."""

    def __init__(self) -> None:
        self._call = _Caller("the NVIDIA driver")
        self._callers: dict[int, _Caller] = {}
        self._devices: dict[int, Device] = {}
        self._count: int | None = None

    def _load(self) -> int:
        if self._count is None:
            self._call("load NVML", pynvml.nvmlInit)
            self._count = int(self._call("count GPUs", pynvml.nvmlDeviceGetCount))
        return self._count

    def version(self) -> str:
        self._load()
        return str(self._call("read its version", pynvml.nvmlSystemGetDriverVersion))

    def devices(self) -> list[Device]:
        """The GPUs that answer, in NVML's order. A lost one does not hide the others."""
        for index in range(self._load()):
            if index not in self._devices:
                if index not in self._callers:
                    self._callers[index] = _Caller(f"NVML device {index}")
                with contextlib.suppress(NvmlError):
                    self._devices[index] = Device(index, self._callers[index])
        return [device for _, device in sorted(self._devices.items())]

    def find(self, matches: Callable[[Device], bool]) -> Device | None:
        """The first GPU that matches. One that is known already is found without asking the driver."""
        known = next(filter(matches, list(self._devices.values())), None)
        return known or next(filter(matches, self.devices()), None)
