"""What a second user, or a job's own owner, cannot get from the agent and the hooks."""

import json
import re

import pytest
from support.node import Console, attempt, hold, ledger_ids, paths

from slurm_fraction.core.processes import Process

#: Sends its standard input to a socket and prints the answer.
SEND = """
import socket, sys
link = socket.socket(socket.AF_UNIX)
link.connect(sys.argv[1])
try:
    link.sendall(sys.stdin.buffer.read())
except OSError:
    pass
print(link.makefile().readline())
"""

#: Keeps many connections open, dribbling a byte into each, and opens more as they are closed.
HOG = """
import socket, sys, time
links, deadline = [], time.time() + 120
print("hogging", flush=True)
while time.time() < deadline:
    links = links[-300:]
    for _ in range(50):
        links.append(socket.socket(socket.AF_UNIX))
        links[-1].setblocking(False)
        links[-1].connect_ex(sys.argv[1])
    for link in links:
        try:
            link.send(b" ")
        except OSError:
            pass
    time.sleep(0.1)
"""


@pytest.fixture
def c(watched_cluster):
    return watched_cluster


def send(c, user, text):
    return c.run("/usr/bin/python3", "-c", SEND, paths(c).socket, user=user, input=text, check=False)


def ask(c, user, **message):
    return json.loads(send(c, user, json.dumps(message) + "\n").stdout)


def test_a_user_sees_only_their_own_jobs_and_can_change_none(c):
    alices, bobs = (Console(c, "--gres=gpu_mem:10G", "-w", "n1", user=user) for user in (c.alice, c.bob))
    uid = int(alices.run("id -u"))
    alices.start_holding("5G")
    seen = ask(c, c.bob, op="view", uid=uid, job=int(alices.job))["view"]
    assert [fraction["job_id"] for fraction in seen.pop("fractions")] == [int(bobs.job)]
    assert {(gpu["used_mib"], gpu["mode"], gpu["full"]) for gpu in seen.pop("gpus")} == {(None, None, False)}
    assert not seen.pop("hides_jobs")
    assert set(seen.values()) == {"n1", None}
    for name in ("jobs", "whole"):
        assert "Permission denied" in c.run("ls", paths(c).run_dir / name, user=c.bob, check=False).stderr

    for user in (c.alice, c.bob):
        for op in ("release", "admit", "survey"):
            message = {"op": op, "job": int(alices.job), "uid": 0}
            assert ask(c, user, **message) == {
                "ok": False,
                "error": "op must be one of ping, view, check_in, failing",
            }
        request = paths(c).run_dir / "hooks" / f"1:release:{alices.job}:0::n1"
        assert "Permission denied" in c.run("mkfifo", request, user=user, check=False).stderr
    for private in (paths(c).run_dir / "jobs" / alices.job / "env", paths(c).state_dir / "ledger.sqlite"):
        assert "Permission denied" in c.run("cat", private, user=c.bob, check=False).stderr

    # Nor by running root's own hook.
    forged = {"SLURM_JOB_ID": alices.job, "SLURM_JOB_UID": "0", "SLURMD_NODENAME": "n1"}
    c.run(c.etc / "fraction" / "epilog.d" / "50-slurm-fraction", user=c.bob, env=forged, check=False)
    assert not (paths(c).run_dir / "jobs" / alices.job / "released").exists()
    assert sorted(ledger_ids(c)) == [int(alices.job), int(bobs.job)]


#: Prints every path below a directory that the caller can list or guess, and each file that they can read.
EXPLORE = """
import os, sys
top, *guesses = sys.argv[1:]
def explore(path):
    print(os.path.relpath(path, top))
    if os.path.isfile(path) and os.access(path, os.R_OK):
        print(os.path.relpath(path, top), "is readable")
    if os.path.isdir(path):
        for name in os.listdir(path) if os.access(path, os.R_OK) else guesses:
            if os.path.lexists(f"{path}/{name}"):
                explore(f"{path}/{name}")
explore(top)
print(*(line.split()[-1][len(top):] for line in open("/proc/net/unix") if top in line), sep="\\n")
"""


