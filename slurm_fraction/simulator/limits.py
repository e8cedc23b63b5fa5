"""The driver's two ways of limiting a cgroup's memory on a GPU, each with its faults."""

from __future__ import annotations

import abc

from slurm_fraction.simulator.cgroups import Cgroup
from slurm_fraction.simulator.hardware import Budget, Gpu
from slurm_fraction.simulator.wire import Refusal

INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 2, 3, 6


class Backend(abc.ABC):
    @abc.abstractmethod
    def set(self, group: Cgroup, gpu: Gpu, soft: int, hard: int | None) -> None: ...

    @abc.abstractmethod
    def own(self, group: Cgroup, gpu: Gpu) -> Budget | None:
        """What is stored for exactly this cgroup, whether or not it has any effect."""

    @abc.abstractmethod
    def charged(self, group: Cgroup, gpu: Gpu) -> list[Budget]:
        """The budgets that bind a process in this cgroup. The first is the one that it is shown."""

    def notices_borrower(self, group: Cgroup, gpu: Gpu) -> bool:
        return True

    def leaked(self, group: Cgroup, gpu: Gpu) -> int:
        """How much of this cgroup's reservation no living descendant accounts for."""
        return 0

    def shown(self, group: Cgroup, gpu: Gpu) -> Budget | None:
        return next(iter(self.charged(group, gpu)), None)


class Misc(Backend):
    """The driver's own books. They are keyed by the cgroup's address, and no entry is ever deleted."""

    def __init__(self) -> None:
        self._books: dict[tuple[Gpu, int], Budget] = {}

    def set(self, group: Cgroup, gpu: Gpu, soft: int, hard: int | None) -> None:
        if group.parent is None:
            raise Refusal(INVALID_ARGUMENT)
        # This succeeds without the controller too, and then binds nobody.
        budget = self._books.setdefault((gpu, group.address), Budget())
        if hard is not None and hard < budget.used:
            raise Refusal(INVALID_ARGUMENT)
        budget.soft, budget.hard = soft, hard

    def own(self, group: Cgroup, gpu: Gpu) -> Budget | None:
        return self._books.get((gpu, group.address))

    def charged(self, group: Cgroup, gpu: Gpu) -> list[Budget]:
        found = (self.own(level, gpu) for level in group.upward() if "misc" in level.controllers)
        return [budget for budget in found if budget][:1]


class Dmem(Backend):
    """The kernel's controller. Reservations rise with a set, and do not fall when a cgroup is removed."""

    def set(self, group: Cgroup, gpu: Gpu, soft: int, hard: int | None) -> None:
        if self.own(group, gpu) is None:
            raise Refusal(NOT_FOUND)
        budget, *ancestors = self.charged(group, gpu)
        for ancestor in ancestors:
            ancestor.soft = max(0, ancestor.soft + soft - budget.soft)
        budget.soft, budget.hard = soft, hard

    def own(self, group: Cgroup, gpu: Gpu) -> Budget | None:
        enabled = group.parent is not None and "dmem" in group.controllers
        return group.dmem.setdefault(gpu, Budget()) if enabled else None

    def charged(self, group: Cgroup, gpu: Gpu) -> list[Budget]:
        return [budget for level in group.upward() if (budget := self.own(level, gpu))]

    def notices_borrower(self, group: Cgroup, gpu: Gpu) -> bool:
        # Our reading of the manual: the notice comes when the topmost cgroup passes its reservation, so
        # a leak there can hide a borrower. Zeroing that reservation is the documented way out.
        top = list(group.upward())[-1]
        budget = self.own(top, gpu)
        return budget is None or not self.leaked(top, gpu) or budget.used > budget.soft

    def leaked(self, group: Cgroup, gpu: Gpu) -> int:
        budget = self.own(group, gpu)
        if budget is None or budget.hard is not None:
            return 0
        living = (self.own(level, gpu) for level in group.downward())
        return max(0, budget.soft - sum(below.soft for below in living if below and below.hard is not None))
