"""The simulated libcuda's lookup of functions, and its contexts and memory as cuda-bindings sees them."""

import json
import re
import sys

import pytest
from support.rig import CONTEXT_MIB

BRANCH = 580

LOOK_UP = """
import ctypes as c, json, sys

cuda = c.CDLL("libcuda.so.1")
addresses = {c.cast(cuda[name], c.c_void_p).value: name for name in sys.argv[2:]}

def look_up(symbol, version, flags):
    found, status = c.c_void_p(), c.c_int(-1)
    arguments = symbol.encode(), c.byref(found), version, c.c_uint64(flags), c.byref(status)
    code = cuda.cuGetProcAddress_v2(*arguments)
    return code, status.value, addresses.get(found.value)

print(json.dumps([look_up(*question) for question in json.loads(sys.argv[1])]))
"""

START = """
from cuda.bindings import driver as cu

def ok(reply):
    assert reply[0] == 0, reply
    return reply[-1]

def read(address, size):
    out = bytearray(size)
    ok(cu.cuMemcpyDtoH(out, address, size))
    return bytes(out)

assert ok(cu.cuDriverGetVersion()) == 13000
ok(cu.cuInit(0))
"""

CONTEXTS = f"""
primary = ok(cu.cuDevicePrimaryCtxRetain(0))
assert cu.cuMemAlloc(1)[0] == cu.CUresult.CUDA_ERROR_INVALID_CONTEXT
ok(cu.cuCtxPushCurrent(primary))
assert cu.cuCtxCreate(None, 0, 0)[0] == cu.CUresult.CUDA_ERROR_NOT_SUPPORTED
assert cu.cuCtxDestroy(primary)[0] == cu.CUresult.CUDA_ERROR_INVALID_CONTEXT

for _ in range(2):
    created = ok(cu.cuCtxCreate(None, 0, 1))
    assert int(ok(cu.cuCtxGetDevice())) == 1
    _, free, total = cu.cuMemGetInfo()
    assert total - free >> 20 == 512 + {CONTEXT_MIB}
    block = ok(cu.cuMemAlloc(1 << 30))
    assert read(block, 2) != b"xx"
    ok(cu.cuMemcpyHtoD(block, b"xx", 2))
    ok(cu.cuCtxDestroy(created))
    assert int(ok(cu.cuCtxGetCurrent())) == int(primary)

assert int(ok(cu.cuCtxPopCurrent())) == int(primary)
assert cu.cuCtxGetDevice()[0] == cu.CUresult.CUDA_ERROR_INVALID_CONTEXT
"""

MEMORY = """
ok(cu.cuCtxCreate(None, 0, 0))
large, small = int(ok(cu.cuMemAlloc(70 << 30))), int(ok(cu.cuMemAllocAsync(10, 0)))
ok(cu.cuMemcpyHtoD(small, b"0123456789", 10))
ok(cu.cuMemsetD32(large, int.from_bytes(b"abcd", "little"), 70 << 28))
ok(cu.cuMemcpyHtoD(large + 3, b"XYZ", 3))
ok(cu.cuMemsetD8(large + 4, ord("-"), 1))
stream = ok(cu.cuStreamCreate(0))
ok(cu.cuStreamSynchronize(stream))
ok(cu.cuStreamDestroy(stream))
assert read(large + 1, 8) == b"bcX-Zcda"
assert read(large + (70 << 30) - 3, 3) == b"bcd"
assert read(small + 7, 3) == b"789"

ok(cu.cuMemFree(large))
for refused in (cu.cuMemsetD8(small, 0, 11), cu.cuMemsetD32(small + 1, 0, 1), cu.cuMemsetD8(large, 0, 1)):
    assert ok(cu.cuGetErrorString(refused[0])) == b"invalid argument"
ok(cu.cuMemFreeAsync(small, 0))
assert read(ok(cu.cuMemAlloc(4)), 4) != b"abcd"
"""


def look_up(rig, questions):
    """For each symbol, version and flags: the result, the symbol's status, and the function's full name."""
    answers = rig.run(sys.executable, "-c", LOOK_UP, json.dumps(list(questions)), *exported(rig)).stdout
    return list(map(tuple, json.loads(answers)))


def exported(rig):
    symbols = rig.run("nm", "--dynamic", "--defined-only", rig.driver.root / "lib/libcuda.so.1").stdout
    return re.findall(r" (cu\w+)", symbols)


def test_a_lookup_gives_the_form_of_the_callers_release(rig):
    expected = {
        ("cuCtxCreate", 11030, 0): (0, 0, "cuCtxCreate_v2"),
        ("cuCtxCreate", 11040, 0): (0, 0, "cuCtxCreate_v3"),
        ("cuCtxCreate", 13000, 1): (0, 0, "cuCtxCreate_v4"),
        ("cuMemcpyHtoD", 7000, 2): (0, 0, "cuMemcpyHtoD_v2"),
        ("cuMemAllocAsync", 11010, 0): (0, 2, None),
        ("cuMemAlloc_v2", 13000, 0): (0, 1, None),
        ("cuGetExportTable", 13000, 0): (0, 1, None),
        ("cuInit", 13010, 0): (1, -1, None),
        ("cuInit", 13000, 4): (1, -1, None),
    }
    assert dict(zip(expected, look_up(rig, expected))) == expected


def test_a_lookup_finds_the_newest_form_of_every_function(rig):
    newest = {re.sub(r"_v\d$", "", name): name for name in sorted(exported(rig))}
    found = look_up(rig, [(name, 13000, 0) for name in newest])
    assert [name for _, _, name in found] == list(newest.values())


@pytest.mark.parametrize("per_thread", ["0", "1"])
@pytest.mark.parametrize("script", [CONTEXTS, MEMORY], ids=["contexts", "memory"])
def test_cuda_bindings(rig, script, per_thread):
    pytest.importorskip("cuda.bindings")
    done = rig.run(
        sys.executable, "-c", START + script, CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM=per_thread
    )
    assert done.stderr == ""
