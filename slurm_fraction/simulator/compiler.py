"""Building the sandbox's C files, or taking them ready-made on a host that has no compiler."""

from __future__ import annotations

import re
import shutil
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
    if (ready := PREBUILT / prebuilt_name(source, flags)).exists():
        shutil.copyfile(ready, output)
    elif shutil.which("cc"):
        argv = ["cc", "-O0", "-pipe", "-pthread", *flags, "-o", str(output), str(source), "-ldl"]
        commands.run(argv, timeout=300)
    else:
        raise FractionError("a sandbox needs a C compiler named cc: install gcc and libc6-dev")
    output.chmod(0o755)
