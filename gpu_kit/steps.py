"""The steps, most valuable first. `python -m gpu_kit.steps NAME WORK` runs one."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from gpu_kit import host, main_job, replies, speed
from gpu_kit.results import attempt, report
from slurm_fraction.core.config import Paths
from slurm_fraction.site.selftest import runner

#: The checks of `selftest` for what the watched level rests on and no manual states.
_LIMITS = (
    "mps_features",
    "mps_full",
    "mps_limit_variable",
    "mps_limit_live",
    "mps_limit_async",
    "mps_limit_virtual",
    "mps_limit_managed",
    "mps_limit_shown",
    "mps_access_list",
    "mps_status",
)


def _selftest(names: Collection[str], work: Path) -> None:
    def tell(result: runner.Result) -> None:
        report(f"selftest.{result.name}", result.status, result.detail, claim=result.claim)

    runner.run(None, host.USERS[0], Path(Paths.cgroup_root), tell, names)


#: Each step, and the most seconds that it may take.
STEPS: dict[str, tuple[Callable[[Path], None], int]] = {
    "host": (host.run, 70),
    "main_job.timeslice": (partial(main_job.run, "timeslice"), 120),
    "main_job.sm": (partial(main_job.run, "sm"), 100),
    "limits": (partial(_selftest, _LIMITS), 90),
    "replies": (replies.run, 30),
    "selftest": (partial(_selftest, {check[0] for check in runner.CHECKS} - set(_LIMITS)), 150),
    "speed.timeslice": (partial(speed.run, "timeslice"), 150),
    "speed.sm": (partial(speed.run, "sm"), 100),
}

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with attempt(sys.argv[1]):
        STEPS[sys.argv[1]][0](Path(sys.argv[2]))
