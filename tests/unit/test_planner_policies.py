"""The policies, through replays small enough to work out by hand, and through properties of random ones."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_fraction.core.request import Mode
from slurm_fraction.planner import policies
from slurm_fraction.planner.chooser import Chooser
from slurm_fraction.planner.cluster import Cluster
from slurm_fraction.planner.model import WHOLE, PlannedJob, Shape, Slot, weight_of
from slurm_fraction.planner.simulator.replay import Task, measure, replay
from slurm_fraction.planner.simulator.scenario import Scenario, suggest_sm_gpus
from slurm_fraction.planner.simulator.study import Setup, study_packing, study_replay
from slurm_fraction.planner.simulator.workload import HOUR, node

SM, SLICE = Mode.SM, Mode.TIMESLICE


def task(name, shape, submit=0, run=100, limit=None, weight=1, sm_pct=0):
    return Task(PlannedJob(name, shape, submit, limit or run, weight), run, sm_pct)


def starts(nodes, tasks, policy):
    return {run.task.job.name: run.start for run in replay(nodes, tasks, Scenario(policy, "dynamic"))}


def place(nodes, policy, running, shape, seen=(), spread=False):
    cluster = Cluster(nodes)
    for held, slot in running:
        cluster.start(PlannedJob("", held), (slot,), 0)
    rule = policies.named(policy, cluster, seen, spread=spread).rule
    for other in [*seen, shape]:
        rule.observe(other)
    return Chooser(cluster, rule).best(shape)


BLOCKED = [
    task("running", Shape(1)),
    task("wide", Shape(2), 1),
    task("too long", Shape(1), 2, run=10, limit=200),
    task("short", Shape(1), 3, run=50),
]


def test_fifo_lets_nothing_pass():
    assert starts([node(2)], BLOCKED, "fifo") == {"running": 0, "wide": 100, "too long": 200, "short": 200}


@pytest.mark.parametrize("policy", sorted(set(policies.NAMES) - {"fifo"}))
def test_backfill_goes_by_limits_and_not_by_true_run_times(policy):
    assert starts([node(2)], BLOCKED, policy) == {"running": 0, "wide": 100, "too long": 200, "short": 3}


@pytest.mark.parametrize(("mode", "start"), [(SM, 2), (SLICE, 200)])
def test_a_long_job_may_start_beside_a_reservation_of_its_own_mode(mode, start):
    tasks = [
        task("running", Shape(1, 700, mode=mode)),
        task("blocked", Shape(1, 600, mode=SM), 1),
        task("long", Shape(1, 300, mode=mode), 2, run=1000),
    ]
    assert starts([node(1)], tasks, "backfill") == {"running": 0, "blocked": 100, "long": start}


@pytest.mark.parametrize("policy", ["priority", "planner"])
def test_the_heavier_of_two_like_jobs_goes_first(policy):
    tasks = [task("running", Shape(1)), task("light", Shape(1), 1), task("heavy", Shape(1), 2, weight=4)]
    assert starts([node(1)], tasks, policy) == {"running": 0, "heavy": 100, "light": 200}


def test_a_large_job_is_not_starved_by_an_endless_overload_of_urgent_short_ones():
    stream = [task(str(at), Shape(1), 5 * at, run=60, weight=4) for at in range(4000)]
    tasks = [*stream[:10], task("large", Shape(4), 50, run=600), *stream[10:]]
    assert starts([node(4)], tasks, "priority")["large"] >= 60_000
    # At worst it yields to what arrives within ten of its limits: 1,200 jobs, of 15 s each on four GPUs.
    assert starts([node(4)], tasks, "planner")["large"] <= 1212 * 15 + 60


@pytest.mark.parametrize(("commonest", "gpu"), [(300, 1), (500, 0)])
def test_the_planner_keeps_the_gap_that_the_jobs_seen_so_far_would_fill(commonest, gpu):
    running = [(Shape(1, 700), Slot(0, (0,))), (Shape(1, 500), Slot(0, (1,)))]
    assert place([node(2)], "planner", running, Shape(1, 200), [Shape(1, commonest)] * 200) == (
        Slot(0, (gpu,)),
    )


def test_the_planner_keeps_cpus_beside_free_gpus():
    nodes = [node(2, cpu=16), node(2, cpu=64)]
    assert place(nodes, "planner", [], Shape(0, cpu=16), [Shape(1, cpu=8)] * 9) == (Slot(1, ()),)


def test_the_planner_spares_a_model_that_others_need():
    nodes = [node(1, model="h100"), node(1, model="t4")]
    assert place(nodes, "planner", [], Shape(1), [Shape(1, models=frozenset(["h100"]))]) == (Slot(1, (0,)),)


def test_a_fraction_takes_the_same_gpu_on_each_of_its_nodes():
    running = [(Shape(1), Slot(0, (0,))), (Shape(1), Slot(1, (1,)))]
    shape = Shape(1, 500, nodes=2)
    assert place([node(3)] * 2, "first-fit", running, shape) == (Slot(0, (2,)), Slot(1, (2,)))
    assert place([node(2)] * 2, "first-fit", running, shape) is None


@pytest.mark.parametrize(("policy", "gpu"), [("spread", 1), ("planner", 0)])
def test_slurm_spreads_by_memory_and_the_planner_by_jobs(policy, gpu):
    running = [(Shape(1, 600), Slot(0, (0,))), *[(Shape(1, 100), Slot(0, (1,)))] * 2]
    assert place([node(2)], policy, running, Shape(1, 100), spread=True) == (Slot(0, (gpu,)),)


@pytest.mark.parametrize("policy", ["spread", "planner"])
def test_a_fraction_on_several_nodes_takes_a_gpu_that_is_empty_on_all(policy):
    running = [(Shape(1, 100), Slot(0, (0,))), (Shape(1, 100), Slot(1, (1,)))]
    found = place([node(3)] * 2, policy, running, Shape(1, 100, nodes=2), spread=True)
    assert found == (Slot(0, (2,)), Slot(1, (2,)))


def gpus_of_two_fractions(nodes, waiting):
    tasks = [task(str(at), shape) for at, shape in enumerate([Shape(1, 250)] * 2 + waiting)]
    runs = replay(nodes, tasks, Scenario("planner"))
    return {run.placement for run in runs if run.task.job.shape.size}


def test_the_planner_packs_only_while_more_waits_than_can_fit():
    assert len(gpus_of_two_fractions([node(4)], [Shape(1)] * 2)) == 2
    assert len(gpus_of_two_fractions([node(4)], [Shape(1)] * 9)) == 1


def test_a_queue_for_other_gpus_is_no_reason_to_pack():
    nodes = [node(1, model="h100"), node(4, model="t4")]
    assert len(gpus_of_two_fractions(nodes, [Shape(1, models=frozenset(["h100"]))] * 9)) == 2


shapes = st.builds(
    lambda gpus, size, cpu, mode, nodes: Shape(gpus, size, cpu, cpu, mode if size else None, nodes),
    st.integers(1, 3),
    st.sampled_from([WHOLE, 100, 333, 500, 810]),
    st.integers(0, 8),
    st.sampled_from(Mode),
    st.integers(1, 2),
)
job_lists = st.lists(st.tuples(shapes, st.integers(0, 9), st.integers(1, 40), st.integers(1, 4)), max_size=25)
NODES = [node(3, 8, 12), node(4, 12, 8), node(2, 8, 8)]


def as_tasks(jobs):
    submits = [sum(job[1] for job in jobs[: at + 1]) for at in range(len(jobs))]
    return [
        task(str(at), shape, submits[at], run, 2 * run, weight, sm_pct=25 * weight)
        for at, (shape, _, run, weight) in enumerate(jobs)
    ]


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(job_lists, st.sampled_from(policies.NAMES))
def test_every_job_runs_once_and_nothing_is_overbooked_or_mixed(jobs, policy):
    runs = replay(NODES, as_tasks(jobs), Scenario(policy, "dynamic"))
    assert sorted(int(run.task.job.name) for run in runs) == list(range(len(jobs)))
    for (job, *_), now, _, placement in runs:
        assert now >= job.submit
        assert len({slot.node for slot in placement}) == job.shape.nodes
        for at, gpus in placement:
            assert len(set(gpus)) == job.shape.gpus
            here = [
                (other.shape, slot.gpus)
                for (other, *_), start, end, slots in runs
                for slot in slots
                if slot.node == at and start <= now < end
            ]
            assert sum(shape.cpu for shape, _ in here) <= NODES[at].cpu
            assert sum(shape.ram for shape, _ in here) <= NODES[at].ram
            for gpu in gpus:
                assert sum(shape.size or 1000 for shape, held in here if gpu in held) <= 1000
                assert len({shape.mode for shape, held in here if gpu in held}) == 1


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(job_lists, st.integers(0, 25))
def test_the_planner_has_no_sight_of_later_arrivals(jobs, cut):
    tasks = as_tasks(jobs)
    until = tasks[cut].job.submit if cut < len(tasks) else 0

    def early(some):
        runs = replay(NODES, some, Scenario("planner"))
        return [(run.task.job.name, run.start, run.placement) for run in runs if run.start < until]

    assert early(tasks) == early(tasks[:cut])


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(job_lists)
def test_while_nothing_waits_no_fraction_joins_another_beside_an_empty_gpu(jobs):
    roomy = [(shape._replace(size=shape.size and 100, cpu=0, ram=0, nodes=1), *rest) for shape, *rest in jobs]
    runs = replay(NODES, as_tasks(roomy), Scenario("planner", "dynamic"))
    for at, (_, now, _, ((here, gpus),)) in enumerate(runs):
        if not any(other.task.job.submit <= now < other.start for other in runs):
            earlier = [other.placement[0] for other in runs[:at] if other.end > now]
            taken = {gpu for slot in earlier if slot.node == here for gpu in slot.gpus}
            assert not taken & set(gpus) or len(taken | set(gpus)) == len(NODES[here].units)


def ends(nodes, tasks):
    return {run.task.job.name: run.end for run in replay(nodes, tasks, Scenario("fifo"))}


def test_a_jobs_speed_changes_as_neighbours_come_and_go():
    visitors = [task(name, Shape(1, 100), submit=50, run=10, sm_pct=100) for name in "bc"]
    tasks = [task("a", Shape(1, 100), sm_pct=100), task("idle", Shape(1, 100)), *visitors]
    assert ends([node(1)], tasks) == pytest.approx({"a": 120, "idle": 100, "b": 80, "c": 80})


def test_a_job_on_several_gpus_runs_at_the_speed_of_the_slowest():
    tasks = [task(name, Shape(gpus, 100), sm_pct=100) for name, gpus in (("wide", 2), ("b", 1), ("c", 1))]
    assert ends([node(2)], tasks)["wide"] == pytest.approx(300)


def test_holding_memory_for_longer_is_no_more_work_done():
    tasks = [task(name, Shape(1, 250), run=HOUR, sm_pct=100) for name in "abcd"]
    packed, spread = (
        measure(replay([node(4)], tasks, Scenario(policy)), gpus=4, horizon=2 * HOUR)
        for policy in ("backfill", "spread")
    )
    assert (packed.utilization_pct, spread.utilization_pct) == pytest.approx((6.25, 12.5))
    assert (packed.weighted_gpu_hours, spread.weighted_gpu_hours) == pytest.approx((0.5, 1))
    assert (packed.jobs_completed, spread.jobs_completed) == (0, 4)
    assert packed.fragmented_pct == pytest.approx(0)


def test_the_measures_of_a_replay():
    tasks = [
        task("half", Shape(1, 500), run=HOUR, weight=4),
        task("wide", Shape(2), run=2 * HOUR, weight=2),
    ]
    outcome = measure(replay([node(2)], tasks, Scenario("fifo")), gpus=2, horizon=2 * HOUR)
    assert outcome.utilization_pct == pytest.approx(100 * 2.5 / 4)
    assert outcome.fragmented_pct == pytest.approx(100 * 0.5 / 4)
    assert (outcome.mean_wait_hours, outcome.p95_wait_hours, outcome.max_wait_hours) == (0.5, 1, 1)
    assert outcome.multi_gpu_wait_hours == 1
    assert (outcome.jobs_completed, outcome.weighted_completions) == (1, 4)
    assert outcome.weighted_gpu_hours == pytest.approx(4 * 0.5 + 2 * 2)


def test_pools_follow_the_gpu_time_that_each_mode_takes_up():
    jobs = [(Shape(1, 250, mode=SM), 4), (Shape(1, 600, mode=SLICE), 3), (Shape(8), 99)]
    assert [suggest_sm_gpus(some, 16) for some in (jobs, jobs[:1], jobs[1:], jobs[2:])] == [4, 16, 0, None]


def test_weights_are_in_proportion_to_priority():
    assert [weight_of(priority, 1000) for priority in (1, 250, 500, 1000)] == [1, 1, 2, 4]


@pytest.mark.parametrize("sm_pct", [None, 50, 100])
@pytest.mark.parametrize(("load", "most"), [(0.3, 1.02), (1.2, 0.8)])
def test_the_planners_turnaround_against_the_best_of_packing_spreading_and_whole_gpus(load, most, sm_pct):
    study = study_replay(Setup(("planner", "backfill", "spread"), mixing=True, sm_pct=sm_pct), [load])
    planner, *others = (figures["mean_turnaround_hours"] for _, figures in study.results)
    assert planner <= most * min(others)


def test_without_slowdown_the_planner_beats_the_baselines_on_the_generated_workload():
    (_, backfill), (_, planner), *_ = study_replay(Setup(("backfill", "planner"), sm_pct=0)).results
    assert planner["weighted_completions"] > 1.05 * backfill["weighted_completions"]
    assert planner["mean_wait_hours"] < 0.6 * backfill["mean_wait_hours"]
    *others, (_, planner) = study_packing(Setup(("first-fit", "fgd", "planner")), runs=10).results[:3]
    assert all(planner["allocated_pct"] > figures["allocated_pct"] for _, figures in others)


PAIR, SINGLE = Shape(2, 200, mode=SM), Shape(1, 200, mode=SM)


@pytest.mark.parametrize("spread", [True, False])
@pytest.mark.parametrize(
    ("nodes", "covered"), [([node(4)], Slot(0, (2, 3))), ([node(2)] * 2, Slot(1, (0, 1)))]
)
def test_among_equal_places_an_sm_job_joins_a_server_that_has_all_its_gpus(nodes, covered, spread):
    running = [(SINGLE, Slot(0, (0,))), (SINGLE, Slot(0, (1,))), (PAIR, covered)]
    assert place(nodes, "planner", running, PAIR, spread=spread) == (covered,)
    assert place(nodes, "first-fit", running, PAIR) == (Slot(0, (0, 1)),)


def test_an_sm_job_joins_no_server_at_the_price_of_more_neighbours():
    running = [(SINGLE, Slot(0, (2,))), (PAIR, Slot(0, (0, 1)))]
    assert place([node(4)], "planner", running, PAIR, spread=True)[0].gpus[1] == 3


def test_a_server_is_forgotten_with_the_job_that_it_was_started_for():
    cluster, job = Cluster([node(2)]), PlannedJob("", PAIR)
    cluster.start(job, (Slot(0, (0, 1)),), 0)
    cluster.finish(job, (Slot(0, (0, 1)),))
    assert cluster.rooms == Cluster([node(2)]).rooms


@pytest.mark.parametrize(("sharing", "start"), [("dynamic", 100), ("pools", 0)])
def test_an_sm_job_for_several_gpus_keeps_off_those_of_the_other_mode(sharing, start):
    tasks = [task("slicer", Shape(2, 100, mode=SLICE)), task("pair", PAIR)]
    runs = replay([node(3 if sharing == "dynamic" else 4)], tasks, Scenario("backfill", sharing, 2))
    assert {run.task.job.name: run.start for run in runs} == {"slicer": 0, "pair": start}
