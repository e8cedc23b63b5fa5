"""The role, run by ansible-core with the real deb, on a real Slurm that `configure` has not touched.

The hosts `head` and `n1` are mount namespaces, each with its own Slurm files, units and state. They share an
overlay on /usr, /etc and /var, so the machine keeps nothing. support/systemctl.py stands in for systemd.
"""

import ctypes
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support import sites
from support.node import Console, attempt
from support.users import ordinary_users

from slurm_fraction.sandbox import services

CHECKOUT = Path(__file__).parents[2]
CLONE_NEWNS = 0x20000
PYTHON = "/usr/lib/slurm-fraction/bin/python"
RESTART = ["stop slurmctld", "restart slurmd-n1", "start slurmctld"]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def script(path, text):
    path.write_text(f"#!/bin/sh\nset -e\n{text}\n")
    path.chmod(0o755)


class Site:
    def __init__(self, c, package):
        self.c, self.log = c, c.dir / "systemctl.log"
        self.settings = yaml.safe_load(c.sandbox.fraction_yaml.read_text())
        self.package = package
        c.sandbox.fraction_yaml.unlink()
        (c.dir / "n1").mkdir()
        self.node_etc = shutil.copytree(c.etc, c.dir / "n1/etc")
        for host in ("head", "n1"):
            self._make_host(host)

    def _make_host(self, host):
        c, home = self.c, self.c.dir / host
        own = {
            "units": "/etc/systemd/system",
            "enroot": "/etc/enroot",
            "lib": "/var/lib",
            "cache": "/var/cache",
        }
        for name in (*own, "bin", "lib/dpkg", "lib/apt", "cache/apt/archives/partial"):
            (home / name).mkdir(parents=True)
        mounts = [f"mount --bind /var/lib/{name} {home}/lib/{name}" for name in ("dpkg", "apt")]
        mounts += [f"mount --rbind {home / name} {target}" for name, target in own.items()]
        if host == "n1":
            mounts.append(f"mount --bind {self.node_etc} {c.etc}")
            (home / "enroot/mounts.d").mkdir()
            (home / "enroot/hooks.d").mkdir()
        inner = shlex.quote(" && ".join([*mounts, 'exec "$@"']))
        script(home / "enter", f'exec unshare --mount sh -c {inner} sh "$@"')
        stand_in = f"{sys.executable} {CHECKOUT}/tests/support/systemctl.py {c.dir} {host}"
        script(home / "bin/systemctl", f'exec env -i PATH=/usr/bin:/usr/sbin {stand_in} "$@"')
        env = services.environment(c.sandbox, "n1" if host == "n1" else None)
        env["PATH"] = f"{home}/bin:{env['PATH']}"
        variables = shlex.join(f"{name}={value}" for name, value in env.items())
        script(home / "python", f'exec {home}/enter env {variables} /usr/bin/python3 "$@"')

    def play(self, *options, fails=None, **variables):
        """Run the playbook, and return the number of changes and what systemctl was told to do."""
        c = self.c
        hosts = {
            group: {"hosts": {host: {"ansible_python_interpreter": f"{c.dir}/{host}/python"}}}
            for group, host in (("slurm_controllers", "head"), ("slurm_gpu_nodes", "n1"))
        }
        common = {
            "ansible_connection": "local",
            "ansible_become": False,
            "ansible_pipelining": True,
            "slurm_fraction_conf_dir": str(c.etc),
            "slurm_fraction_package": str(self.package),
            "slurm_fraction_settings": self.settings,
            **{f"slurm_fraction_{name}": value for name, value in variables.items()},
        }
        inventory = c.write("inventory.json", json.dumps({"all": {"vars": common, "children": hosts}}))
        self.log.write_text("")
        # One host at a time, since they share dpkg's database.
        argv = [Path(sys.executable).with_name("ansible-playbook"), "--forks=1", "-i", inventory, *options]
        env = {"PATH": os.environ["PATH"], "LC_ALL": "C.UTF-8", "ANSIBLE_HOME": str(c.dir / "ansible")}
        done = subprocess.run(
            [*argv, CHECKOUT / "ansible/site.yml"], env=env, input="", capture_output=True, text=True
        )
        self.output = done.stdout + done.stderr
        print(self.output)
        assert bool(done.returncode) == bool(fails)
        assert not fails or fails in self.output
        changes = sum(map(int, re.findall(r"ok=\d+ +changed=(\d+)", self.output)))
        return changes, self.log.read_text().splitlines()

    def agent_program(self):
        return Path(f"/proc/{self.c.pid('agent-n1')}/cmdline").read_text().partition("\0")[0]


@pytest.fixture
def overlay(tmp_path):
    """Keeps what is installed off the machine."""
    ordinary_users()
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0, "needs a mount namespace"
    subprocess.run(["mount", "--make-rslave", "/"], check=True)
    tables = {path: path.read_text() for path in map(Path, ("/etc/passwd", "/etc/group"))}
    mounted = []
    try:
        for name in ("usr", "etc", "var"):
            for part in ("upper", "work"):
                (tmp_path / name / part).mkdir(parents=True)
            layers = f"lowerdir=/{name},upperdir={tmp_path}/{name}/upper,workdir={tmp_path}/{name}/work"
            subprocess.run(["mount", "-t", "overlay", "overlay", "-o", layers, f"/{name}"], check=True)
            mounted.append(f"/{name}")
        for path, text in tables.items():
            path.write_text(text)
        for path in ("/etc/enroot", "/etc/systemd/system"):
            Path(path).mkdir(parents=True, exist_ok=True)
        # The package's own scripts must leave the machine's services alone.
        subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)
        mounted.append("/run")
        yield
    finally:
        for path in mounted:
            subprocess.run(["umount", "--lazy", path], check=True)


