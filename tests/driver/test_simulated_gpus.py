"""The simulated GPUs, seen through the real pynvml, nvidia-smi and CUDA."""

import json
import sys
from unittest.mock import ANY

import pytest
from support.cluster import wait_for
from support.rig import CONTEXT_MIB, MEMORY_MIB

from slurm_fraction.core.errors import FractionError
from slurm_fraction.nvidia.client import ClientError
from slurm_fraction.simulator import SimulatedDriver
from slurm_fraction.simulator.accounts import Accounts

BRANCH = 580
EVERY_GPU = "[{} for g in map(nvmlDeviceGetHandleByIndex, range(nvmlDeviceGetCount()))]"
HELD = "{{p.pid: p.usedGpuMemory >> 20 for p in nvmlDeviceGet{}RunningProcesses(h)}}"


def test_slurm_nvml_and_the_device_files_each_number_gpus_their_own_way(rig):
    assert [file.name for file in rig.driver.device_files("n1")] == ["nvidia1", "nvidia2"]
    seen = rig.nvml(EVERY_GPU.format("(nvmlDeviceGetMinorNumber(g), nvmlDeviceGetUUID(g))"))
    assert seen == [[2, rig.uuids[1]], [1, rig.uuids[0]]]
    assert not set(rig.nvml(EVERY_GPU.format("nvmlDeviceGetUUID(g)"), node="n2")) & set(rig.uuids)


def test_a_process_that_clears_its_environment_stays_on_its_node(rig):
    script = 'env -i "$0" -L; true'
    listed = rig.run("sh", "-c", script, rig.driver.bin_dir / "nvidia-smi", node="n2").stdout
    assert rig.driver.gpu("n2", 0)["uuid"] in listed


def test_nvml_describes_the_gpu(rig):
    facts = (
        "[nvmlSystemGetDriverVersion(), nvmlDeviceGetCudaComputeCapability(h), nvmlDeviceGetMigMode(h),"
        " nvmlDeviceGetComputeMode(h), nvmlDeviceGetPciInfo(h).busId, nvmlDeviceGetMemoryInfo(h).total >> 20,"
        " nvmlDeviceGetMemoryInfo(h, version=nvmlMemory_v2).reserved >> 20]"
    )
    assert rig.nvml(facts) == ["580.95.05", [9, 0], [0, 0], 0, "00000000:1B:00.0", MEMORY_MIB, 512]


def test_an_old_driver_lacks_memory_limits(rig):
    assert rig.nvml("nvmlDeviceGetMemoryLimits_v1(h, c_nvmlGetMemoryLimits_v1_t(b'/'))") == "error 13"
    refused = rig.limit(rig.scope, 1, 1, check=False)
    assert (refused.returncode, refused.stdout[:40]) == (2, "ERROR: Option memory-limits is not valid")


def test_a_context_costs_memory_and_a_dead_process_frees_it_at_once(rig):
    first, second = rig.client(), rig.client()
    assert not first.takes(MEMORY_MIB - 512 - CONTEXT_MIB + 2)
    assert first.takes(70000)
    assert rig.nvml(HELD.format("Compute")) == {str(first.pid): 70000 + CONTEXT_MIB}
    assert not second.takes(70000)
    first.close()
    assert second.takes(70000)
    assert rig.gpu()["events"][-1]["cause"] == "device_full"


def test_only_a_busy_process_has_samples_and_some_samples_are_junk(rig):
    samples = "{s.pid: s.smUtil for s in nvmlDeviceGetProcessUtilization(h, int(1e6 * time.time() - 3e5))}"
    idle, busy = rig.client(), rig.client()
    idle.info()
    assert rig.nvml(samples) == "error 6"
    busy.launch(600)
    wait_for(lambda: isinstance(seen := rig.nvml(samples), dict) and seen[str(busy.pid)] > 50, "the samples")
    assert rig.nvml(samples) == {str(busy.pid): ANY, "0": 2**32 - 1}


def test_accounting_is_off_at_first_and_then_outlives_the_process(make_rig):
    rig = make_rig()
    client = rig.client()
    stats = f"[(s := nvmlDeviceGetAccountingStats(h, {client.pid})).maxMemoryUsage >> 20, s.isRunning]"
    assert rig.nvml(stats) == "error 3"
    rig.nvml("nvmlDeviceSetAccountingMode(h, 1)")
    assert client.takes(1000)
    client.close()
    assert rig.nvml(stats) == [1000 + CONTEXT_MIB, 0]
    assert rig.nvml("nvmlDeviceGetAccountingPids(h)") == [client.pid]


