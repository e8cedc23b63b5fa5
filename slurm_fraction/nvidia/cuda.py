"""The few calls of the CUDA driver API that it takes to hold memory on a GPU and keep it busy."""

from __future__ import annotations

import ctypes
import uuid
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Literal

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.sizes import MIB

OUT_OF_MEMORY = 2
ILLEGAL_ADDRESS = 700
CLIENT_TERMINATED = 810
#: The MPS server did not start, has gone, or is not ready.
SERVER_FAILURES = (805, 806, 807)

#: cuMemAlloc, cuMemAllocManaged, cuMemAllocAsync (which cudaMallocAsync calls), and cuMemCreate.
Allocator = Literal["plain", "managed", "async", "virtual"]

_MULTIPROCESSOR_COUNT = 16
_ATTACH_GLOBAL = _PINNED = _ON_DEVICE = 1
_HINTS = {
    46: "the GPU's compute mode shuts this process out",
    100: "this process can see no GPU",
    805: "the MPS server did not start, or this process has another /dev/shm than it",
    806: "the MPS server has gone",
    807: "the MPS server is recovering from a fault",
    808: "the MPS server has no room for another client",
    CLIENT_TERMINATED: "MPS ended this process's use of the GPU",
}

# This kernel ends once it has had the GPU for its argument's time. The GPU's clock goes on while another
# context has its turn, so no step between two readings counts for more than 10 microseconds. The driver
# compiles it for any later GPU.
_SPIN = b"""
.version 6.0
.target sm_70
.address_size 64
.visible .entry spin(.param .u64 nanoseconds)
{
    .reg .pred %early;
    .reg .u64 %length, %done, %before, %now, %step;
    ld.param.u64 %length, [nanoseconds];
    mov.u64 %done, 0;
    mov.u64 %before, %globaltimer;
again:
    mov.u64 %now, %globaltimer;
    sub.u64 %step, %now, %before;
    min.u64 %step, %step, 10000;
    add.u64 %done, %done, %step;
    mov.u64 %before, %now;
    setp.lt.u64 %early, %done, %length;
    @%early bra again;
    ret;
}
"""
# This kernel writes to the address that it is given.
_STORE = b"""
.version 6.0
.target sm_70
.address_size 64
.visible .entry store(.param .u64 address)
{
    .reg .u64 %address;
    ld.param.u64 %address, [address];
    st.global.u64 [%address], %address;
    ret;
}
"""


class CudaError(FractionError):
    """A driver call failed with `code`."""

    def __init__(self, call: str, code: int, name: str) -> None:
        self.code = code
        super().__init__(
            f"{call} failed with {name} ({code})" + (f": {_HINTS[code]}" if code in _HINTS else "")
        )


@dataclass(frozen=True)
class DeviceInfo:
    """A GPU as this process sees it, which is through any limit that applies to the process."""

    uuid: str
    total_mib: int
    free_mib: int
    sm_count: int


class Cuda:
    """The CUDA driver. A process initialises it once, and only then are the `CUDA_*` variables read."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise FractionError("cannot load the NVIDIA driver's CUDA library") from error
        self.call("cuInit", c_uint(0))

    def call(self, name: str, *arguments: object) -> None:
        """Arguments wider than an int must be ctypes values."""
        code = getattr(self._library, name)(*arguments)
        if code:
            text = c_char_p()
            self._library.cuGetErrorName(code, byref(text))
            raise CudaError(name, code, (text.value or b"an unknown error").decode())

    def device_count(self) -> int:
        count = c_int()
        self.call("cuDeviceGetCount", byref(count))
        return count.value

    def open(self, ordinal: int) -> Context:
        count = self.device_count()
        if not 0 <= ordinal < count:
            raise FractionError(
                f"there is no device {ordinal}: this process sees {count} GPU(s), counted from 0"
            )
        return Context(self, ordinal)


class Context:
    """One GPU's primary context. It costs some hundred MiB, which count against any limit."""

    def __init__(self, cuda: Cuda, ordinal: int) -> None:
        self._cuda = cuda
        self._device, self._handle = c_int(), c_void_p()
        self._kernels: dict[bytes, c_void_p] = {}
        cuda.call("cuDeviceGet", byref(self._device), c_int(ordinal))
        cuda.call("cuDevicePrimaryCtxRetain", byref(self._handle), self._device)

    def _call(self, name: str, *arguments: object) -> None:
        self._cuda.call("cuCtxSetCurrent", self._handle)
        self._cuda.call(name, *arguments)

    def info(self) -> DeviceInfo:
        identity, free, total, sm_count = ctypes.create_string_buffer(16), c_size_t(), c_size_t(), c_int()
        self._call("cuDeviceGetUuid_v2", identity, self._device)
        self._call("cuMemGetInfo_v2", byref(free), byref(total))
        self._call("cuDeviceGetAttribute", byref(sm_count), c_int(_MULTIPROCESSOR_COUNT), self._device)
        name = f"GPU-{uuid.UUID(bytes=identity.raw)}"
        return DeviceInfo(name, total.value // MIB, free.value // MIB, sm_count.value)

    def allocate(self, mib: int, allocator: Allocator = "plain") -> None:
        """Take memory until the context is closed. Managed memory is written, since only that places it."""
        # ctypes would wrap an absurd size around to a small one.
        address, size = c_uint64(), c_size_t(min(mib * MIB, 1 << 62))
        if allocator == "managed":
            self._call("cuMemAllocManaged", byref(address), size, c_uint(_ATTACH_GLOBAL))
            self._call("cuMemsetD8_v2", address, ctypes.c_ubyte(1), size)
            self.synchronize()
        elif allocator == "async":
            self._call("cuMemAllocAsync", byref(address), size, None)
            self.synchronize()
        elif allocator == "virtual":
            # CUmemAllocationProp: its type, no handle types, and its location's type and id.
            properties = (c_int * 8)(_PINNED, 0, _ON_DEVICE, self._device.value)
            self._call("cuMemCreate", byref(address), size, properties, c_uint64(0))
        else:
            self._call("cuMemAlloc_v2", byref(address), size)

    def launch(self, seconds: float = 0.05) -> None:
        """Start a kernel of one warp that needs `seconds` of GPU time. It lasts longer on a shared GPU."""
        self._launch(_SPIN, b"spin", round(seconds * 1e9))

    def fault(self) -> None:
        """Start a kernel that writes to an illegal address."""
        self._launch(_STORE, b"store", 0)

    def _launch(self, source: bytes, name: bytes, argument: int) -> None:
        if name not in self._kernels:
            module, kernel = c_void_p(), c_void_p()
            self._call("cuModuleLoadData", byref(module), source)
            self._call("cuModuleGetFunction", byref(kernel), module, name)
            self._kernels[name] = kernel
        value = c_uint64(argument)
        parameters = (c_void_p * 1)(ctypes.addressof(value))
        grid, block, shared_bytes = (1, 1, 1), (32, 1, 1), 0
        self._call("cuLaunchKernel", self._kernels[name], *grid, *block, shared_bytes, None, parameters, None)

    def synchronize(self) -> None:
        """Wait for running kernels. This is also where a fault or an eviction shows."""
        self._call("cuCtxSynchronize")

    def close(self) -> None:
        self._cuda.call("cuDevicePrimaryCtxRelease_v2", self._device)
