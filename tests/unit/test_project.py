"""The package's layering, and the links in the docs."""

import ast
import re
from pathlib import Path

import pytest

from slurm_fraction.core.resources import PACKAGE_DIR

CHECKOUT = Path(__file__).parents[2]
PARTS = {path.parent.name for path in PACKAGE_DIR.glob("*/__init__.py")}


def parts_imported_by(part):
    found = set()
    for source in (PACKAGE_DIR / part).rglob("*.py"):
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [(prefix + alias.name).split(".") for alias in node.names]
                found.update(name[1] for name in names if name[0] == "slurm_fraction" and name[1:])
    return found & PARTS - {part}


@pytest.mark.parametrize("part", ["slurm", "nvidia"])
def test_the_lowest_layers_know_nothing_of_the_others(part):
    assert parts_imported_by(part) == set()


def test_only_the_command_line_knows_of_the_sandbox():
    assert {part for part in PARTS if "sandbox" in parts_imported_by(part)} == {"cli"}


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*sorted(CHECKOUT.glob("*.md")), *sorted(CHECKOUT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
