"""The faults of a site that `configure` cannot mend, and under which it will not change the files."""

from __future__ import annotations

from slurm_fraction.site.check import conf_nodes, conf_settings, daemons, local_node, site_tools
from slurm_fraction.site.check.subject import Subject

_CHECKS = (
    conf_settings.release,
    site_tools.neighbours,
    conf_settings.planner,
    conf_nodes.node_weights,
    daemons.snapshot_isolation,
    daemons.fraction_partitions,
)


def find(site: Subject) -> list[str]:
    """Each fault with its remedy. `site` has the files as they would be."""
    found = [finding for check in _CHECKS for finding in check(site) if finding.severity == "error"]
    # On a node this is only a warning, since an error would have the health check drain it.
    found += local_node.slurm_path(site, "this host")
    return [f"{finding.where}: {finding.problem}; {finding.remedy}" for finding in found]
