"""Jobs' whole lives under random faults, with the promises checked after each turn of each thread.

Each seed is one history. `JOB_LIFE_SEEDS=2000` tries more of them. A failure shows the events and the log.
"""

import os
import shutil
from types import SimpleNamespace

import pytest
from support.one_process.gpus import GPU_MIB
from support.one_process.history import history, live
from support.one_process.node import UID
from support.one_process.promises import Broken
from support.one_process.slurmctld import Job

from slurm_fraction.core.request import Request
from slurm_fraction.node.admit.separation import Separation
from slurm_fraction.node.admit.trials import Trials
from slurm_fraction.node.agent.arrivals import Arrivals
from slurm_fraction.node.agent.fractions import Fractions
from slurm_fraction.node.agent.reactions import Reactions
from slurm_fraction.node.fallback import Fallback
from slurm_fraction.node.limit.enforcer import Enforcer
from slurm_fraction.node.limit.stopper import Stopper
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.settings import Settings
from slurm_fraction.node.state.jobdir import ENV, REFUSED
from slurm_fraction.node.state.part import End
from slurm_fraction.node.state.usage import Usage
from slurm_fraction.nvidia.cgroups import CgroupError
from slurm_fraction.slurm.jobs.lookup import UnreadableJob

SEEDS = int(os.environ.get("JOB_LIFE_SEEDS", "50"))


def test_one_job_from_its_prolog_to_its_record():
    with history(seed=1) as h:
        node, phases = h.node, []
        job = h.slurm.jobs[1] = Job(1, Request(), 10240)
        run = h.slurm.allocate(job, gpu=0)
        run.orders += ["use", "end"]
        node.launch(run, skips_prolog=False, skips_epilog=False)
        h.wait(5, until=lambda: node.agent and node.agent.ledger.get(1))
        entry = node.agent.ledger.get(1)
        node.clock.run(10, lambda: phases.append(entry.phase.value))
        (part,) = node.agent.spool.parts()
    assert list(dict.fromkeys(phases)) == ["admitted", "limited", "ending", "released"]
    assert (part.level.value, part.req_mib, part.peak_mib, part.end) == ("hard", 10240, 5120, End.OK)


def test_a_whole_gpu_job_checks_in_although_a_look_up_has_renewed_its_claim():
    with history(seed=0) as h:
        node, job = h.node, Job(1, None, GPU_MIB)
        h.slurm.jobs[1] = job
        node.launch(h.slurm.allocate(job, gpu=0), skips_prolog=False, skips_epilog=True)
        h.wait(5)
        h.requeue()
        h.wait(1)
        run = h.slurm.allocate(job, gpu=1)
        node.agent.fractions.reconcile_soon(1)
        h.wait(1)
        node.launch(run, skips_prolog=True, skips_epilog=False)
        h.finish()
        assert [part.run.restart_count for part in node.agent.spool.parts()] == [0, 1]


@pytest.mark.parametrize(("disk_s", "records"), [(1, 1), (1000, 0)])
def test_a_whole_gpu_job_waits_only_briefly_for_the_file_that_outlasts_the_agent(disk_s, records):
    with history(seed=0) as h:
        node, job, answered = h.node, Job(1, None, GPU_MIB), []
        h.wait(3)
        h.slurm.jobs[1] = job
        run = h.slurm.allocate(job, gpu=0)
        node.agent._observed._disk.start(lambda: node.clock.sleep(disk_s))
        node.clock.spawn(node.slurmd, lambda: answered.append(node.prolog(run)))
        h.wait(3, until=lambda: answered)
        assert answered
        node.kill_agent()
        h.slurm.end(job)
        node.epilog(job)
        h.slurm.complete(job)
        node.start_agent()
        h.wait(10)
        assert len(list(node.agent.spool.parts())) == records


def allocation(h):
    """A fraction whose prolog has run, and which has no step yet."""
    job = h.slurm.jobs[1] = Job(1, Request(), 10240)
    run = h.slurm.allocate(job, gpu=0)
    h.node.clock.spawn(h.node.slurmd, lambda: h.node.prolog(run))
    h.wait(5)
    return run


def use_the_gpu(h):
    process = h.node.kernel.start(1)
    h.node.driver.gpus[0].allocate(process, 5000)
    h.wait(5)
    return process


