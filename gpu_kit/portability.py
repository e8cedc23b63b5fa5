"""Checking that the kit's programs ask nothing of a host but the glibc of Ubuntu 24.04."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

HOST_GLIBC = (2, 39)
#: These belong to the host's dynamic linker, so the kit cannot carry its own.
GLIBC_LIBRARY = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv))\.so")


def _is_elf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def faults(kit: Path, glibc: tuple[int, int] = HOST_GLIBC) -> Iterator[str]:
    """Each library that a file would not find in the kit, and each version of glibc that the host lacks."""
    for path in filter(_is_elf, sorted(kit.rglob("*"))):
        argv = ["readelf", "--wide", "--dynamic", "--version-info", str(path)]
        text, name = (
            subprocess.check_output(argv, text=True, env={"PATH": os.environ["PATH"]}),
            path.relative_to(kit),
        )
        search_path = ":".join(re.findall(r"\(RUNPATH\).*\[(.*)\]", text)).split(":")
        own = [
            Path(entry.replace("$ORIGIN", str(path.parent))) for entry in search_path if "$ORIGIN" in entry
        ]
        for library in re.findall(r"\(NEEDED\).*\[(.*)\]", text):
            if not (GLIBC_LIBRARY.match(library) or any((directory / library).exists() for directory in own)):
                yield f"{name} needs {library}, which it would not find in the kit"
        for version in sorted(set(re.findall(r"Name: GLIBC_(\S+)\s+Flags", text))):
            # A version that is no number marks a feature of the linker, which an older glibc may lack.
            numbered = re.match(r"(\d+)\.(\d+)", version)
            if not numbered or (int(numbered[1]), int(numbered[2])) > glibc:
                yield f"{name} needs GLIBC_{version}, and the host has {glibc[0]}.{glibc[1]}"
