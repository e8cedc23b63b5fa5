"""The stand-in for cgroup v2, and the driver's two ways of limiting a cgroup, faults included."""

import itertools
import shutil
import signal

import pytest
from support.rig import CONTEXT_MIB, MEMORY_MIB, needs_root

from slurm_fraction.simulator.cgroups import HostTree


@pytest.fixture(params=["misc", "dmem"])
def either(request, make_rig):
    rig = make_rig(backend=request.param)
    rig.enable(request.param)
    return rig


def test_a_steps_processes_stay_in_its_cgroup_and_die_with_it(rig):
    shell = rig.popen("sh")
    rig.driver.start_step(shell.pid, "n1", 1, 0, gpus=[1])
    smi = rig.driver.bin_dir / "nvidia-smi"
    print(f"(env -i setsid sleep 600 & echo $!); env -i {smi} -L", file=shell.stdin, flush=True)
    orphan = int(shell.stdout.readline())
    assert shell.stdout.readline().startswith("GPU 0: ")
    task = rig.job_cgroup(1) / "step_0/user/task_0"
    assert (
        rig.run("cat", f"/proc/{orphan}/cgroup").stdout == f"0::/{task.relative_to(rig.scope.parents[1])}\n"
    )
    assert {shell.pid, orphan} <= set(map(int, rig.run("cat", task / "cgroup.procs").stdout.split()))
    rig.driver.end_step("n1", 1, 0)
    assert shell.wait() == -signal.SIGKILL
    assert shell.stdout.read() == "", "it saw a second GPU"
    assert not rig.job_cgroup(1).exists()


def test_the_kernels_rules_hold(rig):
    rig.client(job=2)
    rig.callback(rig.driver.end_step, "n1", 2)
    job = rig.job_cgroup(2)
    assert "No such file" in rig.write(job / "cgroup.subtree_control", "+misc")
    assert "Invalid argument" in rig.write(job / "cgroup.subtree_control", "+dmem")
    assert "busy" in rig.write(rig.scope / "cgroup.subtree_control", "-memory")
    assert "busy" in rig.write(job / "step_0/user/task_0/cgroup.subtree_control", "+memory")
    assert "busy" in rig.write(job / "cgroup.procs", "0")
    for group in (job, job / "step_0/user/task_0"):
        assert "busy" in rig.run("rmdir", group, check=False).stderr


def test_a_child_made_by_someone_else_keeps_the_jobs_cgroup(rig):
    rig.client(job=3)
    rig.run("mkdir", rig.job_cgroup(3) / "pin")
    rig.driver.end_step("n1", 3)
    assert [path.name for path in rig.job_cgroup(3).iterdir() if path.is_dir()] == ["pin"]
    rig.run("rmdir", rig.job_cgroup(3) / "pin", rig.job_cgroup(3))
    assert not rig.job_cgroup(3).exists()


@needs_root
def test_only_root_changes_cgroups_and_limits(rig):
    assert "Permission denied" in rig.run("mkdir", rig.scope / "mine", user=4201, check=False).stderr
    assert "Insufficient Permissions" in rig.limit(rig.scope, 1, 1, user=4201, check=False).stdout


def test_a_cap_sums_steps_and_adopted_processes(either):
    rig = either
    first, second, outsider = rig.client(job=1), rig.client(job=1, step=1), rig.client()
    rig.limit(rig.job_cgroup(1), 10240, 10240)
    rig.driver.adopt(outsider.pid, "n1", 1)
    assert (first.takes(7168), second.takes(7168), outsider.takes(7168)) == (True, False, False)
    assert second.info().total_mib == 10240
    assert second.takes(20000, "managed")
    shown = rig.run(
        "nvidia-smi", "memory-limits", "--get", "-n", rig.job_cgroup(1), "-i", rig.uuids[0]
    ).stdout
    used = 7168 + 3 * CONTEXT_MIB
    assert shown.splitlines()[1:] == [
        "soft limit: 10240 MiB",
        "hard limit: 10240 MiB",
        f"current used: {used} MiB",
    ]
    for soft, hard in [(2, 1), (0, MEMORY_MIB + 1)]:
        assert rig.limit(rig.job_cgroup(1), soft, hard, check=False).returncode == 2
    assert rig.limit(rig.job_cgroup(9), 1, 1, check=False).returncode == 17


