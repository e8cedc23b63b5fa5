"""The faults of a site that `configure` cannot mend, and under which it will not change the files."""

from __future__ import annotations

from slurm_fraction.site.check import conf_nodes, conf_settings, daemons, local_node, site_tools
from slurm_fraction.site.check.checked_site import CheckedSite

_CHECKS = (
    conf_settings.release,
    site_tools.harmful_tools,
    conf_settings.planner,
    conf_nodes.node_weights,
    daemons.snapshot_isolation,
    daemons.fraction_partitions,
)


def find(site: CheckedSite) -> list[str]:
    """Describe each such fault with its remedy. `site` has the files as they would be after `--apply`."""
    found = [finding for check in _CHECKS for finding in check(site) if finding.severity == "error"]
    # `check` gives only a warning for this, since an error would make the health check drain the node.
    found += local_node.slurm_path(site, "this host")
    return [f"{finding.where}: {finding.problem}; {finding.remedy}" for finding in found]
