"""One node: the real agent, its real fallback prolog, and stand-ins for slurmd and the hooks."""

import contextlib
import logging
import os
import threading
from dataclasses import replace
from types import SimpleNamespace

from slurm_fraction.core.config import Config, Paths
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.processes import Process
from slurm_fraction.node.agent import leftovers, whole_jobs
from slurm_fraction.node.assembly import Agent, Host
from slurm_fraction.node.fallback import Fallback
from slurm_fraction.node.limit import caps
from slurm_fraction.node.mps import supervisor
from slurm_fraction.node.publish.exclusions import Exclusions
from slurm_fraction.node.runtime.settings import Settings
from slurm_fraction.node.state import observed_runs
from slurm_fraction.node.state.jobdir import ENV, REFUSED, RELEASED, UNDECIDED, JobDir, JobDirs
from slurm_fraction.nvidia import trial
from slurm_fraction.nvidia.mps_features import MpsFeatures
from slurm_fraction.slurm.jobs import growth_limits, requeued, standing
from slurm_fraction.slurm.nodes import unfit_gpus
from support.one_process.gpus import Driver, Kernel, Mps
from support.one_process.slurmctld import NODE, Slurmctld
from support.one_process.threads import Program, ProgramThreads, Scheduler

UID = os.getuid()
REFUSAL = "[CUDA][E] Returning 2 (CUDA_ERROR_OUT_OF_MEMORY) from cuMemAlloc_v2\n"
NO_ANSWER = object()


