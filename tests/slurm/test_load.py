"""Many seeded random jobs, in calm and while daemons are killed. The driver's own history is the judge."""

import random
import re
import signal
import time
from dataclasses import dataclass

import pytest
from support.cluster import PATIENCE
from support.node import gpus, hold, mps_processes, wait_until_clean

GPU_MIB = 81920
CONTEXT_MIB = 448


@dataclass(frozen=True)
class Wish:
    kind: str
    mib: int
    user: str
    seconds: float

    def submit(self, c):
        if self.kind == "whole":
            return c.sbatch(
                "--gres=gpu:1", script=f"{hold('78G', self.seconds)}; echo all=$?", user=self.user
            )
        script = f"""
            echo level=$SLURM_FRACTION_LEVEL
            {hold(f"{self.mib - CONTEXT_MIB}M", self.seconds)}; echo all=$?
            env -i $(command -v slurm-fraction) probe hold {self.mib}M --seconds 0; echo more=$?
        """
        return c.sbatch(f"--gres=gpu_mem:{self.mib}M,mode:{self.kind}", script=script, user=self.user)

    def kept_its_limit(self, said):
        """A fraction can lose its work with an MPS server, but never its cap."""
        if self.kind == "whole":
            return "all=0" in said
        return [word for word in said if word.startswith(("level=", "more="))] == ["level=hard", "more=3"]


def submit_random_jobs(c, count, rng):
    jobs = {}
    for _ in range(count):
        kind = rng.choices(["timeslice", "sm", "whole"], [9, 9, 2])[0]
        mib = GPU_MIB if kind == "whole" else 1024 * rng.choice([2, 3, 5, 10, 20, 39, 60])
        wish = Wish(kind, mib, rng.choice([c.alice, c.bob]), round(rng.uniform(0.3, 1.5), 2))
        jobs[int(wish.submit(c))] = wish
    return jobs


def unfinished(c):
    """None while slurmctld does not answer."""
    argv = ["squeue", "--noheader", "--format=%i %S %r"]
    done = c.run(*argv, user=c.admin, check=False, env={"SLURM_TIME_FORMAT": "%s"})
    return None if done.returncode else [line.split(None, 2) for line in done.stdout.splitlines()]


def hurry_requeued(c, queue):
    """Slurm makes a requeued job wait for two minutes."""
    for job, start, reason in queue or ():
        if reason == "BeginTime" and start.isdigit() and int(start) > time.time() + 10:
            c.hurry(job, check=False)
    return queue


def assert_no_gpu_was_overbooked(c, jobs):
    shared = 0
    for gpu in gpus(c):
        contexts = [context for context in gpu["history"] if context["job"] is not None]
        for context in contexts:
            at = context["started"]
            present = {int(o["job"]) for o in contexts if o["started"] <= at < (o["ended"] or time.time())}
            wishes = [jobs[job] for job in present]
            assert len({wish.kind for wish in wishes}) <= 1, story(c, *present)
            assert sum(wish.mib for wish in wishes) <= GPU_MIB, story(c, *present)
            assert context["peak_mib"] <= jobs[int(context["job"])].mib, story(c, context["job"])
            shared += len(wishes) > 1
        assert not [event for event in gpu["events"] if event.get("cause") == "device_full"]
    assert shared, "no GPU was ever shared, so this proved nothing"


def assert_every_fraction_has_its_record(c, jobs):
    def missing():
        # By id, since a search by time misses a job that was held.
        asked = f"--jobs={','.join(map(str, jobs))}"
        rows = c.out("sacct", "-anXP", asked, "--format=JobID,AdminComment", user=c.admin)
        comments = dict(row.split("|") for row in rows.splitlines())
        expected = {job: f"mode={w.kind};cap=hard;gpus=1;req_mib={w.mib};" for job, w in jobs.items()}
        return {
            job: comments.get(str(job))
            for job, wish in jobs.items()
            if wish.kind != "whole"
            and not all(part in comments.get(str(job), "") for part in (expected[job], ";end="))
        }

    try:
        c.wait_for(lambda: not missing())
    except AssertionError:
        lacking = list(missing())
        rows = c.out("sacct", "-aXDP", f"--jobs={lacking[0]}", "--format=State,Submit,Start,End,AdminComment")
        pytest.fail(f"no final record for {lacking}\n{rows}\n{story(c, lacking[0])}")


