"""Our notes in a job's or a node's comment. Each is `[slurm-fraction: ...]`, after the owner's own text."""

from __future__ import annotations

import re

_NOTE = re.compile(r" ?\[slurm-fraction: ([^\[\]]*)\]")


def notes_in(comment: str) -> list[str]:
    return _NOTE.findall(comment)


def with_notes(comment: str, notes: list[str]) -> str:
    """The comment's other text, followed by these notes in place of any earlier ones."""
    own = _NOTE.sub("", comment)
    # A note must not be able to end itself early, or to pass for one of scontrol's fields.
    plain = (re.sub(r"[^ -~]|[\[\]\\\"=]", " ", note) for note in notes)
    return " ".join([*filter(None, [own]), *(f"[slurm-fraction: {note}]" for note in plain)])
