"""Text for a terminal. Tables are laid out here because rich needs minutes for 100,000 rows."""

from __future__ import annotations

import contextlib
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

import click

MISSING = "-"

_BLOCK = 250


def printable(text: str) -> str:
    """Spell out control characters and direction marks, so that a user's text cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def clip(text: str, length: int) -> str:
    """A user's text, printable and no longer than `length`."""
    text = printable(text)
    return text if len(text) <= length else text[: length - 1] + "+"


def gib(mib: float | None) -> str:
    """A rounded size for people to read. `format_mib` gives an exact one that they can type back."""
    if mib is None:
        return MISSING
    return f"{mib:.0f}M" if 0 < mib < 1024 else f"{mib / 1024:.1f}".removesuffix(".0") + "G"


def percent(value: float | None) -> str:
    return MISSING if value is None else f"{value:.0f}%"


def amount(value: float | None) -> str:
    """A quantity such as hours, with fewer decimals the larger it is."""
    if value is None:
        return MISSING
    if value >= 100 or not value:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 1 else f"{value:.2f}" if value >= 0.005 else "<0.01"


def money(value: float | None, currency: str) -> str:
    """A sign such as $ goes before the figure, and a code such as EUR after it."""
    if value is None:
        return MISSING
    currency = printable(currency)
    return f"{value:,.2f} {currency}" if currency.isalpha() else f"{currency}{value:,.2f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    minutes, rest = divmod(int(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
    hours, rest = divmod(minutes, 60)
    return f"{hours}h{rest:02}m" if hours < 24 else f"{hours // 24}d{hours % 24:02}h"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def glyphs(fancy: str, plain: str) -> str:
    """Return `fancy` if standard output can encode it, and otherwise `plain`."""
    return fancy if (sys.stdout.encoding or "").lower().startswith("utf") else plain


def bar(part: float, width: int) -> str:
    """A bar that is empty only at 0 and full only at 1 or more."""
    full, empty = glyphs("█", "#"), glyphs("░", ".")
    filled = width if part >= 1 else 0 if part <= 0 else min(max(round(part * width), 1), width - 1)
    return full * filled + empty * (width - filled)


def columns_chart(parts: Sequence[float | None], height: int, each: int) -> list[str]:
    """The lines of a bar chart from top to bottom, with a bar `each` wide for every part from 0 to 1.

    A part that is None shows as a question mark.
    """
    steps = glyphs(" ▁▂▃▄▅▆▇█", " ...:::##")
    eighths = [part and min(max(round(part * height * 8), 1), height * 8) for part in parts]
    return [
        "".join(
            (" " if line else "?") * each
            if level is None
            else steps[min(max(int(level) - 8 * line, 0), 8)] * each
            for level in eighths
        )
        for line in reversed(range(height))
    ]


@dataclass(frozen=True)
class Column:
    title: str
    right: bool = False
    #: If the terminal is too narrow, the columns with the highest number are dropped first. One with 0 stays.
    expendable: int = 0
    #: The colour of cells with certain texts.
    colours: Mapping[str, str] | None = None


def table(
    columns: Sequence[Column], rows: Iterable[Sequence[str]], width: int | None = None
) -> Iterator[str]:
    """The lines of a table. A long one is laid out in blocks, and a column widens if one needs it."""
    remaining = iter(rows)
    block = [tuple(column.title for column in columns), *islice(remaining, _BLOCK)]
    cells: list[Sequence[str]] = list(zip(*block))
    widths = [max(map(_cells, texts)) for texts in cells]
    shown = [at for at, texts in enumerate(cells) if len(block) > _BLOCK or any(texts[1:])]
    for at in sorted(shown, key=lambda at: -columns[at].expendable):
        if width and columns[at].expendable and sum(widths[at] + 2 for at in shown) - 2 > width:
            shown.remove(at)
    titled = True
    while cells and shown:
        forms = []
        for at in shown:
            widths[at], form, cells[at] = _fitted(columns[at], cells[at], widths[at])
            forms.append(form)
        lines = map(str.rstrip, map("  ".join(forms).__mod__, zip(*(cells[at] for at in shown))))
        if titled:
            yield click.style(next(lines), bold=True)
        yield from lines
        titled, cells = False, list(zip(*islice(remaining, _BLOCK)))


def _fitted(column: Column, texts: Sequence[str], least: int) -> tuple[int, str, Sequence[str]]:
    """The column's width, format and texts. Texts with wide characters or colours are padded here."""
    joined = "".join(texts)
    if joined.isascii() and "\x1b" not in joined and not column.colours:
        width = max(least, max(map(len, texts)))
        return width, f"%{width if column.right else -width}s", texts
    cells = {text: _cells(text) for text in set(texts)}
    width, justify = max(least, *cells.values()), str.rjust if column.right else str.ljust
    padded = {text: justify(text, width + len(text) - own) for text, own in cells.items()}
    for text, colour in (column.colours or {}).items():
        if text in padded:
            padded[text] = padded[text].replace(text, click.style(text, fg=colour))
    return width, "%s", [padded[text] for text in texts]


@lru_cache(maxsize=4096)
def _cells(text: str) -> int:
    """How many cells of a terminal `text` fills."""
    if text.isascii() and "\x1b" not in text:
        return len(text)
    wide = ("W", "F")
    visible = (c for c in click.unstyle(text) if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in wide else 1 for c in visible)


@contextlib.contextmanager
def progress(task: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show how far a task is, if standard error is a terminal. Yields what to call with the position."""
    if not sys.stderr.isatty():
        yield lambda position: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        shown = display.add_task(task, total=total)
        yield lambda position: display.update(shown, completed=position)
