"""What fractions would have freed, from a site's own history."""

import re

import pytest
from support.reports import HEADER, TIMES, jobstats, packed, record, row

GIB = 1024
COLUMNS = f"{HEADER}|AllocTRES|TRESUsageInMax|TRESUsageInTot|NTasks"
EARLY, LATE = (
    "|2026-03-02T10:00:00|2026-03-02T11:00:00",
    "|2026-03-02T11:00:00|2026-03-02T12:00:00",
)


def job(number=1, comment="", tres="gres/gpu=1", **how):
    return f"{row(number, comment, **how)}|{tres}|||"


def step(name, memory, total="", tasks="", times=TIMES, busy=100):
    usage = f"cpu=00:00:11,gres/gpumem={memory},gres/gpuutil={busy},mem=1K"
    return f"{name}|step||lab|COMPLETED|{times}|||{usage}|{total and f'gres/gpumem={total}'}|{tasks}"


def observed(peak=9 * GIB, **how):
    return record(80 * GIB, peak, **how)._replace(cap="none")


@pytest.mark.parametrize(
    ("gpus", "steps", "peak"),
    [
        (1, [step("1.batch", "36266M")], 36266),
        (1, [step("1.batch", str(3 << 30))], 3 * GIB),
        (1, [step("1.0", "1.50G", tasks=4)], 6 * GIB),
        (1, [step("1.0", "2G", total="5G", tasks=4)], 5 * GIB),
        (1, [step("1.0", "2G", total="5G")], 5 * GIB),
        (2, [step("1.0", "2G", total="4G", tasks=2)], 2 * GIB),
        (2, [step("1.0", "2G", total="8G", tasks=4)], 4 * GIB),
        (1, [step("1.0", "2G", times=EARLY), step("1.1", "3G", times=LATE)], 3 * GIB),
        (1, [step("1.0", "2G"), step("1.1", "3G", times=LATE)], 5 * GIB),
        (1, [step("1.batch", "0"), step("1.extern", "0")], None),
        (1, [step("11.batch", "2G")], None),
        (1, [], None),
    ],
)
def test_a_peak_from_slurms_steps(data, gpus, steps, peak):
    (found,) = data([COLUMNS, job(tres=f"gres/gpu={gpus}"), *steps], "--whole-gpus")["jobs"]
    assert (found["peak_mib"], found["gpus"], found["gpu_hours"], found["req_mib"]) == (
        peak,
        gpus,
        2 * gpus,
        None,
    )


@pytest.mark.parametrize(
    "comment",
    [
        *("JS1:Short", "JS1:None", jobstats(9)[:60], jobstats(), jobstats(0), jobstats(float("nan"))),
        *(
            packed([]),
            packed({"nodes": {"n1": 3}}),
            packed({"nodes": {"n1": {"gpu_used_memory": {"0": "x"}}}}),
        ),
        packed({"nodes": {}, "more": " " * (5 << 20)}),
    ],
    ids=lambda comment: comment[:9],
)
def test_what_jobstats_did_not_measure_is_unknown(data, comment):
    whole = data([COLUMNS, job(1, comment)], "--gpu-memory", "80G")["whole_gpus"]
    assert (whole["jobs"], whole["measured_jobs"], whole["gpu_hours_freed"], whole["suggestions"]) == (
        1,
        0,
        None,
        [],
    )


SITE = [
    COLUMNS,
    job(1, jobstats(9, 17, busy=50), "gres/gpu=2", name="pair"),
    job(2, jobstats(75), name="full"),
    job(3, "JS1:Short", "gres/gpu:h100=1", user="bob"),
    step("3.batch", "34G"),
    job(4, "JS1:Short", user="bob"),
    job(5, jobstats(9), state="FAILED", name="crash"),
    job(6, record(), "gres/shard=160"),
    job(7, "", "cpu=1"),
]


