"""Containers keep the limit at the watched level, where it rests on MPS, with no flag of the user's."""

import os
import shutil
import sys

import pytest

#: The image is empty but for the host's /usr, so the client is the driver's library and Python alone.
CLIENT = """
import ctypes as c
cuda, context = c.CDLL("{lib}/libcuda.so.1"), c.c_void_p()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0), cuda.cuCtxSetCurrent(context)
print(*(cuda.cuMemAlloc_v2(c.byref(c.c_uint64()), c.c_size_t(3 << 30)) for _ in range(2)))
"""
LIMITED = "0 2"


@pytest.fixture
def image(public_tmp):
    root = public_tmp / "image"
    for name in ("usr", "proc", "sys", "dev", "tmp", "etc", "run", "var/tmp", "root"):
        (root / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64", "sbin"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ("passwd", "group"):
        shutil.copy(f"/etc/{name}", root / "etc")
    return root


def client(c):
    """The command, and what stands in for `--nv`: the simulated driver's files."""
    driver = c.sandbox.driver_dir
    return ["/usr/bin/python3", "-IS", "-c", CLIENT.format(lib=driver / "lib")], ["/usr", str(driver)]


@pytest.mark.parametrize("flag", ["--no-home", "--cleanenv", "--containall"])
def test_apptainer(watched_cluster, image, flag):
    c, program = watched_cluster, shutil.which("apptainer", path=f"{os.defpath}:{sys.prefix}/apptainer/bin")
    if not program or c.run(program, "exec", "-B/usr", image, "true", check=False).returncode:
        pytest.skip("needs Apptainer, and user namespaces")
    command, binds = client(c)
    done = c.run("srun", "--gres=gpu_mem:4G", program, "exec", flag, f"-B{','.join(binds)}", image, *command)
    assert done.stdout.strip() == LIMITED
    assert "SINGULARITY" not in done.stderr


def test_a_job_that_a_fraction_submits_inherits_nothing_for_containers(watched_cluster):
    show = "env | grep -E '^(APPTAINER|SINGULARITY)' | sort | xargs"
    inner = f"sbatch --quiet --wait --output=inner.out --wrap {show!r}; cat inner.out"
    said = watched_cluster.out(
        "srun", "--gres=gpu_mem:4G", "sh", "-c", inner, env={"APPTAINER_BIND": "/data"}
    )
    assert said == "APPTAINER_BIND=/data SINGULARITY_BIND=/data"
