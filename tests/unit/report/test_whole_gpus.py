"""What fractions would have freed, from a site's own history."""

import re

import pytest
from support.reports import HEADER, NO_SIZES, TIMES, jobstats, packed, record, row

GIB = 1024
COLUMNS = f"{HEADER}|AllocTRES|TRESUsageInMax|TRESUsageInTot|NTasks"
EARLY, LATE = (
    "|2026-03-02T10:00:00|2026-03-02T11:00:00",
    "|2026-03-02T11:00:00|2026-03-02T12:00:00",
)


def job(number=1, comment="", tres="gres/gpu=1", **how):
    return f"{row(number, comment, **how)}|{tres}|||"


def step(name, memory, total="", tasks="", times=TIMES, busy=100, tres=""):
    """Without `memory`, Slurm has left gres/gpumem out."""
    usage = f"cpu=00:00:11,{f'gres/gpumem={memory},' if memory else ''}gres/gpuutil={busy},mem=1K"
    return f"{name}|step||lab|COMPLETED|{times}||{tres}|{usage}|{total and f'gres/gpumem={total}'}|{tasks}"


def freed(hours, places):
    """By jobs of which so many fit one GPU."""
    return round(hours * (1 - 1 / (0.7 * places)), 4)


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
        # Slurm does not say which GPU a task used, so those of a node may all have used the same.
        (2, [step("1.0", "2G", total="4G", tasks=2)], 4 * GIB),
        (2, [step("1.0", "2G", total="4G", tasks=2, tres="gres/gpu=2,node=2")], 2 * GIB),
        (1, [step("1.0", "2G", tasks=1, times=EARLY), step("1.1", "3G", tasks=1, times=LATE)], 3 * GIB),
        (1, [step("1.0", "2G", tasks=1), step("1.1", "3G", tasks=1, times=LATE)], 5 * GIB),
        (1, [step("1.batch", "0"), step("1.extern", "0"), step("1.0", "2G", tasks=1)], 2 * GIB),
        (1, [step("1.batch", "2G"), step("1.extern", None)], 2 * GIB),
        # sacct --units=T rounds 35G to this.
        (1, [step("1.batch", "0.03T")], 36701),
        (1, [step("1.0", "2G")], None),
        (1, [step("1.batch", "4G"), step("1.0", "0", tasks=1)], None),
        (1, [step("1.batch", "4G"), step("1.0", None, tasks=1)], None),
        (1, [step("1.batch", None), step("1.0", "4G", tasks=1)], None),
        (1, [step("1.batch", "4G"), step("1.extern", "16384P")], None),
        (1, [step("1.1", "2G", tasks=1)], None),
        (1, [step("1.0", "2G", tasks=1), step("1.2", "2G", tasks=1)], None),
        *((1, [step("1.batch", memory)], None) for memory in NO_SIZES),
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
        *(jobstats(81), jobstats(2**34), jobstats(-1), jobstats(9, 0), jobstats(9, float("inf"))),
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
    step("3.batch", "34G", busy=40),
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
        "gpu_hours_freed": freed(4 + 2, 2),
        "gpu_hours_freed_not_busy": freed(4 + 2, 2),
        "busy_jobs": 0,
        "sm_unknown_jobs": 0,
        "cpus_needed_per_gpu": None,
        "ram_mib_needed_per_gpu": None,
    }
    keys = ("user", "name", "jobs", "unmeasured_jobs", "gpu_hours_freed", "next_gres")
    assert [tuple(map(each.get, keys)) for each in suggestions] == [
        ("alice", "pair", 1, 0, freed(4, 2), "gpu:2,gpu_mem:20G"),
    ]
    text = report(SITE).stdout
    assert "would have freed 1.7 of those jobs' 10.0 GPU-hours" in text
    assert "assumed that h100 has 80G" in text
    assert "no suggestion for 1 job name with a job whose peak or GPU size is unknown" in text
    assert re.search(r"alice +pair +1 .* gpu:2,gpu_mem:20G", text)


