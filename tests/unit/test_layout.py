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


def test_every_module_is_in_a_folder():
    assert set(map(folder, FILES)) == {*MAY_IMPORT, "__init__", "__main__"}


@pytest.mark.parametrize("name", MAY_IMPORT)
def test_a_folder_imports_only_what_it_may(name):
    used = {
        folder(each) for module in FILES if folder(module) == name for each in IMPORTS[module] & FILES.keys()
    }
    assert used <= {name, "__init__", *MAY_IMPORT[name].split()}


def test_there_is_no_import_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= FILES.keys()


def test_only_one_folder_runs_slurms_commands():
    call = re.compile(
        r'run\w*\(\s*[\[*(]*(?:\w+\.program\()?"s(acct|acctmgr|batch|cancel|control|info|prio|queue|lurmd)"'
    )
    assert {folder(module) for module, path in FILES.items() if call.search(path.read_text())} == {"slurm"}
