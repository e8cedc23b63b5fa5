"""What a site's own rules see of a fraction, and what becomes of their changes."""

import pytest
from support.lua import OWNER, SM, gpus, node, request_of

SAY = "slurm.log_user('%s|%s|%s', job.gres or '', job.tres_per_job or '', job.tres_per_task or '') return 7"


@pytest.fixture(scope="module")
def shared_site(make_site):
    split = gpus(2) + gpus(1, mode=SM, gres_type="h100_sm")
    nodes = [node("s1", split), node("a1", gpus(2, "a100"))]
    return make_site(nodes, release=(24, 11), profiles={"small": "gpu:a100:1,gpu_mem:10G"})


@pytest.fixture
def ruled(shared_site):
    def with_rule(code, more=""):
        shared_site.rules = (
            f"{{submit = function(job) {code} end, modify = function(_, job) {code} end, "
            f"pre_submit = function(job) {code} end, {more}}}"
        )
        return shared_site

    return with_rule


@pytest.mark.parametrize(
    ("gres", "fields", "seen"),
    [
        ("vram:60G", {}, "gres/gpu:1"),
        ("gpu_mem:20G,mode:sm,nvme:1", {}, "gres/gpu:1,gres/nvme:1"),
        ("gpu_frac:25,gpu:h100:2", {}, "gres/gpu:h100:2"),
        ("vram:small", {}, "gres/gpu:a100:1"),
        ("shard:8", {}, "gres/gpu:1"),
        ("shard:h100_sm:8", {}, "gres/gpu:h100:1"),
        ("vram:nonsense", {}, "gres/gpu:1"),
        (None, {"tres_per_node": "vram:2G"}, "gres/gpu:1"),
        (None, {"tres_per_task": "gres/shard:8"}, "gres/gpu:1"),
        ("vram:2G", {"tres_per_job": "gres/gpu:4", "min_nodes": 2, "max_nodes": 2}, "gres/gpu:2"),
        ("shard:1", {"comment": "slurm-fraction(srun=gpu:a100:1,vram:2G)"}, "gres/gpu:a100:1"),
        ("shard:1", {"comment": "slurm-fraction(srun=nvme:1)"}, "gres/gpu:1"),
        ("gpu:2", {"comment": "slurm-fraction(model=h100)"}, "gres/gpu:h100:2"),
        ("gpu:2", {}, "gres/gpu:2"),
    ],
)
def test_every_spelling_is_seen_as_a_request_for_gpus(ruled, gres, fields, seen):
    outcome = ruled(SAY.replace("job.gres", "job.tres_per_node")).submit(gres, **fields)
    assert (outcome.code, outcome.message) == (7, f"{seen}||")


def test_so_is_a_queued_fraction_and_a_clients_option(ruled):
    job = ruled("").submit("vram:sm:2G,nvme:1").accepted()
    assert ruled(SAY).modify(job, partition="cpu").message == "gres/gpu:h100:1,gres/nvme:1||"
    assert ruled(SAY).client("srun", "vram:2G").message == "gres/gpu:1||"
    assert ruled(SAY).client("sbatch", "vram:2G", gpus="2").message == "||"


def test_a_rule_that_knows_of_fractions_can_tell_them(ruled):
    say = "slurm.log_user('%s %.0f %s', job.gres, job.fraction.mib, job.fraction.mode)"
    outcome = ruled(say, "knows_shards = true").submit("gpu_mem:sm:20G")
    assert outcome.message == "gres/gpu:1,gres/shard:80 20480 sm"
    assert outcome.accepted()["tres_per_node"] == "gres/shard:h100_sm:80"


@pytest.mark.parametrize(
    ("change", "result"),
    [
        ("job.gres = job.gres", "gres/shard:h100:8"),
        ("job.gres = job.gres .. ',gres/nvme:1'", "gres/shard:h100:8,gres/nvme:1"),
        ("job.tres_per_node = 'gres/gpu:a100:1'", "gres/shard:a100:8"),
        ("job.tres_per_node = 'gres/gpu:h100:1,gres/vram:4G'", "gres/shard:h100:16"),
        ("job.mem_per_tres = 'gres/gpu:9000' job.cpus_per_tres = 'gres/gpu:8'", "gres/shard:h100:8"),
        ("job.tres_per_node = ''", None),
    ],
)
@pytest.mark.parametrize("carried", [False, True])
def test_a_rules_changes_reach_the_fraction(ruled, change, result, carried):
    site = ruled(f"job.comment = job.comment .. '!' {change}")
    comment = "mine slurm-fraction(srun=gpu:h100:1,vram:2G)" if carried else "mine"
    job = site.submit("shard:1" if carried else "gpu:h100:1,vram:2G", comment=comment).accepted()
    assert (job.get("tres_per_node"), job["comment"], job.get("mem_per_tres")) == (result, "mine!", None)


def test_a_client_rules_change_reaches_the_fraction(ruled):
    job = ruled("job.gres = 'gpu:a100:1'").client("sbatch", "vram:2G").accepted()
    assert job["gres"] == "gpu:a100:1,vram:2G"


def test_a_rule_that_fails_lets_no_fraction_past_ours(ruled):
    assert "below the minimum" in ruled("error('typo')").submit("shard:1").refusal()


def test_a_federations_sibling_gets_the_request_that_was_made(make_site):
    origin = make_site([node("o1", gpus(1)), node("o2", gpus(1, mode=SM))])
    nodes = [node("b1", gpus(1, shards=620, mode=SM)), node("b2", gpus(1, shards=620))]
    sibling = make_site(nodes, shard_mib=128)
    job = origin.submit("gpu_mem:20G,mode:sm,gpu_sm:25,gpu_mem_limit:30G,nvme:1").accepted()
    there = sibling.submit(uid=0, **job).accepted()
    assert request_of(there) == request_of(job)
    assert (there["tres_per_node"], there["exc_nodes"]) == ("gres:shard:160,gres:nvme:1", "b2")
    # A user's own copy of it counts for nothing.
    assert "mode=timeslice" in request_of(sibling.submit(uid=OWNER, **job).accepted())


def test_exclusions_name_only_nodes_that_slurmctld_has(make_site):
    names = ["n8", "n9", "n10", "n11", "m08", "m09", "m10", "x"]
    site = make_site([node("t1", gpus(1)), *(node(name, gpus(1, mode=SM)) for name in names)])
    site.partitions["gpu"]["nodes"] = "t1,n[8-10],m[08,10],x,cpu[1-4]"
    assert site.submit("vram:2G").accepted()["exc_nodes"] == "n[8-10],m08,m10,x"
