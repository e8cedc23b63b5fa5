"""The GPU kit and `--real-gpus`, with the simulator installed as the host's driver."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from support.cluster import PATIENCE
from support.rig import needs_root, start_rig

CHECKOUT = Path(__file__).parents[2]

pytestmark = needs_root


def kit(out, *options, env=None):
    argv = [sys.executable, "-m", "gpu_kit", "--out", out, *options]
    done = subprocess.run(argv, cwd=CHECKOUT, env=env, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    summary = json.loads((out / "results.json").read_text())
    assert (summary["complete"], summary["passed"]) == (True, done.returncode == 0)
    return summary, {result["name"]: result for result in summary["results"]}


def only(*steps):
    return [f"--only={step}" for step in steps]


@pytest.mark.slow
def test_the_main_job_in_both_modes_and_the_speed_jobs(tmp_path):
    summary, results = kit(tmp_path, "--simulate", *only("main_job.timeslice", "main_job.sm", "speed.sm"))
    assert (summary["simulated"], summary["passed"]) == (True, True)
    for mode in ("timeslice", "sm"):
        for part in ("probe.limit", "probe.peak", "neighbour"):
            assert results[f"main_job.{mode}.{part}"]["status"] == "pass"
        assert f"mode={mode};" in results[f"main_job.{mode}.probe.peak"]["data"]["record"]
    assert results["speed.sm.first_context"]["data"]["first"] > 0
    assert results["speed.sm.7_jobs"]["status"] == "skip"
    with tarfile.open(tmp_path / "logs.tar.gz") as logs:
        assert any(name.endswith("agent-n1.log") for name in logs.getnames())


def test_a_driver_that_enforces_nothing_fails_and_keeps_its_settings(tmp_path):
    with start_rig(branch=580, nodes=["n1"], gpus=1) as rig:
        rig.driver.set_rigged()
        settings = (
            "[nvmlDeviceGetAccountingMode(h), nvmlDeviceGetComputeMode(h), nvmlDeviceGetPersistenceMode(h)]"
        )
        before, env = rig.nvml(settings), rig.env(GPU_KIT_DEVICE_DIR=str(rig.driver.root / "dev/n1"))
        summary, results = kit(tmp_path, *only("main_job.timeslice", "limits"), env=env)
        assert (summary["simulated"], summary["passed"]) == (False, False)
        assert results["selftest.mps_full"]["status"] == results["main_job.timeslice"]["status"] == "fail"
        assert (rig.nvml(settings), rig.gpu()["used_mib"]) == (before, 0)


def test_without_slurm_the_other_steps_still_report_with_raw_replies(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/slurmdbd").write_text("#!/bin/sh\necho broken >&2\nexit 1\n")
    (tmp_path / "bin/slurmdbd").chmod(0o755)
    _, results = kit(tmp_path, "--simulate", "--slurm", tmp_path, *only("main_job.sm", "limits", "replies"))
    assert "slurmdbd ended instead of starting" in results["main_job.sm"]["detail"]
    assert results["selftest.mps_full"]["status"] == "pass"
    assert results["replies.mps"]["data"]["replies"][0]["stdout"] == "3G\n"


def test_a_step_that_hangs_is_stopped_and_loses_nothing(tmp_path):
    with start_rig(branch=580, nodes=["n1"], gpus=1) as rig:
        rig.driver.set_server_start(3600)
        _, results = kit(tmp_path, "--seconds=30", *only("replies", "selftest"), env=rig.env())
        assert results["host.driver"]["status"] == "pass"
        assert "stopped after" in results["replies"]["detail"]
        assert results["selftest"]["detail"] == "no time was left for it"
        assert rig.driver.state()["nodes"]["n1"]["daemons"] == []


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
