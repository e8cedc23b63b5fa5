"""Containers keep the limit at the watched level, where it rests on MPS, with no flag of the user's."""

import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from slurm_fraction.node import environment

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


@pytest.fixture
def apptainer(watched_cluster, image):
    """A function that gives the shell's line for a command in the image, which the user owns."""
    c, program = watched_cluster, shutil.which("apptainer", path=f"{os.defpath}:{sys.prefix}/apptainer/bin")
    # With --writable, the user's own binds need their mount points as they do with a whole GPU.
    (image / c.sandbox.driver_dir.relative_to("/")).mkdir(parents=True)
    shutil.chown(image, c.alice)
    if not program or c.run(program, "exec", "-B/usr", image, "true", check=False).returncode:
        pytest.skip("needs Apptainer, and user namespaces")
    binds = ",".join(client(c)[1])
    # The sandbox's run_dir lies in /tmp, which would show it to the container without our help.
    start = f"{program} exec --no-mount=home,tmp,cwd -B{binds}"
    return lambda flags, *command: f"{start} {flags} {image} {shlex.join(command)}"


def in_fraction(c, *lines, **how):
    return c.run("srun", "--gres=gpu_mem:4G", "sh", "-ec", "\n".join(lines), **how)


def test_apptainer(watched_cluster, apptainer):
    flags = ["", "--cleanenv", "--containall", "--compat", "--no-mount=sys", "--writable"]
    flags += ["--writable --contain", "--writable --containall", "--writable --no-mount=bind-paths"]
    done = in_fraction(watched_cluster, *(apptainer(each, *client(watched_cluster)[0]) for each in flags))
    assert done.stdout.splitlines() == [LIMITED] * len(flags)
    assert "SINGULARITY" not in done.stderr


@pytest.mark.parametrize("before", [{}, {"APPTAINER_MOUNT": "type=bind,source=/etc,destination=/root"}])
def test_a_users_own_mounts_keep_the_limit(watched_cluster, apptainer, before):
    own = ":" if before else "export APPTAINER_BIND=/etc:/root"
    lines = own, apptainer("", *client(watched_cluster)[0]), apptainer("", "ls", "/root/passwd")
    done = in_fraction(watched_cluster, *lines, env=before)
    assert done.stdout.splitlines() == [LIMITED, "/root/passwd"]
    assert "SINGULARITY" not in done.stderr


def test_a_container_gets_the_frameworks_defaults_or_the_users_values(watched_cluster, apptainer):
    names = ["XLA_PYTHON_CLIENT_PREALLOCATE", "TF_FORCE_GPU_ALLOW_GROWTH", "CUDF_PANDAS_RMM_MODE"]
    names += ["CUPY_GPU_MEMORY_LIMIT", "OLLAMA_CONTEXT_LENGTH"]
    show = ["sh", "-c", "echo " + " ".join(f"${name}" for name in names)]
    own_file = watched_cluster.write("own.env", "OLLAMA_CONTEXT_LENGTH=9\n")
    done = in_fraction(
        watched_cluster,
        shlex.join(show),
        *(apptainer(flags, *show) for flags in ("--cleanenv", "--compat", f"-e --env-file {own_file}")),
        f"export {names[0]}=a APPTAINERENV_{names[1]}=b SINGULARITYENV_{names[2]}=c {names[3]}=d",
        *(apptainer(f"{flags} --env {names[4]}=e", *show) for flags in ("", "--cleanenv")),
    )
    outside, *inside = done.stdout.splitlines()
    assert re.fullmatch(r"false true async \d{10} 4096", outside)
    assert inside == [outside, outside, outside.replace(" 4096", " 9"), "a b c d e", "a b c d e"]


def test_cleanenv_still_drops_everything_else(watched_cluster, apptainer):
    line = apptainer("--cleanenv", "env")
    whole, fraction = (
        {pair.partition("=")[0] for pair in watched_cluster.out("srun", gres, "sh", "-c", line).splitlines()}
        for gres in ("--gres=gpu:1", "--gres=gpu_mem:4G")
    )
    ours = ("CUDA_", "SLURM_FRACTION_", "XLA_", "TF_", "CUDF_", "CUPY_", "OLLAMA_")
    assert {name for name in fraction if not name.startswith(ours)} == whole


def test_a_contained_client_of_an_old_driver_shares_the_servers_memory(watched_cluster, apptainer):
    lines = environment._for_containers({}, Path("/run/x/socket"), "570.1")
    bind = next(line for line in lines if "shm" in line).split()[1]
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        for flags in ("--containall", "--writable --contain", ""):
            watched_cluster.run("sh", "-c", apptainer(f"{flags} -B{bind}", "ls", file.name))


def test_a_job_that_a_fraction_submits_inherits_nothing_for_containers(watched_cluster):
    show = "env | grep -E '^(APPTAINER|SINGULARITY)' | sort | xargs"
    inner = f"sbatch --quiet --wait --output=inner.out --wrap {show!r}; cat inner.out"
    said = watched_cluster.out(
        "srun", "--gres=gpu_mem:4G", "sh", "-c", inner, env={"APPTAINER_BIND": "/data"}
    )
    assert said == "APPTAINER_BIND=/data"
