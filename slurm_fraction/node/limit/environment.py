"""What a fraction's tasks are told, as lines for the TaskProlog. etc/task_prolog explains each kind.

A job's variables are the same on each of its nodes, since MPICH's mpiexec copies them to all ranks.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from slurm_fraction.core.request import Level
from slurm_fraction.core.sizes import MIB, format_mib
from slurm_fraction.node.state.entry import Layout, LedgerEntry
from slurm_fraction.node.state.job_links import in_container
from slurm_fraction.node.state.jobdir import JobDir
from slurm_fraction.nvidia import error_log
from slurm_fraction.nvidia.mps_features import needs_shm
from slurm_fraction.nvidia.nvml import Device
from slurm_fraction.slurm.local.slurmd import GpuFile

#: What a process cannot allocate of its limit, because its CUDA context and libraries take it.
_CONTEXT_ALLOWANCE_MIB = 768

#: A job can inherit these from the fraction that submitted it. A stray GPU in the first cancels every limit.
_INHERITED = (
    "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
    "CUDA_MPS_PIPE_DIRECTORY",
)


def lines(
    job: LedgerEntry,
    max_sm_pct: int,
    socket: Path,
    devices: Sequence[Device],
    files: Sequence[GpuFile],
    driver: str,
    cuda_log: Path,
) -> Iterator[str]:
    """`devices` are the node's GPUs that answer, in NVML's order, and `files` are those that Slurm has."""
    directory = JobDir(socket.parent, job.id)
    cuda_log = directory.for_owner(cuda_log, job.uid)
    mps = _for_mps(job, directory, max_sm_pct)
    totals = _totals_mib(job, devices)
    variables = {
        **mps,
        "SLURM_FRACTION_JOB_ID": job.id,
        "SLURM_FRACTION_LEVEL": job.level.value,
        "SLURM_FRACTION_MODE": job.request.mode.value,
        "SLURM_FRACTION_REQUEST_MIB": min(share.mib for share in job.shares),
        "SLURM_FRACTION_LIMIT_MIB": min(share.limit_mib for share in job.shares),
        "SLURM_FRACTION_SHARE": _share_of_total(job, totals),
        "SLURM_FRACTION_SOCKET": socket,
    }
    yield from (f"unset {name}" for name in _INHERITED if name not in variables)
    yield from (f"export {name}={value}" for name, value in variables.items())
    yield from (f"default {name} {value}" for name, value in _framework_defaults(job).items())
    yield f"contain SLURM_FRACTION_SHARE {variables['SLURM_FRACTION_SHARE']}"
    yield from _for_containers(mps, socket, driver)
    if job.refusals.has_log:
        yield f"default {error_log.VARIABLE} {cuda_log}"
        yield f"log {cuda_log} {in_container(cuda_log, socket.parent)}"
    yield from _for_steps(job, mps, max(totals))
    yield from _for_retries(job)
    yield from _gpus(job, devices, files)


def _for_mps(job: LedgerEntry, directory: JobDir, max_sm_pct: int) -> dict[str, str]:
    if job.layout is Layout.NONE:
        return {}
    variables = {"CUDA_MPS_PIPE_DIRECTORY": str(directory.for_owner(directory.pipes, job.uid))}
    if job.layout is Layout.GPU_DAEMON:
        # v2 has nothing between the server and the client, so only the client can be told.
        limits = (f"{number}={share.net_limit_mib}M" for number, share in enumerate(job.shares))
        variables["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(job.sm_ceiling(max_sm_pct))
        variables["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] = ",".join(limits)
    return variables


def _for_steps(job: LedgerEntry, mps: Mapping[str, str], total_mib: int) -> Iterator[str]:
    share = min(job.shares, key=lambda share: share.net_limit_mib)
    # A retried job's steps may still repeat the size that it began with.
    first_mib = job.request.first_mib or job.request.was_mib or 0
    sm_pct = mps.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", 100)
    sizes = (share.mib, share.limit_mib, share.charge_mib, share.gpu_mib, total_mib, first_mib, sm_pct)
    yield f"sizes {' '.join(map(str, sizes))}"
    if job.layout is Layout.GPU_DAEMON:
        yield "pin always"
    elif job.level is Level.WATCHED:
        yield "pin first"


def _for_retries(job: LedgerEntry) -> Iterator[str]:
    request = job.request
    if request.most_mib:
        yield "retry"
    if request.was_mib and request.was_mib < job.size_mib:
        is_last = not request.retries or job.size_mib >= request.most_mib
        yield (
            f"announce slurm-fraction: job {job.run.address} ran out of GPU memory in "
            f"{format_mib(request.was_mib)}, and now runs again with {format_mib(job.size_mib)}"
            + (", for the last time" if is_last else "")
        )


def _for_containers(mps: Mapping[str, str], socket: Path, driver: str) -> Iterator[str]:
    """What Apptainer must mount, and the variables with their paths as a container sees them."""
    run_dir = socket.parent
    yield f"bind {run_dir}:{in_container(run_dir, run_dir)}"
    for name, value in {**mps, "SLURM_FRACTION_SOCKET": str(socket)}.items():
        path = Path(value)
        yield f"contain {name} {in_container(path, run_dir) if run_dir in path.parents else value}"
    if needs_shm(driver):
        # With --contain, Apptainer skips a bind of /dev/shm unless the source has another name.
        yield "bind /proc/self/root/dev/shm:/dev/shm"


def _totals_mib(job: LedgerEntry, devices: Sequence[Device]) -> list[int]:
    """Under a cgroup limit CUDA calls the limit the total, and otherwise the whole GPU."""
    whole = {device.uuid: device.total_mib for device in devices}
    return [share.limit_mib if job.level is Level.HARD else whole[share.uuid] for share in job.shares]


def _share_of_total(job: LedgerEntry, totals: Sequence[int]) -> str:
    parts = (
        max(0, share.net_mib - _CONTEXT_ALLOWANCE_MIB) * 10_000 // total
        for share, total in zip(job.shares, totals)
    )
    return f"{min(parts) / 10_000:.4f}"


def _framework_defaults(job: LedgerEntry) -> dict[str, object]:
    """Left alone, these programs size themselves by the whole GPU, or use memory that no limit counts.

    etc/container_wrapper lists the same names, and etc/task_prolog sizes them anew for a step.
    """
    limit_mib = min(share.net_limit_mib for share in job.shares)
    gib = sum(share.mib for share in job.shares) / 1024
    return {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "CUDF_PANDAS_RMM_MODE": "async",
        "CUPY_GPU_MEMORY_LIMIT": max(limit_mib - _CONTEXT_ALLOWANCE_MIB, limit_mib // 4) * MIB,
        # What Ollama would choose for a GPU of the fraction's size.
        "OLLAMA_CONTEXT_LENGTH": 262144 if gib >= 47 else 32768 if gib >= 23 else 4096,
    }


def _gpus(job: LedgerEntry, devices: Sequence[Device], files: Sequence[GpuFile]) -> Iterator[str]:
    """NVML counts by bus. CUDA does so only among GPUs of one model, and an MPS server in its own order."""
    own = [device for device in devices if device.uuid in job.uuids]
    if [device.uuid for device in own] != job.uuids or len({device.name for device in own}) > 1:
        yield from (f"gpu {share.uuid} {share.device_file}" for share in job.shares)
        return
    yield f"numbers {'plain' if job.layout is Layout.NONE else 'server'}"
    directory = Path(job.shares[0].device_file).parent
    for device in devices:
        if device in own:
            yield f"gpu {device.uuid} {job.share(device.uuid).device_file}"
        else:
            kind = "alike" if device.name == own[0].name else "unlike"
            yield f"other {kind} {directory}/nvidia{device.minor}"
    # NVML still counts a GPU that is lost, and CUDA may not.
    known = {device.minor for device in devices}
    yield from (f"other unlike {file.path}" for file in files if file.minor not in known)
