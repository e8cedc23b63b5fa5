"""What the tests of the node's side share: a CUDA client, and looks at what the agent keeps."""

import json
import os
import re
import signal
import sqlite3
from contextlib import closing, contextmanager

import yaml

from slurm_fraction.core import agent_client, config_file
from slurm_fraction.core.proc_files import read_proc
from slurm_fraction.core.processes import Process

PROBE = "slurm-fraction probe"

# `pause` waits on a pipe that stays empty, since starting `sleep` twenty times a second is costly.
_CONSOLE = """
exec {empty}<> <(:)
pause() { read -r -t 0.03 -u "$empty" || :; }
echo ready
for ((n = 1; ; n++)); do
    until [ -e "do-$SLURM_JOB_ID-$n" ]; do pause; done
    . "./do-$SLURM_JOB_ID-$n"
done
"""


def hold(size, seconds=600, *more):
    return " ".join([PROBE, "hold", size, "--seconds", str(seconds), *more])


def attempt(size, prefix=""):
    """Shell that tries to hold `size` for a moment, and prints `SIZE=STATUS`."""
    return (
        f"{prefix} $(command -v slurm-fraction) probe hold {size} --seconds 0 >/dev/null 2>&1; echo {size}=$?"
    )


def start_holder(c, gres, size, *options, **how):
    """Start a job that keeps `size` on its GPU, and return its id once it does."""
    job = c.sbatch(f"--gres={gres}", *options, script=f"{hold(size)}; echo status=$?", **how)
    c.wait_output(job, "holding")
    return job


class Console:
    """A batch job that runs one shell command after another, as the test asks."""

    def __init__(self, c, *options, **how):
        self._c = c
        self._count = 0
        self.job = c.sbatch(*options, script=_CONSOLE, **how)
        c.wait_output(self.job, "ready")

    def _send(self, text):
        self._count += 1
        self._c.write(f"writing-{self.job}", text).rename(self._c.work / f"do-{self.job}-{self._count}")

    def run(self, command):
        """Return what the job printed meanwhile."""
        before, mark = len(self._c.output(self.job)), f"[done {self._count}]"
        self._send(f"{command}\necho '{mark}'\n")
        return self._c.wait_output(self.job, mark)[before:].replace(mark, "").strip()

    def start_offending(self, size):
        """Start a client that may be stopped before it can say anything, and return its pid at once."""
        return int(re.search(r"pid=(\d+)", self.run(f"{hold(size)} >/dev/null 2>&1 & echo pid=$!"))[1])

    def start_holding(self, size, prefix="", *more):
        """Start a client in the background, and return its pid once it holds the memory."""
        out = f"holder-{self.job}-{self._count}"
        client = f"{prefix} $(command -v slurm-fraction) probe hold {size} --seconds 600 {' '.join(more)}"
        pid = self.run(f"{client} >{out} 2>&1 & echo $!; until [ -s {out} ]; do pause; done")
        said = (self._c.work / out).read_text()
        assert "holding" in said, said
        return int(pid.split()[0])

    def devices(self, prefix=""):
        return json.loads(self.run(f"{prefix} $(command -v slurm-fraction) probe info --json"))["devices"]

    def finish(self):
        self._send("exit 0\n")
        self._c.wait_ended(self.job)

    def record(self):
        """End the job, and return its record."""
        self.finish()
        return self._c.record(self.job)


def paths(c, node="n1"):
    return config_file.load(c.etc / "fraction" / "fraction.yaml").paths.on_node(node)


@contextmanager
def skipping(c, hook_name):
    """Have Slurm's call of our `prolog` or `epilog` do nothing."""
    script = c.etc / "fraction" / f"{hook_name}.d" / "50-slurm-fraction"
    text = script.read_text()
    script.write_text("#!/bin/sh\n")
    try:
        yield
    finally:
        script.write_text(text)


