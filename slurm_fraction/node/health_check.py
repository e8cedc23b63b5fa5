"""Slurm's HealthCheckProgram: `python -m slurm_fraction.node.health_check [SLURM_BIN]`.

Looking for faults needs no privilege, so `check` does it as nobody. Root only drains or resumes the node.
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from slurm_fraction.core import commands
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.local.slurmd import local_node_name
from slurm_fraction.slurm.nodes import drain

#: slurmd kills a health check after a minute.
_TIMEOUT = 50


def main(slurm_bin: str = "") -> int:
    slurm = SlurmClient(Path(slurm_bin) if slurm_bin else None)
    node = os.environ.get("SLURMD_NODENAME") or local_node_name(slurm)
    # A site may keep its GPUs to one group, such as `video`.
    groups = {device.stat().st_gid for device in Path("/dev").glob("nvidia*")}
    check = [sys.executable, "-I", "-m", "slurm_fraction.site.check", node]
    found = json.loads(commands.run([*commands.as_nobody(groups), *check], timeout=_TIMEOUT).stdout)
    print(found["text"])
    if found["conclusive"] and (action := drain.drain_or_resume(slurm, node, found["fault"])):
        print(f"{node} was {action}.")
    return int(bool(found["fault"]) or not found["conclusive"])


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except FractionError as error:
        sys.exit(f"slurm-fraction: {describe(error)}")
