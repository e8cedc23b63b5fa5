import json
import os
from dataclasses import replace

import pytest
from click.testing import CliRunner
from support import sites

from slurm_fraction.cli import main
from slurm_fraction.slurm.conf.files import SlurmConf


class Site:
    """A site's files in a directory, with the two commands. No daemon is ever asked."""

    def __init__(self, etc, shape, version):
        self.etc, self.install, self.version = etc, etc / "fraction", version
        self.slurm_conf = sites.write(etc, shape)

    def run(self, command, *options):
        argv = [command, "--slurm-conf", self.slurm_conf, "--slurm-version", self.version, *options]
        return CliRunner().invoke(main, list(map(str, argv)), catch_exceptions=False)

    def configure(self, *options):
        result = self.run("configure", "--force", "--json", *options)
        assert result.exit_code == 0, result.output
        return json.loads(result.output)

    def apply(self):
        result = self.run("configure", "--force", "--apply")
        assert result.exit_code == 0, result.output
        return self

    def refusal(self):
        """Why `--apply` refuses, which must change nothing."""
        before = sites.contents(self.etc)
        result = self.run("configure", "--force", "--apply")
        assert result.exit_code == 1, result.output
        assert sites.contents(self.etc) == before
        return result.output

    def findings(self):
        result = self.run("check", "--json")
        report = json.loads(result.output)
        assert result.exit_code == any(finding["severity"] == "error" for finding in report["findings"])
        return report["findings"]

    def conf(self):
        return SlurmConf(self.slurm_conf)

    def text(self, name="slurm.conf"):
        return (self.etc / name).read_bytes().decode()

    def edit(self, old, new, name="slurm.conf"):
        """Change the first occurrence, which is the setting rather than our comment on it."""
        assert old in self.text(name)
        (self.etc / name).write_bytes(self.text(name).replace(old, new, 1).encode())

    def append(self, text, name="slurm.conf"):
        with (self.etc / name).open("a") as file:
            file.write(text)


@pytest.fixture
def make_site(tmp_path, monkeypatch):
    """Write a shape, with `more` lines of slurm.conf and other values for its fields."""
    monkeypatch.delenv("SLURMD_NODENAME", raising=False)
    monkeypatch.setattr("socket.gethostname", lambda: "head")
    # The checkout may be its developer's to write, which `check` rightly minds in a real installation.
    monkeypatch.setattr("slurm_fraction.site.check.installed_hooks.programs", lambda site: {})
    monkeypatch.setattr("slurm_fraction.site.billing.limit_changes._read", lambda cluster, conf: [])
    monkeypatch.setattr("slurm_fraction.slurm.db.limits.partition_associations", lambda slurm, cluster: set())
    monkeypatch.setattr("slurm_fraction.slurm.db.job_listing.recent_admin_comments", lambda cluster: [])
    # No test can observe a flush, and one for each installed file would take much of the tests' time.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    umask = os.umask(0o022)

    def make(shape=sites.PLAIN, more="", version="25.11.3", directory="etc", mix=True, **fields):
        shape = replace(shape, **fields)
        if mix and version < "25.05":
            shape = replace(shape, fraction=shape.fraction + "mix_whole_gpus: true\n")
        return Site(tmp_path / directory, replace(shape, slurm=shape.slurm + more), version)

    yield make
    os.umask(umask)
