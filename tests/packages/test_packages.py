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
MIRROR = os.environ.get("DEBIAN_MIRROR", "http://deb.debian.org/debian")
HOME = "/usr/lib/slurm-fraction"
COMMANDS = [name for name in main.list_commands(None) if name != "sandbox"]
AS_NOBODY = "setpriv --reuid=nobody --regid=nogroup --clear-groups"
CONFIGURE = "slurm-fraction configure --slurm-version 25.05.0 --force"
LISTING = "find /etc /opt /usr -xdev -path /etc/slurm -prune -o -print | sort"
#: Debian's rpm knows nothing of Debian's packages, so it cannot see that Python is there.
MANAGERS = {
    "deb": ("apt-get install -y /mnt/{}/*.deb", "apt-get purge -y slurm-fraction", "dpkg --verify"),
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
        subprocess.run(["debootstrap", "--variant=minbase", include, "bookworm", root, MIRROR], check=True)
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
    sh(remove)
    left = set(sh(LISTING).splitlines()) - set(before.splitlines())
    # rpm leaves the directories that belong to the shells.
    assert left == set() if kind == "deb" else not [path for path in left if "slurm" in path]


def test_the_manuals_move_from_pip(sh):
    sh("python3 -m venv /opt/slurm-fraction; /opt/slurm-fraction/bin/pip install --no-index /mnt/wheels/*")
    sh(f"ln -s /opt/slurm-fraction/bin/slurm-fraction /usr/local/bin/; {CONFIGURE} --apply")
    assert "/opt/slurm-fraction" in sh("cat /etc/slurm/fraction/hooks.env")

    assert "hides this package's command" in sh(MANAGERS["deb"][0].format(1))
    page = (Path(__file__).parents[2] / "docs/packages.md").read_text()
    for line in re.search(r"(?s)## From pip.*?```sh\n(.*?)```", page)[1].splitlines():
        if not line.startswith(("systemctl", "#")):
            sh(line.replace("slurm-fraction configure", CONFIGURE))
    sh("grep -r /opt/slurm-fraction /etc/slurm/fraction /etc/slurm/*.*", fails=True)
    sh('. /etc/slurm/fraction/hooks.env; test -f "$SF_PACKAGE/node/hook.py"')
    sh(f'. /etc/slurm/fraction/hooks.env; {AS_NOBODY} "$SF_PYTHON" -I -m slurm_fraction.node --help')
    assert "Nothing to change" in sh(CONFIGURE)


def test_the_rpm_asks_for_python_and_offers_none_of_its_libraries(built):
    def query(option):
        return subprocess.check_output(
            ["rpm", "-qp", option, *built(1).glob("*.rpm")], text=True
        ).splitlines()

    assert "python3 >= 3.9" in query("--requires")
    assert query("--provides") == [f"slurm-fraction = {__version__}-1"]