def lose_the_cgroup(h):
    """The job has run. The agent notices the loss as it replaces the job's MPS daemon."""
    kernel = h.node.kernel
    kernel.cgroup(1).mkdir()
    h.wait(1)
    use_the_gpu(h).kill()
    h.wait(60)
    kernel.caps.clear()
    kernel.cgroup(1).rmdir()
    h.node.mps.daemons[1].kill()
    h.wait(3)


def fail_to_cap(*_):
    raise CgroupError("the driver says no")


def test_a_cap_does_not_wait_for_slurmctld():
    with history(seed=1) as h:
        allocation(h)
        h.slurm.delay = 1000
        h.node.agent.fractions.reconcile_soon(1)
        h.wait(0.1)
        h.node.kernel.cgroup(1).mkdir()
        h.wait(0.5)
        assert h.node.kernel.caps
        assert h.node.directories.of(1).has(ENV)


@pytest.mark.parametrize("was_capped", [True, False])
def test_a_task_that_is_launched_during_the_epilog_does_not_start(was_capped):
    with history(seed=1) as h:
        node, run, started = h.node, allocation(h), []
        if was_capped:
            node.kernel.cgroup(1).mkdir()
            h.wait(1)
        h.slurm.end(run.job, requeue=True)
        # Here the release waits for the job's lock, whose holder waits for slurmctld.
        h.slurm.delay = 50
        node.agent.fractions.reconcile_soon(1)
        h.wait(0.1)
        h.slurm.delay = 0.02
        node.clock.spawn(node.slurmd, lambda: node.epilog(run.job))
        h.wait(0.1)
        node.kernel.cgroup(1).mkdir(exist_ok=True)
        node.clock.spawn(node.slurmd, lambda: started.append(node.task_prolog(run, node.kernel.start(1))))
        h.wait(1)
        assert node.directories.of(1).has(ENV) is was_capped
        h.wait(60, until=lambda: started)
        assert started == [False]


def test_a_job_whose_request_is_damaged_is_sent_back_to_the_queue():
    def unreadable(job_id, told=None):
        raise UnreadableJob("its request cannot be read", str(job_id))

    with history(seed=1) as h:
        h.slurm.job = unreadable
        run = allocation(h)
        assert run.job.restart_count == 1
        assert "its request cannot be read" in (h.node.directories.of(1).path / REFUSED).read_text()


def test_a_renewal_that_has_failed_is_tried_again():
    with history(seed=1) as h, pytest.MonkeyPatch.context() as patch:
        node, directory = h.node, h.node.directories.of(1)
        allocation(h)
        node.kernel.cgroup(1).mkdir()
        h.wait(1)
        shutil.rmtree(directory.real_path)
        patch.setattr(node.kernel, "limit", fail_to_cap)
        node.clock.spawn(node.program, lambda: node.agent.arrivals.admit(1, UID))
        h.wait(10)
        assert not directory.has(ENV)
        patch.undo()
        h.wait(10)
        assert directory.has(ENV)


def test_a_process_that_came_before_a_new_cgroups_cap_is_stopped_by_the_next_agent():
    with history(seed=1) as h:
        allocation(h)
        lose_the_cgroup(h)
        h.node.kill_agent()
        h.node.kernel.cgroup(1).mkdir()
        process = use_the_gpu(h)
        h.node.start_agent()
        h.wait(5)
        assert not process.alive()


def test_a_job_that_has_run_and_is_admitted_anew_has_no_peak():
    with history(seed=1) as h:
        allocation(h)
        lose_the_cgroup(h)
        h.node.kernel.limit = fail_to_cap
        h.node.kernel.cgroup(1).mkdir()
        h.wait(5)
        h.node.clock.spawn(h.node.program, lambda: h.node.agent.fractions.release(1))
        h.wait(3)
        assert [(part.level.value, part.peak_mib) for part in h.node.agent.spool.parts()] == [
            ("watched", None)
        ]


def test_a_whole_gpu_job_checks_in_although_its_last_run_was_never_decided_on():
    with history(seed=0) as h:
        node, job = h.node, Job(1, None, GPU_MIB)
        h.wait(3)
        h.slurm.jobs[1], h.slurm.is_down = job, True
        run = h.slurm.allocate(job, gpu=0)
        run.troubles.add("slurmctld")
        node.launch(run, skips_prolog=False, skips_epilog=True)
        h.wait(1)
        h.requeue()
        h.wait(1)
        h.slurm.is_down = False
        node.launch(h.slurm.allocate(job, gpu=1), skips_prolog=True, skips_epilog=False)
        h.finish()
        assert [part.run.restart_count for part in node.agent.spool.parts()] == [1]


