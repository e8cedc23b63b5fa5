"""A Python with this package that every user of a sandbox can run.

Jobs run `slurm-fraction` as their own user, and the hooks run Python in isolated mode. So neither an
installation under /root nor one by `pip install --user` serves as it is, and those are copied.
"""

from __future__ import annotations

import importlib.metadata
import os
import re
import shutil
import sys
from pathlib import Path

import click

from slurm_fraction.core import commands, resources
from slurm_fraction.core.errors import FractionError
from slurm_fraction.sandbox.host import SYSTEM_PATH
from slurm_fraction.sandbox.layout import closed_to_others

_WHERE = "import click, slurm_fraction; print(slurm_fraction.__file__)"


def provide(copy_dir: Path) -> str:
    """Return the running interpreter if it serves, or else one made in `copy_dir`."""
    shared = os.geteuid() == 0
    init = resources.PACKAGE_DIR / "__init__.py"
    interpreter = [Path(sys.executable), Path(os.__file__)]
    if not (shared and any(map(closed_to_others, [*interpreter, init, Path(click.__file__)]))):
        found = commands.run([sys.executable, "-I", "-c", _WHERE], timeout=60, check=False).stdout
        if Path(found.strip()).resolve() == init:
            return sys.executable
    base: str | None = os.path.realpath(sys.executable)
    if shared and any(map(closed_to_others, [interpreter[0].resolve(), interpreter[1]])):
        base = shutil.which("python3", path=SYSTEM_PATH)
    if not base:
        raise FractionError(f"other users cannot run {sys.executable}; install the package python3")
    try:
        return _copy(base, copy_dir)
    except commands.CommandError as error:
        raise FractionError(
            f"jobs cannot use the installation in {resources.PACKAGE_DIR}, and a copy for {base} does not "
            "work; install slurm-fraction in a virtual environment that every user can read"
        ) from error


def _copy(base: str, venv: Path) -> str:
    commands.run([base, "-I", "-m", "venv", "--without-pip", "--system-site-packages", str(venv)], timeout=60)
    python, site = str(venv / "bin" / "python"), next(venv.glob("lib/python*/site-packages"))
    package = site / "slurm_fraction"
    _copy_tree(resources.PACKAGE_DIR, package)
    for name in ("prolog.d", "epilog.d", "etc"):
        _copy_tree(resources.shipped(name), package / "share" / name)
    # Their compiled parts are optional speed-ups, so the dependencies work on another Python release too.
    for distribution in _dependencies("slurm-fraction", set()):
        for top in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
            _copy_tree(Path(str(distribution.locate_file(top))), site / top)
    # Other users cannot write the byte code, and would compile it anew for every command.
    commands.run([python, "-I", "-m", "compileall", "-q", str(package)], timeout=120)
    commands.run([python, "-I", "-m", "slurm_fraction", "--version"], timeout=60)
    return python


def _copy_tree(source: Path, target: Path) -> None:
    """Copy with modes that let everyone read, whatever the originals' are."""
    if source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        for child in source.iterdir():
            _copy_tree(child, target / child.name)
    elif source.is_file():
        shutil.copy2(source, target)
        target.chmod(0o755 if os.access(source, os.X_OK) else 0o644)


def _dependencies(name: str, seen: set[str]) -> list[importlib.metadata.Distribution]:
    found = []
    for requirement in importlib.metadata.requires(name) or ():
        needed = re.split(r"[^\w.-]", requirement)[0].lower()
        if needed in seen or re.search(r"\bextra\s*==", requirement):
            continue
        seen.add(needed)
        try:
            found += [importlib.metadata.distribution(needed), *_dependencies(needed, seen)]
        except importlib.metadata.PackageNotFoundError:
            continue  # It is for another platform or Python release.
    return found
