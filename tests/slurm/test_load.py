"""Many seeded random jobs. The driver's own history is the judge."""

import random
import time
from dataclasses import dataclass

import pytest
from support.cluster import PATIENCE
from support.many_jobs import hurry_requeued, story, unfinished
from support.node import gpus, hold, wait_until_clean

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


def submit_random_jobs(c, count, rng):
    jobs = {}
    for _ in range(count):
        kind = rng.choices(["timeslice", "sm", "whole"], [9, 9, 2])[0]
        mib = GPU_MIB if kind == "whole" else 1024 * rng.choice([2, 3, 5, 10, 20, 39, 60])
        wish = Wish(kind, mib, rng.choice([c.alice, c.bob]), round(rng.uniform(0.3, 1.5), 2))
        jobs[int(wish.submit(c))] = wish
    return jobs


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
        assert not [event for event in gpu["events"] if event["job"] and event.get("cause") == "device_full"]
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
@pytest.mark.slow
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
