"""Building the sandbox's C files, or taking them ready-made on a host that has no compiler."""

from __future__ import annotations

import functools
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from slurm_fraction.core import commands
from slurm_fraction.core.errors import FractionError

LIBRARY = ("-shared", "-fPIC")
#: Only the GPU kit's copy of this package has this directory.
PREBUILT = Path(__file__).with_name("prebuilt")


def prebuilt_name(source: Path, flags: Sequence[str]) -> str:
    return re.sub(r"\W+", "_", " ".join([source.stem, *flags]))


def build(source: Path, output: Path, flags: Sequence[str]) -> None:
    ready = PREBUILT / prebuilt_name(source, flags)
    # A process may have the old file mapped, so that one must not be overwritten.
    output.unlink(missing_ok=True)
    output.write_bytes(ready.read_bytes() if ready.exists() else _compile(source, tuple(flags)))
    output.chmod(0o755)


@functools.cache
def _compile(source: Path, flags: tuple[str, ...]) -> bytes:
    """The result is kept, since one process may start many sandboxes."""
    if not shutil.which("cc"):
        raise FractionError("a sandbox needs a C compiler named cc: install gcc and libc6-dev")
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, source.stem)
        argv = ["cc", "-O0", "-pipe", "-pthread", *flags, "-o", str(output), str(source), "-ldl"]
        commands.run(argv, timeout=300)
        return output.read_bytes()
