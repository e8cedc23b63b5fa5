"""Following the admin's guide and the how-to pages in a sandbox, whose supervisor stands in for systemd."""

import re
import shlex
from pathlib import Path

from slurm_fraction.sandbox import services
from support import sites

DOCS = Path(__file__).parents[2] / "docs"
PAGES = [page.read_text() for page in (DOCS / "admin-guide.md", *DOCS.glob("how-to/*.md"))]


def commands(c, heading):
    """Those of a section, with the sandbox's own names."""
    (page,) = (page for page in PAGES if f"\n## {heading}\n" in page)
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    section = section.replace("/etc/slurm", str(c.etc)).replace("gpu01", "n1").replace("alice", c.alice)
    blocks = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    assert blocks
    return re.findall(r".*<<'END'\n(?:.*\n)*?END\n|.+", "".join(blocks))


def follow(c, heading):
    for command in commands(c, heading):
        if command.startswith("systemctl"):
            systemctl(c, *shlex.split(command, comments=True)[1:])
        elif command.startswith("slurm-fraction check"):
            assert sites.errors(c, *shlex.split(command, comments=True)) == {}
        else:
            c.run("sh", "-ec", command, user=c.admin)


def systemctl(c, verb, *arguments, nodes=None):
    unit = arguments[-1]
    if verb == "enable":
        assert f"slurm_fraction.node --config {c.sandbox.installed_yaml}\n" in Path(unit).read_text()
        c.start(*(f"agent-{node}" for node in nodes or c.nodes))
    elif verb == "disable":
        for node in nodes or c.nodes:
            c.stop(f"agent-{node}")
    elif unit == "slurmd":
        c.restart(*(f"{unit}-{node}" for node in nodes or c.nodes))
    else:
        getattr(c, verb)(unit)
        if verb != "stop":
            # No admin is quick enough to get in before slurmctld has heard from the nodes.
            services.wait_for_nodes(c.sandbox)
