"""How long slurmctld remembers a job that has ended.

Whenever it starts, which from 23.11 includes `scontrol reconfigure`, it sends slurmdbd the end of every such
job again. That puts back the comments that the job had when it ended.
"""

from __future__ import annotations

import math
import re
import time

from slurm_fraction.errors import FractionError
from slurm_fraction.slurm.client import SlurmClient

_TIMEOUT = 5


class Retention:
    def __init__(self, slurm: SlurmClient, margin: float) -> None:
        """`margin` is time for slurmctld's purge, which runs each minute, and for its messages to arrive."""
        self._slurm = slurm
        self._margin = margin
        self._min_job_age = 0.0
        self._forgotten_until = self._asked_at = -math.inf

    def has_forgotten(self, end: int) -> bool:
        """Whether no start of slurmctld can bring back a job that ended then. Seldom asks slurmctld."""
        now = time.time()
        may_have = self._forgotten_until < end < now - self._min_job_age - self._margin
        if may_have and abs(now - self._asked_at) > self._margin / 4:
            self._asked_at = now
            self._ask(now)
        return end <= self._forgotten_until

    def _ask(self, now: float) -> None:
        try:
            config = self._slurm.run("scontrol", "show", "config", timeout=_TIMEOUT)
        except FractionError:
            return  # However long it stays down, it will start with the jobs that it had.
        started, age = (
            re.search(rf"(?m)^{key}\s*= (\d+)( sec)?$", config) for key in ("BOOT_TIME", "MinJobAge")
        )
        if started and age:
            self._min_job_age = int(age[1]) or math.inf
            if now - int(started[1]) > self._margin:
                self._forgotten_until = now - self._min_job_age - self._margin
