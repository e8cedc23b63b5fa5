"""Expected failures, as opposed to bugs."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class FractionError(Exception):
    """A failure whose message names the cause, and the remedy where there is one."""


def is_bug(error: BaseException) -> bool:
    """Whether the log should show where the error was raised."""
    return not isinstance(error, (FractionError, OSError))


def describe(error: BaseException) -> str:
    """Join an error and its explicit causes into one line."""
    parts = []
    link: BaseException | None = error
    while link is not None:
        parts.append(str(link) or type(link).__name__)
        link = link.__cause__
    return ": ".join(parts)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return the nearest choice as a question, or all choices when none is near."""
    known = sorted(choices)
    near = difflib.get_close_matches(word.lower(), known, n=1)
    return f"did you mean '{near[0]}'?" if near else f"choose from {', '.join(known)}"
