"""The GPU kit and `--real-gpus`, with the simulator installed as the host's driver."""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from support.cluster import PATIENCE, wait_for
from support.rig import needs_root, start_rig

CHECKOUT = Path(__file__).parents[2]

pytestmark = needs_root

#: As much of CuPy as the workload uses, on the driver's own calls. Like CuPy, it keeps to its variable.
CUPY = """
import os, types
from slurm_fraction.nvidia.cuda import Cuda, CudaError

__version__ = "0"
LIMIT = int(os.environ.get("CUPY_GPU_MEMORY_LIMIT", 0))
context, pool = Cuda().open(0), types.SimpleNamespace(used=0, size=0, get_limit=lambda: LIMIT)

def get_default_memory_pool():
    return pool

class ones:
    mib = 0

    def __init__(self, shape, dtype):
        mib = shape[0] * 4 >> 20
        if LIMIT and pool.used + mib > LIMIT >> 20:
            raise MemoryError("the pool refuses")
        if pool.used + mib > pool.size:
            try:
                context.allocate(mib)
            except CudaError:
                raise MemoryError("the driver refuses") from None
            pool.size += mib
        self.mib, pool.used = mib, pool.used + mib

    def __del__(self):
        pool.used -= self.mib

    def __matmul__(self, other):
        return types.SimpleNamespace(max=lambda: 512)
"""


