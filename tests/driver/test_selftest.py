import json
import os
import sys

import pytest
from support.cluster import wait_for

#: The branch from which each check runs, where that is not every branch.
SINCE = {"mps_shared_server": 555, "mps_settings": 555, "weights": 620, "sm_partition": 620}
AS_ROOT = {"mps_features", "mps_user", "mps_closed_pipes", "mps_two_daemons", "mps_shared_server"}
AS_ROOT |= {"mps_settings", "namespace_user", "namespace_settings"}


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


def test_a_gpu_in_use_is_refused_and_its_process_spared(rig):
    client = rig.client()
    client.info()
    rig.driver.set_mig("n1", 1)
    rig.callback(rig.driver.set_mig, "n1", 1, False)
    done = rig.cli("selftest", check=False)
    assert (done.returncode, done.stdout, client.error()) == (1, "", None)
    assert f"GPU 1 is in use (pid {client.pid})" in done.stderr
    assert "GPU 0 cannot be shared: it is in MIG mode" in done.stderr
    assert "there is no GPU '7': choose from 0 (GPU-" in rig.cli("selftest", "--gpu=7", check=False).stderr


def test_sigterm_lets_the_check_tidy_up(make_rig):
    rig = make_rig()
    cgroups = rig.driver.state()["nodes"]["n1"]["cgroups"]
    selftest = rig.popen(sys.executable, "-m", "slurm_fraction", "selftest", "--gpu", rig.uuids[0])
    wait_for(lambda: rig.gpu()["history"], "the first check")
    selftest.terminate()
    assert selftest.wait() == 1
    assert "stopped by SIGTERM after the check" in selftest.stderr.read()
    assert_untouched(rig, cgroups)
