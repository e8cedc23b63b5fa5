"""Container steps on a site with pyxis, where the TaskProlog runs in an image that lacks our Python."""

import os
import shutil
from pathlib import Path

import pytest
from support.cluster import public_directory

#: The image is empty but for the host's /usr, so the client is the driver's library and Python alone.
CLIENT = """#!/usr/bin/python3 -IS
import ctypes as c, os
cuda, context = c.CDLL("{lib}/libcuda.so.1"), c.c_void_p()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0), cuda.cuCtxSetCurrent(context)
results = [cuda.cuMemAlloc_v2(c.byref(c.c_uint64()), c.c_size_t(3 << 30)) for _ in range(2)]
print(os.environ["SLURM_FRACTION_LIMIT_MIB"], *results)
"""


def test_a_heterogeneous_fraction_needs_no_python(watched_cluster):
    c = watched_cluster
    hooks = c.etc / "fraction" / "hooks.env"
    before, show = hooks.read_text(), ["printenv", "SLURM_FRACTION_LIMIT_MIB"]
    hooks.write_text(before + '[ -z "${SLURM_PROCID-}" ] || SF_PYTHON=/not/in/the/image\n')
    try:
        said = c.out("srun", "--label", "--gres=gpu_mem:2G", *show, ":", "--gres=gpu_mem:3G", *show)
    finally:
        hooks.write_text(before)
    assert sorted(said.splitlines()) == ["0: 2048", "1: 3072"]


@pytest.fixture(scope="module")
def c(make_module_cluster):
    """A site with pyxis and a private copy of enroot's settings, on which only `configure` has run."""
    program = shutil.which("enroot")
    if "PYXIS" not in os.environ or not program:
        pytest.skip("needs enroot, and PYXIS naming spank_pyxis.so")
    beside = Path(program).parents[1] / "etc/enroot"
    scratch = public_directory()
    scratch.chmod(0o1777)

    def add_pyxis(sandbox):
        settings = sandbox.root / "enroot"
        ours = shutil.ignore_patterns("slurm-fraction.*")
        shutil.copytree(beside if beside.exists() else "/etc/enroot", settings, ignore=ours)
        places = " ".join(f"ENROOT_{name}_PATH={scratch}/{name}" for name in ("RUNTIME", "CACHE", "DATA"))
        wrapper = sandbox.root / "bin" / "enroot"
        variables = f"PATH={Path(program).parent}:$PATH ENROOT_SYSCONF_PATH={settings} {places}"
        wrapper.write_text(f'#!/bin/sh\n{variables} exec {program} "$@"\n')
        wrapper.chmod(0o755)
        # A site that has a TaskProlog and pyxis already mounts the script.
        script = sandbox.etc / "site_task_prolog"
        (settings / "mounts.d/site.fstab").write_text(f"{script} {script} none x-create=file,bind,ro\n")
        with (sandbox.etc / "plugstack.conf").open("a") as stack:
            stack.write(f"required {os.environ['PYXIS']} runtime_path={scratch}/pyxis\n")

    paths = {"enroot_conf": "@DIR@/enroot"}
    yield make_module_cluster(driver=580, edit=add_pyxis, fraction={"paths": paths})
    shutil.rmtree(scratch)


@pytest.fixture(scope="module")
def container(c):
    """The options for a container, with the simulated driver's files in place of NVIDIA's hook."""
    root, driver = c.dir / "image", c.sandbox.driver_dir
    for name in ("usr", "proc", "sys", "dev", "tmp", "etc", "run", "var/tmp", "root"):
        (root / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64", "sbin"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ("passwd", "group"):
        shutil.copy(f"/etc/{name}", root / "etc")
    (root / "client").write_text(CLIENT.format(lib=driver / "lib"))
    (root / "client").chmod(0o755)
    c.run("mksquashfs", root, c.dir / "image.sqsh", "-quiet", "-all-root", user=c.admin)
    return [f"--container-image={c.dir}/image.sqsh", f"--container-mounts=/usr,{driver}"]


def test_the_first_container_runs_though_it_has_no_gpu(c, container):
    for link in c.dir.glob("enroot/*.d/slurm-fraction.*"):
        link.unlink()
    assert c.out("srun", *container, "echo", "no GPU") == "no GPU"


@pytest.mark.parametrize("remap", ["--container-remap-root", "--no-container-remap-root"])
def test_a_fraction_is_limited(c, container, remap):
    assert c.out("srun", *container, remap, "--gres=gpu_mem:4G", "/client") == "4096 0 2"


def test_each_component_of_a_heterogeneous_job_has_its_own_limit(c, container):
    small, large = ([*container, f"--gres=gpu_mem:{size}", "/client"] for size in ("4G", "8G"))
    assert sorted(c.out("srun", *small, ":", *large).splitlines()) == ["4096 0 2", "8192 0 0"]


def test_a_requeued_fraction_whose_prolog_slurm_skips_is_limited(c, container):
    c.run("srun", "true")
    prolog = c.etc / "fraction/prolog.d/50-slurm-fraction"
    before = prolog.read_text()
    prolog.write_text("#!/bin/sh\n")
    try:
        said = c.out("srun", *container, "--gres=gpu_mem:4G", "/client", env={"SLURM_RESTART_COUNT": "1"})
    finally:
        prolog.write_text(before)
    assert said == "4096 0 2"
