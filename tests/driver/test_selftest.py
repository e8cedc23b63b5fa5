import json
import os
import sys
import sysconfig

import pytest
from support.cluster import wait_for

from slurm_fraction.core.resources import PACKAGE_DIR

#: The branch from which each check runs, where that is not every branch.
SINCE = {"mps_shared_server": 555, "mps_settings": 555, "weights": 620, "sm_partition": 620}
SINCE |= {"sm_remainder": 620}
AS_ROOT = {"mps_features", "mps_user", "mps_closed_pipes", "mps_two_daemons", "mps_shared_server"}
AS_ROOT |= {"mps_settings", "namespace_user", "namespace_settings", "mps_access_list", "mps_private_shm"}
AS_ROOT |= {"mps_limit_step", "namespace_step"}


def offered(name, branch):
    since = SINCE.get(name, 535 if name.startswith(("nvml", "mps")) else 615)
    return branch >= since and (os.geteuid() == 0 or name not in AS_ROOT)


def with_status(report, status):
    return {check["name"] for check in report["checks"] if check["status"] == status}


def assert_untouched(rig, cgroups):
    node = rig.driver.state()["nodes"]["n1"]
    assert (node["daemons"], node["cgroups"]) == ([], cgroups)
    assert [(gpu["used_mib"], gpu["limits"], gpu["leaked_mib"]) for gpu in node["gpus"]] == [(0, {}, 0)] * 2


@pytest.mark.parametrize(("branch", "backend"), [(550, "misc"), (580, "misc"), (615, "misc"), (620, "dmem")])
def test_each_driver_passes_what_it_offers_and_is_left_as_it_was(make_rig, branch, backend):
    rig = make_rig(branch=branch, backend=backend)
    cgroups = rig.driver.state()["nodes"]["n1"]["cgroups"]
    report = json.loads(rig.cli("selftest", "--json", "--gpu", rig.uuids[0]).stdout)
    assert (report["passed"], report["gpu"]["uuid"], report["driver"][:3]) == (
        True,
        rig.uuids[0],
        str(branch),
    )
    names = {check["name"] for check in report["checks"]}
    assert with_status(report, "skip") == {name for name in names if not offered(name, branch)}
    notes = {check["name"]: check["detail"] for check in report["checks"] if check["status"] == "note"}
    assert (notes["mps_limit_scope"], notes["mps_utilization"]) == ("per process", "the server")
    details = {check["name"]: check["detail"] for check in report["checks"]}
    assert details["mps_full"].startswith("NVML counts 3168 MiB (+96)")
    if os.geteuid() == 0:
        assert notes["mps_private_shm"] == ("no: CUDA error 805" if branch < 575 else "yes")
        assert branch != 580 or details["mps_features"] == "v2, multiuser"
    if branch >= 615:
        assert (
            notes["cap_without_controller"]
            == {"misc": "accepted, but not enforced", "dmem": "refused"}[backend]
        )
    assert_untouched(rig, cgroups)
    assert rig.gpu(1)["history"] == []


def test_a_driver_that_enforces_nothing_fails(make_rig):
    rig = make_rig(branch=620)
    rig.driver.set_rigged()
    done = rig.cli("selftest", check=False)
    assert done.returncode == 1
    failed = "\n".join(line for line in done.stdout.splitlines() if line.startswith("fail "))
    for claim in (
        "An MPS limit refuses memory past it",
        "A cgroup cap holds without MPS",
        "It counts a job's steps together",
        "A borrower is evicted",
        "A client cannot raise a namespace's SM ceiling",
        "A namespace is held to its SM partition",
    ):
        assert claim in failed
    assert f" {len(failed.splitlines())} failed, " in done.stdout.splitlines()[-1]


def test_a_count_that_the_watchdog_would_not_tolerate_fails(make_rig):
    rig = make_rig(branch=580)
    rig.driver.set_uncounted(1100)
    report = json.loads(rig.cli("selftest", "--json", check=False).stdout)
    assert "mps_full" in with_status(report, "fail")


def test_without_the_mps_programs_the_rest_is_still_tried(make_rig):
    rig = make_rig(branch=615)
    report = json.loads(rig.cli("selftest", "--json", PATH="/usr/bin:/bin").stdout)
    assert {"nvml_memory", "nvml_utilization", "cap"} <= with_status(report, "pass")
    assert {"mps_limit", "mps_full", "eviction"} <= with_status(report, "skip")


def test_an_installation_by_pythonpath_beside_an_old_binding(make_rig, tmp_path):
    rig = make_rig(branch=615)
    (tmp_path / "sitecustomize.py").write_text("import pynvml\ndel pynvml.nvmlDeviceGetMemoryLimits_v1\n")
    path = f"{tmp_path}:{PACKAGE_DIR.parent}:{sysconfig.get_path('purelib')}"
    python = os.path.realpath(sys.executable)
    report = json.loads(rig.run(python, "-m", "slurm_fraction", "selftest", "--json", PYTHONPATH=path).stdout)
    assert ("mps_limit" in with_status(report, "pass"), "cap" in with_status(report, "skip")) == (True, True)


def test_results_come_one_by_one_and_outlast_a_process_that_stays_on_the_gpu(make_rig):
    rig = make_rig(branch=580)
    quick = "import slurm_fraction.site.selftest.runner as r; r._SETTLE_SECONDS = 1"
    quick += "; import slurm_fraction.__main__"
    selftest = rig.popen(sys.executable, "-c", quick, "selftest", "--json", "--gpu", rig.uuids[0])
    assert selftest.stderr.readline().startswith("pass  NVML shows what a process holds")
    stranger = rig.client()
    stranger.info()
    checks = json.loads(selftest.communicate()[0])["checks"]
    assert (checks[0]["status"], checks[-1]["status"]) == ("pass", "fail")
    assert f"not tried: {rig.uuids[0]} is in use (pid {stranger.pid})" in checks[-1]["detail"]


def test_a_gpu_in_use_is_refused_and_its_process_spared(rig):
    client = rig.client()
    client.info()
    rig.driver.set_mig("n1", 1)
    rig.callback(rig.driver.set_mig, "n1", 1, False)
    done = rig.cli("selftest", check=False)
    assert (done.returncode, done.stdout, client.error()) == (1, "", None)
    assert f"{rig.uuids[0]} is in use (pid {client.pid})" in done.stderr
    assert f"{rig.uuids[1]} cannot be shared: it is in MIG mode" in done.stderr
    assert "there is no GPU '7': choose from 0 (GPU-" in rig.cli("selftest", "--gpu=7", check=False).stderr


def test_sigterm_lets_the_check_tidy_up(make_rig):
    rig = make_rig()
    cgroups = rig.driver.state()["nodes"]["n1"]["cgroups"]
    selftest = rig.popen(sys.executable, "-m", "slurm_fraction", "selftest", "--gpu", rig.uuids[0])
    wait_for(lambda: rig.gpu()["history"], "the first check")
    selftest.terminate()
    assert selftest.wait() == 1
    first, *_, last = (line for line in selftest.stdout if line.startswith(("pass", "fail")))
    assert (first[:4], "not tried: stopped by SIGTERM" in last) == ("pass", True)
    assert_untouched(rig, cgroups)