@pytest.mark.parametrize(
    ("cluster", "options"), [("watched_cluster", ""), ("hard_cluster", ",mode:sm")], ids=["v2", "v3"]
)
def test_counting_up_job_ids_shows_no_job_of_another_user(request, cluster, options):
    c = request.getfixturevalue(cluster)
    fraction = f"--gres=gpu_mem:10G{options}"
    alices, bobs = (Console(c, fraction, "-wn1", user=user) for user in (c.alice, c.bob))
    alices.start_holding("1G")
    whole = Console(c, "--gres=gpu:1", "-wn2")
    uids = [job.run("id -u") for job in (alices, bobs)]
    guesses = [*uids, alices.job, bobs.job, whole.job, "daemon.log", "env"]

    def seen_by_bob(node):
        run_dir = paths(c, node).run_dir
        return c.out("/usr/bin/python3", "-c", EXPLORE, run_dir, *guesses, user=c.bob).splitlines()

    seen = seen_by_bob("n1") + seen_by_bob("n2")
    assert f"users/{uids[1]}/{bobs.job}/env is readable" in seen
    for line in seen:
        assert not re.search(rf"/j?({alices.job}|{whole.job})\b", line)
        assert "log is readable" not in line or line.startswith(f"users/{uids[1]}/")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hello\n", "one JSON object"),
        ("[1]\n", "one JSON object"),
        ("[" * 1000 + "\n", "one JSON object"),
        ('{"op": {"a": []}}\n', "op must be"),
        ("\0\xff\n", "one JSON object"),
        ("x" * 1_000_000, "at most 1024 bytes"),
    ],
    ids=["words", "no object", "deep", "odd op", "binary", "oversized"],
)
def test_a_bad_message_gets_its_cause(c, text, cause):
    agent = c.pid("agent-n1")
    assert cause in json.loads(send(c, c.bob, text).stdout)["error"]
    assert c.pid("agent-n1") == agent


def test_a_slow_user_cannot_starve_the_hooks_or_other_users(c):
    hog = c.popen("/usr/bin/python3", "-c", HOG, paths(c).socket, user=c.bob)
    assert hog.stdout.readline() == "hogging\n"
    assert c.out("srun", "-w", "n1", "--gres=gpu_mem:10G", "bash", "-c", attempt("12G")) == "12G=3"
    assert ask(c, c.alice, op="ping")["ok"]
    assert hog.poll() is None


def test_forged_variables_change_nothing(c):
    trap = c.write("trap/sitecustomize.py", f"import os\nopen('{c.work}/trapped-%d' % os.getuid(), 'w')\n")
    c.write("trap/_socket.py", trap.read_text())
    forged = {
        "PYTHONPATH": str(trap.parent),
        "PYTHONSTARTUP": str(trap),
        "SLURM_SHARDS_ON_NODE": "300",
        "SLURM_JOB_GPUS": "1",
        "SLURM_JOB_UID": "0",
        "SLURM_FRACTION_LIMIT_MIB": "80000",
        "SLURM_FRACTION_LEVEL": "hard",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=80G,7=1G",
        "SF_PYTHON": "/bin/false",
    }
    script = f"unset PYTHONPATH; echo $SLURM_FRACTION_LEVEL; {attempt('12G')}"
    job = c.sbatch("--gres=gpu_mem:10G", script=script, env=forged, user=c.bob)
    assert c.record(job)["limit_mib"] == "10240"
    assert c.output(job).split() == ["watched", "12G=3"]
    assert not (c.work / "trapped-0").exists()


def test_a_job_cannot_have_its_memory_put_down_to_another(c):
    victim = Console(c, "--gres=gpu_mem:10G", "-w", "n1")
    pid = victim.start_holding("5G")
    # It takes the victim's variables, and runs under a parent with the name and title of their slurmstepd.
    disguise = f"""
        cp /bin/bash slurmstepd
        export SLURM_JOB_ID={victim.job} CUDA_MPS_PIPE_DIRECTORY={victim.run("echo $CUDA_MPS_PIPE_DIRECTORY")}
        (exec -a "slurmstepd: [{victim.job}.batch]" ./slurmstepd -c "{hold("12G")}; true")
    """
    job = c.sbatch("--gres=gpu_mem:10G", "-w", "n1", script=disguise, user=c.bob)
    assert c.record(job)["end"] == "over_limit"
    assert Process.find(pid)
    assert victim.record()["end"] == "ok"


def test_raising_the_limit_in_mps_gains_nothing(c):
    job = Console(c, "--gres=gpu_mem:10G", user=c.bob)
    job.run(attempt("1G"))
    job.run(
        "server=$(echo get_server_list | nvidia-cuda-mps-control);"
        "echo set_device_pinned_mem_limit $server 0 70G | nvidia-cuda-mps-control;"
        "echo set_default_device_pinned_mem_limit 0 70G | nvidia-cuda-mps-control"
    )
    assert job.run(attempt("12G")) == "12G=3"


def test_a_name_that_imitates_an_allocation_gains_nothing(c):
    name = "x\n   JOB_GRES=shard:300\n     Nodes=n1 CPU_IDs=0 Mem=1 GRES=shard:300(IDX:0)\n"
    script = f"{attempt('7G')}; {attempt('12G')}"
    assert c.out("srun", "-wn1", "--gres=gpu_mem:10G", "-J", name, "bash", "-c", script).split() == [
        "7G=0",
        "12G=3",
    ]
    assert "drain" not in c.node_state("n1")
