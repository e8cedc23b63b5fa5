"""slurm/releases.py names every version of Slurm on which the Python code acts differently."""

import ast

from support.modules import FILES, folder

from slurm_fraction.slurm import releases

#: These folders have no say in Slurm's behaviour, and have pairs of numbers of their own.
NOT_ABOUT_SLURM = ("nvidia", "simulator")


def versions_in(source):
    """The tuples that look like a version: a year, and a month in which Slurm makes releases."""
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Tuple) and len(node.elts) in (2, 3):
            year, month, *_ = (getattr(each, "value", None) for each in node.elts)
            if year in range(20, 40) and month in (2, 5, 8, 11):
                found.append(ast.unparse(node))
    return found


def test_no_other_module_has_a_release_number_of_its_own():
    found = {
        module
        for module, path in FILES.items()
        if folder(module) not in NOT_ABOUT_SLURM and versions_in(path.read_text())
    }
    assert found == {releases.__name__}


def test_each_gate_says_what_changed():
    lines = FILES[releases.__name__].read_text().splitlines()
    gates = [at for at, line in enumerate(lines) if line[:1].isupper() and " = " in line]
    assert len(gates) == len(versions_in("\n".join(lines)))
    assert [lines[at] for at in gates if not lines[at - 1].startswith("#: ")] == []
