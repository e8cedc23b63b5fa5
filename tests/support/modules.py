"""The package's modules, and what each of them imports."""

import ast

from slurm_fraction.core.resources import PACKAGE_DIR

FILES = {
    ".".join(path.relative_to(PACKAGE_DIR.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE_DIR.rglob("*.py")
    # An installed package also holds the files of etc/, which are not its modules.
    if path.relative_to(PACKAGE_DIR).parts[0] != "share"
}


def _statements(node):
    """Like `ast.walk`, without the expressions, which are most of a tree and hold no import."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _statements(child)


def imports(module):
    """Ours by module and others by package, wherever in the file they stand."""
    found = set()
    for node in _statements(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            found.update({f"{node.module}.{a.name}" for a in node.names} & FILES.keys() or {node.module})
    return found


IMPORTS = {module: imports(module) for module in FILES}


def folder(module):
    return [*module.split("."), "__init__"][1]


#: What systemd, Slurm and the agent start as root.
ROOTS_ENTRY_POINTS = ("node.__main__", "node.hook", "node.fallback", "node.health_check", "nvidia.worker")


def loaded_by(*entry_points):
    """Also what is imported inside a function."""
    found, waiting = set(), [f"slurm_fraction.{name}" for name in entry_points]
    while waiting:
        if (module := waiting.pop()) not in found:
            found.add(module)
            waiting += IMPORTS[module] & FILES.keys()
    return found
