"""What `report` and `why` say of jobs that were refused memory, retried or requeued."""

import re

import pytest
from support.reports import HEADER, record, row, source_of

from slurm_fraction.slurm.db.past_runs import PastRun
from slurm_fraction.usage.why import ended, find

GIB, GPU_MIB, EPOCH = 1024, 79360, 1_800_000_000
UUID = "0b1c2d3e-0000-4000-8000-123456789abc"


def ran(job, state, at, gib, peak, *, restarts=0, seconds=700, name="train", **keys):
    """A run that was submitted, and started, so many hours in."""
    start = EPOCH + 3600 * at
    keys = {"refusals": keys.get("oom", 0), "run": start, "restarts": restarts or None, **keys}
    comment = record(int(gib * GIB), peak, gpu_mib=GPU_MIB, **keys)
    return row(job, comment, name, state=state, times=f"{start}|{start}|{start + seconds}")


def outgrew(job, at, gib, retry):
    larger = min(int(2 * gib * GIB), GPU_MIB)
    return ran(job, "REQUEUED", at, gib, 448, restarts=at, oom=1, retry_mib=larger, retry=retry)


ARRAY = [
    ran("7_1", "COMPLETED", 0, 4, 3520, retry=3),
    outgrew("7_2", 0, 4, 3),
    outgrew("7_3", 0, 4, 3),
    ran("7_2", "COMPLETED", 1, 8, 6592, restarts=1, retry=2),
    outgrew("7_3", 1, 8, 2),
    ran("7_3", "COMPLETED", 2, 16, 9664, restarts=2, retry=1),
]


def usages(rows):
    return list(source_of("\n".join([HEADER, *rows, ""])))


def past(usage):
    return PastRun(usage.job_id, 7, "1000", usage.state, "1000", "0:0", 0, usage.start, usage.start + 9, True)


def why(*rows):
    last = usages(rows)[-1]
    return ended.explain(past(last), last)


def by_name(data, *rows):
    return {group["name"]: group["next_gres"] for group in data([HEADER, *rows], "--by=name")["names"]}


def test_an_array_gets_the_size_of_its_name_whichever_task_is_explained(data):
    runs = usages(ARRAY)
    tasks = [tuple(run for run in runs if run.job_id == f"7_{task}") for task in (1, 2, 3)]
    jobs = [find._Job(own[0].job_id, None, past(own[-1]), own[-1], own, True) for own in tasks]
    assert find._most_likely_meant(jobs).address == "7_3"
    sizes = {find._of_ended(job, runs, 1024).next_gres for job in jobs}
    assert sizes == {by_name(data, *ARRAY)["train"]} == {"gpu_mem:11G,gpu_retry:3"}


def test_an_array_of_whole_gpu_jobs_gets_no_size_if_a_task_was_not_measured():
    (run,) = usages([row("7_1", record(81920)._replace(cap="none"))])
    job = find._Job(run.job_id, None, past(run), run, (run,), True)
    sizes = [find._of_ended(job, [run], 1024, has_gaps=gaps).next_gres for gaps in (False, True)]
    assert sizes == ["gpu_mem:11G", None]


def test_totals_tell_jobs_from_runs(data, report):
    assert data([HEADER, *ARRAY], "--by=user")["total"]["jobs"] == 6
    text = report([HEADER, *ARRAY], "--by=user").stdout
    assert "3 jobs in 6 runs held" in text
    assert re.match("USER +RUNS ", text)
    assert re.match("USER +JOBS ", report([HEADER, ARRAY[0]], "--by=user").stdout)


@pytest.mark.parametrize(
    ("peak", "said", "gres"),
    [(6592, "6.4G", "gpu_mem:8G"), (None, "at least 6.4G", None)],
)
def test_a_job_that_did_its_work_before_it_requeued_itself(data, report, peak, said, gres):
    rows = [
        ran(7, "REQUEUED", 0, 38.75, peak, seconds=605, seen_mib=None if peak else 6592),
        ran(7, "COMPLETED", 1, 38.75, 0, seconds=1, restarts=1, sm=0),
    ]
    answer = why(*rows)
    assert answer.why[-1] == f"Its peak was {said}, in an earlier run. Its last run did not reach the GPU."
    (name,) = data([HEADER, *rows], "--by=name")["names"]
    assert (answer.next_gres, name["next_gres"], name["idle_jobs"]) == (gres, gres, 0)
    assert name["peak_mib"] == (peak and 6581)
    assert (">=6.4G" in report([HEADER, *rows], "--by=name").stdout) == (peak is None)