class Node(logging.Handler):
    """It keeps the agent's log too."""

    def __init__(self, patch, directory, chance, has_caps):
        super().__init__()
        self.clock, self.lines, self.bugs = Scheduler(chance), [], []
        for name in ("run/jobs", "run/whole", "state", "cgroup"):
            (directory / name).mkdir(parents=True)
        paths = Paths(str(directory / "run"), str(directory / "state"), str(directory / "cgroup"))
        self.config = Config(paths=paths, observe_whole_gpus=True, lend_idle_memory=False, sample_interval=2)
        self.paths, self.has_caps = paths.on_node(NODE), has_caps
        self.directories = JobDirs(self.paths.run_dir)
        self.kernel = Kernel(self.clock, self.paths.cgroup_root)
        self.driver, self.mps, self.slurm = (
            Driver(self.kernel, has_caps),
            Mps(self.kernel),
            Slurmctld(self.clock),
        )
        self.slurmd, self.program, self.agent = Program(), Program(is_dead=True), None
        self._stop, self._removed_at = threading.Event(), {}
        self._replace_the_outside(patch)

    def emit(self, record):
        self.lines.append(f"{self.clock.monotonic():8.2f} {self.format(record)}")
        if record.exc_info:
            self.bugs.append(self.lines[-1])

    def _replace_the_outside(self, patch):
        write, remove = JobDir.write, JobDir.remove

        def write_in_time(directory, name, lines=()):
            self.clock.sleep(0)
            write(directory, name, lines)
            os.utime(directory.path / name, (self.clock.now(),) * 2)

        def status_in_time(handle):
            """The kernel's times of a claim, by this clock."""
            status, now = os.fstat(handle), self.clock.now()
            removed_at = self._removed_at.get(status.st_ino, now)
            return SimpleNamespace(st_nlink=status.st_nlink, st_mtime=now, st_ctime=removed_at)

        files = SimpleNamespace(fstat=status_in_time, close=os.close)
        for owner, name, stand_in in [
            (observed_runs, "os", files),
            (whole_jobs, "os", files),
            (Process, "find", self.kernel.find),
            (leftovers, "jobs_with_steps", self.kernel.jobs_with_steps),
            (supervisor, "V2Backend", lambda *_: self.mps),
            (supervisor, "probe_mps", lambda *_: MpsFeatures(multiuser=True)),
            (trial, "under_mps", self.driver.run_trial_client),
            (caps, "caps_device_memory", lambda client: False),
            (standing, "find", self.slurm.standing),
            (requeued, "find", self.slurm.requeued),
            (requeued, "update", self.slurm.update),
            (growth_limits, "most_growth", lambda *_: 100),
            (unfit_gpus, "publish", lambda *_, **__: 0),
            (Exclusions, "_exclude_this_node", lambda *_: None),
            (Fallback, "_ask_agent", lambda _, job: self._admit(job.id)),
            (JobDir, "write", write_in_time),
            (JobDir, "remove", lambda directory: self.clock.sleep(0) or remove(directory)),
        ]:
            patch.setattr(owner, name, stand_in)

    # The agent's process

    def start_agent(self):
        def serve():
            threads = ProgramThreads(self.clock, self.program)
            host = Host(self.slurm, self.kernel, self.driver, self.driver, self.kernel, "boot", threads)
            self.agent = agent = Agent(Settings(self.config, NODE), host)
            agent.run(self._stop)

        self.program, self._stop = Program(), threading.Event()
        self.clock.spawn(self.program, serve)

    def kill_agent(self):
        self.clock.kill(self.program)
        if self.agent:
            self.agent.ledger._db.close()
        self.agent = None

    def ask_agent_to_stop(self):
        self._stop.set()

    def reload(self, **changes):
        """Return whether the agent has taken the change up while it runs."""
        self.config = replace(self.config, **changes)
        return bool(self.agent and self.agent.settings.take_up(self.config))

    def _ask(self, request):
        """Have the agent answer `request(agent)`. A frozen agent that has not begun is given up on."""
        program, answers = self.program, []

        def answer():
            try:
                answers.append(request(self.agent))
            except FractionError as error:
                answers.append(error)

        if not (self.agent and self.clock.wait_for(lambda: not program.is_frozen, 3)):
            return NO_ANSWER
        self.clock.spawn(program, answer)
        self.clock.wait_for(lambda: answers or program.is_dead)
        return answers[0] if answers else NO_ANSWER

    def _keep_asking(self, request, seconds):
        deadline = self.clock.monotonic() + seconds
        while (answer := self._ask(request)) is NO_ANSWER and self.clock.monotonic() < deadline:
            self.clock.sleep(0.5)
        return answer

    # slurmd, and the hooks as prolog.d/, epilog.d/, etc/task_prolog and etc/on_exit have them

    def launch(self, run, skips_prolog, skips_epilog):
        def life():
            job = run.job
            self.clock.take_time()
            if not skips_prolog:
                self.prolog(run)
            if run.is_on:
                self.clock.take_time(0.2)
                self.kernel.cgroup(job.id).mkdir(exist_ok=True)
                script = self.kernel.start(job.id)
                if self.task_prolog(run, script) and run.is_on:
                    self._script(run, script)
            if job.state == "RUNNING":
                self.slurm.end(job)
            self.kernel.kill_job(job.id)
            self.kernel.remove_cgroup(self.kernel.cgroup(job.id))
            self.clock.take_time()
            if not skips_epilog:
                self.epilog(job)
            self.slurm.complete(job)

        self.clock.spawn(self.slurmd, life)

    def _admit(self, job_id):
        return self._ask(lambda agent: agent.arrivals.admit(job_id, UID)) is not NO_ANSWER

    def prolog(self, run):
        if not self._admit(run.job.id):
            threads = ProgramThreads(self.clock, self.slurmd)
            fallback = Fallback(Settings(self.config, NODE), self.paths.run_dir, self.slurm, threads)
            fallback.prolog(run.job.id, UID, str(run.gpu))

    def task_prolog(self, run, task):
        directory, restarts = self.directories.of(run.job.id), str(run.restart_count or "")
        is_fraction = run.job.request is not None

        def check_in(seconds):
            return self._keep_asking(lambda agent: agent.arrivals.check_in(task.pid, UID, restarts), seconds)

        is_marked = directory.has(REFUSED) or directory.has(f"run{restarts}")
        is_of_another_run = restarts and (not is_marked if is_fraction else directory.has(UNDECIDED))
        if not directory.is_current() or is_of_another_run:
            claim = self.paths.run_dir / "users" / str(UID) / f"{run.job.id}.run{restarts}"
            if is_fraction and check_in(60) != run.job.id:
                return False
            if not is_fraction and restarts and not claim.is_symlink():
                check_in(8)
        if not directory.path.exists() or (directory.has(UNDECIDED) and not is_fraction):
            return True
        self.clock.wait_until(lambda: any(map(directory.has, (ENV, REFUSED, RELEASED))) or not run.is_on, 60)
        if directory.has(ENV) and not directory.has(RELEASED):
            run.told = (directory.path / ENV).read_text()
        return bool(run.told)

    def _script(self, run, script):
        run.is_working = run.has_worked = True
        run.troubles_at_start = set(run.troubles)
        while self.clock.wait_for(lambda: run.orders or not run.is_on) and run.is_on:
            order = run.orders.pop(0)
            if order == "use":
                self._use(run, run.mib // 2, seconds=3)
            elif order == "overreach" and not self.has_caps and run.job.request:
                self._overreach(run)
            elif order == "fail" and run.job.request:
                self._run_out_of_memory(run, script)
                break
            elif order == "end":
                break
        run.is_working = False

    def _use(self, run, mib, seconds):
        """One process holds so much for so long. Return whether it was killed before that."""
        self.driver.gpus[run.gpu].allocate(process := self.kernel.start(run.job.id), mib)
        run.peak_mib = max(run.peak_mib, mib)
        self.clock.wait_for(lambda: not (run.is_on and process.alive()), seconds)
        was_killed = not process.alive()
        process.kill()
        self.clock.sleep(0.1)
        return was_killed

    def _overreach(self, run):
        if self._use(run, run.mib + 4096, seconds=4.5):
            run.stops += 1
            if run.stops == 2:
                run.got_away |= not self.clock.wait_for(lambda: not run.is_on, 1)
        else:
            run.got_away |= run.is_on

    def _run_out_of_memory(self, run, script):
        with (
            contextlib.suppress(FileNotFoundError),
            self.directories.of(run.job.id).cuda_log(run.restart_count).open("a") as log,
        ):
            log.write(REFUSAL)
        self._keep_asking(lambda agent: agent.arrivals.failing(script.pid, UID, 1), 10)
        run.exit_status = 1

    def epilog(self, job):
        directory = self.directories.of(job.id)
        if (claim := self.paths.run_dir / "whole" / str(job.id)).exists():
            self._removed_at[claim.stat().st_ino] = self.clock.now()
            claim.unlink()
        if directory.path.exists():
            patience = 10 if directory.has("retry") else 0
            if self._keep_asking(lambda agent: agent.fractions.release(job.id), patience) is NO_ANSWER:
                with contextlib.suppress(OSError):
                    (directory.path / RELEASED).touch()
