"""Which jobs count as runs of the same work.

etc/lua/history/history_key.lua is the same rule for `gpu_mem:auto`.
"""

from __future__ import annotations

import re
from functools import lru_cache

_NAME_BYTES = 200
DEFAULT_NAMES = frozenset(
    (
        *("wrap", "sbatch", "srun", "salloc", "interactive", "no-shell", "allocation", "stdin", "(null)"),
        *("bash", "sh", "zsh", "csh", "tcsh", "ksh", "dash", "fish", "env", "time", "timeout", "nohup"),
        *("python", "ipython", "perl", "julia", "java", "R", "Rscript", "matlab"),
        *("uv", "conda", "mamba", "micromamba", "pixi", "poetry"),
        *("torchrun", "accelerate", "deepspeed", "mpirun", "mpiexec"),
        *("apptainer", "singularity", "enroot", "podman", "docker"),
        *("submitit", "dask-worker", "spawner-jupyterhub", "jupyterhub-singleuser"),
        *("jupyter", "jupyter-lab", "jupyter-notebook"),
    )
)
_PYTHON = re.compile(r"python[0-9.]+")
_UUID, _UUID_LENGTH = re.compile(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"), 36
_SNAKEJOB = re.compile(r"(snakejob\.\w+)\.[0-9]+\.sh", re.ASCII)


def _is_default(name: str) -> bool:
    command = name.rpartition("/")[2] if name.startswith("/") and "/" in name[1:] else name
    return (
        command in DEFAULT_NAMES
        or _PYTHON.fullmatch(command) is not None
        or "sys/dashboard/" in name
        or name.startswith("parsl.")
    )


def before_uuid(name: str) -> str | None:
    """The prefix of a name that ends in a UUID, as Snakemake's do. None for any other name."""
    return name[:-_UUID_LENGTH] if _UUID.fullmatch(name[-_UUID_LENGTH:]) else None


@lru_cache(maxsize=1 << 12)
def work_of(name: str) -> str | None:
    """The part of a job's name that stays the same from run to run.

    None if the name says nothing of the work.
    """
    name = name.encode(errors="replace")[:_NAME_BYTES].decode(errors="ignore") if len(name) > 50 else name
    if _is_default(name) or before_uuid(name) is not None:
        return None
    if name.startswith("nf-"):
        return name.partition("_(")[0]
    match = _SNAKEJOB.fullmatch(name)
    return match[1] if match else name
