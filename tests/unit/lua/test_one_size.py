"""`gpu_mem:auto`, `report` and `why` on the same runs, each from what the agent hands over."""

import random
import uuid

import pytest
from support.learning import Story, key_of
from support.lua import gpus, node

from slurm_fraction.core.request import Level, Request
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.node.state.part import End
from slurm_fraction.usage.report.output import detail, export

G, HALF, GPU = 1024, 39680, 79360


@pytest.fixture
def story(make_site):
    return Story(make_site([node("n1", gpus(2))]))


def all_give(story, mib):
    gres = f"gpu_mem:{format_mib(mib)}"
    assert story.size() == mib
    assert story.why().next_gres == story.usages()[-1].next_gres == story.by_name().next_gres == gres


def both_say(story, text, at=-1):
    why = story.why(at)
    assert text in " ".join([*why.why, why.advice or ""])
    assert text in detail.advice(story.usages()[at])


@pytest.mark.parametrize("peak", [4544, 0, None])
def test_a_job_that_dies_of_a_refusal_and_exits_0_grows(story, peak):
    story.ran(20 * G, peak, refusals=1, after_refusal_s=0, sm_pct=0)
    all_give(story, 40 * G)
    assert (story.why().cause, story.usages()[0].finding) == ("out_of_memory", "out of memory")
    both_say(story, "It exited 0, so it could not be retried")


def test_a_refusal_past_half_a_gpu_gives_the_whole(story):
    story.ran(60 * G, 4544, "FAILED", refusals=1)
    all_give(story, GPU)
    both_say(story, "Only a job from sbatch that has a count such as gpu_retry:3 in --gres")


def test_a_job_that_was_not_refused_shrinks(story):
    story.ran(20 * G, 2458)
    all_give(story, 3 * G)


def test_a_failure_near_the_limit_is_no_refusal_where_the_driver_logged_none(story):
    story.ran(20 * G, 20000, "FAILED")
    assert (story.why().cause, story.why().next_gres, story.size()) == ("failed", None, HALF)


@pytest.mark.parametrize("refusals", [0, None])
def test_a_run_that_does_not_reach_the_gpu_teaches_nothing(story, refusals):
    story.ran(20 * G, 0, refusals=refusals)
    assert "no earlier run" in story.offer()[1]
    assert story.why().next_gres is story.by_name().next_gres is None
    assert "did not reach the GPU" in detail.advice(story.usages()[0])
    story.ran(HALF, 10000)
    story.ran(12 * G, 0, "FAILED", refusals=refusals)
    assert story.size() == 12 * G


def test_a_short_test_does_not_size_a_long_job(story):
    story.ran(HALF, 1472, seconds=6)
    mib, said = story.offer(time_limit=20 * 60)
    assert (mib, story.size(time_limit=10)) == (HALF, 2 * G)
    assert "far shorter than this job's time limit" in said


@pytest.mark.parametrize(
    "name",
    [
        *("wrap", "sbatch", "bash", "sh", "python", "python3.11", "/usr/bin/python3", "interactive"),
        *(
            "submitit",
            "dask-worker",
            "spawner-jupyterhub",
            "sys/dashboard/sys/jupyter",
            str(uuid.UUID(int=7)),
        ),
    ],
)
def test_a_default_name_is_no_key(story, name):
    story.ran(HALF, 2 * G, name=name)
    mib, said = story.offer(name)
    assert (mib, story.key(name)) == (HALF, None)
    assert "--job-name" in said


@pytest.mark.parametrize("name", ["train", "train.sh", "python-job", "nf", "a b\nc", "é" * 150 + "x"])
def test_an_ordinary_name_keeps_its_key(story, name):
    assert story.key(name, comment="rule_x") == key_of(name)


def test_later_runs_outlive_a_refusal(story):
    story.ran(60 * G, 4544, "FAILED", refusals=1)
    for _ in range(3):
        story.ran(story.size(), 4544)
    mib, said = story.offer()
    assert 5 * G < mib < 6 * G
    assert "used up to 4544M" in said
    assert story.by_name().next_gres == f"gpu_mem:{format_mib(mib)}"


def test_a_sweeps_smaller_tasks_do_not(story):
    story.ran(HALF, 500, "FAILED", refusals=1)
    for peak in (2 * G, 4 * G, 3 * G):
        story.ran(HALF, peak, how="together")
    mib, said = story.offer()
    assert (mib, story.by_name().next_gres) == (GPU, "gpu_mem:77.5G")
    assert "ran out of memory in 38.75G" in said


