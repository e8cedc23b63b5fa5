"""Prints the part of slurm.conf that decides a node's GPUs: `python -m ... SLURM_CONF NODE`.

It is a program of its own so that root need not load the parser of Slurm's files.
"""

from __future__ import annotations

import sys
from pathlib import Path

from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.slurm.conf.files import SlurmConf
from slurm_fraction.slurm.conf.syntax import quote

_SETTINGS = (
    "ClusterName",
    "AuthType",
    "AuthInfo",
    "GresTypes",
    "PluginDir",
    "SelectType",
    "SlurmdParameters",
    "SlurmdUser",
)
_HARDWARE = ("Gres", "CPUs", "Boards", "Sockets", "SocketsPerBoard", "CoresPerSocket", "ThreadsPerCore")


def essentials(conf: Path, node: str) -> list[str]:
    whole = SlurmConf(conf)
    if node not in whole.nodes:
        raise FractionError(f"{conf} has no node named {node}")
    lines = [f"{key}={quote(value)}" for key in _SETTINGS if (value := whole.get(key))]
    hardware = [f"{key}={quote(value)}" for key in _HARDWARE if (value := whole.nodes[node].get(key))]
    return [*lines, "SlurmctldHost=localhost", " ".join([f"NodeName={node}", *hardware])]


if __name__ == "__main__":
    try:
        print(*essentials(Path(sys.argv[1]), sys.argv[2]), sep="\n")
    except FractionError as error:
        sys.exit(describe(error))
