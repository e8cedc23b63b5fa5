"""Running the checks in order, and draining a node that cannot run fractions."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path

from slurm_fraction.core import config_file
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.site.check import (
    agents,
    conf_nodes,
    conf_settings,
    daemons,
    installed_hooks,
    local_node,
    site_tools,
    size_history,
)
from slurm_fraction.site.check.checked_site import CheckedSite
from slurm_fraction.site.check.findings import CONFIGURE, CheckReport, Finding
from slurm_fraction.site.files import changes, edits, locations
from slurm_fraction.site.generate import planning
from slurm_fraction.site.hooks import shell_hooks
from slurm_fraction.site.inventory.local_gpus import this_node
from slurm_fraction.slurm.client import SlurmClient, Version
from slurm_fraction.slurm.conf.files import USUAL_PATH, SlurmConf
from slurm_fraction.slurm.nodes.drain import drain_or_resume

_CONF_CHECKS = (
    conf_settings.scheduling,
    conf_settings.release,
    conf_settings.harmful,
    conf_nodes.nodes,
    conf_nodes.node_weights,
    conf_settings.devices,
    conf_nodes.partitions,
    conf_settings.accounting,
    site_tools.harmful_tools,
    conf_settings.preemption,
    conf_settings.planner,
)


def live_slurm_conf() -> Path:
    """The slurm.conf that Slurm's commands would read. A configless node has it in slurmd's cache."""
    if os.environ.get("SLURM_CONF"):
        return Path(os.environ["SLURM_CONF"])
    cached = Path("/run/slurm/conf/slurm.conf")
    return cached if cached.exists() and not USUAL_PATH.exists() else USUAL_PATH


def run(
    slurm_conf: Path,
    *,
    files_only: bool = False,
    node_only: bool = False,
    drain: bool = False,
    config_path: Path | None = None,
    node_name: str | None = None,
    version: Version | None = None,
    ignore: Collection[str] = (),
) -> CheckReport:
    """Check the files, the running Slurm and this node, or only the files, or only the node.

    With `drain`, only the node is checked, and it is then drained or resumed.
    """
    report = CheckReport()

    def run_checks(name: str, checks: Iterable[Callable[[CheckedSite], Iterator[Finding]]]) -> None:
        if name not in report.checked:
            report.checked.append(name)
        for check in checks:
            try:
                found = list(check(site))
            except (FractionError, OSError) as error:
                found = [_unreadable(error)]
            report.findings += (
                f for f in dict.fromkeys(found) if f not in report.findings and f.code not in ignore
            )

    try:
        site = _subject(slurm_conf, config_path, version, files_only)
    except FractionError as error:
        return CheckReport(["files"], [_unreadable(error)])
    if node_name and node_name not in site.conf.nodes:
        raise FractionError(f"{site.conf.path} has no node named {node_name}")
    report.node = None if files_only else node_name or this_node(site.conf)
    if drain and not report.node:
        raise FractionError(f"this host is not one node of {site.conf.path}; name the node with --node")

    # A health check skips these. It runs on every node every few minutes, which would load slurmdbd, and a
    # fault in the cluster's shared files must not drain every node.
    if not (drain or node_only):
        run_checks("files", (*_CONF_CHECKS, *installed_hooks.CHECKS))
        if not report.errors:
            run_checks("files", [_up_to_date])
        if not files_only:
            run_checks("files", [size_history.check])
            run_checks(
                "slurm",
                (agents.registration, *daemons.CHECKS, partial(agents.cluster, this_node=report.node)),
            )
    if report.node in site.shared_nodes:
        assert report.node
        run_checks("node", (partial(check, node=report.node) for check in local_node.CHECKS))
    if drain and report.node and report.conclusive:
        report.action = drain_or_resume(site.cluster, report.node, report.fault)
    return report


def _unreadable(error: Exception) -> Finding:
    return Finding("unreadable", "configuration", describe(error), "mend this and check again")


def _copy_locator(directory: Path) -> Callable[[str], Path | None] | None:
    """If `directory` was written by `configure --output`, return how to find a live file's copy in it."""
    installed = installed_hooks.hook_paths(directory / "fraction").get("config")
    if not installed or installed.parent.parent.resolve() == directory.resolve():
        return None
    live = installed.parent.parent

    def locate(name: str) -> Path | None:
        copy = directory / changes.place_in_copy(live / name, live)
        return copy if copy.exists() else None

    return locate


def _subject(
    slurm_conf: Path, config_path: Path | None, version: Version | None, files_only: bool
) -> CheckedSite:
    conf = SlurmConf(slurm_conf, locate=_copy_locator(slurm_conf.absolute().parent) if files_only else None)
    if not conf.nodes:
        raise FractionError(f"{conf.path}: no node is defined")
    conf.beside("gres.conf")  # Reading it enters it in `conf.files`, which several checks go through.
    named, install = shell_hooks.named_install(conf), locations.install_dir(conf)
    if named and not install.is_dir():
        install = named
    installed = install / locations.CONFIG_NAME
    config_path = config_path or (installed if installed.exists() else locations.default_config(conf.path))
    config = config_file.load(config_path)
    cluster = SlurmClient(config.paths.slurm_bin_dir, conf.path)
    with contextlib.suppress(FractionError):
        version = version or cluster.version()
    return CheckedSite(conf, config, config_path, cluster, version, named, install)


def _up_to_date(site: CheckedSite) -> Iterator[Finding]:
    """Find whatever else `configure` would change, as after a new node, a new setting or an upgrade."""
    if site.named_install != locations.install_dir(site.conf) or not site.version:
        return
    conf = edits.stock_conf(site.conf.path)
    installed = site.install / locations.CONFIG_NAME
    source = locations.default_config(conf.path) if site.config_path == installed else site.config_path
    plan = planning.installation(
        source, config_file.load(source), conf, site.version[:2], site.config.models.get
    )
    # Files with these suffixes hold the path of Python, which can be spelled in several ways.
    stale = [c for c in plan.changes if c.needed and c.path.suffix not in (".env", ".service", ".sh")]
    if stale:
        names = ", ".join(change.path.name for change in stale[:5]) + (" and more" if stale[5:] else "")
        yield Finding("out-of-date", str(conf.directory), f"configure would change {names}", CONFIGURE)
