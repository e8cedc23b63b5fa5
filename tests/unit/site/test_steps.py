"""What `configure` asks for after each kind of change, and the habits of a site that `check` warns of."""

import pytest
from support import sites

SLURM = ["stop-slurmctld", "restart-slurmd", "start-slurmctld"]


def steps(site):
    return {step["action"]: step["hosts"] for step in site.configure("--apply")["steps"]}


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("profiles: {small: 'gpu_mem:4G'}", []),
        ("enforcement: hard", ["reload-agent"]),
        ("paths: {state_dir: /srv/fraction}", ["restart-agent"]),
        ("planner: {order: true}", ["enable-planner"]),
        ("shard_size: 1G", ["reload-agent", *SLURM]),
        ("nodes: [{names: n3, share: false}]", [*SLURM, "disable-agent"]),
    ],
)
def test_a_change_names_only_its_own_steps(setting, expected, make_site):
    site = make_site().apply()
    site.append(f"{setting}\n", "fraction.yaml")
    assert list(steps(site)) == ["copy", *expected, "check"]
    assert steps(site) == {}


def test_only_the_changed_node_restarts(make_site):
    site = make_site().apply()
    site.append("nodes: [{names: n2, sm_gpus: [1]}]\n", "fraction.yaml")
    assert steps(site)["restart-slurmd"] == "n2"


def test_new_types_are_announced_only_when_gpus_get_them(make_site):
    def announced():
        return [note.split()[3] for note in site.configure("--apply")["notes"] if "new types" in note]

    site = make_site(fraction=sites.MODELS + "nodes: [{names: n2, sm_gpus: [1]}]\n")
    assert announced() == ["n2"]
    site.append("max_gpu_sm: 50\n", "fraction.yaml")
    assert "type" not in str(site.configure("--apply")["notes"])
    for old, new in (("[1]", "[0]"), ("[0]", "[]")):
        site.edit(old, new, "fraction.yaml")
        assert announced() == ["n2"]


def test_configless_has_one_order(make_site):
    outcome = make_site(more="SlurmctldParameters=enable_configless\n").configure("--apply")
    assert [step["action"] for step in outcome["steps"]][2:4] == ["restart-slurmctld", "restart-slurmd"]
    assert "slurmctld" not in str(outcome["notes"])


@pytest.mark.parametrize(
    ("line", "victims"),
    [
        ("echo quit | nvidia-cuda-mps-control", "MPS"),
        ("pkill -f nvidia-cuda-mps", "MPS"),
        ('pkill -9 -u "$SLURM_JOB_USER"', "user's processes"),
        ("killall --user $SLURM_JOB_USER", "user's processes"),
        ('[ -n "$(squeue -h -u $U -w $N)" ] || pkill -U $U', None),
        ("rm -rf /tmp/job", None),
    ],
)
@pytest.mark.parametrize("caller", ["run-parts @ETC@/e.d", '. "$(dirname "$0")/e.d/10"'])
def test_an_epilog_that_ends_others_work(caller, line, victims, make_site):
    files = {"e": f"#!/bin/sh\n{caller}\n", "e.d/10": f"#!/bin/sh\n{line}\n"}
    site = make_site(files=files).apply()
    site.append("Epilog=e\n")
    found = [finding for finding in site.findings() if finding["code"] == "epilog-kills"]
    assert [(f["where"][-6:], victims in f["problem"]) for f in found] == [("e.d/10", True)] * bool(victims)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("pcluster/gpu_partition.conf", ""),
        ("azure.conf", ""),
        ("cloud.conf", ""),
        ("n.conf", "# Managed by Puppet\n"),
    ],
)
def test_a_generated_include_is_named_with_a_way_that_lasts(name, head, make_site):
    line = f"{head}{sites.ALL} Gres=gpu:h100:2\n"
    site = make_site(slurm=f"GresTypes=gpu\nInclude {name}\n{sites.PARTITION}", files={name: line})
    assert f"Gres={sites.TWO_H100} for n[1-3]" in str(site.configure("--apply")["notes"])
    assert [finding["code"] for finding in site.findings()] == ["generated-file"]
    (site.etc / name).write_text(site.text(name).partition(" # slurm-fraction")[0] + "\n")
    assert site.findings() == []
    assert name not in str([change["path"] for change in site.configure()["changes"]])


@pytest.mark.parametrize(("version", "warns"), [("24.11.5", True), ("25.11.3", False)])
def test_slow_preemption(version, warns, make_site):
    found = make_site(more="PreemptType=preempt/qos\n", version=version).apply().findings()
    assert ("slow-preemption" in [finding["code"] for finding in found]) is warns


def test_a_line_below_ours_needs_neither_configure_nor_a_restart(make_site):
    site = make_site().apply()
    site.append("# for the course\nMaxArraySize=5000\n")
    assert site.findings() == []
    assert site.configure()["changes"] == []
    site.append("profiles: {small: 'gpu_mem:4G'}\n", "fraction.yaml")
    site.append("Include more.conf\n")
    site.append("MaxJobCount=20000\n", "more.conf")
    assert list(steps(site)) == ["copy", "check"]
