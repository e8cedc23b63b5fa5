"""job_submit reads a bounded part of each text, in linear time, since slurmctld holds its locks meanwhile.

The work is counted in steps (see lua_steps.lua) and in bytes allocated, so the machine's load has no effect.
"""

import random

import pytest
from support.lua import INTERPRETERS, OWNER, SM, gpus, node

# Counting is slow, so the versions after the oldest are left to the matrix.
pytestmark = pytest.mark.parametrize(
    "make_site",
    [INTERPRETERS[0], *(pytest.param(name, marks=pytest.mark.slow) for name in INTERPRETERS[1:])],
    indirect=True,
    scope="module",
)

MOST_STEPS = 8_000_000
TRES = ("tres_per_node", "tres_per_job", "tres_per_task", "tres_per_socket")
TEXTS = (
    *TRES,
    *("cpus_per_tres", "mem_per_tres", "tres_bind", "tres_freq", "comment", "admin_comment", "name"),
    *("partition", "reservation", "req_nodes", "exc_nodes", "features", "prefer", "script", "dependency"),
    *("std_out", "std_err", "array_inx"),
)
NUMBERS = {
    *("min_nodes", "max_nodes", "num_tasks", "ntasks_per_node", "ntasks_per_tres", "sockets_per_node"),
    *("cpus_per_task", "min_cpus", "pn_min_cpus", "min_mem_per_node", "min_mem_per_cpu", "het_job_offset"),
    *("shared", "core_spec", "thread_spec", "bitflags", "begin_time", "cron_job", "user_id", "job_state"),
    *("time_limit", "requeue", "restart_cnt", "job_id"),
}
PLACES = [
    *(("job", field) for field in TEXTS),
    *(("record", field) for field in (*TRES, "comment", "admin_comment", "name", "partition")),
    *(("environment", field) for field in ("SLURM_TRES_PER_TASK", "SLURM_STEP_ID", "SLURM_NTASKS")),
]

BATCH = {"user_id": OWNER, "script": "#!/bin/sh", "environment": {}}
REQUEST = "sf1/mode/timeslice;gpus/1;req_mib/2048;limit_mib/2048:0"
QUEUED = {"job_id": 7, "job_state": 0, "user_id": OWNER, "partition": "gpu"}
FRACTION = {**QUEUED, "tres_per_node": "gres/shard:8", "tres_per_socket": REQUEST}
RETRIED = {**FRACTION, "tres_per_socket": REQUEST.replace(":0", ";retry/2;most_mib/79360:0")}
#: One for each way through the plugin.
CALLS = {
    "no GPU": {"job": BATCH},
    "whole GPUs": {"job": {**BATCH, "tres_per_node": "gres/gpu:h100:1"}},
    "fraction": {"job": {**BATCH, "tres_per_node": "gres/gpu_mem:auto"}},
    "fraction kept to one type": {"job": {**BATCH, "tres_per_node": "gres/gpu_mem:sm:2G"}},
    "fraction beside": {"job": {**BATCH, "comment": "slurm-fraction(beside=gpu_mem:2G)"}},
    "appending": {"job": {**BATCH, "comment": "slurm-fraction(truncate=)"}},
    "script from a pipe": {"job": {**BATCH, "comment": "slurm-fraction(unread=gpu_mem:2G)"}},
    "forwarded": {"job": {**BATCH, **FRACTION}, "uid": 0},
    "report": {"job": {"comment": "sf1_ended_1_1_1_1:1:done:1:1:1"}, "uid": 0},
    "question": {"job": {"comment": "sf1_refused_7"}},
    "retry": {"job": {"tres_per_node": "gres/gpu_mem:4G,gres/gpu_retry:1"}, "record": RETRIED},
    "update of a fraction": {"job": {}, "record": FRACTION},
    "update of an old fraction": {"job": {}, "record": {**QUEUED, "tres_per_node": "gres/shard:8"}},
    "resize": {"job": {"tres_per_node": "gres/gpu_mem:auto"}, "record": FRACTION},
    "update of whole GPUs": {"job": {}, "record": {**QUEUED, "tres_per_node": "gres/gpu:1"}},
    "root's update": {"job": {}, "record": FRACTION, "uid": 0},
}

