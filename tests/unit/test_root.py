"""The modules, libraries and Slurm commands that root may use on a node. See docs/reference/security.md."""

import ast
import re
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from support.modules import FILES, IMPORTS, ROOTS_ENTRY_POINTS, folder, loaded_by

#: Root may use all of `node/`, and these.
MODULES = {
    "core": """commands config config_file errors headroom hostlist logs outcome proc_files processes record
        request resources sizes stored text_file view waiting yaml_values""",
    "slurm": "client durations gres notes releases rows",
    "slurm.db": "accounting",
    "slurm.jobs": "controller gres_detail growth_limits lookup other_nodes requeued standing",
    "slurm.local": "slurmd steps",
    "slurm.nodes": "agent_note drain node_entry node_gpus unfit_gpus",
    "nvidia": """cgroups client client_log cuda daemon error_log eviction mps2 mps3 mps_features nvml trial
        worker""",
}
LIBRARIES = {"pynvml", "yaml"}
#: Root neither talks to a network nor loads objects that can carry code.
BARRED = {"http", "marshal", "pickle", "shelve", "socketserver", "ssl", "urllib", "xmlrpc"}
SLURM_PROGRAM = re.compile(
    r"s(acct|acctmgr|alloc|attach|batch|bcast|cancel|control|crontab|diag|info|lurmctld|lurmd"
    r"|prio|queue|report|run|share|stat|trigger)"
)


ROOTS = loaded_by(*ROOTS_ENTRY_POINTS)


def test_root_loads_only_these_modules():
    outside = {module for module in ROOTS if folder(module) not in ("node", "__init__")}
    allowed = {f"slurm_fraction.{top}.{name}" for top, names in MODULES.items() for name in names.split()}
    assert outside == allowed


def is_standard(name):
    return name in sys.builtin_module_names or (
        "-packages/" not in (origin := find_spec(name).origin)
        and (origin == "frozen" or origin.startswith(sysconfig.get_path("stdlib")))
    )


def test_root_loads_only_these_libraries():
    used = {name.partition(".")[0] for module in ROOTS for name in IMPORTS[module]} - {"slurm_fraction"}
    assert {name for name in used if not is_standard(name)} == LIBRARIES
    assert not used & BARRED


def slurm_commands(module):
    """Each program that the module names, and for scontrol the verb that follows it."""
    for parent in ast.walk(ast.parse(FILES[module].read_text())):
        children = list(ast.iter_child_nodes(parent))
        words = [c.value for c in children if isinstance(c, ast.Constant) and isinstance(c.value, str)]
        for at, word in enumerate(words):
            if word == "scontrol":
                verb = next((later for later in words[at + 1 :] if not later.startswith("-")), "?")
                yield f"{word} {verb}"
            elif SLURM_PROGRAM.fullmatch(word):
                yield word


def test_root_runs_only_the_slurm_commands_that_admins_are_told_of():
    page = (Path(__file__).parents[2] / "docs/reference/security.md").read_text()
    table = page.partition("## Slurm commands that root runs")[2].partition("\n## ")[0]
    told = set(re.findall("`(.*?)`", " ".join(re.findall(r"(?m)^\|([^|]*)", table))))
    assert {command for module in ROOTS for command in slurm_commands(module)} == told
