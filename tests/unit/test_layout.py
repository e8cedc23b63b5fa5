"""What each folder may import. docs/architecture.md gives the reasons."""

import graphlib
import re

import pytest
from support.modules import FILES, IMPORTS, folder

MAY_IMPORT = {
    "core": "",
    "slurm": "core",
    "nvidia": "core",
    "node": "core slurm nvidia",
    "text": "core",
    "planner": "core slurm text",
    "usage": "core slurm nvidia text planner site",
    "site": "core slurm nvidia node planner",
    "simulator": "core",
    "sandbox": "core slurm nvidia simulator",
    "cli": "core slurm nvidia text planner usage site sandbox simulator",
}

#: The same for the folders inside those. Each may also import the loose files of the folder above it,
#: unless that folder is in `ON_TOP`.
INSIDE = {
    "node.runtime": "",
    "node.state": "runtime",
    "node.publish": "runtime state",
    "node.mps": "runtime state publish",
    "node.measure": "runtime state publish mps",
    "node.limit": "runtime state publish mps measure",
    "node.admit": "runtime state publish mps measure limit",
    "node.agent": "runtime state publish mps measure limit admit",
    "node.hooks": "runtime agent",
    "slurm.conf": "",
    "slurm.db": "",
    "slurm.local": "",
    "slurm.nodes": "",
    "slurm.jobs": "nodes",
    "site.inventory": "",
    "site.files": "inventory",
    "site.billing": "inventory files",
    "site.other_tools": "inventory files",
    "site.hooks": "inventory files other_tools",
    "site.generate": "inventory files billing other_tools hooks",
    "site.check": "inventory files billing other_tools hooks generate",
    "site.configure": "inventory files billing other_tools hooks generate check",
    "site.selftest": "",
    "usage.report.sacct": "",
    "usage.report.figures": "sacct",
    "usage.report.invoices": "sacct figures",
    "usage.report.output": "sacct figures",
}
#: The loose files of these folders put the folders beside them to work, and none of those may import them.
ON_TOP = {"node", "site"}


def parent(module):
    return module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]


def test_every_module_is_in_a_folder():
    assert set(map(folder, FILES)) == {*MAY_IMPORT, "__init__", "__main__"}


@pytest.mark.parametrize("name", MAY_IMPORT)
def test_a_folder_imports_only_what_it_may(name):
    used = {
        folder(each) for module in FILES if folder(module) == name for each in IMPORTS[module] & FILES.keys()
    }
    assert used <= {name, "__init__", *MAY_IMPORT[name].split()}


@pytest.mark.parametrize("name", INSIDE)
def test_a_folder_inside_another_imports_only_what_it_may(name):
    own = f"slurm_fraction.{name}"
    above = own.rpartition(".")[0]
    members = [module for module in FILES if parent(module) == own]
    used = {parent(each) for module in members for each in IMPORTS[module] & FILES.keys()}
    allowed = {own, *(f"{above}.{other}" for other in INSIDE[name].split())}
    if name.rpartition(".")[0] not in ON_TOP:
        allowed.add(above)
    assert members
    assert {each for each in used if f"{each}.".startswith(f"{above}.")} <= allowed


def test_there_is_no_import_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= FILES.keys()


def test_only_the_agent_changes_a_phase():
    change = re.compile(r"\.enter\(|(?<!self)\.phase = ")
    found = {module for module, path in FILES.items() if change.search(path.read_text())}
    assert found == {"slurm_fraction.node.agent.fractions", "slurm_fraction.node.agent.whole_jobs"}


def test_only_one_folder_runs_slurms_commands():
    call = re.compile(
        r'run\w*\(\s*[\[*(]*(?:\w+\.program\()?"s(acct|acctmgr|batch|cancel|control|info|prio|queue|lurmd)"'
    )
    assert {folder(module) for module, path in FILES.items() if call.search(path.read_text())} == {"slurm"}
