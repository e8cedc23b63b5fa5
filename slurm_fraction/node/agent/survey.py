"""Finding out what each GPU offers and who is on it. This also spares a GPU's first job the probing."""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass, replace

from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.request import Request
from slurm_fraction.core.view import GpuView
from slurm_fraction.node.admit.offer import Offer
from slurm_fraction.node.admit.trials import Trials
from slurm_fraction.node.agent.arrivals import Arrivals
from slurm_fraction.node.limit.caps import LevelUnknown
from slurm_fraction.node.publish.fitness import Fitness
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.state.claims import Claims
from slurm_fraction.node.state.gpus import Gpus
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.nvidia.nvml import Device

log = logging.getLogger(__name__)

#: A GPU whose survey takes longer is published in a later round.
_TIMEOUT = 5.0


@dataclass
class Survey:
    gpus: Gpus
    ledger: Ledger
    claims: Claims
    offer: Offer
    trials: Trials
    arrivals: Arrivals
    fitness: Fitness
    background: Background

    def __post_init__(self) -> None:
        #: This and the other tables go by Slurm's index of a GPU.
        self.found: dict[int, GpuView] = {}
        #: Why a GPU takes no fractions just now.
        self.troubles: dict[int, str | None] = {}
        #: The same, but without the troubles that are no fault of the GPU or the node.
        self._faults: dict[int, str | None] = {}
        self._noticed_pids: dict[int, set[int]] = {}

    def start(self) -> None:
        self.background.start("survey the GPUs", self._survey_all)

    def _survey_all(self) -> None:
        indices = [index for index, file in enumerate(self.gpus.files()) if file.shards]
        start = self.background.start
        surveys = (start(f"survey GPU {index}", functools.partial(self._survey, index)) for index in indices)
        self.background.wait_for(surveys, _TIMEOUT)
        if self._faults.keys() >= set(indices):
            disk = self.ledger.fault()
            faults = {index: self.gpus.withdrawn(index) or self._faults[index] or disk for index in indices}
            start("tell Slurm which GPUs are unfit", lambda: self.fitness.follow(faults))

    def _survey(self, index: int) -> None:
        trouble = fault = None
        if self.gpus.withdrawn(index) and index in self._faults:
            return  # No trial client may get in the way of the admin's work on the GPU.
        try:
            _, device = self.gpus.at(index)
            blank = GpuView(index, device.uuid, device.total_mib, None, None, None)
            known = self.found.setdefault(index, blank)
            # A GPU that holds fractions has been probed, and the watchdog is looking at it.
            if not (known.level and self.ledger.running_on(device.uuid)) or device.obstacle():
                level = self._offered_level(index, device)
                pids = set(device.processes())
                self.found[index] = replace(blank, level=level)
                self.arrivals.notice(pids - self._noticed_pids.get(index, set()))
                self._noticed_pids[index] = pids
            fault = self.gpus.failed_trials.get(device.uuid)
        except FractionError as error:
            trouble = describe(error)
            # A whole-GPU job may set the compute mode for as long as it runs.
            is_inconclusive = isinstance(error, LevelUnknown) or self.claims.on(index)
            fault = self._faults.get(index) if is_inconclusive else trouble
            if index in self.found:
                self.found[index] = replace(self.found[index], level=None)
        if trouble and trouble != self.troubles.get(index):
            log.error("GPU %d takes no fractions: %s", index, trouble)
        self.troubles[index], self._faults[index] = trouble, fault

    def _offered_level(self, index: int, device: Device) -> str | None:
        """Return None while jobs keep the trial client off the GPU. Raises if it can take no fractions."""
        with self.gpus.locked([device.uuid]):
            level = self.offer.level(device)
            self.offer.layout(Request(), level, [device.uuid])
            return level.value if self.trials.try_if_unused(index, device, level) else None
