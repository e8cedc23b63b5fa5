"""The text of each file that is installed in `fraction/`, beside slurm.conf."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from slurm_fraction.core import resources
from slurm_fraction.core.config import Config
from slurm_fraction.site.files import templates
from slurm_fraction.site.files.locations import install_dir
from slurm_fraction.site.generate.service_units import service_files
from slurm_fraction.site.hooks import lua_settings, shell_hooks
from slurm_fraction.site.inventory.cluster_gpus import Inventory
from slurm_fraction.site.other_tools import pyxis
from slurm_fraction.slurm.conf.files import SlurmConf, read_text


def scripts(config: Config, conf: SlurmConf) -> dict[str, str]:
    """The executable files, by their names below `fraction/`."""
    texts = {name: _shipped(shell_hooks.source(name)) for name in shell_hooks.SCRIPTS}
    texts["health_check.sh"] = templates.render(
        "templates/health_check.sh.j2",
        python=sys.executable,
        package=resources.PACKAGE_DIR,
        slurm_conf=conf.path,
        slurm_bin=config.paths.slurm_bin or "",
    )
    return texts


def node_files(config: Config, conf: SlurmConf, shared_nodes: Iterable[str]) -> dict[str, str]:
    """The files that the hooks, enroot, submitit and systemd read, by their names below `fraction/`."""
    return {
        "shared_nodes": "".join(f"{node}\n" for node in shared_nodes),
        pyxis.MOUNTS: pyxis.mounts(config, install_dir(conf)),
        **{name: _shipped(name) for name in shell_hooks.SUBMITIT_PLUGIN},
        **service_files(config, conf),
    }


def lua_files(config: Config, inventory: Inventory) -> dict[str, str]:
    """The Lua plugins and their settings, by their names below `fraction/`."""
    root = resources.shipped("etc/lua")
    # The modules come before the plugins that load them, since sbatch may run while they are written.
    paths = [*sorted(root.glob("*/*.lua")), *sorted(root.glob("*.lua"))]
    texts = {f"lua/{path.relative_to(root)}": read_text(path) for path in paths}
    texts["lua/settings.lua"] = lua_settings.render(config, inventory)
    return texts


def _shipped(name: str) -> str:
    return read_text(resources.shipped(name if ".d/" in name else f"etc/{name}"))
