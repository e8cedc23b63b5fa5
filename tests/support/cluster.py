"""Driving a sandbox from a test.

Fixtures (see conftest.py):

    watched_cluster      shared; 2 nodes of 2 80G GPUs, --driver 580, `spread: false`
    hard_cluster         shared; the same with --driver 615 --sm-gpus 1 (GPU 1 of each node runs mode:sm)
    make_cluster         a factory with the arguments of `start_cluster`; its clusters end with the test
    make_module_cluster  the same, for a module's own fixture
    public_tmp           like tmp_path, but every user can enter and write it

After each test, a cluster that it used gets its daemons back, loses its jobs and has its nodes resumed.
Every command and its output is printed, so pytest shows them on a failure, with the daemons' logs.

    def test_limit(watched_cluster):
        c = watched_cluster
        job = c.sbatch("--gres=gpu_mem:20G", script="slurm-fraction probe hold 30G", user=c.bob)
        assert c.wait_ended(job) == "FAILED"
        assert c.record(job)["req_mib"] == "20480"

Commands run as `c.alice` in `c.work` unless told otherwise; `user=c.admin` is Slurm's administrator.
Those users may be unable to read the checkout or tmp_path: give them files with `c.write`.
`c.bob` skips the test where there is no second user, and so does `c.require_release(24, 11)` on an
older Slurm. The marker `slow` keeps a test out of `make test`; `make test-matrix` runs it.
"""

from __future__ import annotations

import contextlib
import os
import pwd
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import yaml

from slurm_fraction.core.waiting import wait_until
from slurm_fraction.sandbox import enter, host, lifecycle, services, supervisor
from slurm_fraction.sandbox.layout import Options
from slurm_fraction.simulator import SimulatedDriver
from support.users import ordinary_users

#: Deadlines are for a machine under heavy load. A passing test never waits for one.
PATIENCE = 120 * float(os.environ.get("SLURM_FRACTION_TEST_SLOWDOWN", "1"))
ENDED = ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY")
ENDED += ("PREEMPTED", "TIMEOUT")

#: For tests that need their jobs to be neighbours on one GPU.
PACKED = {"spread": False}

#: The clusters that are up.
LIVE: list[Cluster] = []


def wait_for(condition, what="the condition", timeout=PATIENCE):
    """Call `condition` until it returns something true, and return that.

    A condition that takes long, such as one that starts Python, is tried less often. Polling then leaves
    most of the CPU to what it waits for.
    """
    deadline, pause = time.monotonic() + timeout, 0.03
    while True:
        began = time.monotonic()
        if result := condition():
            return result
        now = time.monotonic()
        if now > deadline:
            raise AssertionError(f"waited {timeout:g} s for {what}; the last answer was {result!r}")
        time.sleep(max(pause, min(5 * (now - began), PATIENCE / 120)))
        pause = min(pause * 1.5, PATIENCE / 480)


def public_directory() -> Path:
    path = Path(tempfile.mkdtemp(prefix="sf-test-", dir="/tmp"))
    path.chmod(0o755)
    return path


@contextlib.contextmanager
def start_cluster(*, slurm_conf="", gres_conf="", files=None, fraction=None, edit=None, **options):
    """Run a sandbox for the length of a `with` block. Benchmarks can use this too.

    options     fields of `sandbox.layout.Options`: nodes, gpus, gpu_memory_mib, driver, sm_gpus, placement,
                backend, and site ("fraction"; "bare"; or "stock": no shards, `configure` not yet run)
    slurm_conf  lines that replace the stock lines with the same keys, or else are added
    gres_conf   lines to add
    files       {name: text} to write beside slurm.conf; text that starts with #! becomes executable
    fraction    values to merge into fraction.yaml
    edit        a function of the `Sandbox`, called last

    All this happens before `configure`. In any text, @ETC@ and @DIR@ stand for those directories.
    """

    def customise(sandbox):
        def fill(text):
            return text.replace("@ETC@", str(sandbox.etc)).replace("@DIR@", str(sandbox.root))

        sandbox.slurm_conf.write_text(_override(sandbox.slurm_conf.read_text(), fill(slurm_conf)))
        with (sandbox.etc / "gres.conf").open("a") as file:
            file.writelines(f"{line}\n" for line in fill(gres_conf).splitlines())
        for name, text in (files or {}).items():
            _write(sandbox.etc / name, fill(text))
        if fraction:
            merged = _merge(yaml.safe_load(sandbox.fraction_yaml.read_text()), fraction)
            sandbox.fraction_yaml.write_text(fill(yaml.safe_dump(merged)))
        if edit:
            edit(sandbox)

    ordinary_users()
    with contextlib.ExitStack() as stack:
        directory = public_directory()
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        sandbox = lifecycle.up(directory, Options(**options), edit=customise, owner=os.getpid())
        stack.callback(lifecycle.down, sandbox)
        cluster = Cluster(sandbox)
        LIVE.append(cluster)
        stack.callback(LIVE.remove, cluster)
        yield cluster


