"""`configure` finds Jobstats, and leaves AdminComment to it."""

import pytest
from support.sites import MODELS

from slurm_fraction.core import config_file

WRITER = '#!/bin/sh\nsacctmgr -i update job where jobid=$JOB set AdminComment="$STATS"\n'


def field(site):
    return config_file.load(site.install / "fraction.yaml").record_field


@pytest.mark.parametrize(
    ("script", "files"),
    [
        ("/opt/jobstats/epilog.sh", {}),
        ("@ETC@/stats.sh", {"stats.sh": WRITER}),
        ("@ETC@/e.d/*.sh", {"e.d/stats.sh": WRITER}),
        ("@ETC@/all.sh", {"all.sh": "#!/bin/sh\nrun-parts @ETC@/e.d\n", "e.d/stats": WRITER}),
    ],
)
def test_it_is_found_by_its_epilog(script, files, make_site):
    site = make_site(more=f"EpilogSlurmctld={script}\n", files=files)
    assert "SystemComment" in str(site.configure("--apply")["notes"])
    assert (field(site), site.text("fraction.yaml")) == ("SystemComment", MODELS)
    assert site.findings() == []
    again = site.configure()
    assert again["changes"] == []
    assert "Jobstats" not in str(again["notes"])


@pytest.mark.parametrize("settings", ["", "record_field:\n"])
def test_jobstats_that_comes_later_reloads_the_agents(settings, make_site):
    site = make_site(more="EpilogSlurmctld=/bin/true\n", fraction=MODELS + settings).apply()
    assert field(site) == "AdminComment"
    site.edit("/bin/true", "/opt/jobstats/epilog.sh")
    assert "reload-agent" in [step["action"] for step in site.configure("--apply")["steps"]]
    assert field(site) == "SystemComment"


def test_a_stated_field_stands_unless_it_is_that_of_jobstats(make_site):
    site = make_site(more="EpilogSlurmctld=/opt/jobstats/e\n", fraction=MODELS + "record_field: Comment\n")
    assert field(site.apply()) == "Comment"
    site.edit("Comment", "AdminComment", "fraction.yaml")
    assert "which Jobstats needs to itself; take that line out" in site.refusal()