@pytest.mark.parametrize(
    "count", [40, pytest.param(200, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])]
)
def test_random_jobs_of_both_modes_get_all_that_they_asked_for_and_no_more(make_cluster, count):
    c = make_cluster(gpus=4, sm_gpus=2)
    jobs = submit_random_jobs(c, count, random.Random(count))
    c.wait_for(lambda: hurry_requeued(c, unfinished(c)) == [], timeout=PATIENCE + 5 * count)
    for job, wish in jobs.items():
        said = [word for word in c.output(job).split() if "=" in word]
        assert said == (["all=0"] if wish.kind == "whole" else ["level=hard", "all=0", "more=3"]), c.output(
            job
        )
    assert_no_gpu_was_overbooked(c, jobs)
    assert_every_fraction_has_its_record(c, jobs)
    wait_until_clean(c)


def story(c, *jobs):
    """The jobs' output, and what the daemons said of them. A failure shows only the end of their logs."""
    names = ["slurmctld", *(f"{daemon}-{node}" for daemon in ("slurmd", "agent") for node in c.nodes)]
    ids = "|".join(map(str, jobs))
    mention = re.compile(rf"(?i)(job |JobId=|\[)({ids})\b|cannot answer|no hard level|is serving| started on")
    said = [f"{name}: {line}" for name in names for line in c.log(name).splitlines() if mention.search(line)]
    return "\n".join([*(f"job {job}: {c.output(job)}" for job in jobs), *said])


def cause_trouble(c, victim, rng):
    node = rng.choice(c.nodes)
    if victim == "mps":
        if processes := mps_processes(c, node):
            rng.choice(processes).kill()
        return
    name = f"{victim}-{node}" if victim in ("agent", "slurmd") else victim
    # Until its nodes have registered again, a restarted 22.05 books GPUs twice, or starts jobs with none.
    pause = victim == "slurmctld" and c.release < (24, 11)
    if pause:
        waiting = ",".join(c.out("squeue", "-h", "--states=PENDING", "--format=%i", user=c.admin).split())
        c.run("scontrol", "hold", waiting, user=c.admin, check=False)
    print(time.strftime("%T"), "stopping", name)
    # Slurm's own daemons forget jobs when they get SIGKILL, which is no fault of ours to find.
    c.stop(name, signal.SIGKILL if victim in ("agent", "slurmdbd") else signal.SIGTERM)
    time.sleep(rng.uniform(0, 2))
    c.start(name)
    if pause:
        c.wait_for(lambda: "SlurmdStartTime=None" not in c.out("scontrol", "show", "nodes"))
        c.run("scontrol", "release", waiting, user=c.admin, check=False)


@pytest.mark.parametrize(
    ("count", "gpus_per_node"),
    [(40, 2), pytest.param(1000, 8, marks=[pytest.mark.slow, pytest.mark.timeout(5400)])],
)
def test_soak(make_cluster, count, gpus_per_node):
    c = make_cluster(gpus=gpus_per_node, sm_gpus=gpus_per_node // 2)
    rng = random.Random(count)
    jobs, victims, troubles = {}, [], 0
    deadline = time.monotonic() + PATIENCE + 5 * count
    while (queue := unfinished(c)) != [] or len(jobs) < count or troubles < 8:
        assert time.monotonic() < deadline, queue
        if queue is not None and len(queue) < 40:
            jobs.update(submit_random_jobs(c, min(40, count - len(jobs)), rng))
        hurry_requeued(c, queue)
        if not victims:
            victims = rng.sample(
                ["agent", "agent", "agent", "mps", "mps", "slurmd", "slurmctld", "slurmdbd"], 8
            )
        if len(jobs) < count or troubles < 8:
            cause_trouble(c, victims.pop(), rng)
            troubles += 1
        time.sleep(rng.uniform(0.2, 2))

    print(f"{count} jobs, {troubles} kills")
    assert_no_gpu_was_overbooked(c, jobs)
    wrong = [job for job, wish in jobs.items() if not wish.kept_its_limit(c.output(job).split())]
    assert not wrong, story(c, *wrong)
    assert_every_fraction_has_its_record(c, jobs)
    wait_until_clean(c)
    assert not c.out("sinfo", "--noheader", "--states=drain,down", "--format=%N", user=c.admin)
