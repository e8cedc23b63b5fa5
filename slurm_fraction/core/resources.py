"""Where the files that a site installs are kept: inside the wheel, or beside the package in a checkout."""

from __future__ import annotations

from pathlib import Path

PACKAGE_DIR = Path(__file__).resolve().parents[1]


def shipped(relative: str) -> Path:
    """Return the path of a file under `prolog.d/`, `epilog.d/` or `etc/`."""
    in_wheel = PACKAGE_DIR / "share"
    return (in_wheel if in_wheel.is_dir() else PACKAGE_DIR.parent) / relative