@pytest.mark.parametrize(
    "comment", [jobstats(5, busy=100), observed(5 * GIB, sm=100)], ids=("jobstats", "ours")
)
def test_small_jobs_that_keep_their_gpus_busy_free_nothing_and_keep_them(data, report, comment):
    lines = [COLUMNS, *(job(number, comment) for number in range(1, 1001))]
    found = data(lines, "--whole-gpus")
    whole = found["whole_gpus"]
    assert (whole["gpu_hours_freed"], whole["gpu_hours_freed_not_busy"], whole["suggestions"]) == (0, 0, [])
    assert {each["next_gres"] for each in found["jobs"]} == {"gpu:1"}
    assert "only slow the 1,000 jobs that kept whole GPUs busy" in report(lines).stdout


def test_a_busy_job_keeps_a_gpu_whose_size_is_unknown(data):
    found = data([COLUMNS, job(1, jobstats(5, busy=100, total_gib=0))], "--whole-gpus")
    assert (found["jobs"][0]["next_gres"], found["whole_gpus"]["suggestions"]) == ("gpu:1", [])


@pytest.mark.parametrize(("highest", "hours"), [(0, None), (20, freed(2, 5)), (51, None), (100, None)])
def test_without_a_mean_sm_use_only_a_low_highest_sample_frees_anything(data, report, highest, hours):
    lines = [COLUMNS, job(1, tres="gres/gpu:h100=1"), step("1.batch", "4G", busy=highest)]
    whole = data(lines)["whole_gpus"]
    assert whole["gpu_hours_freed"] == whole["suggestions"][0]["gpu_hours_freed"] == hours
    assert whole["sm_unknown_jobs"] == (hours is None)
    assert ("1 job whose mean SM use is unknown" in report(lines).stdout) == (hours is None)


def test_a_mig_slice_frees_at_most_its_part_of_a_gpu(data):
    def of_slice(used_gib):
        line = job(1, jobstats(used_gib, total_gib=10)).replace("gres/gpu=1", "gres/gpu:1g.10gb=1,gres/gpu=1")
        whole = data([COLUMNS, line])["whole_gpus"]
        return whole["gpu_hours"], whole["gpu_hours_freed"]

    assert of_slice(8) == (round(2 / 7, 4), 0)
    assert of_slice(1) == (round(2 / 7, 4), freed(2 / 7, 5))


def test_filters_keep_a_jobs_steps_and_clip_its_hours(data):
    whole = data(SITE, "-u", "bob", "-S", "2026-03-02T11:00")["whole_gpus"]
    assert (whole["jobs"], whole["gpu_hours"], whole["gpu_hours_freed"]) == (2, 2, freed(1, 2))


def test_an_invoice_can_cover_every_whole_gpu_job(data):
    total = data(SITE, "--whole-gpus", "--by", "account")["total"]
    assert (total["jobs"], total["gpu_hours"], total["gpu_hours_saved"]) == (6, 13, 1)


def test_without_a_gpus_size_there_are_neither_hours_nor_advice(data, report):
    lines = [COLUMNS, job(), step("1.batch", "34G", busy=30)]
    found = data(lines, "--whole-gpus")
    whole = found["whole_gpus"]
    assert (whole["gpu_hours_freed"], whole["suggestions"], found["jobs"][0]["next_gres"]) == (None, [], None)
    assert "--gpu-memory supplies" in report(lines).stdout
    assert "size of its GPU is unknown" in " ".join(report(lines, "-j", "1").stdout.split())
    whole = data(lines, "--gpu-memory", "80G")["whole_gpus"]
    assert (whole["gpu_hours_freed"], whole["suggestions"][0]["next_gres"]) == (freed(2, 2), "gpu_mem:40G")


def test_a_file_without_the_number_of_tasks_is_told_so(report):
    assert "NTasks or TRESUsageInTot supplies" in report([COLUMNS, job(), step("1.0", "2G")]).stdout


def test_a_step_whose_sm_use_is_unknown_leaves_the_jobs_unknown(data):
    steps = [step("1.batch", "2G", busy=10), step("1.0", "2G", tasks=1, busy=0)]
    whole = data([COLUMNS, job(tres="gres/gpu:h100=1"), *steps])["whole_gpus"]
    assert (whole["gpu_hours_freed"], whole["sm_unknown_jobs"]) == (None, 1)