@pytest.mark.parametrize("prefix", ["", "lab_"])
def test_a_snakemake_rule_is_one_key(story, prefix):
    for sample in "abc":
        story.ran(HALF, 3482, name=f"{prefix}{uuid.uuid4()}", comment=f"rule_fit_model_wildcards_{sample}")
    name = f"{prefix}{uuid.uuid4()}"
    assert story.size(name, comment="rule_fit_model") == 4 * G
    assert story.size(name, comment="rule_fit_wildcards_a") == HALF


def test_a_nextflow_process_is_one_key_and_pushes_out_no_other(story):
    story.ran(HALF, 10000)
    for task in range(101):
        story.ran(8 * G, 3482, name=f"nf-ALIGN_({task})", how="together")
    assert [story.size(name) for name in ("train", "nf-ALIGN_(sample_x)", "nf-CALL_(1)")] == [
        12 * G,
        4 * G,
        HALF,
    ]


@pytest.mark.parametrize("refusals", [0, None])
def test_a_job_that_works_and_requeues_itself_counts(story, refusals):
    story.ran(20 * G, 6554, "REQUEUED", seconds=600, refusals=refusals)
    all_give(story, 8 * G)
    story.ran(20 * G, 0, how="again", refusals=refusals)
    all_give(story, 8 * G)


def test_a_stopped_job_is_told_its_limit_and_not_its_use(story):
    story.ran(8 * G, 11136, "CANCELLED", end=End.OVER_LIMIT)
    all_give(story, 16 * G)
    assert "ran out of memory in 8G" in story.offer()[1]
    both_say(story, "its limit of 8G")


@pytest.mark.parametrize(
    ("part", "figures"), [(0.9, {}), (0.99, {"refusals": 5, "after_refusal_s": 30})], ids=["vLLM", "PyTorch"]
)
def test_a_program_that_fills_what_it_gets_keeps_its_size(story, part, figures):
    for _ in range(3):
        story.ran(20 * G, int(20 * G * part), seconds=60, **figures)
        all_give(story, 20 * G)
    assert (story.why().cause, story.by_name().totals.oom_jobs) == ("completed", 0)


@pytest.mark.parametrize(("peak", "after_s"), [(20000, 2), (20000, None), (4544, 30)])
def test_only_going_on_near_the_limit_shows_survival(story, peak, after_s):
    story.ran(20 * G, peak, seconds=60, refusals=1, after_refusal_s=after_s)
    all_give(story, 40 * G)


def test_a_retried_job_is_sized_by_the_run_that_finished(story):
    story.ran(4 * G, 4000, "REQUEUED", refusals=1, retry_mib=8 * G)
    all_give(story, 8 * G)
    story.ran(8 * G, 8500, "REQUEUED", how="again", end=End.OVER_LIMIT, retry_mib=16 * G)
    story.ran(16 * G, 9000, how="again")
    all_give(story, 11 * G)
    both_say(story, "It outgrew 4G and was retried 2 times, in the end at 16G.")
    both_say(story, "It was requeued at 8G.", at=0)
    totals = story.by_name().totals
    assert (story.why().cause, totals.oom_jobs, totals.stopped_jobs) == ("completed", 0, 0)
    assert [usage.finding for usage in story.usages()] == ["retried", "retried", ""]


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("used_up", "no retries left"),
        ("largest", "largest size"),
        ("limit", "QOS"),
        ("slurm", "Slurm refused"),
    ],
)
def test_a_job_that_was_not_retried_is_told_why(story, word, said):
    story.ran(4 * G, 4000, "REQUEUED", refusals=1, retry_mib=8 * G)
    story.ran(8 * G, 8000, "FAILED", how="again", refusals=1, no_retry=word)
    all_give(story, 16 * G)
    both_say(story, said)
    both_say(story, "limit of 8G")
    assert story.by_name().totals.oom_jobs == 1


@pytest.mark.parametrize("state", ["COMPLETED", "FAILED"])
def test_a_short_run_whose_refusals_are_unknown_shrinks_nothing(story, state):
    story.ran(60 * G, 4544, state, refusals=None, series=";every_s=2;mem_series=8,8,0;sm_series=50,0,0")
    assert (story.size(), story.why().next_gres, story.by_name().next_gres) == (60 * G, None, None)
    both_say(story, "Whether it was refused GPU memory is unknown.")


@pytest.mark.parametrize(
    "evidence", [{"seconds": 600}, {"series": ";every_s=2;mem_series=8,8,8;sm_series=0,50,na"}]
)
def test_other_evidence_of_its_work_does(story, evidence):
    story.ran(60 * G, 4544, refusals=None, **evidence)
    all_give(story, 6 * G)


