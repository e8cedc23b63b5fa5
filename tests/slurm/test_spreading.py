"""Where Slurm puts fractions under the default settings, and that larger jobs still get their turn."""

import itertools
import json
import time

import pytest

pytestmark = pytest.mark.every_release

TWIN = "PartitionName=shared Nodes=n[1-2] MaxTime=INFINITE State=UP"
PLAIN = "PartitionName=plain Nodes=n[1-2] MaxTime=INFINITE State=UP"


def two_sockets(sandbox):
    """Half of each node's GPUs are local to each socket, as AutoDetect finds them on a real node."""
    text = sandbox.slurm_conf.read_text()
    sandbox.slurm_conf.write_text(text.replace("CPUs=128", "Sockets=2 CoresPerSocket=16"))
    gres = sandbox.etc / "gres.conf"
    cores = itertools.cycle(["0-15", "0-15", "16-31", "16-31"])
    gres.write_text("".join(f"{line} Cores={next(cores)}\n" for line in gres.read_text().splitlines()))


@pytest.fixture(scope="module")
def c(make_module_cluster):
    """Fractions of the default partition go to one of their own. `plain` is as `configure` finds most."""
    fraction = {"fraction_partitions": {"gpu": "shared"}}
    return make_module_cluster(gpus=4, slurm_conf=f"{TWIN}\n{PLAIN}", fraction=fraction, edit=two_sockets)


def start(c, *options, count=6):
    jobs = [c.sbatch(*options) for _ in range(count)]
    for job in jobs:
        c.wait_state(job, "RUNNING")
    return jobs


def fractions_by_gpu(c):
    gpus = json.loads(c.out("slurm-fraction", "status", "--json", user=c.admin))["gpus"]
    return {(gpu["node"], gpu["index"]): len(gpu["jobs"]) for gpu in gpus if gpu["jobs"]}


def test_no_fraction_joins_another_while_its_node_has_an_empty_gpu(c):
    c.require_release(23, 11)
    start(c, "-pplain", "--gres=gpu_mem:10G")
    found = fractions_by_gpu(c)
    assert sorted(found.values()) == [1, 1, 2, 2]
    assert {node for node, _ in found} == {"n1"}


def test_a_busy_socket_keeps_fractions_off_its_gpus_as_configure_says(c):
    start(c, "--cpus-per-task=8", "--distribution=block:block", count=1)
    start(c, "-pplain", "--gres=gpu_mem:10G", count=4)
    assert set(fractions_by_gpu(c)) == ({("n1", 2), ("n1", 3)} if c.release >= (23, 11) else {("n1", 2)})
    said = c.out("slurm-fraction", "configure", user=c.admin)
    assert ("a GPU of a busier socket can stand empty" if c.release >= (23, 11) else "Slurm 23.11") in said
    assert "In the partition plain, Slurm fills one node" in said


@pytest.mark.parametrize(("options", "count"), [((), 6), (("--array=1-6",), 1)])
def test_six_fractions_spread_over_the_nodes(c, options, count):
    start(c, "--gres=gpu_mem:10G", *options, count=count)
    assert sorted(fractions_by_gpu(c).values()) == ([1] * 6 if c.release >= (23, 11) else [1, 1, 2, 2])


@pytest.mark.parametrize("options", [(), ("--gres=gpu:1",)])
def test_other_jobs_keep_their_partition_and_still_fill_one_node(c, options):
    jobs = start(c, *options, count=3)
    assert {(c.squeue(job, "Partition"), c.squeue(job, "NodeList")) for job in jobs} == {("gpu", "n1")}


def test_an_association_that_names_the_partition_needs_one_for_its_fractions(c):
    def lacking():
        found = json.loads(c.run("slurm-fraction", "check", "--json", user=c.admin, check=False).stdout)
        return [each["remedy"] for each in found["findings"] if each["code"] == "fraction-partition"]

    c.run("sacctmgr", "-i", "add", "account", "lab", user=c.admin)
    c.run("sacctmgr", "-i", "add", "user", c.bob, "account=lab", "partition=gpu", user=c.admin)
    (remedy,) = lacking()
    assert "lacks 1 of" in c.run("slurm-fraction", "configure", "--apply", user=c.admin, check=False).stderr
    c.run(*remedy.split("`")[1].split(), "-i", user=c.admin)
    assert lacking() == []


def test_a_site_can_pack(watched_cluster):
    start(watched_cluster, "--gres=gpu_mem:10G", count=3)
    assert fractions_by_gpu(watched_cluster) == {("n1", 0): 3}


@pytest.fixture(scope="module")
def one_node(make_module_cluster, c):
    c.require_release(25, 5)
    return make_module_cluster(nodes=1, gpus=2)


def feed(c, *options):
    """Each step starts a small fraction, and then ends the oldest but four, so that no GPU is ever empty."""
    jobs = []
    for step in itertools.count():
        jobs.append(c.sbatch("--gres=gpu_mem:5G", *options))
        # Backfill looks every 2 s, and may or may not start it.
        deadline = time.monotonic() + 3
        while c.state(jobs[-1]) == "PENDING" and time.monotonic() < deadline:
            time.sleep(0.1)
        if step >= 4:
            c.cancel(jobs[step - 4])
        yield jobs


def test_no_fraction_waits_for_a_larger_job_while_a_node_is_idle(c):
    c.require_release(25, 5)
    start(c, "-pplain", "--gres=gpu_mem:5G", "--nodelist=n1", count=4)
    large = c.sbatch("-pplain", "--gres=gpu:1", "--nodelist=n1")
    c.wait_for(lambda: c.squeue(large, "StartTime") != "N/A", "backfill to look at the large job")
    start(c, "-pplain", "--gres=gpu_mem:5G", "--nodelist=n1", count=1)
    time.sleep(1)
    start(c, "-pplain", "--gres=gpu_mem:5G", count=1)


@pytest.mark.parametrize("limit", [("--time=60",), ()], ids=["limits", "no limits"])
@pytest.mark.parametrize(
    "large", [("--gres=gpu:1",), ("--gres=gpu_mem:75G", "--array=1-3")], ids=["whole GPU", "large fractions"]
)
def test_a_large_job_gets_its_turn_among_endless_small_fractions(one_node, large, limit):
    c = one_node
    steps = feed(c, *limit)
    for _ in range(4):
        c.wait_state(next(steps)[-1], "RUNNING")
    assert sorted(fractions_by_gpu(c).values()) == [2, 2]
    job = c.sbatch(*large, *limit)
    explained = []
    for small in itertools.islice(steps, 12):
        if "RUNNING" in c.state(job):
            break
        if c.squeue(small[-1], "Reason") == "Dependency":
            explained.append(c.out("slurm-fraction", "why", small[-1]))
    assert "RUNNING" in c.state(job)
    assert any(f"waits until job {job} has started" in text for text in explained) == (not limit)
    c.cancel(job)
    c.wait_state(small[-1], "RUNNING")
