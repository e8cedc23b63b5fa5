"""On a site with pyxis, the prolog gives enroot our mounts. tests/slurm/test_pyxis.py runs containers."""

import mmap
import subprocess

import pytest
from support.sites import MODELS

PYXIS = {"plugstack.conf": "include plugstack.d/*\n", "plugstack.d/pyxis.conf": "required spank_pyxis.so\n"}


@pytest.fixture
def enroot(tmp_path):
    for name in ("mounts.d", "hooks.d"):
        (tmp_path / "enroot" / name).mkdir(parents=True)
    return tmp_path / "enroot"


@pytest.fixture
def loaded_pyxis(tmp_path):
    """This process stands for slurmd, the prolog's parent."""
    plugin = tmp_path / "spank_pyxis.so"
    plugin.write_bytes(b"plugin")
    with plugin.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ):
        yield


def settings(enroot):
    return f"{MODELS}paths: {{enroot_conf: {enroot}}}\n"


def run_prolog(site):
    """For a job with no GPU."""
    subprocess.run([site.conf().get("Prolog")], env={}, check=True)


def links(enroot):
    return {str(path.relative_to(enroot)): path.readlink() for path in enroot.glob("*.d/*")}


def codes(site):
    return {finding["code"] for finding in site.findings() if finding["severity"] == "error"}


@pytest.mark.parametrize("more", ["", "Prolog=/bin/true\n", "Prolog=/bin/tru[e]\n"])
def test_any_jobs_prolog_makes_the_links(more, make_site, enroot, loaded_pyxis):
    site = make_site(more=more, version="23.11.7", files=PYXIS, fraction=settings(enroot)).apply()
    (enroot / "mounts.d/slurm-fraction.fstab").symlink_to("/of/an/earlier/installation")
    assert codes(site) == {"pyxis-mounts"}
    run_prolog(site)
    assert links(enroot) == {
        "mounts.d/slurm-fraction.fstab": site.install / "slurm-fraction.fstab",
        "hooks.d/slurm-fraction.sh": site.install / "enroot_hook",
    }
    assert codes(site) == set()


def test_an_enroot_that_slurm_does_not_use_is_left_alone(make_site, enroot):
    run_prolog(make_site(fraction=settings(enroot)).apply())
    assert links(enroot) == {}


def test_a_link_that_cannot_be_made_drains_no_node_and_fails_the_check(make_site, enroot, loaded_pyxis):
    site = make_site(files=PYXIS, fraction=settings(enroot)).apply()
    (enroot / "hooks.d").rmdir()
    run_prolog(site)
    assert codes(site) == {"pyxis-mounts"}


def test_running_jobs_get_the_links_before_slurmd_restarts(make_site, enroot):
    site = make_site(files=PYXIS, fraction=settings(enroot))
    steps = {step["action"]: step["command"] for step in site.configure("--apply")["steps"]}
    assert list(steps).index("link-enroot") < list(steps).index("restart-slurmd")
    subprocess.run(steps["link-enroot"], shell=True, check=True)
    assert codes(site) == set()


def test_an_enroot_whose_settings_are_elsewhere_is_refused(make_site, enroot, monkeypatch):
    (enroot / "enroot").touch(0o755)
    monkeypatch.setenv("PATH", str(enroot), prepend=":")
    site = make_site(files=PYXIS, fraction=settings(enroot / "wrong"))
    assert "set paths.enroot_conf" in site.refusal()
    site.edit("/wrong", "", "fraction.yaml")
    assert site.apply().conf().get("TaskProlog")