@pytest.fixture
def site(built, old_wheels, request):
    [package] = built(1).glob("*.deb")
    built(2)
    request.getfixturevalue("overlay")
    return Site(request.getfixturevalue("make_cluster")(site="stock", nodes=1), package)


def slurms_files(etc):
    """Without backups, which stay."""
    return {name: text for name, text in sites.contents(etc).items() if not str(name).endswith("~")}


def test_first_fraction_change_upgrade_and_removal(site, built):
    c = site.c
    with (site.node_etc / "cgroup.conf").open("a") as file:
        file.write("# This node's own.\n")
    stock = [slurms_files(etc) for etc in (c.etc, site.node_etc)]
    bystander = c.sbatch("--gres=gpu:1")
    c.wait_state(bystander, "RUNNING")

    assert site.play("--check")[1] == []
    assert site.play()[1] == ["enable agent-n1", "start agent-n1", *RESTART]
    assert site.agent_program() == PYTHON
    assert (c.dir / "n1/enroot/mounts.d/slurm-fraction.fstab").read_text().count("rbind") == 2
    assert (c.dir / "n1/enroot/hooks.d/slurm-fraction.sh").samefile(c.etc / "fraction/enroot_hook")
    job = Console(c, "--gres=gpu_mem:10G")
    assert job.run(f"{attempt('11G')}; {attempt('9G')}") == "11G=3\n9G=0"
    assert site.play() == (0, [])

    site.settings["profiles"] = {"small": "gpu_mem:4G"}
    before = sites.contents(c.etc)
    assert site.play("--check", "--diff") == (1, [])
    assert "job_submit.lua" in site.output
    site.play(settings={**site.settings, "shard_size": "1G"}, fails="will not change the shard size")
    site.play(state="absent", fails="will not remove slurm-fraction")
    assert sites.contents(c.etc) == before

    [site.package] = built(2).glob("*.deb")
    assert set(site.play()[1]) == {"restart agent-n1"}
    assert c.out("dpkg-query", "-Wf", "${Version}", "slurm-fraction").endswith("-2")
    assert "small" in (site.node_etc / "fraction/fraction.yaml").read_text()
    c.wait_for(lambda: c.run("srun", "--gres=gpu_mem:small", "true", check=False).returncode == 0)
    assert job.run(attempt("11G")) == "11G=3"
    assert job.record()["req_mib"] == "10240"

    assert site.play(state="absent")[1] == [*RESTART, "disable agent-n1", "stop agent-n1"]
    assert [slurms_files(etc) for etc in (c.etc, site.node_etc)] == stock
    assert not Path("/usr/lib/slurm-fraction").exists()
    assert not [*c.dir.glob("*/units/*"), *c.dir.glob("*/enroot/*.d/*")]
    assert c.state(bystander) == "RUNNING"
    c.run("srun", "--gres=gpu:1", "true")
    assert site.play(state="absent") == (0, [])


def test_a_slurmd_that_fails_leaves_slurmctld_running_and_the_next_run_finishes(site):
    c, broken = site.c, site.c.dir / "n1/slurmd.broken"
    site.settings["planner"] = {"order": True, "heartbeat": f"{c.sandbox.sockets}/planner.json"}
    broken.touch()
    assert site.play(fails="slurmd.service failed")[1][-2:] == ["stop slurmctld", "start slurmctld"]
    broken.unlink()
    assert site.play()[1][-3:] == RESTART
    assert c.pid("planner")
    c.run("srun", "--gres=gpu_mem:4G", "true")


def test_it_takes_over_from_pip_under_a_running_job(site, old_wheels):
    c, venv = site.c, site.c.dir / "venv"
    subprocess.run(["/usr/bin/python3", "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "--quiet", "--no-index", *old_wheels.iterdir()], check=True)
    old = {key: value for key, value in site.settings.items() if key != "mix_whole_gpus"}
    c.sandbox.fraction_yaml.write_text(yaml.safe_dump(old))
    c.run(venv / "bin/slurm-fraction", "configure", "--apply", user=c.admin)
    shutil.copytree(c.etc, site.node_etc, dirs_exist_ok=True)
    unit = "slurm-fraction-agent.service"
    (c.dir / "n1/units" / unit).symlink_to(site.node_etc / "fraction" / unit)
    for host, *words in [
        ("n1", "start", unit),
        ("head", "stop", "slurmctld"),
        ("n1", "restart", "slurmd"),
        ("head", "start", "slurmctld"),
    ]:
        subprocess.run([c.dir / host / "bin/systemctl", *words], check=True)
    services.wait_for_nodes(c.sandbox)
    job = Console(c, "--gres=gpu_mem:10G")
    assert job.run(attempt("11G")) == "11G=3"

    assert site.play()[1][0] == "restart agent-n1"
    shutil.rmtree(venv)
    assert site.agent_program() == PYTHON
    assert job.run(attempt("11G")) == "11G=3"
    assert job.record()["req_mib"] == "10240"
    assert Console(c, "--gres=gpu_mem:4G").run(attempt("5G")) == "5G=3"


def test_configless_mode_is_refused_before_a_file_changes(site):
    with site.c.sandbox.slurm_conf.open("a") as file:
        file.write("SlurmctldParameters=enable_configless\n")
    before = sites.contents(site.c.etc)
    assert site.play(fails="does not support configless")[1] == []
    assert sites.contents(site.c.etc) == before
