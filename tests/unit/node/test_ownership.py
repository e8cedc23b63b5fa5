"""Proving whose a process, a cgroup or a directory is."""

import dataclasses
import os
import shutil
import subprocess

import pytest

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.proc_files import read_proc
from slurm_fraction.core.processes import Process
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.node.service import claim_directory
from slurm_fraction.node.state.gate import gate
from slurm_fraction.slurm.local import steps


@pytest.fixture
def spawn(tmp_path):
    """Starts `sleep` under another name and title."""
    children = []

    def start(name="sleep", title="sleep"):
        program = shutil.copy(shutil.which("bash"), tmp_path / name)
        children.append(subprocess.Popen([title, "-c", "read"], executable=program, stdin=subprocess.PIPE))
        assert wait_until(lambda: read_proc(children[-1].pid, "cmdline").startswith(title), 60)
        return Process.find(children[-1].pid)

    yield start
    for child in children:
        child.communicate()


def test_a_signal_never_reaches_the_successor_of_a_pid(spawn):
    process = spawn()
    dataclasses.replace(process, started=process.started - 1).kill()
    assert not wait_until(lambda: not process.alive(), 0.2)
    process.kill()
    assert wait_until(lambda: not process.alive(), 60)


def test_a_name_cannot_shift_the_fields_of_stat(spawn):
    process = spawn(name="x) Z 1 1 1 (")
    assert (process.name, process.parent) == ("x) Z 1 1 1 (", os.getpid())


@pytest.mark.parametrize(
    ("membership", "job"),
    [
        ("0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_0", 7),
        ("0::/system.slice/n1_slurmstepd.scope/job_7/step_extern/user/task_special", 7),
        ("7:freezer:/slurm_n1/uid_1001/job_7/step_0\n0::/", 7),
        ("0::/system.slice/n2_slurmstepd.scope/job_7/step_0", None),
        ("0::/user.slice/user-1001.slice/user@1001.service/system.slice/slurmstepd.scope/job_7", None),
        ("7:freezer:/user/slurm/uid_1001/job_7\n0::/", None),
    ],
)
def test_only_slurms_own_cgroups_name_a_job(monkeypatch, tmp_path, membership, job):
    monkeypatch.setattr(steps, "read_proc", lambda pid, name: membership if name == "cgroup" else "")
    assert steps.Steps("n1", tmp_path, None).job_of(Process.find(os.getpid())) == job


def test_a_cgroup_named_by_sluid_is_known_by_its_slurmstepd(tmp_path, spawn):
    scope = tmp_path / "system.slice" / "n1_slurmstepd.scope"
    for sluid, process in [
        ("s4E1MAP87CAF00", spawn("slurmstepd", "slurmstepd: [7.extern]")),
        ("s4E1MAP87CAF01", spawn("impostor", "slurmstepd: [8.extern]")),
    ]:
        leaf = scope / sluid / "step_extern" / "slurm"
        leaf.mkdir(parents=True)
        (leaf / "cgroup.procs").write_text(f"{process.pid}\n")
    node = steps.Steps("n1", tmp_path, None)
    assert node.scope() == scope
    assert node.cgroup_of_job(scope, 7) == scope / "s4E1MAP87CAF00"
    assert node.cgroup_of_job(scope, 8) is None


def test_a_gate_is_never_set_through_a_link(tmp_path):
    target = tmp_path / "target"
    target.mkdir(mode=0o755)
    (tmp_path / "link").symlink_to(target)
    before = target.stat().st_mode
    with pytest.raises(OSError, match="link"):
        gate(tmp_path / "link", [12345])
    assert target.stat().st_mode == before


@pytest.mark.parametrize(("mode", "directory"), [(0o777, "open/run"), (0o1777, "open")])
def test_the_agent_refuses_a_directory_that_others_could_tamper_with(tmp_path, mode, directory):
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(mode)
    with pytest.raises(FractionError, match="another user can write to"):
        claim_directory(tmp_path / directory, 0o755)