def test_a_job_that_cannot_be_retried_gets_more_room(story):
    story.ran(HALF, 10000)
    mib, said = story.offer(script=None)
    assert (mib, story.size(requeue=0), story.size()) == (13 * G, 13 * G, 12 * G)
    assert "cannot be retried" in said


@pytest.mark.parametrize(("name", "mib"), [("a b_é", 12 * G), ("wrap", HALF)])
def test_an_observed_whole_gpu_job_teaches_by_its_name(story, name, mib):
    story.ran(81408, 10000, level=Level.NONE, request=Request(), job_name=name, refusals=None)
    assert story.size(name) == mib


def bounded(story, had=20 * G, *more, seen=4544, bound=6016, **figures):
    story.ran(had, None, *more, seen_mib=seen, bound_mib=bound, **figures)


def test_a_bound_sizes_a_job_and_is_not_shown_as_its_peak(story):
    bounded(story, sm_pct=0)
    all_give(story, 7 * G)
    both_say(story, "peak was between 4.4G and 5.9G")
    assert "cannot have used more than 6016M" in story.offer()[1]
    job = dict(zip(export.JOB_KEYS, export._job(story.usages()[0])))
    assert [job[key] for key in ("peak_mib", "peak_pct", "seen_mib", "idle")] == [None, None, 4544, False]
    assert job.popitem() == ("bound_mib", 6016)


def test_a_size_that_rests_on_a_bound_lasts(story):
    bounded(story)
    for _ in range(20):
        bounded(story, story.size())
        all_give(story, 7 * G)
    assert story.size(requeue=0) == 7 * G


@pytest.mark.parametrize(
    ("state", "figures", "peak", "reason"),
    [
        ("COMPLETED", {"bound": None}, "at least 4.4G", "it may have used more between two samples"),
        ("COMPLETED", {"bound": 18 * G}, "between 4.4G and 18G", "do not show that it had room to spare"),
        ("COMPLETED", {"bound": 60 * G}, "at least 4.4G", "do not show that it had room to spare"),
        ("COMPLETED", {"seen": None, "seconds": 900}, "at most 5.9G", "it was not seen to reach the GPU"),
        ("COMPLETED", {"refusals": None}, "between 4.4G and 5.9G", "so short a run"),
        ("COMPLETED", {"level": Level.NONE}, "between 4.4G and 5.9G", "only from a known peak"),
        ("FAILED", {}, "between 4.4G and 5.9G", "it did not complete"),
    ],
)
def test_a_job_without_a_peak_is_told_why_it_gets_no_advice(story, state, figures, peak, reason):
    bounded(story, 20 * G, state, **figures)
    assert (story.size(), story.why().next_gres, story.by_name().next_gres) == (HALF, None, None)
    assert f"Its peak was {peak} of" in " ".join(story.why().why)
    both_say(story, reason)


def test_a_refusal_outweighs_a_bound_until_the_retry_finishes(story):
    bounded(story, 8 * G, "REQUEUED", refusals=1, retry_mib=16 * G)
    all_give(story, 16 * G)
    bounded(story, 16 * G, how="again", seen=9000, bound=10000)
    all_give(story, 12 * G)


@pytest.mark.parametrize(("peak", "mib"), [(0, 7 * G), (2000, 7 * G), (10000, 12 * G)])
def test_a_requeued_job_goes_by_the_peaks_and_bounds_of_all_its_runs(story, peak, mib):
    bounded(story, 20 * G, "REQUEUED", seconds=600)
    story.ran(20 * G, peak, how="again")
    all_give(story, mib)


@pytest.mark.parametrize("bound", [None, 19 * G])
def test_one_runs_bound_does_not_size_another(story, bound):
    bounded(story, 20 * G, "REQUEUED", seconds=600, bound=bound)
    bounded(story, how="again")
    assert (story.size(), story.why().next_gres, story.by_name().next_gres) == (HALF, None, None)
    both_say(story, "another run or task of this job may need more")


def test_a_size_from_a_bound_lies_between_it_and_the_request(make_site):
    story, chance, shrunk = Story(make_site([node("n1", gpus(2))])), random.Random(3), 0
    for number in range(40):
        had, name = 256 * chance.randrange(8, 300), f"job{number}"
        seen = chance.randrange(448, had * 3 // 4)
        bound = seen + chance.randrange(577, had // 2)
        bounded(story, had, seen=seen, bound=bound, name=name)
        advised = story.usages()[-1].next_mib
        if advised is not None:
            assert bound * 1.15 <= advised == story.size(name) <= had
            shrunk += advised < had
    assert shrunk > 10
