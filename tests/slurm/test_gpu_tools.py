"""NVIDIA's cuda-bindings and two monitors, from the `clients` extra, show what the manual says."""

import json
import re
import sys

import pytest
from support.node import Console, gpu_of, start_holder
from support.rig import CONTEXT_MIB, MEMORY_MIB

SIZE_MIB = 20 * 1024
HELD_MIB = 3 * 1024 + CONTEXT_MIB

FIRST_EXAMPLE = """
import json
from cuda.bindings import driver as cu

def ok(reply):
    assert reply[0] == cu.CUresult.CUDA_SUCCESS, reply
    return reply[1] if len(reply) == 2 else reply[1:]

ok(cu.cuInit(0))
assert ok(cu.cuDeviceGetCount()) == 1
device = ok(cu.cuDeviceGet(0))
assert b"H100" in ok(cu.cuDeviceGetName(80, device))
assert ok(cu.cuDeviceGetAttribute(cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_WARP_SIZE, device)) == 32
context = ok(cu.cuCtxCreate(None, 0, device))
free, total = ok(cu.cuMemGetInfo())
assert ok(cu.cuDeviceTotalMem(device)) == total

usable = free >> 21 << 21
block, back = ok(cu.cuMemAlloc(usable)), bytearray(8)
ok(cu.cuMemsetD8(block, ord("."), usable))
ok(cu.cuMemcpyHtoD(block, b"hello", 5))
ok(cu.cuMemcpyDtoH(back, block, len(back)))
assert back == b"hello..."
refusal = ok(cu.cuGetErrorName(cu.cuMemAlloc(2 << 20)[0])).decode()
ok(cu.cuMemFree(block))
assert ok(cu.cuMemGetInfo()) == (free, total)
ok(cu.cuCtxDestroy(context))
print(json.dumps({"free": free >> 20, "total": total >> 20, "refusal": refusal}))
"""

NVITOP_API = """
import json, nvitop

(device,) = nvitop.Device.cuda.all()
assert nvitop.Device(bus_id=device.bus_id()).uuid() == device.uuid()
seen = device.as_snapshot()
held = {pid: process.as_snapshot().gpu_memory >> 20 for pid, process in device.processes().items()}
nvitop.take_snapshots()
assert not nvitop.libnvml.UNKNOWN_FUNCTIONS
memory = {name: getattr(seen, f"memory_{name}") >> 20 for name in ("total", "used", "free")}
print(json.dumps({**memory, "held": held}))
"""

#: Runs nvitop in a terminal until that shows the argument, presses q, and prints all that was shown.
NVITOP_MONITOR = """
import contextlib, os, pty, sys

pid, terminal = pty.fork()
if not pid:
    env = {**os.environ, "TERM": "screen", "LINES": "50", "COLUMNS": "120"}
    os.execve(sys.executable, [sys.executable, "-m", "nvitop", "--monitor", "full"], env)
shown, pressed = b"", False
with contextlib.suppress(OSError):
    while part := os.read(terminal, 1 << 16):
        shown += part
        if not pressed and sys.argv[1].encode() in shown:
            pressed = os.write(terminal, b"q")
print(shown.decode(errors="replace"), "status", os.waitpid(pid, 0)[1])
"""


class Fraction:
    """A job of 20G with a process that holds 3G, beside a neighbour that holds 10G."""

    def __init__(self, c):
        self.c = c
        start_holder(c, "gpu_mem:30G", "10G", "-w", "n1")
        # Other users may be unable to reach the tests' Python.
        self.job = Console(c, f"--gres=gpu_mem:{SIZE_MIB}M", "-w", "n1", user=c.admin)
        self.level = self.job.run("echo $SLURM_FRACTION_LEVEL")
        self.pid = self.job.start_holding("3G")

    def python(self, *argv):
        """Return the output of a program that succeeds, and writes nothing to stderr."""
        errors = self.c.work / f"errors-{self.job.job}"
        said = self.job.run(f"{sys.executable} {' '.join(map(str, argv))} 2>{errors} || echo $? >>{errors}")
        assert errors.read_text() == ""
        return said

    def script(self, text, *argv):
        return self.python(self.c.write(f"script-{self.job.job}.py", text), *argv)


@pytest.fixture(params=["watched", "hard"])
def fraction(request):
    for module in ("cuda.bindings", "nvitop", "gpustat"):
        pytest.importorskip(module)
    fraction = Fraction(request.getfixturevalue(f"{request.param}_cluster"))
    assert fraction.level == request.param
    return fraction


def test_cuda_bindings_see_the_limit_and_are_refused_at_it(fraction):
    seen = json.loads(fraction.script(FIRST_EXAMPLE))
    assert seen["refusal"] == "CUDA_ERROR_OUT_OF_MEMORY"
    if fraction.level == "hard":
        assert (seen["total"], seen["free"]) == (SIZE_MIB, SIZE_MIB - HELD_MIB - CONTEXT_MIB)
    else:
        assert seen["total"] == MEMORY_MIB
        assert SIZE_MIB - CONTEXT_MIB <= seen["free"] < SIZE_MIB


def test_monitors_show_the_whole_gpu_at_watched_and_the_job_at_hard(fraction):
    gpu, _ = gpu_of(fraction.c, fraction.pid)
    total, used = (SIZE_MIB, HELD_MIB) if fraction.level == "hard" else (MEMORY_MIB, gpu["used_mib"])

    seen = json.loads(fraction.script(NVITOP_API))
    assert (seen["total"], seen["used"]) == (total, used)
    assert seen["free"] == total - used - (0 if fraction.level == "hard" else 512)
    assert seen["held"][str(fraction.pid)] == HELD_MIB
    assert 10 * 1024 + CONTEXT_MIB in seen["held"].values()

    query = "nvidia-smi --query-gpu=memory.total,memory.used --format=csv,noheader,nounits"
    assert fraction.job.run(query) == f"{total}, {used}"
    assert re.search(
        rf"{used} / +{total} MB .*{fraction.pid}\({HELD_MIB}M\)", fraction.python("-m", "gpustat", "-a")
    )

    once = fraction.python("-m", "nvitop", "-1")
    assert re.search(rf" {fraction.pid} .* {HELD_MIB}MiB", once)
    live = fraction.script(NVITOP_MONITOR, fraction.pid)
    assert live.endswith("status 0")
    for screen in (once, live):
        assert f"{total // 1024}.00GiB" in screen
        assert not re.search("(?i)error|warning|traceback", screen)