HEADS = ("", "gpu_mem:", "gpu_mem:2G,", "shard:8,", "gpu:h100:", "mode:", "n[", "sf1/", "sf1:", "sf1_ended_")
TOKENS = (
    *"a1 ,:=/;.-[]()%\n",
    *(
        "gpu",
        "gpu,",
        "gpu:1,",
        "gpu:h100:1,",
        "shard:1,",
        "gres/",
        "mode",
        "n1,",
        "[1]",
        "[1-2]",
        "sf1/",
        " sf1:",
    ),
    *("slurm-fraction(", "slurm-fraction(beside=", "%2c", "map_"),
)
TAILS = ("", "x", "]", ")", ":0", "G", ",gpu_mem:2G", "," + REQUEST)
#: Each is a head, a unit to repeat, and a tail that a simpler reader takes quadratic time for.
KNOWN = {
    "tres_per_node": [("gpu_mem:2G", ",gpu", "")],
    "tres_per_job": [("", "gpu:1,", "")],
    "tres_per_socket": [("sf1/", "a", ":0"), ("", "sf1/", ","), ("", "sf1/", "," + REQUEST)],
    "admin_comment": [("sf1:", "a", "")],
    "comment": [
        ("slurm-fraction(beside=gpu_mem:2G", ",gpu", ")"),
        ("", "sf1_ended_1_1_1_1:1:done:1:1:1 ", ""),
        ("slurm-fraction(unread=", "a, ", ")"),
    ],
    "partition": [("", "gpu,", "")],
    "req_nodes": [("n[1-60]x[1", ",", "]"), ("", ",", "n1")],
    "exc_nodes": [("n[1-500]x[1", ",", "]")],
}
SCRIPTS = [
    ("#SBATCH --gres=", "a,", ""),
    ("", "#SBATCH --gres=gpu_mem:1G,a\n", ""),
    ("", "#SBATCH --gres=gpu\n#SBATCH hetjob\n", ""),
    ("#SBATCH", " ", "--gres"),
    ("#SBATCH --gpus=", "0", "x"),
    ("", "#SBATCH -G 0\n#SBATCH hetjob\n", ""),
    ("#PBS ", "naccelerators=", ""),
]
SHELL_SCRIPTS = [
    ("#!", "/", ""),
    ("#!/bin/env ", "a/", ""),
    ("#!/bin/sh\n", " ", "x"),
    ("#!/bin/sh\n", "#\n", "x"),
    ("#!/bin/sh\n", "echo $0\n", ""),
    ("#!/bin/sh\necho $0 tail", " ", "x"),
]


@pytest.fixture(scope="module")
def sites(make_site):
    """Between them, they have every setting that makes job_submit read more."""
    split = gpus(2) + gpus(1, mode=SM, gres_type="h100_sm")
    nodes = [node(f"n{number}", split) for number in range(60)] + [node("w1", gpus(2, mode=None, shards=0))]
    nodes.append(node("a1", gpus(1, "a100", SM, "a100_sm")))
    how = {"release": (24, 11), "profiles": {"small": "gpu_mem:2G"}}
    made = [
        make_site(nodes, mix_whole_gpus=False, **how),
        make_site(nodes, sharing=True, backfill_minutes=1440, fraction_partitions={"cpu": "gpu"}, **how),
        make_site(nodes, placement="planner", **how),
    ]
    for site in made:
        site.rules = "{submit = function() return 0 end, modify = function() return 0 end}"
    return made


def call(name, **changes):
    return {"uid": OWNER, **CALLS[name], **changes}


def measure(site, calls):
    """The first calls fill the plugin's caches of nodes."""
    warming = [call(name, is_setup=True) for name in CALLS]
    costs, _, log = site.measure(warming + calls, MOST_STEPS)
    assert max(cost["steps"] for cost in costs) <= MOST_STEPS
    assert log == ""
    return costs[len(warming) :]


def cases_for(into, field):
    """Every way through the plugin that has this field, with the known texts and with a random one."""
    chance = random.Random(f"{into} {field}")
    if field == "script":
        yield from (("script from a pipe", text) for text in SCRIPTS)
        yield from (("fraction", text) for text in SHELL_SCRIPTS)
    for name, base in CALLS.items():
        if into in base or into in base["job"]:
            drawn = chance.choice(HEADS), "".join(chance.sample(TOKENS, 2)), chance.choice(TAILS)
            for text in (*KNOWN.get(field, ()), drawn):
                yield name, text


