"""`slurm-fraction sandbox`, used as its users do."""

from __future__ import annotations

import json
import os
import pwd
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.cluster import PATIENCE, wait_for
from support.leftovers import processes_naming
from support.users import ordinary_users

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.processes import Process

SANDBOX = [sys.executable, "-m", "slurm_fraction", "sandbox"]
SMALL = ["--bare", "--nodes", "1", "--gpus", "1"]

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


def sandbox(*args, status=0, command=SANDBOX, **how):
    argv = [*command, *map(str, args)]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=2 * PATIENCE, **{"input": "", **how})
    print(*argv, f"[exit {done.returncode}]\n{done.stdout}{done.stderr}")
    assert done.returncode == status
    return done


def sockets_of(directory):
    return Path(json.loads((directory / "sandbox.json").read_text())["sockets"])


@pytest.fixture
def top(public_tmp):
    """A place for sandboxes, which are taken down even if the test fails."""
    ordinary_users()
    yield public_tmp
    for state in public_tmp.rglob("sandbox.json"):
        if state.stat().st_uid == os.geteuid():
            sandbox("down", state.parent)


def test_exec_passes_on_input_status_and_directory(hard_cluster, public_tmp):
    script = "pwd; cat; exit 7"
    done = sandbox("exec", hard_cluster.dir, "--", "sh", "-c", script, input="hi", cwd=public_tmp, status=7)
    assert done.stdout == f"{public_tmp}\nhi"


def test_exec_leaves_no_signal_ignored(hard_cluster):
    assert not sandbox("exec", hard_cluster.dir, "--", "sh", "-c", "yes | head -n 1").stderr


def test_exec_names_a_missing_command_or_user(hard_cluster):
    assert "'nonesuch'" in sandbox("exec", hard_cluster.dir, "--", "nonesuch", status=127).stderr
    done = sandbox("exec", hard_cluster.dir, "--user", "nonesuch", "--", "true", status=1)
    assert "no user 'nonesuch'" in done.stderr


def test_exec_from_a_job_of_another_cluster_starts_its_own_job(hard_cluster):
    env = {**os.environ, "SLURM_JOB_ID": "987654", "SLURM_CONF": str(hard_cluster.work / "other.conf")}
    done = sandbox("exec", hard_cluster.dir, "--", "srun", "printenv", "SLURM_JOB_ID", env=env)
    assert done.stdout.strip() != "987654"


@needs_root
def test_jobs_run_as_the_named_user_even_from_a_closed_directory(hard_cluster, tmp_path):
    c = hard_cluster
    tmp_path.chmod(0o700)
    done = sandbox("exec", c.dir, "--user", c.bob, "--", "srun", "sh", "-c", "id -un; pwd", cwd=tmp_path)
    assert done.stdout.split() == [c.bob, str(c.work)]


def test_a_job_with_no_environment_finds_the_simulated_gpu(hard_cluster):
    c = hard_cluster
    srun = ["srun", "--nodelist=n2", "--gres=gpu:1", "--export=NONE"]
    uuid = json.loads(c.out(*srun, "slurm-fraction", "probe", "info"))["devices"][0]["uuid"]
    assert uuid in c.out(*srun, "nvidia-smi", "-L")
    assert uuid in c.out(*srun, "/usr/bin/env", "-i", c.dir / "bin/slurm-fraction", "probe", "info")


def test_a_command_that_drops_slurms_variables_stays_in_the_sandbox(hard_cluster):
    assert hard_cluster.out("env", "-u", "SLURM_CONF", "sinfo", "--noheader", "--format=%N") == "n[1-2]"


def test_everything_listens_on_loopback_only(hard_cluster):
    c = hard_cluster
    client = c.popen("srun", "sh", "-c", "echo started; sleep 600")
    assert client.stdout.readline() == "started\n"
    ours = processes_naming(c.dir)
    lines = c.out("ss", "--no-header", "--listening", "-tunp", user=c.admin).splitlines()
    listeners = [line for line in lines if any(f"pid={pid}," in line for pid in ours)]
    for name in ("slurmdbd", "slurmctld", "slurmd", "srun"):
        assert any(f'"{name}"' in line for line in listeners)
    assert {line.split()[4].rpartition(":")[0] for line in listeners} == {"127.0.0.1"}


@needs_root
def test_needs_no_network_no_cgroups_and_no_host_name_that_resolves(top):
    unshare = ["unshare", "--mount", "--net", "--uts"]
    if subprocess.run([*unshare, "true"], check=False).returncode:
        pytest.skip("the kernel refuses new namespaces")
    script = f"""ip link set lo up && echo elsewhere.invalid >/proc/sys/kernel/hostname &&
        mount -t tmpfs none /sys/fs/cgroup &&
        "$@" up {top}/a {" ".join(SMALL)} && "$@" exec {top}/a -- srun ss -Hltn"""
    done = sandbox(command=[*unshare, "sh", "-c", script, "sh", *SANDBOX])
    addresses = [line.split()[3] for line in done.stdout.splitlines() if line.startswith("LISTEN")]
    assert {address.rpartition(":")[0] for address in addresses} == {"127.0.0.1"}


