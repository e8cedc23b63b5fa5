"""The docs' links, and the page that is generated."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*sorted(CHECKOUT.glob("*.md")), *sorted(CHECKOUT.glob("docs/**/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.skipif(
    sys.version_info < (3, 10), reason="the last click for Python 3.9 words its help otherwise"
)
def test_the_page_of_commands_is_what_they_say_of_themselves():
    generated = subprocess.check_output(
        [sys.executable, CHECKOUT / "scripts/describe_commands.py"], text=True
    )
    assert (CHECKOUT / "docs/commands.md").read_text() == generated, "run `make docs`"
