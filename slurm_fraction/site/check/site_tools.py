"""The site's own tools that would harm fractions, or undo our changes to its files."""

from __future__ import annotations

import re
from collections.abc import Iterator

from slurm_fraction.site.check.checked_site import CheckedSite
from slurm_fraction.site.check.findings import Finding
from slurm_fraction.site.inventory import slurm_settings
from slurm_fraction.site.other_tools import regenerated, script_text
from slurm_fraction.slurm.conf.files import read_text

#: By this line in an epilog, the admin says that it ends only the processes of its own job.
_SPARES_OTHERS = "# slurm-fraction: spares other jobs"
_USERS_PROCESSES = "all of the user's processes"


def harmful_tools(site: CheckedSite) -> Iterator[Finding]:
    """Find the site's plugins and epilogs that assume one job on a GPU, and its generated files."""
    plugstack = slurm_settings.plugstack_path(site.conf)
    if "gpu_cmode" in script_text.code(plugstack):
        problem = "the gpu_cmode plugin leaves GPUs in exclusive compute mode, which shuts fractions out"
        yield Finding(
            "compute-mode-plugin", str(plugstack), problem, "turn it off on shared nodes", "warning"
        )
    for script in script_text.with_callees(script_text.site_scripts(site.conf, "Epilog"), site.install):
        victims = _victims(script_text.code(script))
        if victims and _SPARES_OTHERS not in read_text(script):
            problem = f"this epilog seems to end {victims}, which would end other jobs' fractions"
            remedy = (
                "have it spare the processes of other jobs and the MPS daemons, and then add the line "
                f"`{_SPARES_OTHERS}` to it"
            )
            # Such an epilog already ends a user's other jobs on the node, so the site must have allowed for
            # it.
            is_known = victims == _USERS_PROCESSES
            yield Finding("epilog-kills", str(script), problem, remedy, "warning" if is_known else "error")
    for path, tool in regenerated.edited(site.conf):
        problem = "this file looks generated, so our changes to it would be lost"
        yield Finding(
            "generated-file", str(path), problem, regenerated.remedy(path, site.conf, tool), "warning"
        )


def _victims(code: str) -> str | None:
    """Say which processes a script seems to end, if those can include other jobs' processes."""
    kills = re.search(r"\b(p?kill|killall)\b|\bfuser\b.* -\w*k", code)
    if "nvidia-cuda-mps" in code and (kills or re.search(r"\bquit\b", code)):
        return "MPS"
    if kills and re.search(r"nvidia-smi|/dev/nvidia", code):
        return "processes on GPUs"
    by_user = re.search(
        r"\b(pkill|killall|pgrep|ps)\b.* (-[uU]|--user|--e?uid)|loginctl +(kill|terminate)-user", code
    )
    # Slurm's own example first makes sure that the user has no other job on the node.
    if by_user and (kills or "loginctl" in code) and not re.search(r"squeue|listpids|/job_", code):
        return _USERS_PROCESSES
    return None