def test_a_killed_agent_comes_back(hard_cluster):
    pid_file = hard_cluster.dir / "run" / "agent-n1.pid"
    old = int(pid_file.read_text())
    assert old == hard_cluster.pid("agent-n1")
    os.kill(old, signal.SIGKILL)
    wait_for(lambda: int(pid_file.read_text()) != old, "a new agent")
    hard_cluster.run("srun", "-w", "n1", "--gres=gpu_mem:20G", "slurm-fraction", "probe", "hold", "7G")


def test_an_ordinary_user_runs_a_fraction_under_a_long_path(hard_cluster, top):
    # The shared sandbox's interpreter is one that every user can run.
    command = [hard_cluster.sandbox.python, "-I", "-m", "slurm_fraction", "sandbox"]
    user = pwd.getpwnam(hard_cluster.alice)
    how = {"command": command, "cwd": top, "env": {"PATH": "/usr/local/bin:/usr/bin:/bin"}, "umask": 0o077}
    if os.geteuid() == 0:
        how.update(user=user.pw_uid, group=user.pw_gid, extra_groups=[])
    directory = top / ("long" * 40) / "box"
    sandbox("up", directory, "--nodes", 1, **how)
    job = ["exec", directory, "--", "srun", "--gres=gpu_mem:20G", "slurm-fraction", "probe", "hold"]
    sandbox(*job, "7G", **how)
    sandbox(*job, "30G", status=3, **how)
    assert "only root" in sandbox("exec", directory, "--user", "root", "--", "true", status=1, **how).stderr
    if os.geteuid() == 0:
        assert "belongs to uid" in sandbox("exec", directory, "--", "true", status=1).stderr
        assert "belongs to uid" in sandbox("down", directory, status=1).stderr
    sandbox("down", directory, **how)
    assert not processes_naming(directory, sockets_of(directory))


def test_two_start_side_by_side_and_down_ends_only_its_own(top):
    one, two = top / "box", top / "box2"
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda directory: sandbox("up", directory, *SMALL), (one, two)))
    assert "already running" in sandbox("up", one, status=1).stderr
    # This process leaves the job's session and drops every trace of the sandbox.
    script = "trap '' TERM; (cd /; exec setsid env -i sleep 600 >/dev/null 2>&1 & echo $!); sleep 600"
    argv = [*SANDBOX, "exec", str(one), "--", "srun", "--gres=shard:1", "sh", "-c", script]
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as client:
        runaway = Process.find(int(client.stdout.readline()))
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
            (one / "run" / "slurmctld.pid").write_text(f"{bystander.pid}\n")
            sandbox("down", one)
            assert bystander.poll() is None
        assert client.poll() is not None
    assert not runaway.alive()
    assert not processes_naming(f"{one}/", sockets_of(one))
    assert not sockets_of(one).exists()
    sandbox("exec", two, "--", "srun", "--gres=shard:1", "true")

    sandbox("down", one)
    assert "not running" in sandbox("exec", one, "--", "true", status=1).stderr
    assert "stopped sandbox" in sandbox("up", one, status=1).stderr


def test_down_works_from_inside(top):
    sandbox("up", top / "a", *SMALL)
    done = sandbox("exec", top / "a", "--", "sh", "-c", f"slurm-fraction sandbox down {top}/a && echo spared")
    assert done.stdout == "spared\n"
    assert not processes_naming(top / "a", sockets_of(top / "a"))


def test_down_needs_no_supervisor(top):
    sandbox("up", top / "a", *SMALL)
    sandbox("exec", top / "a", "--", "sbatch", "--wrap", "echo started; sleep 600", cwd=top / "a" / "work")
    wait_for(lambda: any(file.read_text() for file in top.glob("a/work/*.out")), "the job to start")
    os.kill(int((top / "a/run/supervisor.pid").read_text()), signal.SIGKILL)
    sandbox("down", top / "a")
    assert not processes_naming(top / "a", sockets_of(top / "a"))


def test_a_deleted_sandbox_ends_by_itself(top):
    sandbox("up", top / "a", *SMALL)
    sockets = sockets_of(top / "a")
    shutil.rmtree(top / "a", ignore_errors=True)
    wait_for(lambda: not processes_naming(top / "a", sockets), "the sandbox's processes to end")
    assert not sockets.exists()


def test_a_failed_start_shows_the_log_and_leaves_nothing(make_cluster):
    made = []
    with pytest.raises(FractionError, match=r"(?s)slurmctld ended.*NoSuchSetting"):
        make_cluster(site="bare", slurm_conf="NoSuchSetting=1", edit=made.append)
    assert not processes_naming(made[0].root, made[0].sockets)
    assert not made[0].sockets.exists()


def test_an_interrupted_start_leaves_nothing(top):
    with subprocess.Popen([*SANDBOX, "up", str(top / "a"), *SMALL]) as up:
        wait_for((top / "a/run/supervisor.pid").exists, "the supervisor")
        up.terminate()
    assert up.returncode == 1
    assert not processes_naming(top / "a", sockets_of(top / "a"))


@needs_root
def test_a_directory_closed_to_other_users_is_named(top):
    (top / "closed").mkdir(0o700)
    assert f"cannot enter {top}/closed" in sandbox("up", top / "closed/a", *SMALL).stderr
    done = sandbox("exec", top / "closed/a", "--user", ordinary_users()[0], "--", "true", status=1)
    assert f"cannot enter {top}/closed" in done.stderr
