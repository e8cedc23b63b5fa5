"""A Python with this package that every user of a sandbox can run.

Jobs run `slurm-fraction` as their own user, and the hooks run Python in isolated mode. So neither an
installation under /root nor one by `pip install --user` serves as it is, and those are copied.
"""

from __future__ import annotations

import compileall
import functools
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
    if _serves_as_it_is():
        _compile_package()
        return sys.executable
    base: str | None = os.path.realpath(sys.executable)
    if _closed_to_jobs(Path(sys.executable).resolve(), Path(os.__file__)):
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


def _closed_to_jobs(*paths: Path) -> bool:
    """Only root's sandbox runs jobs as other users."""
    return os.geteuid() == 0 and any(map(closed_to_others, paths))


@functools.cache
def _serves_as_it_is() -> bool:
    init = resources.PACKAGE_DIR / "__init__.py"
    if _closed_to_jobs(Path(sys.executable), Path(os.__file__), init, Path(click.__file__)):
        return False
    found = commands.run([sys.executable, "-I", "-c", _WHERE], timeout=60, check=False).stdout
    return Path(found.strip()).resolve() == init


@functools.cache
def _compile_package() -> None:
    """Other users cannot write the byte code, and would compile it anew for every command."""
    if os.geteuid() == 0:
        compileall.compile_dir(resources.PACKAGE_DIR, quiet=2)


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
