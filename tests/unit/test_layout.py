"""What each folder may import, and what root loads. docs/architecture.md gives the reasons."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest

from slurm_fraction.core.resources import PACKAGE_DIR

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
ROOTS_ENTRIES = ("service", "hook", "fallback", "health_check")

FILES = {
    ".".join(path.relative_to(PACKAGE_DIR.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE_DIR.rglob("*.py")
}


def imports(module):
    """Ours by module and others by package, wherever in the file they stand."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            found.update({f"{node.module}.{a.name}" for a in node.names} & FILES.keys() or {node.module})
    return found


IMPORTS = {module: imports(module) for module in FILES}


def folder(module):
    return [*module.split("."), "__init__"][1]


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


def test_root_loads_two_libraries():
    entries = ", ".join(f"slurm_fraction.node.{name}" for name in ROOTS_ENTRIES)
    code = f"import sys; before = set(sys.modules); import {entries}, slurm_fraction.nvidia.worker\n"
    code += "for name in set(sys.modules) - before: print(name, getattr(sys.modules[name], '__file__', ''))"
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    loaded = dict(line.split(" ", 1) for line in lines)
    ours = {*loaded.keys() & FILES.keys(), "slurm_fraction.node.__main__"}
    libraries = {
        name.split(".")[0] for name, file in loaded.items() if "-packages/" in file and name not in ours
    }
    assert libraries == {"pynvml", "yaml"}
