"""What the commands for ordinary users share."""

from __future__ import annotations

import io
import os
import shutil
import sys
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TextIO

import click

from slurm_fraction.core.config import DEFAULT_CONFIG_PATH, Config


def site_config(path: Path) -> tuple[Config, Path] | tuple[None, None]:
    """The site's settings and their directory, or None for both.

    A login node need not have the default file. A file that the user has named must exist.
    """
    if path == DEFAULT_CONFIG_PATH:
        if slurm_conf := os.environ.get("SLURM_CONF"):
            path = Path(slurm_conf).parent / "fraction" / path.name
        if not os.access(path, os.R_OK):
            return None, None
    from slurm_fraction.core import config_file

    return config_file.load(path), path.parent


def terminal_width() -> int | None:
    """The terminal's width, or None for a pipe or a file, which get every column."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def stdout() -> TextIO:
    """Standard output, set to escape any character of a job's name that its encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return sys.stdout


def echo_lines(lines: Iterable[str]) -> None:
    """Print lines. Colours and bold text are kept only for a terminal."""
    out, remaining = stdout(), iter(lines)
    styled = out.isatty() and not os.environ.get("NO_COLOR")
    while batch := list(islice(remaining, 250)):
        text = "\n".join(batch) + "\n"
        out.write(text if styled or "\x1b" not in text else click.unstyle(text))
    out.flush()
