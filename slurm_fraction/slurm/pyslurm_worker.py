"""The process in which pyslurm runs: one JSON line in, one out. Its arguments are the caller's `sys.path`."""

from __future__ import annotations

import json
import sys
from typing import Any

_INVALID_JOB_ID = 2017


def _placement(job: Any) -> dict[str, str] | None:
    """Each node's GRES in scontrol's form. None if pyslurm does not say which GPUs the job holds."""
    layout = job.get_resource_layout_per_node()
    # pyslurm 24.11.0 gives an empty layout for a running job.
    if job.allocated_nodes and not layout:
        return None
    placement = {}
    for node, resources in layout.items():
        gres = {
            name: held for name, held in resources["gres"].items() if name.split(":")[0] in ("gpu", "shard")
        }
        # Of `shard:20(0/80,20/80)` it keeps only the count.
        if not all(isinstance(held, dict) for held in gres.values()):
            return None
        placement[node] = ",".join(f"{name}:{h['count']}(IDX:{h['indexes']})" for name, h in gres.items())
    return placement


def _describe(job: Any) -> dict[str, Any]:
    address = str(job.id)
    # pyslurm gives None for a zero.
    if job.array_id and not job.array_tasks_waiting:
        address = f"{job.array_id}_{job.array_task_id or 0}"
    elif job.heterogeneous_id:
        address = f"{job.heterogeneous_id}+{job.heterogeneous_offset or 0}"
    return {
        "id": job.id,
        "address": address,
        "uid": job.user_id,
        "state": job.state,
        "submit_time": job.submit_time or 0,
        "start_time": job.start_time or 0,
        "restart_count": job.requeue_count or 0,
        "gres": _placement(job),
    }


def main() -> None:
    sys.path[:] = sys.argv[1:]
    import pyslurm

    operations = {
        "ready": lambda: True,
        "job": lambda job_id: _describe(pyslurm.Job.load(job_id)),
        "notify": lambda job_id, message: pyslurm.Job(job_id).notify(message),
    }
    for line in sys.stdin:
        operation, *arguments = json.loads(line)
        try:
            reply = {"result": operations[operation](*arguments)}  # type: ignore[operator]
        except pyslurm.RPCError as error:
            unknown = operation == "job" and error.errno == _INVALID_JOB_ID
            reply = {"result": None} if unknown else {"error": str(error)}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
