"""The deb and the rpm, in a chroot of Debian 12 that has Python, man and rpm, and no network."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from slurm_fraction import __version__
from slurm_fraction.cli import main

CACHE = Path(os.environ.get("SLURM_FRACTION_CACHE", "/var/cache/slurm-fraction-matrix"))
CHECKOUT = Path(__file__).parents[2]
HOME = "/usr/lib/slurm-fraction"
COMMANDS = [name for name in main.list_commands(None) if name != "sandbox"]
AS_NOBODY = "setpriv --reuid=nobody --regid=nogroup --clear-groups"
CONFIGURE = "slurm-fraction configure --slurm-version 25.05.0 --force"
LISTING = "find /etc /opt /usr -xdev -path /etc/slurm -prune -o -print | sort"
#: Debian's rpm knows nothing of Debian's packages, so it cannot see that Python is there.
MANAGERS = {
    "deb": (
        "apt-get install -y --no-install-recommends /mnt/{}/*.deb",
        "apt-get purge -y slurm-fraction",
        "dpkg --verify",
    ),
    "rpm": ("rpm -U --nodeps /mnt/{}/*.rpm", "rpm -e slurm-fraction", "rpm -V --nodeps"),
}
SITE = {
    "slurm.conf": "ClusterName=c\nSlurmctldHost=head\nSelectType=select/cons_tres\nGresTypes=gpu\n"
    "NodeName=n1 CPUs=8 Gres=gpu:h100:1\nPartitionName=gpu Nodes=n1\n",
    "gres.conf": "NodeName=n1 Name=gpu Type=h100 File=/dev/nvidia0\n",
    "fraction.yaml": "models:\n  h100: {memory: 80G}\n",
}

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="session")
def debian(built):
    root, done = CACHE / "clean", CACHE / "clean.done"
    if not done.exists():
        subprocess.run(["rm", "-rf", "--one-file-system", root], check=True)
        CACHE.mkdir(parents=True, exist_ok=True)
        include = "--include=python3,python3-venv,man-db,rpm"
        mirror = subprocess.check_output([CHECKOUT / "scripts/debian-mirror"], text=True).strip()
        subprocess.run(["debootstrap", "--variant=minbase", include, "bookworm", root, mirror], check=True)
        done.touch()
    return root


@pytest.fixture
def sh(debian, built, old_wheels, tmp_path):
    """Runs shell in a copy of the chroot, where /mnt holds the packages and /etc/slurm a site's files."""
    root = tmp_path / "root"
    subprocess.run(["cp", "-a", debian, root], check=True)
    for name, source in {"1": built(1), "2": built(2), "wheels": old_wheels}.items():
        shutil.copytree(source, root / "mnt" / name)
    (root / "etc/slurm").mkdir()
    for name, text in SITE.items():
        (root / "etc/slurm" / name).write_text(text)

    def run(command, fails=False):
        argv = ["unshare", "--net", "--mount", "chroot", root, "bash", "-eo", "pipefail", "-c", command]
        env = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "LANG": "C.UTF-8", "HOME": "/root"}
        done = subprocess.run(
            argv, env=env, input="", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        print(f"$ {command}  [exit {done.returncode}]\n{done.stdout[-3000:]}")
        assert bool(done.returncode) == fails
        return done.stdout

    yield run
    shutil.rmtree(root)


@pytest.mark.parametrize("kind", MANAGERS)
def test_install_use_upgrade_and_remove(sh, kind):
    install, remove, verify = MANAGERS[kind]
    before = sh(LISTING)
    sh(f"umask 077; {install.format(1)}")

    assert __version__ in sh(f"{AS_NOBODY} slurm-fraction --version")
    listed = sh(f"{AS_NOBODY} slurm-fraction --help").partition("Commands:")[2]
    assert re.findall(r"(?m)^  (\w+)", listed) == COMMANDS
    assert sh(f"ls {HOME}/site-packages/slurm_fraction | grep -xE 'sandbox|simulator'", fails=True) == ""
    walk = "pkgutil.walk_packages(slurm_fraction.__path__, 'slurm_fraction.')"
    every = f"[importlib.import_module(m.name) for m in {walk} if '__main__' not in m.name]"
    sh(f'{AS_NOBODY} {HOME}/bin/python -I -c "import importlib, pkgutil, pynvml, slurm_fraction; {every}"')
    sh(f"{AS_NOBODY} test -r {HOME}/site-packages/slurm_fraction/__pycache__/__init__.*.pyc")
    for name in COMMANDS:
        options = set(re.findall(r"(?m)^  (--[\w-]+)", sh(f"slurm-fraction {name} --help")))
        page = sh(f"man --warnings slurm-fraction-{name}")
        assert "troff:" not in page
        assert options <= set(re.findall(r"--[\w-]+", page))
    typed = (
        "COMP_WORDS=(slurm-fraction configure --ap); COMP_CWORD=2; _slurm_fraction_completion slurm-fraction"
    )
    script = "/usr/share/bash-completion/completions/slurm-fraction"
    assert sh(f'. {script}; {typed}; echo "${{COMPREPLY[@]}}"') == "--apply\n"

    sh(f"{CONFIGURE} --apply")
    sh("cmp {/etc/slurm/fraction,/usr/lib/systemd/system}/slurm-fraction-agent.service")
    sh(install.format(2))
    assert sh(f"{verify} slurm-fraction") == ""
    assert "Nothing to change" in sh(CONFIGURE)

    assert "still need this package" in sh(remove, fails=True)
    sh(f"{CONFIGURE} --remove")
    assert sh("cat /etc/slurm/slurm.conf") == SITE["slurm.conf"]
    # slurmd runs our hooks until its restart.
    assert "still need this package" in sh(remove, fails=True)
    sh(f"{CONFIGURE} --remove")
    sh(remove)
    left = set(sh(LISTING).splitlines()) - set(before.splitlines())
    # rpm leaves the directories that belong to the shells.
    assert left == set() if kind == "deb" else not [path for path in left if "slurm" in path]


def test_the_manuals_move_from_pip(sh):
    sh("python3 -m venv /opt/slurm-fraction; /opt/slurm-fraction/bin/pip install --no-index /mnt/wheels/*")
    sh(f"ln -s /opt/slurm-fraction/bin/slurm-fraction /usr/local/bin/; {CONFIGURE} --apply")
    assert "/opt/slurm-fraction" in sh("cat /etc/slurm/fraction/hooks.env")

    assert "hides this package's command" in sh(MANAGERS["deb"][0].format(1))
    page = (CHECKOUT / "docs/how-to/install.md").read_text()
    for line in re.search(r"(?s)## From pip.*?```sh\n(.*?)```", page)[1].splitlines():
        if not line.startswith(("systemctl", "#")):
            sh(line.replace("slurm-fraction configure", CONFIGURE))
    sh("grep -r /opt/slurm-fraction /etc/slurm/fraction /etc/slurm/*.*", fails=True)
    sh('. /etc/slurm/fraction/hooks.env; test -f "$SF_PACKAGE/node/hook.py"')
    sh(f'. /etc/slurm/fraction/hooks.env; {AS_NOBODY} "$SF_PYTHON" -I -m slurm_fraction.node --help')
    assert "Nothing to change" in sh(CONFIGURE)


def test_removal_is_refused_wherever_slurm_keeps_its_files(sh):
    def is_refused():
        return "still need this package" in sh("dpkg -r slurm-fraction", fails=True)

    sh(MANAGERS["deb"][0].format(1))
    sh(f"cp -a /etc/slurm /srv/slurm; {CONFIGURE} --apply")
    # A configless node has fraction/, and none of Slurm's own files.
    sh("rm /etc/slurm/*.conf")
    assert is_refused()
    sh("rm -r /etc/slurm/fraction")

    sh(f"{CONFIGURE} --apply --slurm-conf /srv/slurm/slurm.conf; mkdir -p /etc/systemd/system")
    sh("ln -s /srv/slurm/fraction/slurm-fraction-agent.service /etc/systemd/system/")
    assert is_refused()
    sh("rm -r /srv/slurm/fraction; dpkg -r slurm-fraction")


def provide(sh, name, version, *others):
    """Tell rpm of a package that holds no file."""
    spec = f"Name: {name}\nVersion: {version}\nRelease: 1\nSummary: s\nLicense: MIT\nBuildArch: noarch\n"
    spec += "".join(f"Provides: {other}\n" for other in others) + "%description\n%files\n"
    sh(f"echo '{spec}' >/tmp/spec; rpmbuild --quiet -bb /tmp/spec")
    sh(f"rpm -i ~/rpmbuild/RPMS/noarch/{name}-{version}-1.noarch.rpm")


def test_the_rpm_takes_a_later_python_where_python3_is_too_old(sh):
    provide(sh, "base", "1", "/bin/sh", "bash", "coreutils", "findutils", "grep", "sed", "util-linux")
    provide(sh, "python3", "3.6.8")
    # As Python 3.6 answers whether it is 3.9 or later.
    sh("rm /usr/bin/python3; ln -s false /usr/bin/python3")
    assert "python3 >= 3.9 or" in sh("rpm -U /mnt/1/*.rpm", fails=True)

    provide(sh, "python3.11", "3.11.9")
    provide(sh, "python3.12", "3.12.1")
    sh("cp /usr/bin/python3.11 /usr/bin/python3.12")
    for release in (1, 2):
        sh(f"rpm -U /mnt/{release}/*.rpm")
        assert sh(f"realpath {HOME}/bin/python") == "/usr/bin/python3.12\n"
    sh("rm /usr/bin/python3.12; rpm -e python3.12")
    assert __version__ in sh(f"{AS_NOBODY} slurm-fraction --version")
    assert sh("rpm -V slurm-fraction") == ""
    sh(f"rpm -e slurm-fraction; test ! -e {HOME}")


def test_the_rpm_offers_none_of_its_libraries(built):
    def query(option):
        return subprocess.check_output(
            ["rpm", "-qp", option, *built(1).glob("*.rpm")], text=True
        ).splitlines()

    assert query("--provides") == [f"slurm-fraction = {__version__}-1"]
