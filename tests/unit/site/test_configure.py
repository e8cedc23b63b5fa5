"""What `configure` makes of a site's files, and the way back."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from support import sites
from support.sites import A100, H100, MODELS, PLAIN, SHAPES

from slurm_fraction.core import config_file
from slurm_fraction.core.config import Model
from slurm_fraction.site.files import edits
from slurm_fraction.site.generate import planning

every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@every_shape
def test_nodes_get_their_shards(shape, make_site):
    nodes = make_site(shape).apply().conf().nodes
    assert {name: node.get("Gres") or "" for name, node in nodes.items()} == shape.expected


@every_shape
@pytest.mark.parametrize("version", ["22.05.8", "26.05.5"])
def test_second_run_changes_nothing_and_removal_restores_every_byte(shape, version, make_site):
    site = make_site(shape, version=max(version, "{}.{:02}".format(*shape.release)))
    stock = sites.contents(site.etc)
    site.apply()
    again = site.configure("--apply")
    assert (again["changes"], again["backup"]) == ([], None)
    site.configure("--remove")
    assert (site.install / "task_prolog").exists(), "slurmd runs it until its restart"
    site.configure("--remove")
    assert sites.contents(site.etc) == stock
    assert not site.install.exists()


def test_output_holds_the_files_and_diffs_and_no_live_file_changes(make_site, tmp_path):
    site = make_site(SHAPES["includes-defaults-crlf"])
    stock, output = sites.contents(site.etc), tmp_path / "review"
    site.configure("--output", output)
    assert sites.contents(site.etc) == stock
    assert "\n+grestypes = gpu,shard," in (output / "slurm.conf.diff").read_text()
    assert "\n+NodeName=n[1-2] Name=shard Type=h100" in (output / "gres.conf.diff").read_text()
    written = {name: file for name, file in sites.contents(output).items() if not name.endswith(".diff")}
    live = sites.contents(site.apply().etc)
    assert written == {name: file for name, file in live.items() if name != "fraction.yaml"}


def test_without_options_the_diff_is_shown(make_site):
    site = make_site()
    assert "-GresTypes=gpu\n" in site.run("configure").output
    assert not site.install.exists()


@pytest.mark.parametrize(("options", "done"), [((), "would create"), (("--apply",), "created")])
def test_our_many_files_are_counted_and_the_sites_own_are_named(make_site, options, done):
    site = make_site()
    paths = [Path(change["path"]) for change in site.configure()["changes"]]
    ours = [path for path in paths if path.is_relative_to(site.install)]
    text = site.run("configure", "--force", *options).output
    assert f"\n{done} {len(ours)} files in {site.install}\n" in text
    assert f"{done} {site.install}" not in text
    assert [path for path in paths if path not in ours and f" {path}\n" not in text] == []


def test_a_few_of_our_files_are_named(make_site):
    site = make_site().apply()
    (site.install / "task_prolog").unlink()
    assert site.run("configure", "--force", "--apply").output.startswith(
        f"created {site.install}/task_prolog\n"
    )


def test_output_cannot_be_the_live_directory(make_site):
    site = make_site()
    stock = sites.contents(site.etc)
    assert "would overwrite the live" in site.run("configure", "--output", site.etc).output
    assert sites.contents(site.etc) == stock


def test_backup_holds_the_files_as_they_were(make_site):
    site = make_site()
    stock = sites.contents(site.etc)
    backup = Path(site.configure("--apply")["backup"])
    assert {path.name: path.read_bytes() for path in backup.iterdir()} == {
        name: stock[name][1] for name in ("slurm.conf", "gres.conf")
    }


def test_full_disk_at_the_last_file_undoes_the_others(make_site, monkeypatch):
    site, replace = make_site(), os.replace

    def full_disk(source, target):
        if target == site.slurm_conf:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    monkeypatch.setattr(os, "replace", full_disk)
    assert "slurm.conf: No space left on device; nothing was changed" in site.refusal()


def test_links_and_modes_are_kept_and_our_files_are_readable_under_any_umask(make_site, tmp_path):
    site = make_site()
    kept = Path(shutil.move(site.etc / "gres.conf", tmp_path))
    kept.chmod(0o640)
    (site.etc / "gres.conf").symlink_to(kept)
    os.umask(0o077)
    site.apply()
    assert (site.etc / "gres.conf").is_symlink()
    assert "Name=shard" in kept.read_text()
    assert kept.stat().st_mode & 0o777 == 0o640
    ours = [site.install, site.etc / "cli_filter.lua", *site.install.rglob("*")]
    assert {path.stat().st_mode & 0o777 for path in ours} == {0o644, 0o755}


def test_removal_keeps_what_the_admin_changed_later(make_site):
    site = make_site(more="TaskProlog=/site/old\n")
    expected = site.text()
    site.apply()
    site.edit("RealMemory=8000", "RealMemory=9000")
    site.edit("GresTypes=gpu,", "GresTypes=gpu,nic,")
    site.edit("gpu:h100:2,shard:h100:620", "gpu:h100:4,shard:h100:1240")
    site.edit("PrologFlags=NoHold", "PrologFlags=X11,NoHold")
    site.edit(f"TaskProlog={site.install}/chain/taskprolog", "TaskProlog=/site/new")
    site.append("MaxJobCount=5 # later\n")
    site.configure("--remove")
    for old, new in [("8000", "9000"), ("=gpu\n", "=gpu,nic\n"), ("h100:2", "h100:4"), ("/old", "/new")]:
        expected = expected.replace(old, new)
    assert site.text() == expected + "PrologFlags=X11\nMaxJobCount=5 # later\n"


def test_split_line_that_the_admin_changed_stays_split(make_site):
    site = make_site(SHAPES["untyped"]).apply()
    site.edit("RealMemory=8000 Gres=gpu:2,shard:310", "RealMemory=9000 Gres=gpu:2,shard:310")
    site.configure("--remove")
    nodes = site.conf().nodes.values()
    assert [(n.get("Port"), n.get("RealMemory"), n.get("Gres")) for n in nodes] == [
        ("1", "8000", "gpu:2"),
        ("2", "9000", "gpu:2"),
        ("3", "8000", "gpu:2"),
    ]
    assert "slurm-fraction" not in site.text()


def test_later_run_follows_the_admins_changes(make_site):
    site = make_site().apply()
    site.edit("gpu:h100:2", "gpu:h100:3")
    site.edit("nvidia[1-2]", "nvidia[1-3]", "gres.conf")
    site.append("shard_size: 1G\n", "fraction.yaml")
    assert site.apply().conf().nodes["n1"].get("Gres") == "gpu:h100:3,shard:h100:231"
    assert site.text("gres.conf").count("Name=shard") == 1


def test_line_copied_with_our_comment_is_restored_too(make_site):
    site = make_site(SHAPES["mig"]).apply()
    site.append(
        next(x for x in site.text().splitlines(True) if x.startswith("NodeName=n3")).replace("n3", "n4")
    )
    site.configure("--remove")
    assert site.text().endswith("RealMemory=8000 Gres=gpu:h100:1\n")


def test_removal_keeps_settings_that_exist_only_as_the_installed_copy(make_site):
    site = make_site().apply()
    (site.etc / "fraction.yaml").unlink()
    site.configure("--remove")
    site.configure("--remove")
    assert list(sites.contents(site.install)) == ["fraction.yaml"]


@pytest.mark.parametrize("ending", ["", " \\", " \\\n", " # note"])
def test_last_line_without_an_end(ending, make_site):
    site = make_site(more=f"PrologFlags=Serial{ending}")
    stock = site.text()
    assert site.apply().conf().has("PrologFlags", "NoHold")
    assert site.conf().has("CliFilterPlugins", "lua")
    site.configure("--remove")
    assert site.text() == stock


def test_byte_order_mark_and_latin_1_survive(make_site):
    site = make_site()
    stock = b"\xef\xbb\xbf# caf\xe9\n" + site.slurm_conf.read_bytes()
    site.slurm_conf.write_bytes(stock)
    assert site.run("configure").exit_code == 0
    assert site.apply().conf().nodes["n1"].count("shard") == 2 * H100
    site.configure("--remove")
    assert site.slurm_conf.read_bytes() == stock


def test_gpus_are_numbered_as_slurm_will_after_retyping(make_site):
    site = make_site(SHAPES["two-modes-billed"]).apply()
    lines = site.conf().gres_lines("n1", "gpu")
    assert [(line.get("Type"), line.get("File")[-1], line.get("Count")) for line in lines] == [
        ("h100", "1", "1"),
        ("h100_sm", "2", "1"),
        ("h100", "3", "1"),
    ]


def test_whole_node_pools_keep_their_type(make_site):
    site = make_site(fraction=MODELS + "nodes: [{names: n2, sm_gpus: all}]\n").apply()
    assert "_sm" not in site.conf().nodes["n2"].get("Gres")


@pytest.mark.parametrize(
    ("version", "wanted", "on"), [("24.11", "true", True), ("24.11", "no", False), ("23.02", "true", False)]
)
def test_several_gpus(version, wanted, on, make_site):
    site = make_site(fraction=f"{MODELS}several_gpus: {wanted}\n", version=version).apply()
    assert site.conf().has("SelectTypeParameters", "MULTIPLE_SHARING_GRES_PJ") == on


def test_comment_as_record_field_is_stored(make_site):
    site = make_site(more="AccountingStoreFlags=job_env\n", fraction=MODELS + "record_field: comment\n")
    assert site.apply().conf().get("AccountingStoreFlags") == "job_env,job_comment"


def test_site_without_slurmdbd_gets_no_tres(make_site):
    site = make_site(more="AccountingStorageType=accounting_storage/none\n")
    assert "no slurmdbd" in site.configure("--apply")["notes"][0]
    assert site.conf().get("AccountingStorageTRES") is None


def test_measured_sizes_reach_the_installed_settings(make_site):
    site = make_site(SHAPES["mixed-models"], fraction="Models:\n\th100: {memory: 80G}\nmin_size: 2G\n")
    conf = edits.stock_conf(site.slurm_conf)
    path = site.etc / "fraction.yaml"
    plan = planning.installation(path, config_file.load(path), conf, (25, 11), {"a100": Model(40960)}.get)
    assert plan.manifest.layout["n1"].startswith(f"a100:{A100}:")
    (site.etc / "copy.yaml").write_text(plan.changes[0].new)
    config = config_file.load(site.etc / "copy.yaml")
    assert (config.models, config.min_size_mib) == ({"a100": Model(40960), "h100": Model(81920)}, 2048)


def test_admin_is_told_why_a_node_with_mig_and_whole_gpus_is_not_shared(make_site):
    assert make_site(SHAPES["mig"]).configure()["notes"][0].startswith("n1 cannot be shared")


def test_other_vendors_gpus_are_left_alone(make_site):
    site = make_site(
        gres="NodeName=n1 AutoDetect=rsmi\nNodeName=n2 Name=gpu Type=h100 File=/dev/dri/card[0-1]\n"
        "NodeName=n3 Name=gpu Type=h100 File=/dev/nvidia[0-1]\n"
    )
    assert [node.count("shard") for node in site.apply().conf().nodes.values()] == [0, 0, 2 * H100]


REFUSALS = {
    "shards need SelectType=select/cons_tres": {"more": "SelectType=select/linear\n"},
    "the memory of n1's h100 GPUs is unknown": {"fraction": ""},
    "n1's untyped GPUs is unknown": {"shape": SHAPES["untyped"], "fraction": MODELS},
    "names the node n9": {"fraction": MODELS + "nodes: [{names: n9, driver: 580}]\n"},
    "names GPU 2 of n1": {"fraction": MODELS + "nodes: [{names: n1, sm_gpus: [2]}]\n"},
    "n1 has gres/mps": {"slurm": PLAIN.slurm.replace("h100:2", "h100:2,mps:200")},
    "no node has a GPU to share": {"slurm": PLAIN.slurm.replace("Gres=gpu:h100:2", "")},
    "does not list all of n1's GPUs": {"gres": "Name=gpu Type=h100 File=/dev/nvidia0\n"},
    "AutoDetect accepts only parts": {
        "shape": SHAPES["autodetect"],
        "fraction": MODELS + "nodes: [{names: n1, sm_gpus: [1]}]\n",
    },
    "n1 mixes kinds of GPU": {"shape": SHAPES["mixed-models"], "gres": "AutoDetect=nvml\n"},
    "planner needs Slurm 24.11": {"shape": SHAPES["planner"], "version": "23.11"},
    "shards need Slurm 22.05": {"version": "21.08.8"},
    "give its absolute path": {"more": "SlurmctldParameters=enable_configless\nTaskProlog=mine.sh\n"},
    "each job gets its own /tmp": {
        "more": "JobContainerType=job_container/tmpfs\n",
        "fraction": MODELS + "paths: {run_dir: /tmp/fractions}\n",
    },
    "is not a plain number": {"more": "PartitionName=p Nodes=n1 TRESBillingWeights=gres/gpu=nan\n"},
    "must be made of letters": {"slurm": PLAIN.slurm.replace("h100", "h']]os.exit()--")},
    "misreads an Include": {"more": "Include other.conf", "files": {"other.conf": ""}},
    "cannot name scripts under": {"directory": "etc[1]"},
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_refusal_names_its_cause(cause, make_site):
    assert cause in make_site(**REFUSALS[cause]).refusal()


NO_DRIVER = "models: {h100: {memory: 80G}}\n"
N1_SHM = "{nodes: [n1], options: {dirs: /dev/shm}}"
TMPFS, LINUX = "JobContainerType=job_container/tmpfs\n", "NamespaceType=namespace/linux\n"


@pytest.mark.parametrize(
    ("plugin", "driver", "files"),
    [
        (TMPFS, 575, {}),
        (TMPFS, 535, {"job_container.conf": "BasePath=/x\nDirs=/tmp,/var/tmp\n"}),
        (LINUX, 535, {"namespace.yaml": "defaults: {dir_confs: [{path: /tmp}]}"}),
    ],
)
def test_private_directories_that_hide_nothing_are_no_obstacle(make_site, plugin, driver, files):
    more = f"{plugin}PrologFlags=Contain\n"
    assert (
        make_site(more=more, fraction=f"{NO_DRIVER}driver: {driver}\n", files=files).apply().findings() == []
    )


@pytest.mark.parametrize(
    ("plugin", "driver", "files"),
    [
        (TMPFS, "", {}),
        (TMPFS, "driver: 570", {"job_container.conf": "Dirs=/tmp,/dev/shm\n"}),
        (TMPFS, "driver: 570", {"job_container.conf": "BasePath=/x\nNodeName=elsewhere Dirs=/tmp\n"}),
        (LINUX, "driver: 550", {"namespace.yaml": f"defaults: {{dirs: /tmp}}\nnode_confs: [{N1_SHM}]"}),
    ],
)
def test_a_private_dev_shm_is_refused_before_r575(make_site, plugin, driver, files):
    refusal = make_site(more=plugin, fraction=f"{NO_DRIVER}{driver}\n", files=files).refusal()
    assert "each job gets its own /dev/shm" in refusal
    assert "`Dirs=`" in refusal


def test_hook_that_lost_our_comment_is_not_chained_to_itself(make_site):
    site = make_site().apply()
    site.edit("# slurm-fraction set TaskProlog", "#")
    assert "our comment is gone" in site.refusal()


def test_damaged_manifest_is_named(make_site):
    site = make_site().apply()
    (site.install / "manifest.json").write_text("[]")
    assert "manifest.json is damaged" in site.refusal()