@pytest.mark.parametrize(("gib", "gres"), [(38.75, "gpu_mem:77.5G"), (60, "gpu_mem:77.5G"), (77.5, "gpu:1")])
def test_a_whole_gpu_is_advised_only_if_all_its_memory_was_too_little(data, gib, gres):
    refused = ran(7, "FAILED", 0, gib, 448, oom=1)
    assert why(refused).next_gres == by_name(data, refused)["train"] == gres


def test_each_run_of_a_retried_job_gets_the_same_advice(data):
    rows = [outgrew(7, 0, 60, 1), ran(7, "COMPLETED", 1, 77.5, 72 * GIB, restarts=1, retry=0)]
    assert [job["next_gres"] for job in data([HEADER, *rows])["jobs"]] == ["gpu_mem:77.5G"] * 2


def test_a_name_keeps_its_size_after_a_run_of_unknown_peak(data):
    known = [ran(job, "COMPLETED", job, 38.75, 4544) for job in (1, 2)]
    assert by_name(data, *known, ran(3, "COMPLETED", 3, 5.25, None, seen_mib=4544)) == {
        "train": "gpu_mem:5.25G"
    }


def test_a_names_runs_count_in_the_order_of_their_ends(data):
    later = [ran(job, "COMPLETED", job, 38.75, 10000) for job in range(2, 6)]
    assert by_name(data, *later, ran(1, "COMPLETED", 1, 38.75, 30000)) == {"train": "gpu_mem:11G"}


def test_names_are_read_as_auto_reads_them(data):
    jobs = [
        ("nf-ALIGN_(1)", 2000, None),
        ("nf-ALIGN_(2)", 9000, None),
        ("wrap", 2000, None),
        (UUID, 2000, 11),
        (UUID, 9000, 22),
        (UUID.replace("0b", "ff"), 9000, 11),
        (UUID, 2000, None),
    ]
    rows = [
        ran(job, "COMPLETED", 0, 40, peak, name=name, name_key=key)
        for job, (name, peak, key) in enumerate(jobs, 1)
    ]
    sized = dict.fromkeys(("nf-ALIGN", "rule of job 4", "rule of job 5"), "gpu_mem:11G")
    assert by_name(data, *rows) == {**sized, "wrap": None, UUID: None}


@pytest.mark.parametrize(
    ("state", "keys", "said"),
    [
        (
            "FAILED",
            {},
            "Only a job from sbatch that has a count such as gpu_retry:3 in --gres, and no --no-r",
        ),
        ("CANCELLED", {"retry": 2}, "gpu_retry:2. Its gpu_retry did not apply, since only a job that fails"),
        ("FAILED", {"retry": 2}, 'gpu_retry:2. Its gpu_retry did not apply; see "Which jobs are retried"'),
        ("COMPLETED", {"retry": 2}, "gpu_retry:2. It exited 0, so it could not be retried."),
    ],
)
def test_advice_on_retries_fits_the_job(state, keys, said):
    advice = why(ran(7, state, 0, 4, 448, oom=1, **keys)).advice
    assert said in advice
    assert ("gpu_retry:3" in advice) == (not keys)


def test_a_job_that_was_refused_and_then_cancelled_is_told_both():
    first, second, *_ = why(ran(7, "CANCELLED", 0, 4, 448, oom=1)).why
    assert first.startswith("It ran out of GPU memory")
    assert second == "It was cancelled by its owner."


def test_a_job_that_used_up_its_retries():
    last = ran(7, "FAILED", 2, 16, 448, restarts=2, oom=1, retry=0, no_retry="used_up")
    answer = why(outgrew(7, 0, 4, 2), outgrew(7, 1, 8, 1), last)
    assert "It was not retried again, because it had no retries left." in answer.why
    assert "of the 16G that it was retried with" in answer.why[-1]
    assert answer.next_gres == "gpu_mem:32G,gpu_retry:2"
