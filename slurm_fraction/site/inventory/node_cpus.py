"""How many sockets and CPUs slurm.conf gives a node."""

from __future__ import annotations

from slurm_fraction.slurm.conf.files import ConfEntry


def _number(node: ConfEntry, key: str, default: int = 0) -> int:
    """Read one of a node's counts. A faulty one gives the default, since Slurm itself reports it."""
    text = node.get(key) or ""
    return int(text) if text.isdecimal() and len(text) <= 5 else default


def node_sockets(node: ConfEntry) -> int:
    return _number(node, "Boards", 1) * _number(node, "SocketsPerBoard") or _number(node, "Sockets", 1)


def node_cpus(node: ConfEntry) -> int:
    """A node's CPUs. If its line has no `CPUs`, Slurm counts the threads of all its sockets."""
    threads = node_sockets(node) * _number(node, "CoresPerSocket", 1) * _number(node, "ThreadsPerCore", 1)
    return _number(node, "CPUs") or _number(node, "Procs") or threads
