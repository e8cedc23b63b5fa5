"""By default, `configure` leaves no setting in force under which fractions would harm other jobs."""

import pytest
from support import sites
from support.sites import MODELS

from slurm_fraction.slurm.conf.files import SlurmConf


def shared(site):
    return [name for name, node in site.conf().nodes.items() if node.count("shard")]


def is_apart(site):
    return "apart = true" in site.text("fraction/lua/settings.lua")


@pytest.mark.parametrize(
    ("version", "more", "cause"),
    [
        ("22.05.8", "", "Slurm 22.05 can give a GPU that holds fractions to a whole-GPU job"),
        ("24.11.5", "", "Slurm 24.11 cannot preempt or backfill"),
        ("26.05.5", "mix_whole_gpus: false\n", "mix_whole_gpus is false"),
    ],
)
def test_configure_asks_which_nodes_take_fractions(version, more, cause, make_site):
    site = make_site(version=version, fraction=MODELS + more, mix=False)
    refusal = site.refusal()
    assert cause in refusal
    assert "Which of n[1-3] shall take fractions?" in refusal

    site.append("nodes: [{names: n1, share: true}]\n", "fraction.yaml")
    notes = site.configure("--apply")["notes"]
    assert "Only fractions get the GPUs of n1. Whole-GPU jobs keep to n[2-3]." in notes
    assert (shared(site), is_apart(site)) == (["n1"], True)


@pytest.mark.parametrize(("version", "mix"), [("22.05.8", True), ("25.05.0", False)])
def test_the_kinds_mix_by_choice_or_where_that_is_safe(version, mix, make_site):
    site = make_site(version=version, mix=mix).apply()
    assert (shared(site), is_apart(site)) == (["n1", "n2", "n3"], False)


APART = "nodes: [{names: n1, share: true}]\n"


@pytest.mark.parametrize(
    ("version", "fraction", "upgrades"),
    [
        ("22.05.5", "", ["22.05.6", "23.02.2", "23.11.5", "24.05.4", "25.05.0", "25.05.0"]),
        ("23.11.4", "", ["23.11.5", "23.11.7", "24.05.4", "25.05.0", "25.05.0"]),
        ("23.11.4", APART, ["23.11.7", "25.05.0"]),
        ("24.11.5", "", ["25.05.0", "25.05.0"]),
        ("25.05.1", "", []),
        ("25.05.1", "several_gpus: true\n", ["25.05.2"]),
        ("25.05.2", "several_gpus: true\n", []),
    ],
)
def test_check_names_the_faults_that_this_version_and_site_have(version, fraction, upgrades, make_site):
    found = make_site(version=version, fraction=MODELS + fraction, mix=fraction != APART).apply().findings()
    assert {(finding["code"], finding["severity"]) for finding in found} <= {("slurm-shard-bug", "warning")}
    assert [finding["remedy"].split()[2] for finding in found] == upgrades


@pytest.mark.parametrize(
    ("lines", "key", "value"),
    [
        ("PrologEpilogTimeout=30", "PrologEpilogTimeout", "720"),
        ("PrologTimeout=120 EpilogTimeout=900", "PrologTimeout", "720"),
        ("PrologTimeout=120 EpilogTimeout=900", "EpilogTimeout", "900"),
        ("", "PrologEpilogTimeout", None),
        ("", "AccountingStorageHost", "head"),
        ("AccountingStorageHost=127.0.0.1\nSlurmctldHost=spare", "AccountingStorageHost", "head"),
        ("AccountingStorageHost=db", "AccountingStorageHost", "db"),
    ],
)
def test_a_harmful_setting_is_changed_and_comes_back(lines, key, value, make_site):
    site = make_site(more=lines + "\n")
    site.edit("SlurmctldHost=localhost", "SlurmctldHost=head")
    stock = site.text()
    assert site.apply().conf().get(key) == value
    assert site.findings() == []
    site.configure("--remove")
    assert site.text() == stock


def test_slurms_own_cap_on_each_step_is_turned_off_and_comes_back(make_site):
    stock = "ConstrainDevices=yes\nConstrainDeviceMemory=yes\n"
    site = make_site(files={"cgroup.conf": stock}, version="26.11.0").apply()
    assert SlurmConf(site.etc / "cgroup.conf").get("ConstrainDeviceMemory") == "no"
    assert site.findings() == []
    site.configure("--remove")
    assert sites.contents(site.etc)["cgroup.conf"][1].decode() == stock


@pytest.mark.parametrize(
    ("version", "stated", "value"), [("23.11.7", 2, "10"), ("23.11.7", 30, "30"), ("24.11.5", 2, "2")]
)
def test_a_message_timeout_that_would_drain_nodes_is_raised(version, stated, value, make_site):
    site = make_site(more=f"MessageTimeout={stated}\n", version=version).apply()
    assert site.conf().get("MessageTimeout") == value


@pytest.mark.parametrize("line", ["nvidia-smi pmon | xargs kill -9", "echo quit | nvidia-cuda-mps-control"])
def test_an_epilog_that_would_end_the_neighbours_is_refused(line, make_site):
    site = make_site(more="Epilog=e\n", files={"e": f"#!/bin/sh\n{line}\n"})
    assert "--apply will refuse" in site.configure()["notes"][-1]
    site.append(site.refusal().split("`")[1] + "\n", "e")
    assert site.apply().findings() == []


@pytest.mark.parametrize(
    "line", ["NodeName=n4 Weight=1399999999", "NodeName=DEFAULT Weight=1399999999\nNodeName=n4"]
)
@pytest.mark.parametrize("outside", ["1299999999", "1400000000"])
def test_a_weight_that_looks_like_the_mark_of_an_unfit_gpu_is_refused(line, outside, make_site):
    site = make_site(more=line + "\n")
    assert "would lower this one to 99,999,999; choose a Weight outside" in site.refusal()
    site.edit("1399999999", outside)
    assert site.apply().findings() == []


def test_a_planner_whose_order_slurm_would_ignore_is_refused(make_site):
    site = make_site(more="PriorityType=priority/basic\n", fraction=MODELS + "planner: {order: true}\n")
    assert "set PriorityType=priority/multifactor" in site.refusal()


def test_a_slurm_that_the_agent_would_not_find_is_refused(make_site, tmp_path, monkeypatch):
    (tmp_path / "scontrol").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr("slurm_fraction.site.generate.service_units.SERVICE_PATH", "/nonexistent")
    site = make_site()
    assert f"set paths.slurm_bin to {tmp_path} " in site.refusal()
    site.append(f"paths: {{slurm_bin: {tmp_path}}}\n", "fraction.yaml")
    assert site.apply().conf().get("TaskProlog")
