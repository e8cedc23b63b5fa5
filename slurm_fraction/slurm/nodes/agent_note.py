"""An agent's note in its node's `Extra`, which says whether it runs. The site's own text stays as it is."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from typing import NamedTuple

from slurm_fraction.slurm.nodes import unfit_gpus
from slurm_fraction.slurm.nodes.node_entry import NodeEntry
from slurm_fraction.slurm.notes import with_notes

STOPPED = "agent stopped"
#: munge allows the clocks of a node and the controller to differ by this many seconds.
_CLOCK_SKEW = 300

_MEMBER = r'"slurm_fraction"\s*:\s*"[^"]*"'
#: The JSON object that `with_note` writes into an empty `Extra`.
_OUR_OBJECT = re.compile(r'\{"slurm_fraction": "[^"]*"\}')
#: A site's script may have parsed the object and written it again, with our member in any place.
_MEMBER_WITH_COMMA = re.compile(rf",\s*{_MEMBER}|{_MEMBER}(?:\s*,\s*)?")


class Running(NamedTuple):
    version: str
    #: A digest of the settings in force.
    settings: str
    #: When the note was written.
    time: int

    def __str__(self) -> str:
        return f"agent {self.version} with {self.settings} at {self.time}"

    def predates(self, boot_time: float) -> bool:
        """Whether the note is from before the node booted. A node that loses power cannot take it back."""
        return self.time < boot_time - _CLOCK_SKEW


def running_in(extra: str) -> Running | None:
    found = re.search(r'(?:slurm-fraction: |"slurm_fraction": ?")agent (\S+) with (\w+) at (\d+)', extra)
    return Running(found[1], found[2], int(found[3])) if found else None


def says_stopped(extra: str) -> bool:
    return bool(re.search(rf'(?:slurm-fraction: |"slurm_fraction": ?"){STOPPED}', extra))


def without_note(extra: str) -> str:
    if _OUR_OBJECT.fullmatch(extra):
        return ""
    return with_notes(_MEMBER_WITH_COMMA.sub("", extra), [])


def with_note(extra: str, note: str) -> str:
    """Put our note into `extra`, in place of any earlier one.

    Under `extra_constraints` Slurm demands a JSON object, so an object gets the note as one more member. The
    member is inserted into the text, so that the site's own formatting stays.
    """
    own = without_note(extra)
    if not own:
        return f'{{"slurm_fraction": "{note}"}}'
    try:
        members = json.loads(own)
    except (ValueError, RecursionError):
        members = None
    if not isinstance(members, dict):
        return with_notes(own, [note])
    inside, brace, after = own.rpartition("}")
    # In a site's own `{}` our member has no space, so that `without_note` can tell it from an empty `Extra`.
    member = f', "slurm_fraction": "{note}"' if members else f'"slurm_fraction":"{note}"'
    return inside + member + brace + after


def as_the_site_set_it(entry: NodeEntry) -> NodeEntry:
    """The entry without anything that an agent has written."""
    return replace(unfit_gpus.showing(entry, {}), extra=without_note(entry.extra))
