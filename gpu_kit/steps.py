"""What each step does. `python -m gpu_kit.steps NAME WORK DEADLINE` runs one."""

from __future__ import annotations

import ctypes
import faulthandler
import signal
import sys
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from gpu_kit import bare_mps, frameworks, host, main_job, mps, questions, replies, slowdown, speed
from gpu_kit.programs import USERS
from gpu_kit.results import attempt, report
from gpu_kit.step import Step
from slurm_fraction.core.config import Paths
from slurm_fraction.site.selftest import runner

_PR_SET_PDEATHSIG = 1

#: The checks of `selftest` for what the watched level rests on and no manual states.
_LIMITS = (
    "mps_features",
    "mps_full",
    "mps_limit_variable",
    "mps_limit_live",
    "mps_limit_async",
    "mps_limit_virtual",
    "mps_limit_shown",
    "mps_access_list",
    "mps_status",
)
_MANAGED = ("mps_limit_managed", "cap_managed")
_OTHERS = {name for name, _, _ in runner.CHECKS}.difference(_LIMITS, _MANAGED)


def _selftest(names: Collection[str], step: Step) -> None:
    def tell(result: runner.Result) -> None:
        report(f"selftest.{result.name}", result.status, result.detail, claim=result.claim)

    runner.run(None, USERS[0], Path(Paths.cgroup_root), tell, names, mps.new_directory(step, "checks"))


STEPS: dict[str, Callable[[Step], None]] = {
    "host": host.before,
    "frameworks": frameworks.run,
    "main_job.timeslice": partial(main_job.run, "timeslice"),
    "bare_mps": bare_mps.run,
    "main_job.sm": partial(main_job.run, "sm"),
    "replies": replies.run,
    "speed.matmul": speed.matmul,
    "speed.timeslice": partial(speed.sharing, "timeslice"),
    "speed.sm": partial(speed.sharing, "sm"),
    "slowdown": slowdown.run,
    "limits": partial(_selftest, _LIMITS),
    "questions": questions.run,
    "selftest": partial(_selftest, _OTHERS),
    "managed": partial(_selftest, _MANAGED),
    "after": host.after,
}


def main(name: str, work: str, deadline: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The step's log then shows where each thread was when the time ran out.
    faulthandler.register(signal.SIGTERM, chain=True)
    # If the kit is killed, the step still takes its daemons down.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
    with attempt(name):
        STEPS[name](Step(Path(work), float(deadline)))


if __name__ == "__main__":
    main(*sys.argv[1:])
