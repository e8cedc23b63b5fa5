"""What `check` says when a program, daemon or driver on this host is absent or broken."""

import json
import socket
import threading

import pytest
from support.sites import MODELS

from slurm_fraction import __version__
from slurm_fraction.nvidia import nvml
from slurm_fraction.site.check import local_node, suite
from slurm_fraction.site.generate import service_units


@pytest.fixture
def host(make_site, tmp_path, monkeypatch):
    """A configured site on a host with no driver and no agent, whose Slurm commands all fail."""
    commands = tmp_path / "bin"
    commands.mkdir()
    for name in ("slurmctld", "scontrol", "sinfo", "sacctmgr", "sacct", "squeue"):
        (commands / name).write_text("#!/bin/sh\necho no contact >&2\nexit 1\n")
        (commands / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(commands))
    monkeypatch.setattr(local_node, "_AGENT_PATIENCE", 0)

    def no_driver(self):
        raise nvml.NvmlError("the driver is not loaded")

    monkeypatch.setattr(nvml.Driver, "version", no_driver)
    return make_site(fraction=f"{MODELS}paths: {{run_dir: {tmp_path}}}\n").apply()


def found(site, **options):
    return {finding.code: finding for finding in suite.run(site.slurm_conf, **options).findings}


@pytest.mark.parametrize("code", ["slurmctld-down", "slurmdbd-down"])
def test_daemon_that_does_not_answer(code, host):
    finding = found(host)[code]
    assert (finding.severity, finding.problem.endswith("no contact")) == ("error", True)


def test_version_that_is_unknown_or_too_old(host):
    assert found(host, files_only=True)["slurm-version"].severity == "warning"
    assert found(host, files_only=True, version=(21, 8, 8))["slurm-version"].severity == "error"


def test_planner_that_never_ran(host, tmp_path):
    assert "planner-down" not in found(host)
    host.append(f"planner: {{order: true, heartbeat: {tmp_path}/beat}}\n", "fraction/fraction.yaml")
    assert found(host)["planner-down"].severity == "error"


def test_driver_that_is_not_loaded(host):
    assert found(host, node_name="n1")["driver-down"].problem == "the driver is not loaded"


@pytest.mark.parametrize("version", ["0.0.1", __version__])
def test_agent_of_another_version(version, host, tmp_path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path / "agent.sock"))
        listener.listen()

        def answer():
            with listener.accept()[0] as connection:
                connection.recv(4096)
                connection.sendall(json.dumps({"ok": True, "version": version}).encode() + b"\n")

        threading.Thread(target=answer, daemon=True).start()
        codes = {code for code in found(host, node_name="n1") if code.startswith("agent")}
    assert codes == (set() if version == __version__ else {"agent-version"})


def test_slurm_commands_that_only_the_admin_finds(host, tmp_path, monkeypatch):
    monkeypatch.setattr(service_units, "SERVICE_PATH", str(tmp_path / "empty"))
    assert f"paths.slurm_bin to {tmp_path}/bin" in found(host, node_name="n1")["slurm-path"].remedy
    monkeypatch.setattr(service_units, "SERVICE_PATH", str(tmp_path / "bin"))
    assert "slurm-path" not in found(host, node_name="n1")


def test_slurm_built_without_lua(host, tmp_path):
    plugins = tmp_path / "lib64" / "slurm"
    plugins.mkdir(parents=True)
    for name in ("select_cons_tres", "job_submit_lua"):
        (plugins / f"{name}.so").touch()
    assert "lacks cli_filter_lua.so" in host.refusal()
    assert "lacks cli_filter_lua.so" in host.configure()["notes"][-1]
    assert "lua-missing" in found(host, files_only=True)
    (plugins / "cli_filter_lua.so").touch()
    assert "lua-missing" not in found(host.apply(), files_only=True)


def test_fault_in_files_that_all_nodes_share_drains_none(host, monkeypatch):
    host.append("NodeName=n4 Gres=gpu:1,shard:310\n")
    host.append("NodeName=n4 Name=gpu File=/dev/nvidia[0\n", "gres.conf")
    monkeypatch.setattr(nvml.Driver, "version", lambda self: "615.71")
    monkeypatch.setattr(local_node, "_ping", lambda path: {"version": __version__})
    # Any attempt to drain or resume would raise, since sinfo fails here.
    report = suite.run(host.slurm_conf, drain=True, node_name="n4")
    assert ([finding.code for finding in report.errors], report.action) == (["unreadable"], None)


def test_hooks_stay_while_slurmctld_cannot_say_that_it_has_let_go(host):
    host.configure("--remove")
    assert "while slurmctld is up" in host.run("configure", "--remove").output
    assert (host.install / "task_prolog").exists()


def test_lost_manifest_does_not_lift_the_guard_on_queued_fractions(host):
    (host.install / "manifest.json").unlink()
    host.append("shard_size: 1G\n", "fraction.yaml")
    assert "will not replace the shards on n[1-3]" in host.run("configure", "--apply").output
