"""How many CPUs slurm.conf gives a node."""

from __future__ import annotations

from slurm_fraction.slurm.conf import Record


def node_cpus(node: Record) -> int:
    """Without `CPUs`, Slurm counts the threads of all sockets. Slurm itself refuses a faulty number."""

    def number(key: str, default: int = 0) -> int:
        text = node.get(key) or ""
        return int(text) if text.isdecimal() and len(text) <= 5 else default

    sockets = number("Boards", 1) * number("SocketsPerBoard") or number("Sockets", 1)
    threads = sockets * number("CoresPerSocket", 1) * number("ThreadsPerCore", 1)
    return number("CPUs") or number("Procs") or threads
