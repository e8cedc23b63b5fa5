"""Having Slurm run our Prolog, Epilog and TaskProlog beside the site's own."""

from __future__ import annotations

import re
from pathlib import Path

from slurm_fraction.site.files import templates
from slurm_fraction.site.files.edits import Editor
from slurm_fraction.site.hooks import prolog_flags
from slurm_fraction.site.inventory.cluster_gpus import Release
from slurm_fraction.site.inventory.slurm_settings import is_configless
from slurm_fraction.site.other_tools import pyxis
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.conf.files import SlurmConf

#: For each of Slurm's hook settings, our script, relative to `fraction/`.
OURS = {
    "Prolog": "prolog.d/50-slurm-fraction",
    "Epilog": "epilog.d/50-slurm-fraction",
    "TaskProlog": "task_prolog",
}
#: Copies of etc/container_wrapper. Each has its own directory, so that PATH can have one without the other.
WRAPPERS = ("bin/for-apptainer/apptainer", "bin/for-singularity/singularity")
#: Every shipped script, in the order of installation. The hooks come last, since they run the others.
SCRIPTS = (
    "ask_agent",
    "enroot_hook",
    "on_exit",
    pyxis.LINKER,
    "bin/nvidia-cuda-mps-control",
    *WRAPPERS,
    *OURS.values(),
)
SUBMITIT_PLUGIN = (
    "submitit/slurm_fraction_submitit.py",
    "submitit/slurm_fraction_submitit-1.dist-info/METADATA",
    "submitit/slurm_fraction_submitit-1.dist-info/entry_points.txt",
)


def source(script: str) -> str:
    """The name under which we ship one of SCRIPTS."""
    return "container_wrapper" if script in WRAPPERS else script


def chain_name(key: str) -> str:
    """The name of the script that runs both the site's hook and ours, where Slurm runs only one."""
    return f"chain/{key.lower()}"


def takes_several(key: str, release: Release) -> bool:
    """Whether Slurm runs every line of this setting, rather than the last."""
    return key != "TaskProlog" and release >= releases.SEVERAL_PROLOGS


def named_install(conf: SlurmConf) -> Path | None:
    """The `fraction/` directory that slurm.conf's hooks lie in, or None if it names no hook of ours."""
    for key, name in OURS.items():
        for line in conf.setting(key):
            if match := re.fullmatch(f"(.*/fraction)/({name}|{chain_name(key)})", line.get(key) or ""):
                return Path(match[1])
    return None


def edit(editor: Editor, conf: SlurmConf, install: Path, release: Release) -> dict[str, str]:
    """Add our hooks to slurm.conf, and return the text of each chain script that this needs, by name."""
    chains = {}
    for key, name in OURS.items():
        ours, site = str(install / name), conf.get(key)
        for line in conf.setting(key):
            if Path(line.get(key) or "").is_relative_to(install):
                raise line.fault(
                    f"{key} names our script, but our comment is gone; restore the site's own line"
                )
        if not site:
            editor.set(key, ours)
        elif not takes_several(key, release):
            chains[chain_name(key)] = _chain(conf, key, site, ours)
            editor.set(key, str(install / chain_name(key)))
        elif key == "Prolog":
            # Our prolog runs last and our epilog first, so that the site prepares a GPU before we use it and
            # cleans up after we have let go.
            editor.append_setting(key, ours)
        else:
            editor.insert_setting(key, ours, before=conf.setting(key)[0])
    prolog_flags.edit(editor, conf, release)
    return chains


def _chain(conf: SlurmConf, key: str, site: str, ours: str) -> str:
    statement = conf.setting(key)[-1]
    if not site.startswith("/") and is_configless(conf):
        raise statement.fault(
            f"configless mode sends {site} to the nodes only while {key} names it, and Slurm runs just one "
            f"{key}; put the script on every node and give its absolute path here"
        )
    is_pattern = key != "TaskProlog" and bool(re.search(r"[*?[]", site))
    path = str(conf.directory / site)
    return templates.render(f"templates/{key.lower()}.sh.j2", site=path, ours=ours, is_pattern=is_pattern)
