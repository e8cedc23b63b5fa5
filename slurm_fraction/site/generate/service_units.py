"""The systemd units of the agent and the planner, and the variables that the hooks read."""

from __future__ import annotations

import sys

from slurm_fraction.core import resources
from slurm_fraction.core.config import Config
from slurm_fraction.planner import heartbeat
from slurm_fraction.site.files import templates
from slurm_fraction.site.files.locations import CONFIG_NAME, install_dir
from slurm_fraction.site.inventory import slurm_settings
from slurm_fraction.site.other_tools import pyxis
from slurm_fraction.slurm.conf.files import USUAL_PATH, SlurmConf

AGENT, PLANNER = "slurm-fraction-agent", "slurm-fraction-planner"
#: The PATH that systemd gives a service.
SERVICE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"


def runs_planner(config: Config) -> bool:
    return config.placement == "planner" or config.planner.order


def _service_environment(config: Config, conf: SlurmConf) -> list[str]:
    """The variables that our services need and systemd does not set.

    A configless node finds slurm.conf by itself.
    """
    variables = []
    if conf.path != USUAL_PATH and not slurm_settings.is_configless(conf):
        variables.append(f"SLURM_CONF={conf.path}")
    if config.paths.mps_bin:
        variables.append(f"PATH={config.paths.mps_bin}:{SERVICE_PATH}")
    return variables


def service_files(config: Config, conf: SlurmConf) -> dict[str, str]:
    """hooks.env and the units, by their names below `fraction/`."""
    install, variables = install_dir(conf), _service_environment(config, conf)
    program = [sys.executable, "-I", "-m"]
    if variables:
        program = ["/usr/bin/env", *variables, *program]
    entry_points = {AGENT: ["slurm_fraction.node"]}
    if runs_planner(config):
        entry_points[PLANNER] = ["slurm_fraction", "planner"]
    files = {
        "hooks.env": templates.render(
            "templates/hooks.env.j2",
            python=sys.executable,
            package=resources.PACKAGE_DIR,
            run_dir=config.paths.run_dir,
            config=install / CONFIG_NAME,
            enroot=" ".join(pyxis.places(config)),
        )
    }
    for service, entry in entry_points.items():
        words = (*program, *entry, "--config", install / CONFIG_NAME)
        name = f"{service}.service"
        files[name] = templates.render(
            f"{name}.j2",
            command=" ".join(map(templates.unit_word, words)),
            slurm_user=conf.get("SlurmUser") or "root",
            own_directory=None if config.planner.heartbeat else heartbeat.path_of(config).parent,
        )
    return files