def _override(stock, extra):
    def key(line):
        return line.partition("=")[0].strip().lower()

    replaced = {key(line) for line in extra.splitlines() if "=" in line} - {"nodename", "partitionname"}
    kept = [line for line in stock.splitlines() if key(line) not in replaced]
    return "\n".join([*kept, *(line.strip() for line in extra.splitlines()), ""])


def _merge(base, extra):
    if not (isinstance(base, dict) and isinstance(extra, dict)):
        return extra
    return {**base, **{key: _merge(base.get(key), value) for key, value in extra.items()}}


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755 if text.startswith("#!") else 0o644)
    return path


class Cluster:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.dir, self.etc, self.work = sandbox.root, sandbox.etc, sandbox.work
        self.nodes = sandbox.options.node_names
        self.release = host.slurm_release()
        self.admin = pwd.getpwuid(os.geteuid()).pw_name
        self.alice = ordinary_users()[0]
        self.used = False
        self._daemons = list(supervisor.running(sandbox))
        self._clients = []
        self._last_printed = None

    @property
    def bob(self):
        if len(ordinary_users()) < 2:
            pytest.skip("needs two users, and so root")
        return ordinary_users()[1]

    @property
    def driver(self):
        return SimulatedDriver(self.sandbox.driver_dir)

    def require_release(self, *release):
        if self.release < release:
            pytest.skip("needs Slurm {}.{:02} or later".format(*release))

    def require_login(self):
        """`sbatch --export=NONE` builds the job's environment with `su -`."""
        if os.geteuid() or not pwd.getpwnam(self.alice).pw_shell.endswith("sh"):
            pytest.skip("needs root, and a user with a login shell")

    # Commands

    def popen(self, *argv, user=None, env=None, cwd=None, **streams):
        """Start a command, by default with text pipes. It is killed when the test ends."""
        self.used = True
        account = pwd.getpwnam(user or self.alice)
        outer = {"PATH": services.environment(self.sandbox)["PATH"], "LANG": "C.UTF-8"}
        variables = {**enter.environment(self.sandbox, outer, account), **(env or {})}
        identity = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
        child = subprocess.Popen(
            [str(word) for word in argv],
            env=variables,
            cwd=cwd or self.work,
            text=True,
            errors="replace",
            start_new_session=True,
            **(identity if account.pw_uid != os.geteuid() else {}),
            **{"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams},
        )
        self._clients.append(child)
        return child

    def run(self, *argv, user=None, check=True, input="", timeout=PATIENCE, env=None, cwd=None):
        """Return the `CompletedProcess`. With `check`, a non-zero exit fails the test."""
        # Files, because a process that the command leaves behind would hold a pipe open.
        with tempfile.TemporaryFile("a+") as out, tempfile.TemporaryFile("a+") as err:
            child = self.popen(*argv, user=user, env=env, cwd=cwd, stdout=out, stderr=err)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.communicate(input, timeout)
            stdout, stderr = (os.pread(f.fileno(), 1 << 28, 0).decode(errors="replace") for f in (out, err))
        status = "timed out" if child.returncode is None else f"exit {child.returncode}"
        story = f"{user or self.alice}$ {shlex.join(child.args)}  [{status}]\n{stdout}{stderr}".rstrip()
        story = "\n".join(line.rstrip() for line in story.splitlines())
        if story != self._last_printed:
            print(time.strftime("%H:%M:%S"), story)
            self._last_printed = story
        assert child.returncode is not None, story
        self._clients.remove(child)
        assert child.returncode == 0 or not check, story
        return subprocess.CompletedProcess(child.args, child.returncode, stdout, stderr)

    def out(self, *argv, **how):
        """Return a command's standard output, stripped."""
        return self.run(*argv, **how).stdout.strip()

    def write(self, name, text):
        """Make a file in `work` that every user can read, or run if it starts with #!."""
        return _write(self.work / name, text)

    wait_for = staticmethod(wait_for)

    # Jobs. An id is a str or an int, and may be `N_task` or `N+offset`.

    def sbatch(self, *options, script="sleep 600", **how):
        """Submit a shell script, and return the job's id as a str."""
        text = script if script.startswith("#!") else f"#!/bin/bash\n{script}\n"
        return self.out("sbatch", "--parsable", *options, input=text, **how).partition(";")[0]

    def squeue(self, job, field):
        """Return one `squeue --Format` field, with a line for each task or component."""
        argv = ["squeue", "--noheader", "--array", "--states=all", f"--jobs={job}", f"--Format={field}:4000"]
        return "\n".join(line.strip() for line in self.out(*argv, user=self.admin).splitlines())

    def state(self, job):
        return self.squeue(job, "State")

    def wait_state(self, job, *states, timeout=PATIENCE):
        """Wait until every task of the job is in one of `states`. Fail at once if it ends otherwise."""

        def reached():
            now = self.state(job)
            wrong = set(now.split()) - set(states)
            assert not wrong.intersection(ENDED), f"job {job} is {now}, and will never be {states}"
            return not wrong and now

        return wait_for(reached, f"job {job} to be {' or '.join(states)}", timeout)

    def wait_ended(self, job, timeout=PATIENCE):
        """Wait until the job has ended and its epilogs have run, and return its state."""
        return self.wait_state(job, *ENDED, timeout=timeout)

    def output(self, job):
        """What the job has written so far to its default output file."""
        path = self.work / f"slurm-{job}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def wait_output(self, job, text, timeout=PATIENCE):
        """Wait until the job has printed `text`, and return all that it printed."""
        deadline = time.monotonic() + timeout
        # Reading the file costs far less than asking Slurm whether the job still runs.
        while not wait_until(lambda: text in self.output(job), 2):
            if self.state(job) in ENDED:
                assert text in self.output(job), f"job {job} ended without {text!r}:\n{self.output(job)}"
            assert time.monotonic() < deadline, f"waited {timeout:g} s for job {job} to print {text!r}"
        return self.output(job)

    def hurry(self, job, user=None, check=True):
        """Spare a requeued job its two minutes. slurmd rejects a run in the requeue's own second."""
        self.run(
            "scontrol", "update", f"JobId={job}", "StartTime=now+2", user=user or self.admin, check=check
        )

    def sacct(self, job, field):
        return self.out("sacct", "-nXP", f"--jobs={job}", f"--format={field}", user=self.admin)

    def _start_is_accounted(self, job):
        """slurmdbd can hear of a short job's end first. Until its start, no query by time finds it."""
        return self.sacct(job, "JobName") != "allocation"

    def wait_accounted(self, job):
        """Wait until slurmdbd has the whole row of a job that completes."""
        wait_for(
            lambda: self.sacct(job, "State") == "COMPLETED" and self._start_is_accounted(job),
            f"job {job} in slurmdbd",
        )

    def record(self, job, field="AdminComment", timeout=PATIENCE):
        """Wait for the job's final record, the one with `end`, and return its keys and values as text."""

        def final():
            words = [word for word in self.sacct(job, field).split() if word.startswith("sf1:")]
            pairs = dict(item.split("=", 1) for word in words[:1] for item in word[4:].split(";"))
            return "end" in pairs and self._start_is_accounted(job) and pairs

        return wait_for(final, f"the record of job {job}", timeout)

    def cancel(self, *jobs):
        """Cancel these jobs, or all, and wait until they are gone."""

        def gone():
            only = [f"--jobs={','.join(map(str, jobs))}"] if jobs else []
            left = self.out("squeue", "--noheader", "--all", "--format=%F", *only, user=self.admin).split()
            if left:
                self.run("scancel", *(jobs or sorted(set(left))), user=self.admin, check=False)
            return not left

        wait_for(gone, "cancelled jobs to end")

    def node_state(self, node):
        """Such as `idle`, `mixed` or `drained`."""
        # Asked about one node, slurmctld gives the allocation as it was at the last question about all.
        listing = self.out("sinfo", "--noheader", "--Node", "--format=%N %T", user=self.admin)
        return dict(line.split() for line in listing.splitlines())[node]

    # Daemons: munged, mariadb, slurmdbd, slurmctld, slurmd-NODE, agent-NODE, planner.

    def pid(self, name):
        """None while the daemon is down."""
        return supervisor.running(self.sandbox).get(name)

    def start(self, *names):
        """Start those that are down, and wait until all answer."""
        self.used = True
        services.start(self.sandbox, *names)

    def stop(self, name, number=signal.SIGTERM):
        """End a daemon, and hold it down until `start`."""
        self.used = True
        supervisor.stop(self.sandbox, name, number)

    def retire(self, name):
        """Stop a daemon, and leave it down in later tests too."""
        self.stop(name)
        self._daemons.remove(name)

    def kill(self, name):
        """Send SIGKILL and wait for the death. An agent or the planner comes back a second later."""
        pid = self._signal(name, signal.SIGKILL)
        wait_for(lambda: self.pid(name) != pid, f"{name} to die")

    def restart(self, *names):
        for name in names:
            self.stop(name)
        self.start(*names)

    def freeze(self, name):
        self._signal(name, signal.SIGSTOP)

    def thaw(self, name):
        self._signal(name, signal.SIGCONT)

    def _signal(self, name, number):
        self.used = True
        pid = self.pid(name)
        assert pid, f"{name} is not running"
        os.kill(pid, number)
        return pid

    def log(self, name):
        return self.sandbox.log(name).read_text(errors="replace")

    def reset(self):
        """Undo what a test may have left: clients, stopped daemons, jobs and drained nodes."""
        for child in self._clients:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
            with contextlib.suppress(OSError), child:
                pass
        self._clients.clear()
        for name in supervisor.running(self.sandbox):
            with contextlib.suppress(AssertionError, ProcessLookupError):
                self.thaw(name)
        for name in self._daemons:
            self.start(name)
        self.cancel()
        if set(self.out("sinfo", "--all", "--noheader", "--format=%t", user=self.admin).split()) != {"idle"}:
            self._resume_nodes()
        self.used = False

    def _resume_nodes(self):
        unwell = self.out("sinfo", "--noheader", "--states=drain,down", "--format=%N", user=self.admin)
        for nodes in unwell.split():
            self.run("scontrol", "update", f"NodeName={nodes}", "State=RESUME", user=self.admin, check=False)
        services.wait_for_nodes(self.sandbox)
