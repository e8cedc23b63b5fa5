"""`report` promises no more of fractions than `simulate` finds in the same saved file."""

import json
import random

import pytest
from click.testing import CliRunner
from support.reports import jobstats, source_of

from slurm_fraction.cli import main
from slurm_fraction.slurm.nodes.capacity import GpuNode

GPUS, JOBS = 4, 300
COLUMNS = "JobID|JobName|User|State|Submit|Start|End|Timelimit|AllocTRES|AdminComment|TRESUsageInMax"


def site(kinds, chance, by_slurm=0):
    """Whole-GPU jobs that are all submitted at once. A kind is its GiB and SM use on each GPU, and its GPUs.

    The CPUs and RAM of its AllocTRES may follow.
    Jobstats has measured them, except for the part `by_slurm`, which have only the figures of a step.
    """
    lines = [COLUMNS]
    for job in range(1, JOBS + 1):
        gib, sm_pct, gpus, *host = chance.choice(kinds)
        times = f"1000|1000|{1000 + chance.randint(1800, 7200)}|1-00:00:00"
        rest = f"{gib}-{sm_pct}|alice|COMPLETED|{times}|gres/gpu:h100={gpus},node=1{''.join(host)}"
        if by_slurm and chance.random() < by_slurm:
            lines += [f"{job}|{rest}||", f"{job}.batch|{rest}||gres/gpumem={gib}G,gres/gpuutil={sm_pct}"]
        else:
            lines.append(f"{job}|{rest}|{jobstats(*[gib] * gpus, busy=sm_pct)}|")
    return lines


def promised_and_found(data, tmp_path, lines):
    whole = data(lines)["whole_gpus"]
    promised = whole["gpu_hours_freed"] or 0
    assert sum(each["gpu_hours_freed"] or 0 for each in whole["suggestions"]) <= promised + 0.01
    return promised, freed_in_replay(tmp_path, lines, f"--cluster=1x{GPUS}")


def freed_in_replay(tmp_path, lines, nodes):
    """The fewest GPU-hours that fractions free.

    Jobs wait until the last has started, so up to then a replay needs every GPU.
    """
    saved = tmp_path / "jobs.txt"
    saved.write_text("\n".join(lines) + "\n")
    argv = ["simulate", "replay", f"--jobs={saved}", nodes, "--json"]
    policies = ["--policy=backfill", "--policy=planner"]
    results = json.loads(CliRunner().invoke(main, argv + policies, catch_exceptions=False).stdout)["results"]
    shared = [GPUS * row["max_wait_hours"] for row in results if row["sharing"] != "whole"]
    held_whole = [GPUS * row["max_wait_hours"] for row in results if row["sharing"] == "whole"]
    # Where no job can be a fraction, there is no scenario of whole GPUs to compare with.
    return max(max(held_whole, default=0) - max(shared), 0)


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_frees_what_was_promised(data, tmp_path, seed):
    chance = random.Random(seed)
    sizes, uses = (1, 3, 5, 8, 13, 17, 23, 30, 34, 45, 60), (0, 2, 5, 10, 20, 25, 33, 45, 50, 70, 100)
    kinds = [
        (chance.choice(sizes), chance.choice(uses), chance.choice((1, 1, 1, 1, 2, 4)))
        for _ in range((1, 2, 3, 6, 30)[seed % 5])
    ]
    promised, found = promised_and_found(data, tmp_path, site(kinds, chance, (0, 0, 0.5, 1)[seed % 4]))
    assert promised <= found


@pytest.mark.parametrize(
    "kinds",
    [[(5, 10, 1)], [(17, 25, 1), (1, 2, 1)], [(23, 33, 4), (13, 45, 1)], [(5, 100, 1), (5, 5, 1)]],
    ids=("light", "mixed", "gaps", "half busy"),
)
@pytest.mark.parametrize("by_slurm", [0, 0.8])
def test_the_promise_is_no_empty_one(data, tmp_path, kinds, by_slurm):
    promised, found = promised_and_found(data, tmp_path, site(kinds, random.Random(0), by_slurm))
    assert 0 < 0.4 * found < promised <= found


def on_a_node(tmp_path, lines, cpus=64, ram_mib=512_000):
    """What `report` promises where it knows the node, and what a replay on that node finds."""
    header, *rows = lines
    text = "\n".join([f"{header}|Partition", *(f"{row}|gpu" for row in rows), ""])
    nodes = [
        GpuNode("gpu", cpus, ram_mib, GPUS, frozenset(["h100"])),
        # These have less, but could not have run the jobs.
        GpuNode("other", cpus // 2, ram_mib, GPUS, frozenset(["h100"])),
        GpuNode("gpu", cpus // 2, ram_mib, GPUS, frozenset(["t4"])),
    ]
    source = source_of(text, nodes)
    assert list(source) == []
    promised = source.whole.gpu_hours_freed
    assert sum(each.gpu_hours_freed or 0 for each in source.whole.suggestions) <= promised + 0.01
    listed = tmp_path / "nodes.csv"
    listed.write_text(f"gpu,cpu_milli,memory_mib\n{GPUS},{1000 * cpus},{ram_mib}\n")
    return promised, freed_in_replay(tmp_path, lines, f"--nodes={listed}")


@pytest.mark.parametrize(
    "hosts",
    [
        [",cpu=1,mem=4G", ",cpu=8,mem=200G"],
        [",cpu=16,mem=120G"],
        [",cpu=16,mem=1G"],
        [",cpu=1,mem=120G"],
        [",cpu=4,mem=1G", ",cpu=30,mem=1G"],
    ],
    ids=("only two fit", "both", "cpus", "ram", "others take them"),
)
def test_next_to_nothing_is_freed_where_cpus_or_ram_run_out(tmp_path, hosts):
    lines = site([(5, 10, 1, host) for host in hosts], random.Random(0))
    promised, found = on_a_node(tmp_path, lines)
    assert promised <= min(found, 1)


@pytest.mark.parametrize("host", [",cpu=8,mem=10G", ",cpu=1,mem=40G", ",cpu=1,mem=1G"])
def test_what_cpus_and_ram_allow_is_promised(tmp_path, host):
    promised, found = on_a_node(tmp_path, site([(5, 10, 1, host)], random.Random(0)))
    assert 0 < 0.5 * found < promised <= found


@pytest.mark.parametrize("seed", range(10))
def test_any_mix_of_cpus_and_ram_frees_what_was_promised(tmp_path, seed):
    chance = random.Random(seed)
    kinds = []
    for _ in range((1, 2, 3, 6, 30)[seed % 5]):
        gpus = chance.choice((1, 1, 1, 2))
        cpus, gib = chance.choice((1, 2, 4, 6, 8, 12, 24)), chance.choice((4, 16, 32, 60, 100, 200))
        host = f",cpu={gpus * cpus},mem={gpus * gib}G"
        kinds.append((chance.choice((1, 5, 17)), chance.choice((2, 10, 25, 100)), gpus, host))
    promised, found = on_a_node(tmp_path, site(kinds, chance))
    assert promised <= found