def kit(out, *options, env=None, program=("-m", "gpu_kit")):
    argv = [sys.executable, *program, "--out", out, *options]
    done = subprocess.run(argv, cwd=CHECKOUT, env=env, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    summary = json.loads((out / "results.json").read_text())
    assert (summary["complete"], summary["passed"]) == (True, done.returncode == 0)
    return summary, {result["name"]: result for result in summary["results"]}


def only(*steps):
    return [f"--only={step}" for step in steps]


def write_program(path, script):
    path.parent.mkdir(parents=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def host_environment(rig, frameworks):
    """The simulator as the host's own driver, with a CuPy beside it."""
    (frameworks / "cupy.py").write_text(CUPY)
    (frameworks / "cupy.py").chmod(0o644)
    return rig.env(GPU_KIT_DEVICE_DIR=str(rig.driver.root / "dev/n1"), PYTHONPATH=str(frameworks))


def logs_in(path):
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read().decode() for member in archive}


@pytest.mark.slow
def test_every_part_in_one_run(tmp_path):
    summary, results = kit(tmp_path, "--simulate", "--seconds=1500")
    assert (summary["simulated"], summary["passed"], summary["steps_left"]) == (True, True, [])
    for mode in ("timeslice", "sm"):
        for part in ("probe.limit", "probe.peak", "neighbour"):
            assert results[f"main_job.{mode}.{part}"]["status"] == "pass"
        assert f"mode={mode};" in results[f"main_job.{mode}.probe.peak"]["data"]["record"]
        assert results[f"speed.{mode}.first_context"]["data"]["first"] > 0
        assert results[f"speed.{mode}.7_jobs"]["status"] == "skip"
        assert results[f"speed.{mode}.sacct"]["detail"] == "sacct lists 14 jobs"
    assert results["speed.matmul"]["status"] == results["speed.matmul.launch_3"]["status"] == "skip"
    for mix in ("alone", "busy", "light"):
        assert {results[f"slowdown.{mix}.{check}"]["status"] for check in ("work", "record")} == {"pass"}
    assert [step["part"] for step in summary["steps"] if step["step"] == "managed"] == ["driver"]


def test_the_main_job_is_limited_and_recorded_although_its_neighbour_fails(tmp_path, public_tmp):
    refusal = '[ "$USER" != daemon ] || { echo no neighbours >&2; exit 1; }'
    write_program(tmp_path / "slurm/bin/sbatch", f'{refusal}\nexec {shutil.which("sbatch")} "$@"')
    with start_rig(branch=580, nodes=["n1"], gpus=1) as rig:
        options = ["--slurm", tmp_path / "slurm", *only("main_job.timeslice")]
        _, results = kit(tmp_path, *options, env=host_environment(rig, public_tmp))
    main = {name.removeprefix("main_job.timeslice."): result for name, result in results.items()}
    assert [name for name, result in main.items() if result["status"] == "fail"] == ["neighbour"]
    assert "no neighbours" in main["neighbour"]["detail"]
    for job in ("probe", "cupy", "cupy.own_limit"):
        assert main[f"{job}.limit"]["status"] == main[f"{job}.peak"]["status"] == "pass"
        assert "sf1:mode=timeslice;cap=watched;gpus=1;req_mib=20480;" in main[f"{job}.peak"]["data"]["record"]
    assert "the driver refuses" in main["cupy.limit"]["detail"]
    assert "the pool refuses" in main["cupy.own_limit.limit"]["detail"]
    sacct = main["sacct"]["data"]["replies"][0]["stdout"]
    assert sacct.count("--gres=gpu_mem:20G,mode:timeslice") == sacct.count(";end=ok") == 3

    logs = logs_in(tmp_path / "logs.tar.gz")
    assert any(name.endswith("agent-n1.log") for name in logs)
    assert len([name for name, text in logs.items() if "/mps/log/daemon.log" in name and text]) == 3
    assert "dmesg.txt" in logs
    assert " /proc proc " in results["host.system"]["data"]["files"]["/proc/mounts"]
    assert "libcuda.so.1" in results["host.driver_files"]["data"]["replies"][0]["stdout"]


def test_a_driver_that_enforces_nothing_fails_and_keeps_its_settings(tmp_path):
    with start_rig(branch=580, nodes=["n1"], gpus=1) as rig:
        rig.driver.set_rigged()
        settings = (
            "[nvmlDeviceGetAccountingMode(h), nvmlDeviceGetComputeMode(h), nvmlDeviceGetPersistenceMode(h)]"
        )
        before, env = rig.nvml(settings), rig.env(GPU_KIT_DEVICE_DIR=str(rig.driver.root / "dev/n1"))
        summary, results = kit(tmp_path, *only("main_job.timeslice", "limits"), env=env)
        assert (summary["simulated"], summary["passed"]) == (False, False)
        assert results["selftest.mps_full"]["status"] == "fail"
        assert results["main_job.timeslice.probe.limit"]["status"] == "fail"
        assert (rig.nvml(settings), rig.gpu()["used_mib"]) == (before, 0)


def test_without_slurm_a_framework_still_fills_a_limit_and_the_driver_is_questioned(tmp_path, public_tmp):
    write_program(tmp_path / "slurm/bin/slurmdbd", "echo broken >&2\nexit 1")
    with start_rig(branch=580, nodes=["n1"], gpus=1) as rig:
        options = ["--slurm", tmp_path / "slurm", *only("main_job.sm", "bare_mps", "replies", "questions")]
        _, results = kit(tmp_path, *options, env=host_environment(rig, public_tmp))
    assert [name for name, result in results.items() if result["status"] == "fail"] == ["main_job.sm"]
    assert "slurmdbd ended instead of starting" in results["main_job.sm"]["detail"]
    assert results["bare_mps.cupy.limit"]["status"] == "pass"
    replies = results["replies.mps"]["data"]
    assert (replies["multiuser"], replies["replies"][0]["stdout"]) == (True, "3G\n")
    for name in ("bare_mps.cupy.cuda_log", "questions.cuda_log.plain", "questions.cuda_log.mps"):
        assert results[name]["detail"].count("(CUDA_ERROR_OUT_OF_MEMORY) from cuMemAlloc_v2") == 1
    for kind in ("plain", "mps"):
        use = results[f"questions.sm_use_after_end.{kind}"]["data"]
        assert (use["running"][0]["pid"] in use["pids"], len(use["after"])) == (True, 3)
    assert results["questions.second_user.multiuser_server"]["detail"].startswith("it runs")
    assert results["questions.second_user.single_user_server"]["detail"].startswith("it waits")
    assert results["questions.second_user.users_own_daemon"]["status"] == "note"


def test_a_step_that_hangs_is_stopped_and_the_next_part_is_left_for_another_run(tmp_path):
    with start_rig(branch=580, nodes=["n1"], gpus=1) as rig:
        rig.driver.set_server_start(3600)
        # Only the step that hangs is short of time. What remains is less than selftest needs.
        program = "from gpu_kit import __main__, parts; parts.PARTS['main']['replies'] = 7; "
        program += "parts.LAST_SECONDS = 60; __main__.main()"
        options = ["--seconds=200", *only("replies", "selftest")]
        summary, results = kit(tmp_path, *options, env=rig.env(), program=("-c", program))
        assert results["host.driver"]["status"] == results["after.gpu"]["status"] == "pass"
        assert "stopped after" in results["replies"]["detail"]
        assert summary["steps_left"][-1] == "selftest"
        assert rig.driver.state()["nodes"]["n1"]["daemons"] == []


def test_a_kit_that_is_killed_leaves_what_it_had_found_and_the_next_run_keeps_that(tmp_path):
    def mps_logs(archive):
        logs = logs_in(archive) if archive.exists() else {}
        return [text for name, text in logs.items() if name.startswith("mps/") and text]

    with start_rig(branch=580, nodes=["n1"], gpus=1) as rig:
        rig.driver.set_server_start(3600)
        argv = [sys.executable, "-m", "gpu_kit", "--out", tmp_path, "--only=replies"]
        with subprocess.Popen(argv, cwd=CHECKOUT, env=rig.env()) as process:
            try:
                wait_for(lambda: mps_logs(tmp_path / "logs.tar.gz"), "the log of the hanging daemon")
            finally:
                process.kill()
        wait_for(lambda: not rig.driver.state()["nodes"]["n1"]["daemons"], "the daemon's end")
        kit(tmp_path, "--only=host", env=rig.env())
    killed = json.loads((tmp_path / "results.1.json").read_text())
    results = {result["name"]: result for result in killed["results"]}
    shutil.rmtree(results["host.system"]["data"]["work"])
    assert (killed["complete"], killed["passed"], killed["steps_left"]) == (
        False,
        False,
        ["replies", "after"],
    )
    assert results["host.driver"]["status"] == "pass"
    assert mps_logs(tmp_path / "logs.1.tar.gz")


def test_a_sandbox_on_the_hosts_own_gpus(public_tmp):
    script = """
        mkdir "$1/dev" && mount --rbind /dev "$1/dev" && mount -t tmpfs -o mode=755 tmpfs /dev
        ln -s "$1"/dev/* /dev/
        sf() { "$0" -m slurm_fraction "$@"; }
        sf sandbox up "$1/box" --real-gpus 2>&1 || ln -s null /dev/nvidia1
        sf sandbox up "$1/box" --real-gpus
        sf sandbox exec "$1/box" -- srun --gres=gpu_mem:6G slurm-fraction probe info
        sf sandbox down "$1/box"
    """
    with start_rig(branch=580, nodes=["n1"], gpus=1, memory_mib=24576) as rig:
        argv = ["unshare", "--mount", "sh", "-ec", script, sys.executable, public_tmp]
        done = subprocess.run(argv, env=rig.env(), capture_output=True, text=True, timeout=2 * PATIENCE)
        assert done.returncode == 0, done
        refusal, started, *_, info = done.stdout.splitlines()
        assert "needs the device file /dev/nvidia1" in refusal
        assert "Real GPUs on each: 1 x 24G, driver 580" in started
        [device] = json.loads(info)["devices"]
        assert (device["uuid"], 5000 < device["free_mib"] < 6144) == (rig.uuids[0], True)
        assert not (public_tmp / "box/driver").exists()
