"""Reading a site's own scripts, to see what they seem to do."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from dataclasses import replace
from pathlib import Path

from slurm_fraction.core.errors import FractionError
from slurm_fraction.site.files import edits
from slurm_fraction.slurm.conf.files import SlurmConf, read_text

_MOST_SCRIPTS = 200


def code(path: Path) -> str:
    """A script without its comments. Empty if it is a binary, or is kept on other hosts only."""
    with contextlib.suppress(FractionError):
        return re.sub(r"(?m)^\s*#.*", "", read_text(path))
    return ""


def with_callees(scripts: list[Path], ours: Path | None = None) -> list[Path]:
    """The scripts, and those that they name or run from a directory, as with run-parts."""
    found = list(dict.fromkeys(scripts))
    for script in found:
        text = re.sub(r"\$\(dirname [^)]*\)|\$\{0%/\*\}", lambda _: str(script.parent), code(script))  # noqa: B023
        for line in text.replace('"', "").splitlines()[:2000]:
            for name in re.findall(r"(?<![\w$}/])(?:/[\w.+@-]+)+", line):
                path = Path(name)
                with contextlib.suppress(OSError):
                    runs_all = path.is_dir() and re.search(r"run-parts|\bfor\b", line)
                    for each in sorted(path.iterdir()) if runs_all else [path]:
                        system = re.match(r"/(proc|sys|dev|(usr/)?s?bin)/", str(each))
                        passed_over = system or (ours and each.is_relative_to(ours)) or each in found
                        if len(found) < _MOST_SCRIPTS and not passed_over and _is_script(each):
                            found.append(each)
    return found


def _is_script(path: Path) -> bool:
    return path.is_file() and (path.suffix == ".sh" or os.access(path, os.X_OK))


def site_scripts(conf: SlurmConf, key: str) -> list[Path]:
    """The site's own scripts for a hook, chained or not, as far as they are on this host."""
    stock = replace(conf, read=edits.read_stock)
    patterns = (str(conf.directory / (line.get(key) or "")) for line in stock.setting(key))
    return [Path(path) for pattern in patterns for path in sorted(glob.glob(pattern))]