def test_an_agent_in_a_pid_namespace_sees_only_running_accounts(make_rig):
    rig = make_rig()
    rig.nvml("nvmlDeviceSetAccountingMode(h, 1)")
    ended, running = rig.client(), rig.client()
    assert ended.takes(1000)
    assert running.takes(1000)
    ended.close()
    assert rig.nvml("nvmlDeviceGetAccountingPids(h)") == [ended.pid, running.pid]
    rig.driver.set_pid_namespace(True)
    assert rig.nvml("nvmlDeviceGetAccountingPids(h)") == [running.pid]


def test_only_the_last_128_ended_accounts_are_kept():
    kept = Accounts()
    for pid in range(200):
        kept.open(pid, object())
    for pid in range(1, 200):
        kept.close(pid)
    assert (list(kept.running), list(kept.ended)) == ([0], list(range(72, 200)))


def test_a_reused_pid_replaces_an_account_only_as_it_ends():
    kept = Accounts()
    first = kept.open(7, object())
    kept.close(7)
    second = kept.open(7, object())
    assert kept.find(7) is first
    kept.close(7)
    assert kept.find(7) is second


def test_graphics_memory_is_in_neither_compute_list(rig):
    rig.driver.set_graphics("n1", 0, 4242, 300)
    rig.callback(rig.driver.set_graphics, "n1", 0, 4242, 0)
    lists = ", ".join(map(HELD.format, ("Compute", "MPSCompute", "Graphics")))
    assert rig.nvml(lists) == [{}, {}, {"4242": 300}]


def test_nvidia_smi_answers_queries(rig):
    client = rig.client()
    client.takes(1024)
    gpus = rig.run("nvidia-smi", "--query-gpu=index,memory.used", "--format=csv").stdout
    assert gpus == "index, memory.used [MiB]\n0, 0 MiB\n1, 1472 MiB\n"
    apps = rig.run("nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits")
    assert apps.stdout == f"{client.pid}, 1472\n"
    assert f"1472MiB / {MEMORY_MIB}MiB" in rig.run("nvidia-smi").stdout
    assert rig.run("nvidia-smi", "--query-gpu=frob", check=False).returncode == 2


def test_exclusive_mode_admits_one_process(rig):
    rig.driver.set_exclusive("n1", 0)
    rig.callback(rig.driver.set_exclusive, "n1", 0, False)
    assert [rig.client().error(), rig.client().error()] == [None, 46]


def test_a_lost_gpu_fails_while_the_other_answers(rig):
    rig.driver.set_lost("n1", 0)
    rig.callback(rig.driver.set_lost, "n1", 0, False)
    assert rig.nvml("1") == "error 15"
    assert rig.run("nvidia-smi", "-i", "0", "-L").stdout.count(rig.uuids[1]) == 1


def test_a_hung_gpu_blocks_its_callers_only(rig):
    rig.driver.set_hung("n1", 0)
    stuck = rig.popen("nvidia-smi", "-i", rig.uuids[0])
    wait_for(lambda: rig.driver.state()["waiting"] == [stuck.pid], "the call to hang")
    assert rig.client(CUDA_VISIBLE_DEVICES=rig.uuids[1]).takes(1024)
    rig.driver.set_hung("n1", 0, False)
    assert stuck.wait() == 0


def test_a_node_without_its_driver(rig):
    rig.driver.set_loaded("n1", False)
    rig.callback(rig.driver.set_loaded, "n1", True)
    assert (rig.nvml("1"), rig.nvml("1", node="n2")) == ("error 9", 1)
    assert rig.run("nvidia-smi", check=False).returncode == 9
    with pytest.raises(ClientError, match="NO_DEVICE"):
        rig.client().info()


def test_the_libraries_need_no_variable_but_the_search_path(rig):
    library_path = f"LD_LIBRARY_PATH={rig.driver.root}/lib"
    shown = rig.run("env", "-i", library_path, sys.executable, "-m", "slurm_fraction", "probe", "info").stdout
    assert {device["uuid"] for device in json.loads(shown)["devices"]} == set(rig.uuids)


def test_a_deep_directory_works_beside_another_driver(rig, tmp_path):
    root = tmp_path / ("x" * 120)
    with SimulatedDriver.install(root, branch=535, nodes=["n1"], gpus=1, memory_mib=16384).running() as other:
        listed = rig.run(other.bin_dir / "nvidia-smi", "-L").stdout
        assert other.gpu("n1", 0)["uuid"] in listed
        assert not any(uuid in listed for uuid in rig.uuids)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"branch": 470}, "choose from 535 to 620"),
        ({"backend": "vram"}, "use misc, or dmem"),
        ({"gpus": 0}, "1 to 64 GPUs"),
        ({"root": "a b"}, "without blanks or colons"),
    ],
)
def test_what_cannot_be_simulated_is_refused(tmp_path, change, message):
    settings = {"root": "d", "branch": 615, "nodes": ["n1"], "gpus": 1, "memory_mib": 16384, **change}
    with pytest.raises(FractionError, match=message):
        SimulatedDriver.install(tmp_path / settings.pop("root"), **settings)
