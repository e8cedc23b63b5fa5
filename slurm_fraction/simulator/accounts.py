"""What the driver keeps of each process on a GPU in accounting mode."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

#: The accounts of ended processes that are kept. NVML reports a buffer of `REPORTED_SIZE` all the same.
ENDED_KEPT, REPORTED_SIZE = 128, 4000


@dataclass
class Account:
    #: Identifies the process, since its pid can be reused.
    holder: object
    started: float = field(default_factory=time.time)
    ended: float | None = None
    peak: int = 0
    #: The work of its kernels, in nanoseconds.
    launched: int = 0


class Accounts:
    def __init__(self) -> None:
        self.running: dict[int, Account] = {}
        #: In the order of their ends.
        self.ended: dict[int, Account] = {}

    def open(self, pid: int, holder: object) -> Account:
        """A process that makes a new context goes on with its account."""
        if pid in self.ended and self.ended[pid].holder is holder:
            self.running[pid] = self.ended.pop(pid)
            self.running[pid].ended = None
        return self.running.setdefault(pid, Account(holder))

    def close(self, pid: int) -> None:
        if account := self.running.pop(pid, None):
            account.ended = time.time()
            self.ended.pop(pid, None)
            self.ended[pid] = account
            if len(self.ended) > ENDED_KEPT:
                del self.ended[next(iter(self.ended))]

    def find(self, pid: int) -> Account | None:
        """A process with a reused pid is hidden by the earlier one's account until it has ended itself."""
        return self.ended.get(pid) or self.running.get(pid)