def test_hours_that_fractions_would_free_are_apart_from_hours_saved(data, report):
    found = data(SITE)
    assert found["total"] == data([COLUMNS, SITE[-2]])["total"]
    suggestions = found["whole_gpus"].pop("suggestions")
    assert found["whole_gpus"] == {
        "jobs": 5,
        "gpu_hours": 12,
        "measured_jobs": 4,
        "measured_gpu_hours": 10,
        "gpu_hours_freed": 4 * 0.75 + 2 * 0.5,
        "gpu_hours_freed_not_busy": 4 * 0.5,
    }
    keys = ("user", "name", "jobs", "unmeasured_jobs", "gpu_hours_freed", "next_gres")
    assert [tuple(map(each.get, keys)) for each in suggestions] == [
        ("alice", "pair", 1, 0, 3, "gpu:2,gpu_mem:20G"),
        ("bob", "train", 2, 1, 1, "gpu_mem:40G"),
    ]
    text = report(SITE).stdout
    assert "would have freed 4.0 of those jobs' 10.0 GPU-hours" in text
    assert "assumed that h100 has 80G" in text
    assert re.search(r"bob +train +1 of 2 .* gpu_mem:40G", text)


def test_filters_keep_a_jobs_steps_and_clip_its_hours(data):
    whole = data(SITE, "-u", "bob", "-S", "2026-03-02T11:00")["whole_gpus"]
    assert (whole["jobs"], whole["gpu_hours"], whole["gpu_hours_freed"]) == (2, 2, 0.5)


def test_an_invoice_can_cover_every_whole_gpu_job(data):
    total = data(SITE, "--whole-gpus", "--by", "account")["total"]
    assert (total["jobs"], total["gpu_hours"], total["gpu_hours_saved"]) == (6, 13, 1)


def test_without_a_gpus_size_there_is_advice_but_no_hours(data, report):
    lines = [
        "JobID|Start|End|AllocTRES|TRESUsageInMax",
        f"1{EARLY}|gres/gpu=1|",
        f"1.0{EARLY}||gres/gpumem=34G",
    ]
    whole = data(lines)["whole_gpus"]
    assert (whole["gpu_hours_freed"], whole["suggestions"][0]["next_gres"]) == (None, "gpu_mem:40G")
    assert re.search("--gpu-memory supplies.*each GPU ran one task", report(lines).stdout, re.DOTALL)
    assert data(lines, "--gpu-memory", "80G")["whole_gpus"]["gpu_hours_freed"] == 0.5


def test_the_agents_record_is_the_best_source(data):
    lines = [f"{COLUMNS}|SystemComment", f"{job(1, jobstats(30))}|{observed()}", f"{step('1.batch', '50G')}|"]
    found = data(lines)
    assert [(each["peak_mib"], each["next_gres"]) for each in found["jobs"]] == [(9 * GIB, "gpu_mem:11G")]
    assert (found["total"]["gpu_hours"], found["total"]["gpu_hours_saved"]) == (2, 0)
    assert found["whole_gpus"]["gpu_hours_freed"] == 2 * 69 / 80


@pytest.mark.parametrize(
    ("comment", "said"),
    [
        (observed(), ["1 whole GPU of 80G", "--gres=gpu_mem:11G"]),
        (observed(70 * GIB), ["--gres=gpu:1", "a good fit"]),
        (observed(oom=1), ["--gres=gpu:1", "ran out of GPU memory"]),
        (jobstats(9, busy=90), ["Jobstats", "--gres=gpu_mem:11G", "busy neighbours would slow it"]),
    ],
    ids=range(4),
)
def test_advice_for_one_whole_gpu_job(report, comment, said):
    text = " ".join(report([COLUMNS, job(1, comment)], "-j", "1").stdout.split())
    assert [words for words in said if words not in text] == []


def test_names_stay_text_in_the_suggestions(report, tmp_path):
    lines = [COLUMNS, job(1, jobstats(9), name="\x1b[2J<i>", user="<u>\x07")]
    assert r"<u>\x07  \x1b[2J<i>" in report(lines).stdout
    report(lines, "--html", str(tmp_path / "page.html"))
    assert r"\x1b[2J&lt;i&gt;" in (tmp_path / "page.html").read_text()
