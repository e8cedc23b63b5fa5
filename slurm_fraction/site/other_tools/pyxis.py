"""What pyxis's containers need. Slurm runs the TaskProlog inside them, for jobs with and without a GPU.

The controller cannot see or change the nodes' enroot, so our prolog runs etc/link_enroot on each of them.
"""

from __future__ import annotations

import glob
import os
import re
import shutil
from pathlib import Path

from slurm_fraction.core.config import Config
from slurm_fraction.site.files import templates
from slurm_fraction.site.inventory import slurm_settings
from slurm_fraction.slurm.conf.files import SlurmConf, read_text

MOUNTS = "slurm-fraction.fstab"
LINKER = "link_enroot"
UNKNOWN_PLACE_REMEDY = "set paths.enroot_conf in fraction.yaml to the directory that holds enroot.conf"

#: Where enroot's packages and its `make install` put its settings.
_USUAL_PLACES = ("/etc/enroot", "/usr/local/etc/enroot")
_LINKS = (f"mounts.d/{MOUNTS}", "hooks.d/slurm-fraction.sh")


def places(config: Config) -> tuple[str, ...]:
    """The directories in which a node may have enroot's settings."""
    return (config.paths.enroot_conf,) if config.paths.enroot_conf else _USUAL_PLACES


def _places_here(config: Config) -> list[Path]:
    return [Path(place) for place in places(config) if Path(place, "mounts.d").is_dir()]


def is_used(conf: SlurmConf) -> bool:
    """Whether plugstack.conf, or a file that it includes, loads pyxis."""
    stack = slurm_settings.plugstack_path(conf)
    text = read_text(stack) if stack.exists() else ""
    patterns = re.findall(r"(?m)^\s*include\s+(\S+)", text)
    included = (Path(path) for pattern in patterns for path in glob.glob(str(stack.parent / pattern)))
    texts = [text, *(read_text(path) for path in included if path.is_file())]
    return any(re.search(r"(?m)^[^#\n]*spank_pyxis", each) for each in texts)


def mounts(config: Config, install: Path) -> str:
    """The text of the fstab file that has enroot mount our directories into every container."""
    run_dir = config.paths.run_dir
    if "%n" in run_dir:
        run_dir = os.path.dirname(run_dir.partition("%n")[0])
    return templates.render("templates/enroot.fstab.j2", install=install, run_dir=run_dir)


def unknown_place(conf: SlurmConf, config: Config) -> str | None:
    """Describe the problem if this host has enroot, but our prolog would not find enroot's settings."""
    if not is_used(conf) or not shutil.which("enroot") or _places_here(config):
        return None
    return f"pyxis's containers need our mounts, but enroot has no mounts.d in {' or '.join(places(config))}"


def missing_links(conf: SlurmConf, config: Config) -> list[Path]:
    """The links to our files that are missing from this host's enroot settings."""
    wanted = (place / link for place in _places_here(config) for link in _LINKS)
    return [path for path in wanted if not path.exists()] if is_used(conf) else []