def costs_by_length(sites, into, field, lengths):
    cases = list(cases_for(into, field))
    for number, site in enumerate(sites):
        share = cases[number :: len(sites)]
        calls = [
            call(name, into=into, field=field, text=text, repeats=length // len(text[1]))
            for name, text in share
            for length in lengths
        ]
        costs = iter(measure(site, calls))
        yield from ((case, [next(costs) for _ in lengths]) for case in share)


@pytest.mark.parametrize(("into", "field"), PLACES)
def test_the_work_is_linear_in_a_text_and_then_stops_growing(sites, into, field):
    lengths = (480, 1920, 1_100_000, 1_500_000)
    for case, (short, long, huge, larger) in costs_by_length(sites, into, field, lengths):
        assert long["steps"] <= 4.5 * short["steps"], case
        assert long["allocated"] <= 4.5 * short["allocated"] + 50_000, case
        assert larger["steps"] <= 1.1 * huge["steps"] + 5000, case
        # What is not read may still be copied, as Slurm copies it.
        assert larger["allocated"] - huge["allocated"] <= 8 * (lengths[3] - lengths[2]), case


def test_every_field_that_the_plugin_reads_is_covered(sites):
    read = {name for site in sites for name in site.measure([call(name) for name in CALLS], MOST_STEPS)[1]}
    assert read - NUMBERS == {*TEXTS, "environment"}


@pytest.mark.parametrize("name", [f"fraction_sizes.d/{OWNER}", f"fraction_sizes.{OWNER}"])
def test_a_huge_history_is_not_read(sites, name):
    ended = {"job": {"comment": f"sf1_ended_{OWNER}_1_1_1:1:done:1:1:1"}, "uid": 0}
    path = sites[0].directory / name
    for unit in ("1", "\n", "\nruns 0 ", "\nruns 0 1:1:done", "\n1 2 3 done", " 1"):
        for each in (call("fraction"), ended):
            path.write_text("version 1" + unit * (2_000_000 // len(unit)))
            (cost,) = measure(sites[0], [each])
            (sites[0].directory / f"fraction_sizes.d/{OWNER}").unlink(missing_ok=True)
            assert cost["steps"] < 400_000, unit
            assert cost["allocated"] < 500_000, unit
    path.unlink(missing_ok=True)


@pytest.fixture(scope="module")
def large_site(make_site):
    """Its h100s have two types, so that even a job of whole GPUs has its node list read."""
    split = gpus(1) + gpus(1, mode=SM, gres_type="h100_sm")
    return make_site([node(f"node-{number:04}.rack.cluster.example.org", split) for number in range(3000)])


@pytest.mark.parametrize("gres", ["gpu_mem:2G", "gpu:h100:1"])
def test_a_list_of_thousands_of_nodes_is_read_and_kept(large_site, gres):
    names = [f"node-{number:04}.rack.cluster.example.org" for number in range(3000)]
    listed = ",".join(names)
    job = large_site.submit(gres, req_nodes=listed, exc_nodes=listed).accepted()
    assert (job["req_nodes"], job["exc_nodes"]) == (listed, listed)
    assert (
        "node cpu1 has" in large_site.submit("gpu_mem:2G", req_nodes=",".join([*names[1:], "cpu1"])).refusal()
    )


@pytest.mark.parametrize(
    "nodes",
    ["n[1-999999999999]", "n[1-2]" * 40, "n[0-9]x[0-9]x[0-9]x[0-2]" + "x" * 30, "n[1-3000]" + "[1]" * 200],
)
def test_a_range_that_names_no_real_nodes_is_not_expanded(large_site, nodes):
    first = call("fraction")
    (_, cost), _, _ = large_site.measure(
        [first, {**first, "job": {**first["job"], "req_nodes": nodes}}], 10**8
    )
    assert cost["steps"] < 300_000


def test_a_user_cannot_grow_the_caches(make_site):
    split = gpus(1) + gpus(1, mode=SM, gres_type="h100_sm")
    site = make_site([node(f"n{number}", split) for number in range(400)])
    jobs = [{"req_nodes": f"x{n}n[1-400]", "tres_per_node": "gres:gpu:h100:1"} for n in range(200)]
    costs, _, _ = site.measure([{"job": job, "uid": OWNER} for job in jobs], MOST_STEPS)
    assert max(cost["kept"] for cost in costs) - costs[1]["kept"] < 3_000_000


@pytest.mark.parametrize("unit", ["x", "nvme:1,", "gpu,"])
def test_a_long_text_changes_nothing_in_a_job_without_a_fraction(site, unit):
    texts = dict.fromkeys(TEXTS, unit * 3000)
    assert site.submit(**texts).accepted().items() >= texts.items()
    assert site.modify({}, **texts).accepted().items() >= texts.items()


def test_a_request_is_found_behind_a_long_comment(site):
    job = site.submit("shard:1", comment="x" * 20000 + " slurm-fraction(gres=gpu_mem:2G)").accepted()
    assert (job["tres_per_node"], job["comment"]) == ("gres:shard:8", "x" * 20000)


def test_padding_hides_no_shards_from_slurms_limit(split_site):
    """A tidied list would be short enough for Slurm, with shards that were never checked."""
    padded = "gres/gpu:h100:1" + "," * 3000 + "gres/shard:8"
    assert split_site.submit(tres_per_node=padded).accepted()["tres_per_node"] == padded
