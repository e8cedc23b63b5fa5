"""Reading a site's own scripts, to see what they seem to do."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from slurm_fraction.core.errors import FractionError
from slurm_fraction.site.files import edits
from slurm_fraction.slurm.conf import syntax
from slurm_fraction.slurm.conf.files import SlurmConf, read_text

_MOST_SCRIPTS = 200
#: The usual ways in which a shell script names the directory that it lies in.
_OWN_DIRECTORY = re.compile(r"\$\(dirname [^)]*\)|\$\{0%/\*\}")
_SYSTEM_PATH = re.compile(r"/(proc|sys|dev|(usr/)?s?bin)/")


def code(path: Path) -> str:
    """A script's text without its comments. It is empty for a binary, and for a script that is not here."""
    with contextlib.suppress(FractionError):
        return re.sub(r"(?m)^\s*#.*", "", read_text(path))
    return ""


def with_callees(scripts: list[Path], ours: Path | None = None) -> list[Path]:
    """The scripts, and all scripts that they name or run from a directory, except those under `ours`."""
    found = list(dict.fromkeys(scripts))
    for script in found:
        for path in _named_files(script):
            is_skipped = _SYSTEM_PATH.match(str(path)) or (ours and path.is_relative_to(ours))
            if len(found) < _MOST_SCRIPTS and not is_skipped and path not in found and _is_script(path):
                found.append(path)
    return found


def _named_files(script: Path) -> Iterator[Path]:
    """The absolute paths in a script. A directory that it loops over stands for the files in it."""
    text = _OWN_DIRECTORY.sub(lambda _: str(script.parent), code(script))
    for line in text.replace('"', "").splitlines()[:2000]:
        for path in map(Path, re.findall(r"(?<![\w$}/])(?:/[\w.+@-]+)+", line)):
            with contextlib.suppress(OSError):
                if path.is_dir() and re.search(r"run-parts|\bfor\b", line):
                    yield from sorted(path.iterdir())
                else:
                    yield path


def _is_script(path: Path) -> bool:
    return os.path.isfile(path) and (path.suffix == ".sh" or os.access(path, os.X_OK))


def site_scripts(conf: SlurmConf, key: str) -> list[Path]:
    """The site's own scripts for a hook such as Epilog, as far as they exist on this host."""
    stock = (syntax.parse(edits.undo(line.text, line.path), line.path) for line in conf.setting(key))
    values = (line.get(key) for lines in stock for line in lines)
    patterns = (str(conf.directory / value) for value in values if value)
    return [Path(path) for pattern in patterns for path in sorted(glob.glob(pattern))]