def test_misc_accepts_a_limit_without_the_controller_and_never_charges_earlier_memory(make_rig):
    rig = make_rig()
    client = rig.client(job=1)
    rig.limit(rig.job_cgroup(1), 2048, 2048)
    assert client.takes(8000)
    rig.enable("misc")
    assert (client.takes(2048), client.takes(2)) == (True, False)
    assert rig.limit(rig.job_cgroup(1), 1024, 1024, check=False).returncode == 2


@pytest.mark.parametrize("cleared", [False, True])
def test_misc_passes_a_limit_that_was_not_cleared_to_the_next_job(make_rig, cleared):
    rig = make_rig()
    rig.enable("misc")
    rig.client(job=1)
    rig.limit(rig.job_cgroup(1), 2048, 2048)
    if cleared:
        rig.limit(rig.job_cgroup(1), 0, "max")
    rig.driver.end_step("n1", 1)
    assert rig.client(job=2).takes(8000) == cleared


def test_dmem_needs_the_controller_and_hides_a_cap_below_it(make_rig):
    rig = make_rig(backend="dmem")
    client = rig.client(job=1)
    assert "Not Found" in rig.limit(rig.job_cgroup(1), 2048, 2048, check=False).stdout
    assert "nvidia/00000000:18:00.0/vidmem" in rig.run("cat", rig.scope.parents[1] / "dmem.capacity").stdout
    rig.enable("dmem", down_to=rig.job_cgroup(1))
    rig.limit(rig.job_cgroup(1), 2048, 2048)
    assert (client.info().total_mib, client.takes(2048)) == (MEMORY_MIB, False)


def test_dmem_leaks_a_reservation_that_was_not_cleared(make_rig):
    rig = make_rig(backend="dmem")
    rig.enable("dmem")
    for job, cleared, leaked in [(1, True, 0), (2, False, 2048), (3, False, 4096)]:
        rig.client(job=job)
        rig.limit(rig.job_cgroup(job), 2048, 2048)
        assert rig.gpu()["leaked_mib"] == leaked - 2048 * (not cleared)
        if cleared:
            rig.limit(rig.job_cgroup(job), 0, "max")
        rig.driver.end_step("n1", job)
        assert rig.gpu()["leaked_mib"] == leaked
    assert str(4096 << 20) in rig.run("cat", rig.scope.parent / "dmem.min").stdout
    rig.limit(rig.scope, 0, "max")
    assert rig.gpu()["leaked_mib"] == 0


def test_a_borrower_is_evicted_only_for_a_guarantee_and_only_through_the_daemon(either):
    rig, jobs = either, itertools.count(1)
    daemon = rig.daemon("-p", "3", "-m")
    rig.v3(daemon, "context-share set default_socket=off")
    rig.v3(daemon, "memacct set audit_log=true")

    def job(pipes, soft, hard):
        client = rig.client(pipes, job=(number := next(jobs)))
        rig.limit(rig.job_cgroup(number), soft, hard)
        return client

    borrower = job(daemon.pipes, 20480, 81000)
    assert borrower.takes(70000)
    assert not job(daemon.pipes, 1024, 40960).takes(30000)
    assert not job(None, 40960, 40960).takes(30000)
    assert borrower.error() is None
    assert job(daemon.pipes, 40960, 40960).takes(30000)
    assert borrower.error() == 810
    assert any(f"evicted client {borrower.pid} " in line for line in daemon.stdout)


def test_on_the_hosts_tree_a_new_cgroup_takes_a_removed_ones_address(tmp_path):
    def make(name):
        (tmp_path / name).mkdir()
        (tmp_path / name / "cgroup.controllers").write_text("cpu misc\n")
        return tree.find(tmp_path / name)

    tree = HostTree(tmp_path, "n1", "misc")
    first, second = make("first"), make("second")
    assert (first.controllers, first.name) == ({"cpu", "misc"}, "/first")
    shutil.rmtree(first.path)
    assert make("third").address == first.address != second.address
    assert [group.name for group in tree.groups()] == ["/", "/second", "/third"]
