"""What `configure` changes so that Slurm spreads fractions, and what it says is left."""

import pytest
from support import sites

from slurm_fraction.core import config_file

TWIN = "PartitionName=shared Nodes=n[1-3]\n"
MAPPED = sites.MODELS + "fraction_partitions: {gpu: shared}\n"


def notes(site):
    return " ".join(site.configure("--apply")["notes"])


def selection(site):
    return site.conf().get("SelectTypeParameters") or ""


@pytest.mark.parametrize(
    ("version", "fraction", "is_on"),
    [
        ("26.05.5", "", True),
        ("23.11.5", "", True),
        ("23.02.7", "", False),
        ("26.05.5", "spread: false\n", False),
        ("26.05.5", "placement: planner\n", False),
    ],
)
def test_slurm_takes_the_least_loaded_gpu_where_it_can(make_site, version, fraction, is_on):
    site = make_site(version=version, fraction=sites.MODELS + fraction)
    before = site.text()
    said = notes(site)
    assert ("LL_SHARED_GRES" in selection(site)) == is_on
    assert ("backfill_minutes = 1440" in site.text("fraction/lua/settings.lua")) == is_on
    assert ("Only Slurm 23.11 or later" in said) == (version < "23.11")
    assert ("fills one node" in said) == (not fraction)
    assert "LLN" not in site.text()
    site.configure("--remove")
    assert site.text() == before


def test_turning_spread_off_takes_only_our_flag_out(make_site):
    site = make_site().apply()
    site.append("spread: false\n", "fraction.yaml")
    assert "out-of-date" in [finding["code"] for finding in site.findings()]
    assert "LL_SHARED_GRES" not in selection(site.apply())
    site.append("SelectTypeParameters=CR_Core,LL_SHARED_GRES\n")
    assert "take LL_SHARED_GRES out" in notes(site)
    assert selection(site) == "CR_Core,LL_SHARED_GRES"


@pytest.mark.parametrize(("stated", "minutes"), [("bf_window=10080,defer", 10080), ("BF_WINDOW=99999", 1440)])
def test_job_submit_knows_how_far_backfill_looks(make_site, stated, minutes):
    site = make_site(more=f"SchedulerParameters={stated}\n").apply()
    assert f"backfill_minutes = {minutes}," in site.text("fraction/lua/settings.lua")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Default=YES", "Default=YES lln=yes"),
        ("PartitionName=gpu", "PartitionName=DEFAULT LLN=YES\nPartitionName=gpu"),
        ("PartitionName=gpu", "SelectTypeParameters=CR_Core,CR_LLN\nPartitionName=gpu"),
        ("Nodes=ALL", "Nodes=n1"),
    ],
)
def test_a_partition_that_cannot_fill_one_node_first_gets_no_note(make_site, old, new):
    site = make_site()
    site.edit(old, new)
    assert "fills one node" not in notes(site)


def test_following_the_note_spreads_fractions_alone(make_site):
    site = make_site()
    site.edit("PartitionName=gpu", "PartitionName=DEFAULT MaxTime=10\nPartitionName=gpu AllowQos=a,b")
    site.edit("Default=YES", 'Default=YES TRESBillingWeights="CPU=1000,GRES/gpu=8000"')
    *_, line, _, setting, _ = notes(site).split("`")
    site.append(line + "\n")
    site.append(setting + "\n", "fraction.yaml")
    assert "fills one node" not in notes(site)
    assert {name: p.get("LLN") for name, p in site.conf().partitions.items()} == {
        "gpu": None,
        "gpu-shared": "YES",
    }
    assert "out-of-date" not in [finding["code"] for finding in site.findings()]
    for key in ("MaxTime", "AllowQos", "TRESBillingWeights"):
        assert len({partition.get(key) for partition in site.conf().partitions.values()}) == 1
    site.configure("--remove")
    assert "LLN" not in site.text()


def test_the_idle_guard_spares_an_exempt_partitions_fractions_where_they_are_sent(tmp_path):
    path = tmp_path / "fraction.yaml"
    path.write_text(
        "fraction_partitions: {GPU: Shared, debug: debug-shared}\n"
        "idle: {warn_after: 1m, exempt_partitions: [gpu]}\n"
    )
    assert config_file.load(path).idle.exempt_partitions == ("gpu", "shared")


@pytest.mark.parametrize(
    ("more", "fraction", "cause"),
    [
        ("", MAPPED, "add the line `PartitionName=shared Nodes=ALL`"),
        (TWIN, MAPPED.replace("gpu:", "GPU:"), "names the partition GPU"),
        (TWIN.replace("[1-3]", "1"), MAPPED, "differs from it in Nodes"),
        (TWIN.replace("\n", " AllowQos=high\n"), MAPPED, "differs from it in AllowQos"),
        ("PartitionName=DEFAULT MaxTime=10\n" + TWIN, MAPPED, "differs from it in MaxTime"),
        (TWIN, MAPPED.replace("gpu: shared", "shared: gpu"), "gpu takes other jobs"),
        (TWIN, MAPPED.replace("gpu: shared", "shared: shared"), "shared takes other jobs"),
        (TWIN, MAPPED.replace("shared", "'a,b'"), "one partition's name"),
    ],
)
def test_a_faulty_fraction_partition_is_refused(make_site, more, fraction, cause):
    assert cause in make_site(more=more, fraction=fraction).refusal()


BY_SOCKET = (
    "Name=gpu Type=h100 File=@DEV@/nvidia1 Cores=0-3\nName=gpu Type=h100 File=@DEV@/nvidia2 Cores=4-7\n"
)


@pytest.mark.parametrize(
    ("sockets", "gres", "is_bound"),
    [
        (2, BY_SOCKET, True),
        (2, "AutoDetect=nvml\n", True),
        (2, sites.PLAIN.gres, False),
        (1, "AutoDetect=nvml\n", False),
    ],
)
def test_gpus_that_are_bound_to_sockets_get_a_note(make_site, sockets, gres, is_bound):
    site = make_site(gres=gres)
    site.edit("CPUs=8", f"Sockets={sockets} CoresPerSocket={8 // sockets}")
    assert ("On n[1-3], Slurm gives a fraction the socket" in notes(site)) == is_bound
