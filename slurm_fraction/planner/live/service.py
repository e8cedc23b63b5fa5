"""The planner's loop, and all that it asks Slurm to change."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import replace

from slurm_fraction.core.commands import CommandError, CommandTimeout
from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.planner import heartbeat
from slurm_fraction.planner.live import snapshot
from slurm_fraction.planner.live.decide import Switches, decide
from slurm_fraction.planner.live.decision import Decision
from slurm_fraction.planner.live.picture import whole_address
from slurm_fraction.planner.live.release import release
from slurm_fraction.planner.live.setbacks import Setbacks
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.jobs import queue

log = logging.getLogger(__name__)

#: After this many seconds of updates a pass ends, since what it knows is getting old.
_UPDATES_FOR = 10
_SETTINGS_FOR = 60


class Planner:
    """The planner service. `order` and `place` override the configuration's two switches."""

    def __init__(self, config: Config, order: bool | None = None, place: bool | None = None) -> None:
        steering = config.placement == "planner"
        if place and not steering:
            raise FractionError("Place needs `placement: planner` in fraction.yaml, and `configure --apply`")
        self._config = config
        self._switches = Switches(
            order=config.planner.order if order is None else order,
            place=steering if place is None else place,
            steering=steering,
            max_boost=config.planner.max_boost,
            shard_mib=config.shard_mib,
            spread=config.spread,
        )
        self._slurm = SlurmClient(config.paths.slurm_bin_dir)
        self._setbacks = Setbacks()
        self._known = snapshot.PassCache()
        self._settings: tuple[float, dict[str, str]] | None = None

    def preview(self) -> list[Decision]:
        """What a pass would do now."""
        self._require_a_switch()
        return decide(self._read(), self._switches, self._setbacks)

    def serve(self, stop: threading.Event) -> None:
        self._require_a_switch()
        with _only_planner(self._config):
            log.info("started with order=%s, place=%s", self._switches.order, self._switches.place)
            problem = None
            while not stop.is_set():
                try:
                    self._pass()
                    problem = None
                except FractionError as error:
                    if describe(error) != problem:
                        log.error("%s", describe(error))
                    problem = describe(error)
                heartbeat.beat(self._config, problem=problem)
                stop.wait(self._config.planner.interval)
            heartbeat.beat(self._config, stopped=True)

    def release(self, *, dry_run: bool) -> list[Decision]:
        """Return the held fractions to Slurm. In the result, those that stay held have the action `hold`."""
        switches = self._switches
        done: dict[str, Decision] = {}
        with contextlib.nullcontext() if dry_run else _only_planner(self._config):
            # Slurm shows only the start of a long list of tasks, so more may appear after each round.
            while True:
                decisions = release(self._read(), steering=switches.steering, shard_mib=switches.shard_mib)
                fresh = [decision for decision in decisions if decision.job not in done]
                for decision in fresh:
                    refusal = None if dry_run else self._apply(decision)
                    failed = refusal and decision.action == "queue"
                    done[decision.job] = Decision(decision.job, "hold", str(refusal)) if failed else decision
                if dry_run or not fresh:
                    return list(done.values())

    def _require_a_switch(self) -> None:
        if not (self._switches.order or self._switches.place):
            raise FractionError(
                "both switches are off: set `planner: {order: true}` or `placement: planner` in fraction.yaml"
            )

    def _read(self) -> snapshot.Snapshot:
        if self._settings is None or time.monotonic() > self._settings[0]:
            self._settings = (time.monotonic() + _SETTINGS_FOR, self._slurm.settings())
        settings = self._settings[1]
        if self._switches.order and settings.get("prioritytype") != "priority/multifactor":
            raise FractionError("Order needs PriorityType=priority/multifactor in slurm.conf")
        counts_ram = "memory" in settings.get("selecttypeparameters", "").lower()
        return snapshot.read(
            self._slurm, self._known, counts_ram=counts_ram, site_factors=self._switches.order
        )

    def _pass(self) -> None:
        decisions = [decision for decision in self.preview() if decision.updates]
        deadline = time.monotonic() + _UPDATES_FOR
        for decision in sorted(decisions, key=lambda decision: decision.action != "hold"):
            if time.monotonic() > deadline:
                return
            refusal = self._apply(decision)
            if refusal is None:
                log.info("%s", decision)
            elif decision.nodes and "no longer pending" not in refusal:
                log.warning("%s", replace(decision, reason=refusal))
                self._setbacks.rest(decision.job, time.time(), refusal, decision.nodes)

    def _apply(self, decision: Decision) -> str | None:
        """Return Slurm's refusal, if it concerns only this job: it may just have started or ended."""
        for settings in decision.updates:
            try:
                queue.update(self._slurm, whole_address(decision.job), *settings)
            except CommandError as error:
                output = error.output.lower()
                if "permission denied" in output or "invalid user" in output:
                    raise FractionError("the planner must run as root or SlurmUser") from error
                if isinstance(error, CommandTimeout) or "contact" in output or "timed out" in output:
                    raise
                return f"Slurm refused: {error.output}"
        return None


@contextlib.contextmanager
def _only_planner(config: Config) -> Iterator[None]:
    """Hold a lock against a second planner, which could send the other mode to the same GPU.

    The lock ends with its process.
    """
    path = heartbeat.path_of(config)
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    descriptor = os.open(path.with_name(path.name + ".lock"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        if not os.getuid():
            # The service runs as SlurmUser, and must be able to open what root's `release` has made.
            os.fchown(descriptor, path.parent.stat().st_uid, -1)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FractionError("a planner is running; stop slurm-fraction-planner.service first") from None
        yield
    finally:
        os.close(descriptor)
