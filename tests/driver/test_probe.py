import json
import random
import sys

import pytest
from support.cluster import wait_for
from support.rig import CONTEXT_MIB, COUNTED_MIB, MEMORY_MIB

from slurm_fraction.usage.probe import steps

BRANCH = 580
PROBE = (sys.executable, "-m", "slurm_fraction", "probe")


def test_info_shows_each_gpu_through_its_limits(rig):
    daemon = rig.daemon(CUDA_MPS_PINNED_DEVICE_MEM_LIMIT="0=4G", CUDA_MPS_ACTIVE_THREAD_PERCENTAGE="50")
    device = {"uuid": rig.uuids[0], "total_mib": MEMORY_MIB, "free_mib": 4096 - COUNTED_MIB, "sm_count": 66}
    assert json.loads(rig.cli("probe", "info", pipes=daemon.pipes).stdout) == {"devices": [device]}


def test_hold_says_so_while_it_holds_every_device(rig):
    probe = rig.popen(*PROBE, "hold", "1.5G", "--seconds=600", "--device=all", "--busy")
    assert probe.stdout.readline() == f"holding 1.5G on {rig.uuids[1]}, {rig.uuids[0]} (pid {probe.pid})\n"
    assert [rig.gpu(index)["used_mib"] for index in (0, 1)] == [1536 + CONTEXT_MIB] * 2
    wait_for(lambda: all(rig.gpu(index)["processes"][0]["busy"] for index in (0, 1)), "both GPUs to work")


def test_hold_ends_by_itself(rig):
    held = json.loads(rig.cli("probe", "hold", "7G", "--seconds=0.1", "--device=1", "--json").stdout)
    assert (held["held_mib"], [device["uuid"] for device in held["devices"]]) == (7168, [rig.uuids[0]])


@pytest.mark.parametrize("busy", [[], ["--busy"]])
def test_hold_notices_that_it_lost_the_gpu(rig, busy):
    daemon = rig.daemon()
    probe = rig.popen(*PROBE, "hold", "1G", "--seconds=600", *busy, pipes=daemon.pipes)
    probe.stdout.readline()
    assert rig.v2(daemon, f"terminate_client {rig.v2(daemon, 'get_server_list')} {probe.pid}") == "0"
    assert probe.wait() == 1
    assert "CUDA_ERROR_MPS_CLIENT_TERMINATED (810)" in probe.stderr.read()


@pytest.mark.parametrize(
    ("arguments", "env", "status", "message"),
    [
        ("90G", {}, 3, "out of memory: cannot hold 90G"),
        ("16777216T", {}, 3, "out of memory"),
        ("1G --device 2", {}, 1, "there is no device 2: this process sees 2"),
        ("1G", {"CUDA_VISIBLE_DEVICES": ""}, 1, "can see no GPU"),
        ("7", {}, 2, "give a number and a unit"),
        ("0G", {}, 2, "give 1M or more"),
        ("1G --device x", {}, 2, "neither a device's number nor 'all'"),
    ],
)
def test_hold_names_the_cause_of_a_failure(rig, arguments, env, status, message):
    done = rig.cli("probe", "hold", *arguments.split(), check=False, **env)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr


@pytest.mark.parametrize("sm_pct", [0, 1, 20, 100])
def test_the_amount_of_work_is_fixed_though_its_steps_vary(sm_pct):
    kernels, pauses = zip(*steps(7.5, sm_pct, random.Random(1)))
    assert (sum(kernels), sum(kernels + pauses)) == pytest.approx((7.5 * sm_pct / 100, 7.5))
    assert len(set(zip(kernels, pauses))) > 20


def test_work_waits_for_its_turns_beside_busy_neighbours(rig):
    for _ in range(3):
        rig.client().launch(600)
    done = json.loads(rig.cli("probe", "work", "1G", "--seconds=0.4", "--device=1", "--json").stdout)
    assert (done["alone_seconds"], done["devices"][0]["uuid"]) == (0.4, rig.uuids[0])
    assert done["seconds"] / 0.4 == pytest.approx(done["slowdown"], abs=0.01)
    assert done["slowdown"] > 2.5


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("1G --seconds 0.1 --sm-pct 0", 0, "0.1 s of work took "),
        ("90G", 3, "out of memory: cannot hold 90G"),
        ("1G --seconds nan", 2, "no number of seconds"),
        ("1G --sm-pct 101", 2, "not in the range"),
    ],
)
def test_work_says_how_it_went(rig, arguments, status, message):
    done = rig.cli("probe", "work", *arguments.split(), check=False)
    assert done.returncode == status
    assert message in done.stdout + done.stderr
