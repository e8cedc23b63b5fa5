"""What pyxis's containers need. Slurm runs the TaskProlog inside them, for jobs with and without a GPU."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path

from slurm_fraction.core.config import Config
from slurm_fraction.site import templates
from slurm_fraction.slurm.conf import SlurmConf, read_text

MOUNTS = "slurm-fraction.fstab"


def _mounts_dir() -> Path:
    return Path(os.environ.get("ENROOT_SYSCONF_PATH", "/etc/enroot"), "mounts.d")


def is_used(conf: SlurmConf) -> bool:
    stack = conf.directory / (conf.get("PlugStackConfig") or "plugstack.conf")
    text = read_text(stack) if stack.exists() else ""
    patterns = re.findall(r"(?m)^\s*include\s+(\S+)", text)
    included = (Path(path) for pattern in patterns for path in glob.glob(str(stack.parent / pattern)))
    texts = [text, *(read_text(path) for path in included if path.is_file())]
    return any(re.search(r"(?m)^[^#\n]*spank_pyxis", each) for each in texts)


def mounts(config: Config, install: Path) -> str:
    run_dir = config.paths.run_dir
    if "%n" in run_dir:
        run_dir = os.path.dirname(run_dir.partition("%n")[0])
    return templates.render("templates/enroot.fstab.j2", install=install, run_dir=run_dir)


def lacks_mounts(conf: SlurmConf) -> bool:
    """Whether this host has enroot, and it does not know our files."""
    return is_used(conf) and _mounts_dir().is_dir() and not (_mounts_dir() / MOUNTS).exists()


def remedy(install: Path) -> str:
    return f"ln -s {install / MOUNTS} {_mounts_dir()}/"