@pytest.mark.parametrize(
    ("tres", "memory", "stated", "advice"),
    [
        ("gres/gpu=4", "120000M", "80G", (None, None)),
        ("gres/gpu:h100=4", "120000M", None, (None, None)),
        ("gres/gpu=4", "120000M", None, (120000, None)),
        ("gres/gpu=4", "75G", "80G", (None, None)),
        ("gres/gpu=4", "17G", "80G", (17 * GIB, "gpu:4,gpu_mem:20G")),
        ("gres/gpu=1", "75G", "80G", (75 * GIB, "gpu:1")),
        ("gres/gpu=1", "81G", "80G", (None, None)),
        # An a100 has 40G or 80G. No t4 has more than 16G, whatever is stated for the other jobs.
        ("gres/gpu:a100=1", "50G", None, (50 * GIB, None)),
        ("gres/gpu:a100=1", "50G", "80G", (50 * GIB, "gpu_mem:58G")),
        ("gres/gpu:a100_40gb=1", "38G", "80G", (38 * GIB, "gpu:1")),
        ("gres/gpu:t4=1", "15G", "80G", (15 * GIB, "gpu:1")),
        ("gres/gpu:a100=1,gres/gpu:t4=1", "15G", "80G", (None, None)),
    ],
)
def test_no_advice_is_beyond_the_card(data, tres, memory, stated, advice):
    options = ["--gpu-memory", stated] if stated else []
    found = data([COLUMNS, job(tres=tres), step("1.batch", memory)], "--whole-gpus", *options)
    assert (found["jobs"][0]["peak_mib"], found["jobs"][0]["next_gres"]) == advice
    suggested = [each["next_gres"] for each in found["whole_gpus"]["suggestions"]]
    assert suggested == [gres for gres in advice[1:] if gres and "gpu_mem" in gres]


def test_no_advice_is_beyond_what_the_sites_cards_offer(data, tmp_path):
    config = tmp_path / "fraction.yaml"
    config.write_text("version: 1\nmodels:\n  big: {memory: 80G, reserve: 20G}\n")
    lines = [COLUMNS, job(1, jobstats(50), "gres/gpu:big=1"), job(2, jobstats(55), "gres/gpu:big=1")]
    found = data(lines, "--whole-gpus", f"--config={config}")["jobs"]
    assert [each["next_gres"] for each in found] == ["gpu_mem:58G", "gpu:1"]


@pytest.mark.parametrize(
    ("jobs", "gres"),
    [
        ([job(1, jobstats(5)), job(2, jobstats(9, total_gib=16))], "gpu_mem:11G"),
        ([job(1, jobstats(50)), job(2, jobstats(9, total_gib=16))], None),
        ([job(1, jobstats(20)), job(2, jobstats(15, total_gib=16))], "gpu:1"),
        ([job(1, jobstats(5)), job(2, jobstats(68), state="FAILED")], "gpu:1"),
        ([job(1, jobstats(5)), job(2, jobstats(9), state="FAILED")], "gpu_mem:11G"),
        ([job(1, jobstats(5)), job(2, jobstats(9, total_gib=0))], None),
        ([job(1, jobstats(5)), job(2, "JS1:Short")], None),
        ([job(1, observed()), job(2, observed(None))], None),
    ],
    ids=range(8),
)
def test_a_names_size_holds_for_each_of_its_jobs(data, jobs, gres):
    found = data([COLUMNS, *jobs], "--whole-gpus", "--by=name")
    assert found["names"][0]["next_gres"] == gres
    suggested = [each["next_gres"] for each in found["whole_gpus"]["suggestions"]]
    assert suggested == ([gres] if gres and gres != "gpu:1" else [])


def test_a_job_that_is_not_listed_still_leaves_its_names_size_unknown(data, report, tmp_path):
    lines = [COLUMNS, job(1, observed()), job(2)]
    assert data(lines, "--by=name")["names"][0]["next_gres"] is None
    report(lines, "--by=name", "--html", str(tmp_path / "page.html"))
    assert "gpu_mem:" not in (tmp_path / "page.html").read_text().partition("<h2>Whole GPUs")[0]
    # Someone who has moved to fractions is advised by those.
    assert data([COLUMNS, job(1, record()), job(2)], "--by=name")["names"][0]["next_gres"] == "gpu_mem:11G"


@pytest.mark.parametrize("size", ["0G", "0M", "0.0k"])
def test_a_gpu_without_memory_is_refused(report, size):
    assert "give 1M or more" in report([COLUMNS], "--gpu-memory", size, exits=2).stderr