def test_an_agent_removes_the_files_that_the_last_was_killed_in_writing():
    with history(seed=0) as h:
        h.wait(1)
        h.node.kill_agent()
        drafts = [
            h.node.paths.state_dir / name / ".1.json.7.tmp" for name in ("observed", "retries", "spool")
        ]
        for draft in drafts:
            draft.parent.mkdir(exist_ok=True)
            draft.touch()
        h.node.start_agent()
        h.wait(1)
        assert not any(draft.exists() for draft in drafts)


def test_the_fallback_prolog_starts_no_thread_before_it_can_catch_an_error():
    class NoThreads(Background):
        def spawn(self, name, target):
            raise RuntimeError("can't start new thread")

    with history(seed=0) as h:
        node, job = h.node, Job(1, None, GPU_MIB)
        h.slurm.jobs[1] = job
        h.slurm.allocate(job, gpu=0)
        node.kill_agent()
        fallback = Fallback(Settings(node.config, "n1"), node.paths.run_dir, h.slurm, NoThreads(node.clock))
        node.clock.spawn(node.slurmd, lambda: fallback.prolog(1, UID, "0"))
        h.wait(1)
        assert (job.state, (node.paths.run_dir / "whole/1").read_text()) == ("RUNNING", "0")


def test_the_promises_hold_in_every_history():
    troubles, log = set(), ""
    for seed in range(SEEDS):
        ended = live(seed)
        troubles.update(*(run.troubles for run in ended.runs() if run.has_worked))
        log += "\n".join(ended.node.lines)
    # The histories must go on reaching each fault and each outcome.
    assert troubles >= {
        "agent",
        "frozen",
        "disk",
        "misplaced",
        "mps",
        "no epilog",
        "no prolog",
        "slow",
        "slurmctld",
    }
    for outcome in ("is requeued with", "refused:", "end=lost", "cannot decide", "a second violation"):
        assert outcome in log


def test_a_history_repeats_itself():
    first, second = ([line for line in live(3).node.lines if "--" in line] for _ in range(2))
    assert first == second


def blind_to_claims(post_init):
    def build(trials):
        post_init(trials)
        trials.claims = SimpleNamespace(on=lambda *_: set(), marking_trial=trials.claims.marking_trial)

    return build


def give_up(enforcer, job, arrived_at, error):
    raise error


#: The races that the soak has found on real Slurm: how to take each one's fix out, and what then breaks.
RACES = {
    "a run goes on under the admission of the run before it": (
        (Arrivals, "_replace_earlier_run", lambda *_: None),
        "[36]: ",
    ),
    "a whole-GPU job starts while a trial client is on its GPU": (
        (Separation, "wait_for_trials", lambda *_: None),
        "met a trial client",
    ),
    "the survey tries a GPU that a whole-GPU job has": (
        (Trials, "__post_init__", blind_to_claims(Trials.__post_init__)),
        "met a trial client",
    ),
    "a fraction is admitted to a GPU that a whole-GPU job has": (
        (Separation, "require_unclaimed", lambda *_: None),
        "2: ",
    ),
    "MPS dies during an admission": ((Enforcer, "_prepare_mps_again", give_up), "refused for no reason"),
}


#: The same for other duties of the agent, to show that each of the checks can fail.
DUTIES = {
    "killing an offender": ((Stopper, "kill", lambda *_: None), "not stopped"),
    "ending a job at its second offence": ((Reactions, "_act_on", lambda *_: None), "not stopped"),
    "replacing a dead daemon": ((Fractions, "repair_soon", lambda *_: None), "no MPS daemon"),
    "noting a gap in its watch": ((Fractions, "take_over", lambda *_: None), "nobody saw"),
    "giving a peak": ((Usage, "peak_is_known", False), "no peak"),
}


@pytest.mark.parametrize("name", [*RACES, *DUTIES])
def test_a_promise_breaks_once_the_code_that_keeps_it_is_taken_out(monkeypatch, name):
    patch, symptom = {**RACES, **DUTIES}[name]
    monkeypatch.setattr(*patch)
    with pytest.raises(Broken, match=symptom):
        list(map(live, range(SEEDS)))
