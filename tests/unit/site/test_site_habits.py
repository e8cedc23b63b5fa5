"""Ways in which real sites lay out and change their files."""

import errno
import os

import pytest
from support.sites import ALL, H100, MODELS, PARTITION, PLAIN, SHAPES

from slurm_fraction.core import config_file
from slurm_fraction.core.config import Model
from slurm_fraction.site.files import edits
from slurm_fraction.site.generate import planning
from slurm_fraction.site.inventory import declared_gpus

NODES = f"{ALL} Gres=gpu:h100:2\n"


def including(name, files):
    return {"slurm": f"GresTypes=gpu\nInclude {name}\n{PARTITION}", "files": files}


@pytest.mark.parametrize(
    ("name", "file", "copy"),
    [
        ("@ETC@/nodes.conf", "nodes.conf", "nodes.conf"),
        ("../nodes.conf", "../nodes.conf", "elsewhere/**/nodes.conf"),
        ("@ETC@/../nodes.conf", "../nodes.conf", "elsewhere/**/nodes.conf"),
    ],
)
def test_check_of_the_output_reads_the_copies_of_includes(name, file, copy, make_site, tmp_path):
    site, review = make_site(**including(name, {file: NODES})), tmp_path / "home" / "review"
    site.configure("--output", review)
    # No live hook lies below this directory, so its mode is of no concern.
    review.parent.chmod(0o777)
    site.slurm_conf = review / "slurm.conf"
    assert site.findings() == []
    (nodes,) = review.glob(copy)
    nodes.write_text(nodes.read_text().replace("shard:h100:620", "shard:620", 1))
    assert [finding["code"] for finding in site.findings()] == ["untyped-shards"]
    site.etc.chmod(0o777)
    assert "writable" in [finding["code"] for finding in site.findings()]


def test_nested_include_is_found_where_either_release_looks(make_site):
    files = {"conf.d/all.conf": "Include nodes.conf\n", "conf.d/nodes.conf": NODES}
    site = make_site(**including("conf.d/all.conf", files), version="22.05.8").apply()
    assert "shard:h100:620" in site.text("conf.d/nodes.conf")
    site.append("", "nodes.conf")
    assert "all.conf:1: this is" in site.refusal()


def test_script_put_in_the_place_of_ours_stays_in_force(make_site):
    site = make_site().apply()
    rules = "function slurm_job_submit() return slurm.ERROR end\nreturn slurm.SUCCESS\n"
    (site.etc / "job_submit.lua").write_text(rules)
    for _ in range(2):
        assert not [note for note in site.configure("--apply")["notes"] if "stay off" in note]
        assert "dofile(script)" in site.text("fraction/lua/job_submit_entry.lua")
    assert "holds rules of yours" in site.configure("--remove")["notes"][0]
    assert site.text("job_submit.lua") == rules


@pytest.mark.parametrize("line", ["Prolog={}/prolog.d/*", "HealthCheckProgram={}/health_check.sh"])
def test_our_files_stay_while_slurm_conf_names_one(line, make_site):
    site = make_site().apply()
    site.append(line.format(site.install) + "\n")
    site.configure("--remove")
    assert "still names a file" in site.run("configure", "--remove", "--force").output
    assert (site.install / "hooks.env").exists()


@pytest.mark.skipif(os.geteuid(), reason="needs root, to give a file away")
def test_failed_run_gives_files_back_to_their_owner(make_site, monkeypatch):
    site, replace = make_site(), os.replace
    os.chown(site.etc / "gres.conf", 12345, 12345)

    def read_only(source, target):
        if target == site.slurm_conf:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        replace(source, target)

    monkeypatch.setattr(os, "replace", read_only)
    assert "nothing was changed" in site.refusal()
    assert (site.etc / "gres.conf").stat().st_uid == 12345


@pytest.mark.parametrize("weights", ["CPU=1,gres/gpu=0", "gres/gpu:v100=50"])
def test_weight_that_prices_no_shared_gpu_needs_no_equivalent(weights, make_site):
    line = f"PartitionName=free Nodes=n1 TRESBillingWeights={weights}\n"
    site = make_site(more=line).apply()
    assert (site.findings(), line in site.text()) == ([], True)


def test_one_type_of_free_shards_is_named(make_site):
    site = make_site(SHAPES["mixed-models"]).apply()
    site.append("PartitionName=paid Nodes=n1 TRESBillingWeights=gres/gpu=100,gres/shard:a100=1\n")
    assert [finding["code"] for finding in site.findings()] == ["gpu-billing"]


def test_later_entry_makes_an_exception_to_an_earlier_one(make_site):
    entries = "- {names: 'n[1-3]', share: false, sm_gpus: [0]}\n- {names: n2, share: true, sm_gpus: []}\n"
    nodes = make_site(fraction=f"{MODELS}nodes:\n{entries}").apply().conf().nodes
    assert [node.get("Gres") for node in nodes.values()] == [
        "gpu:h100:2",
        PLAIN.expected["n2"],
        "gpu:h100:2",
    ]


def test_retired_node_is_named_and_leaves_the_others_settings_readable(make_site):
    site = make_site(more="NodeName=old\n", fraction=MODELS + "nodes: [{names: 'n1,old', driver: 580}]\n")
    site.apply().edit("NodeName=old\n", "")
    assert "names the node old" in site.findings()[0]["problem"]
    config = config_file.load(site.install / "fraction.yaml")
    assert declared_gpus.node_settings(config, site.conf())["n1"].driver == 580


def test_autodetect_of_every_vendor(make_site):
    site = make_site(gres="AutoDetect=full\n", version="26.05.5")
    assert site.apply().conf().nodes["n1"].count("shard") == 2 * H100


def test_admin_is_told_that_one_measurement_stands_for_all_untyped_gpus(make_site):
    site = make_site(SHAPES["untyped"], fraction="")
    conf, measure = edits.stock_conf(site.slurm_conf), {"gpu": Model(40960)}.get
    path = site.etc / "fraction.yaml"
    plan = planning.installation(path, config_file.load(path), conf, (25, 11), measure)
    assert plan.notes[0].startswith("All untyped GPUs are taken to have the 40G")


def test_damaged_hooks_env_is_named(make_site):
    site = make_site().apply()
    site.edit("SF_PYTHON=", "SF_PYTHON='", "fraction/hooks.env")
    assert "hooks.env is damaged" in site.findings()[0]["problem"]


@pytest.mark.parametrize(("value", "codes"), [("NODE", ["exclusive-partition"]), ("USER", [])])
def test_the_newer_spelling_of_an_exclusive_partition(value, codes, make_site):
    site = make_site(more=f"PartitionName=whole Nodes=n1 Exclusive={value}\n", version="26.05").apply()
    assert [finding["code"] for finding in site.findings()] == codes
