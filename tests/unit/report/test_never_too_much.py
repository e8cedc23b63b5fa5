"""For any history, a whole-GPU job's size fits its card and its true peak, and rests on nothing unseen."""

import io
import random
import re
from pathlib import Path
from typing import NamedTuple

import pytest
from support.reports import NO_SIZES, packed, record

from slurm_fraction.core.sizes import parse_mib
from slurm_fraction.planner.simulator import history

HEADER = "JobID|JobName|User|State|Submit|Start|End|Timelimit|AllocTRES|AdminComment"
HEADER += "|TRESUsageInMax|TRESUsageInTot|NTasks"
TIMES = "1000|1000|8200|1-00:00:00"
#: Each type in AllocTRES, and the GiB that its cards truly have.
CARDS = {"t4": 16, "v100": 32, "a100": 80, "a100_40gb": 40, "h200": 141, "": 24}
STATES = ("COMPLETED",) * 8 + ("TIMEOUT", "CANCELLED by 5", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY")


class Job(NamedTuple):
    name: str
    card_mib: int
    peak_mib: int
    #: Whether the file shows all of its use, and the size of its cards.
    is_known: bool
    has_finished: bool
    rows: list


def by_jobstats(chance, used, card_mib, fault):
    node = {
        "gpu_used_memory": {str(at): mib << 20 for at, mib in enumerate(used)},
        "gpu_total_memory": {str(at): card_mib << 20 for at in range(len(used))},
        "gpu_utilization": {str(at): chance.choice((5, 30, 95)) for at in range(len(used))},
    }
    if fault:
        node["gpu_used_memory"]["0"] = chance.choice((0, None, True, -1, 2**64 - 1, 3 * card_mib << 20))
        if chance.random() < 0.3:
            del node["gpu_used_memory"]["0"]
    return packed({"nodes": {"n1": node}})


def by_slurm(chance, used, fault):
    """Each step's name and usage. The work is in the middle step, as one task or as one for each GPU."""
    tasks = chance.choice(([sum(used)], used))
    work = f"gres/gpumem={max(tasks)}M,gres/gpuutil=20|gres/gpumem={sum(tasks)}M|{len(tasks)}"
    small = "gres/gpumem=300M,gres/gpuutil=5|gres/gpumem=300M|1"
    steps = {"batch": chance.choice((small, "gres/gpumem=0||1")), "0": small, "1": work, "2": small}
    if fault:
        unseen = [f"gres/gpumem={size}|gres/gpumem={size}|1" for size in ("0", *NO_SIZES)]
        steps["1"] = chance.choice((*unseen, "cpu=00:00:01||1", "||", f"gres/gpumem={max(tasks)}M||", None))
    return {name: usage for name, usage in steps.items() if usage}


def generated(chance, number):
    model, gib = chance.choice(list(CARDS.items()))
    card_mib, gpus, state = gib * 1024, chance.choice((1, 1, 1, 2, 4)), chance.choice(STATES)
    most = card_mib * chance.choice((0.1, 0.1, 0.3, 0.8, 1))
    used = [int(most * chance.uniform(0.5, 1)) for _ in range(gpus)]
    source, fault = chance.choice(("ours", "jobstats", "slurm")), chance.random() < 0.15
    comment, steps = "", {}
    if source == "ours":
        comment = record(card_mib, None if fault else max(used), gpus=gpus, gpu_mib=card_mib)
        comment = comment._replace(cap="none")
    elif source == "jobstats":
        comment = by_jobstats(chance, used, card_mib, fault)
    else:
        steps = by_slurm(chance, used, fault)
    name, tres = f"work{chance.randrange(100)}", f"gres/gpu{model and ':'}{model}={gpus},node=1"
    rows = [f"{number}|{name}|alice|{state}|{TIMES}|{tres}|{comment}|||"]
    rows += [f"{number}.{step}|step||COMPLETED|{TIMES}|{tres}||{usage}" for step, usage in steps.items()]
    is_known = not fault and (source != "slurm" or bool(model))
    return Job(name, card_mib, max(used), is_known, state.startswith(("COMPLETED", "TIMEOUT", "CANC")), rows)


def size_in(gres):
    match = re.search(r"gpu_mem:([^,]+)", gres or "")
    return match and parse_mib(match[1])


def assert_holds(mib, jobs):
    for job in jobs:
        assert job.is_known, job
        assert job.peak_mib < mib <= 0.9 * job.card_mib, job
    assert any(job.has_finished for job in jobs), jobs


@pytest.fixture(params=range(8))
def site(request):
    chance = random.Random(request.param)
    jobs = [generated(chance, number) for number in range(1, 251)]
    return jobs, [HEADER, *(row for job in jobs for row in job.rows)]


def test_a_jobs_size(data, site):
    jobs, lines = site
    sizes = {int(row["job_id"]): size_in(row["next_gres"]) for row in data(lines, "--whole-gpus")["jobs"]}
    for number, job in enumerate(jobs, 1):
        if sizes[number]:
            assert_holds(sizes[number], [job])
    assert len(list(filter(None, sizes.values()))) > 50


@pytest.mark.parametrize("options", [[], ["--whole-gpus"]])
def test_a_names_size(data, site, options):
    jobs, lines = site
    found = data(lines, "--by=name", *options)
    rows = found["whole_gpus"]["suggestions"] + (found["names"] if options else [])
    sizes = [(row["name"], mib) for row in rows if (mib := size_in(row["next_gres"]))]
    for name, mib in sizes:
        assert_holds(mib, [job for job in jobs if job.name == name])
    assert len(sizes) > 10


def test_simulate_shrinks_just_the_jobs_that_report_gives_a_size(data, site):
    jobs, lines = site
    advised = {row["job_id"] for row in data(lines, "--whole-gpus")["jobs"] if size_in(row["next_gres"])}
    with io.BufferedReader(io.BytesIO("\n".join(lines).encode())) as file:
        entries = history.read_jobs(Path("jobs"), file, None).entries
    assert {entry.name for entry in entries if entry.shape.size} == advised
    for entry, job in zip(entries, jobs):
        assert not entry.shape.size or entry.shape.size * job.card_mib > 1000 * job.peak_mib