@pytest.mark.parametrize(
    ("tres", "needs", "said"),
    [
        ("cpu=16,gres/gpu=1,mem=120G,node=1", (112, 840 * GIB), "112 CPUs and 840G of RAM"),
        ("cpu=2K,gres/gpu=1,mem=0.50T", (14336, 3584 * GIB), "14,336 CPUs"),
        ("cpu=1,gres/gpu=1", (7, None), "7 CPUs and enough RAM"),
        ("gres/gpu=1", (None, None), "enough CPUs and enough RAM"),
    ],
)
def test_a_saved_file_says_what_the_nodes_must_have(data, report, tres, needs, said):
    lines = [COLUMNS, job(1, jobstats(5, busy=10), tres)]
    whole = data(lines)["whole_gpus"]
    assert whole["gpu_hours_freed"] == freed(2, 10)
    assert (whole["cpus_needed_per_gpu"], whole["ram_mib_needed_per_gpu"]) == needs
    assert f"to share the GPUs, but only on nodes with {said}" in report(lines).stdout


@pytest.mark.parametrize(
    ("keys", "hours"),
    [({"sm_series": "0,na,0,0"}, freed(2, 4)), ({"sm_series": "0,na,na"}, 0), ({"end": "lost"}, None)],
)
def test_time_that_a_record_did_not_see_frees_nothing(data, keys, hours):
    assert data([COLUMNS, job(1, observed(sm=0, **keys))])["whole_gpus"]["gpu_hours_freed"] == hours


@pytest.mark.parametrize(
    "comment", [jobstats(5, busy=10), observed(5 * GIB, sm=10)], ids=("jobstats", "ours")
)
def test_suspended_time_frees_nothing_and_makes_no_job_look_light(data, comment):
    lines = [f"{COLUMNS}|Suspended", f"{job(1, comment)}|01:00:00"]
    assert data(lines)["whole_gpus"]["gpu_hours_freed"] == freed(1, 5)


def test_a_job_that_was_suspended_throughout_has_no_known_sm_use(data):
    found = data([f"{COLUMNS}|Suspended", f"{job(1, jobstats(5, busy=10))}|02:00:00"])["whole_gpus"]
    assert (found["busy_jobs"], found["sm_unknown_jobs"]) == (0, 1)


def test_the_agents_record_is_the_best_source(data):
    lines = [f"{COLUMNS}|SystemComment", f"{job(1, jobstats(30))}|{observed()}", f"{step('1.batch', '50G')}|"]
    found = data(lines)
    assert [(each["peak_mib"], each["next_gres"]) for each in found["jobs"]] == [(9 * GIB, "gpu_mem:11G")]
    assert (found["total"]["gpu_hours"], found["total"]["gpu_hours_saved"]) == (2, 0)
    assert found["whole_gpus"]["gpu_hours_freed"] == freed(2, 5)


@pytest.mark.parametrize(
    ("comment", "said"),
    [
        (observed(), ["1 whole GPU of 80G", "--gres=gpu_mem:11G"]),
        (observed(70 * GIB), ["--gres=gpu:1", "a good fit"]),
        (observed(oom=1), ["--gres=gpu:1", "ran out of GPU memory"]),
        (jobstats(9, busy=60), ["Jobstats", "--gres=gpu_mem:11G", "busy neighbours would slow it"]),
        (jobstats(9, busy=90), ["--gres=gpu:1", "sharing would only slow it"]),
        (observed(sm=None), ["--gres=gpu_mem:11G", "mean SM use is unknown"]),
    ],
    ids=range(6),
)
def test_advice_for_one_whole_gpu_job(report, comment, said):
    text = " ".join(report([COLUMNS, job(1, comment)], "-j", "1").stdout.split())
    assert [words for words in said if words not in text] == []


def test_names_stay_text_in_the_suggestions(report, tmp_path):
    lines = [COLUMNS, job(1, jobstats(9), name="\x1b[2J<i>", user="<u>\x07")]
    assert r"<u>\x07  \x1b[2J<i>" in report(lines).stdout
    report(lines, "--html", str(tmp_path / "page.html"))
    assert r"\x1b[2J&lt;i&gt;" in (tmp_path / "page.html").read_text()