def view(c, node="n1"):
    return agent_client.ask(paths(c, node).socket, "view", 30)["view"]


def resident_mb(pid):
    return int(read_proc(pid, "status").partition("VmRSS:")[2].split()[0]) * 1024 / 1e6


def ledger_ids(c, node="n1"):
    with closing(sqlite3.connect(paths(c, node).state_dir / "ledger.sqlite")) as ledger:
        return [job for (job,) in ledger.execute("SELECT id FROM jobs")]


def mps_processes(c, node="n1"):
    """The MPS daemons and servers that the node's agent has started."""
    mark = f"CUDA_MPS_LOG_DIRECTORY={paths(c, node).run_dir}/"
    return [process for process in Process.all() if mark in read_proc(process.pid, "environ")]


def only_daemon(c):
    """The one MPS process of n1, once the agent's trial clients and MPS commands have ended."""
    return c.wait_for(lambda: len(found := mps_processes(c)) == 1 and found[0], "a single MPS process")


def only_daemon_state(c):
    """The same for the simulated driver's account of the daemon, which may have servers."""

    def single():
        daemons = c.driver.state()["nodes"]["n1"]["daemons"]
        return len(daemons) == 1 and daemons[0]

    return c.wait_for(single, "a single MPS daemon")


def gpus(c):
    """The simulated driver's own account of every GPU."""
    return [gpu for node in c.driver.state()["nodes"].values() for gpu in node["gpus"]]


def gpu_of(c, pid):
    """The GPU that a process is on, and the driver's entry for the process."""
    return next((gpu, process) for gpu in gpus(c) for process in gpu["processes"] if process["pid"] == pid)


def leftovers(c):
    """Whatever the agents still have, once no job runs."""
    left = []
    for gpu in gpus(c):
        left += [
            f"{gpu['uuid']}: limit on {group}" for group, limit in gpu["limits"].items() if limit["hard_mib"]
        ]
        left += [f"{gpu['uuid']}: {key} is {gpu[key]}" for key in ("leaked_mib", "used_mib") if gpu[key]]
    for node in c.nodes:
        where = paths(c, node)
        left += [f"{node}: ledger entry {job}" for job in ledger_ids(c, node)]
        left += [str(path) for path in where.state_dir.glob("observed/*")]
        left += [f"{node}: process {p.pid} {p.name}" for p in mps_processes(c, node)]
        kept = {"jobs", "whole", "agent.sock", "hooks", "agent.lock"}
        kept.update(("users", "hidden", "private", "announced"))
        kept.update(path.name for path in where.run_dir.glob("gpu*.lock"))
        left += [f"{node}: {name}" for name in {*os.listdir(where.run_dir)} - kept]
        left += [
            f"{node}: {path}"
            for name in ("jobs", "whole", "hooks", "users", "hidden")
            for path in where.run_dir.glob(f"{name}/*")
        ]
        for pattern in ("job_*", "slurm-fraction*"):
            left += [str(path) for path in where.cgroup_root.glob(f"*.slice/*slurmstepd.scope/{pattern}")]
    return left


def wait_until_clean(c):
    try:
        c.wait_for(lambda: not leftovers(c))
    except AssertionError:
        raise AssertionError(f"left behind: {leftovers(c)}") from None


def edit_settings(c, **settings):
    """Change the fraction.yaml that the agents read."""
    path, draft = c.sandbox.installed_yaml, c.dir / "draft.yaml"
    draft.write_text(yaml.safe_dump({**yaml.safe_load(path.read_text()), **settings}))
    draft.chmod(0o644)
    draft.replace(path)


def reload_agent(c, outcome, node="n1"):
    """Send SIGHUP, and wait until the agent has logged `outcome` once more."""
    before = c.log(f"agent-{node}").count(outcome)
    os.kill(c.pid(f"agent-{node}"), signal.SIGHUP)
    c.wait_for(lambda: c.log(f"agent-{node}").count(outcome) > before, outcome)
