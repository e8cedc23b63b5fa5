"""The planner's rule for packing: put a job where it adds least to the GPU memory likely to stay unused.

What is likely follows from the jobs seen so far, so the rule knows nothing of any workload in advance.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate

from slurm_fraction.core.request import Mode
from slurm_fraction.planner.model import Hardware, Room, Shape
from slurm_fraction.planner.rules import Offer, Rule, fullest

#: How many later fractions a gap on a GPU is expected to choose its next job from.
_CHANCES = 16
#: How much it counts that a node's last GPU is lost for want of one job's CPUs or RAM.
_LAST_GPU = 0.5
#: How much a harm counts that is only possible: breaking up idle GPUs, or using a model that others need.
_CAUTION = 0.1
#: Bounds on the work for one estimate, whatever the workload.
_MOST_SIZES = 64
_MOST_PER_GPU = 100
_MOST_REMEMBERED = 100_000


class _TailSums:
    """Sums the weights of the values above a threshold."""

    def __init__(self, weighted: Iterable[tuple[float, float]]) -> None:
        pairs = sorted(weighted)
        self._values = [value for value, _ in pairs]
        self._sums = list(accumulate((weight for _, weight in reversed(pairs)), initial=0.0))[::-1]

    def above(self, threshold: float) -> float:
        return self._sums[bisect_right(self._values, threshold)]


class _HostDemand:
    """How much of a host resource, CPUs or RAM, jobs need beside their GPUs."""

    def __init__(self, needs: Sequence[tuple[int, float, float]], units_per_gpu: int) -> None:
        """Each need is an amount, the GPU units that go with it, and its share of all demand."""
        ratios = [(amount / units, share) for amount, units, share in needs if amount]
        self._hungrier = _TailSums(ratios)
        self._fed = _TailSums((ratio, share / ratio) for ratio, share in ratios)
        self._larger = _TailSums((amount, share) for amount, _, share in needs)
        self._units_per_gpu = units_per_gpu

    def stranded(self, amount: int, units: float) -> float:
        """How many of a node's free GPU units would be left when `amount` runs out."""
        ratio = amount / units
        starved = units * self._hungrier.above(ratio) - amount * self._fed.above(ratio)
        return starved + _LAST_GPU * min(units, self._units_per_gpu) * self._larger.above(amount)


class _JobMix:
    """Estimates of wasted GPU memory, from the mix of shapes seen up to one moment."""

    def __init__(self, seen: Counter[Shape], gpus_by_model: Counter[str], units_per_gpu: int) -> None:
        total = sum(count * shape.demand(units_per_gpu) for shape, count in seen.items())
        fractions: Counter[tuple[int, Mode | None]] = Counter()
        #: The share of demand that needs this many idle GPUs on one node.
        self.widths: dict[int, float] = defaultdict(float)
        #: How full the jobs that insist on a model would make it, in a full cluster.
        self.pressure: dict[str, float] = defaultdict(float)
        #: The share of demand that cannot use a GPU once a fraction is on it.
        self.whole = 0.0
        cpu, ram = [], []
        for shape, count in seen.items():
            demand = shape.demand(units_per_gpu)
            share, units = count * demand / total, demand * units_per_gpu / shape.nodes
            cpu.append((shape.cpu, units, share))
            ram.append((shape.ram, units, share))
            if shape.size:
                fractions[max(shape.size, units_per_gpu // _MOST_PER_GPU), shape.mode] += count
            else:
                self.whole += share
            if not shape.size and shape.gpus > 1:
                self.widths[shape.gpus] += share
            supply = sum(gpus_by_model[model] for model in shape.models or ())
            for model in shape.models or ():
                self.pressure[model] += share * sum(gpus_by_model.values()) / max(1, supply)
        commonest = fractions.most_common(_MOST_SIZES)
        counted = sum(count for _, count in commonest)
        self._sizes = [(size, mode, count / counted) for (size, mode), count in commonest]
        self._cpu, self._ram = _HostDemand(cpu, units_per_gpu), _HostDemand(ram, units_per_gpu)
        self._gaps: dict[tuple[int, Mode | None], float] = {}

    def gap(self, free: int, mode: Mode | None) -> float:
        """What will be left of a gap on a shared GPU, if it takes the best of the next few fractions."""
        waste = self._gaps.get((free, mode))
        if waste is None:
            outcomes = sorted(
                (self.gap(free - size, mode), chance)
                for size, its_mode, chance in self._sizes
                if size <= free and (mode is None or its_mode is None or its_mode is mode)
            )
            waste, worse = 0.0, 1.0
            for outcome, chance in outcomes:
                waste += outcome * (worse**_CHANCES - (worse - chance) ** _CHANCES)
                worse -= chance
            waste = self._gaps[free, mode] = waste + free * worse**_CHANCES
        return waste

    def stranded(self, cpu: int, ram: int, units: float) -> float:
        return max(self._cpu.stranded(cpu, units), self._ram.stranded(ram, units)) if units >= 1 else 0


class LeastWaste(Rule):
    joins_servers = True

    def __init__(self, nodes: Sequence[Hardware], units_per_gpu: int) -> None:
        self._gpus_by_model = Counter(model for node in nodes for model in node.models)
        self._units = units_per_gpu
        self._seen: Counter[Shape] = Counter()
        self._count = 0
        self._mix: _JobMix | None = None
        #: For each room, how many of its units are likely to be used, how many of those lack CPUs or RAM, and
        #: how many of its GPUs are idle.
        self._outlooks: dict[Room, tuple[float, float, int]] = {}

    def observe(self, shape: Shape) -> None:
        if shape.gpus:
            self._seen[shape] += 1
            self._count += 1
            # A new estimate voids every offer, so one is made only when the number of jobs seen has doubled.
            if self._count & (self._count - 1) == 0:
                self._mix, self._outlooks = None, {}
                self.edition += 1

    def offer(self, room: Room, shape: Shape, usable: list[int]) -> Offer:
        mix = self._mix = self._mix or _JobMix(self._seen, self._gpus_by_model, self._units)
        units, stranded, idle = self._outlooks.get(room) or self._outlook(room, mix)
        free, modes, full = room.free, room.modes, room.hardware.units
        size, cost = shape.size, 0.0
        gpus: tuple[int, ...]
        if size:
            options = []
            for gpu in usable:
                waste = mix.gap(free[gpu] - size, shape.mode)
                if free[gpu] == full[gpu]:
                    options.append((waste + _CAUTION * mix.whole * (free[gpu] - size), free[gpu], gpu, waste))
                else:
                    waste -= mix.gap(free[gpu], modes[gpu])
                    options.append((waste, free[gpu], gpu, waste))
            options.sort()
            gpus, taken, opened, lost = (), size * shape.gpus, 0, 0.0
            for price, _, gpu, waste in options[: shape.gpus]:
                gpus = tuple(sorted((*gpus, gpu)))
                cost += price
                lost += waste
                opened += free[gpu] == full[gpu]
        else:
            gpus = fullest(room, shape, usable)
            taken, opened, lost = sum([free[gpu] for gpu in gpus]), shape.gpus, 0
        cost += mix.stranded(room.cpu - shape.cpu, room.ram - shape.ram, units - taken - lost) - stranded
        if opened:
            for width, share in mix.widths.items():
                cost += _CAUTION * share * self._units * ((idle - opened) % width - idle % width)
        if gpus and mix.pressure:
            cost += _CAUTION * taken * mix.pressure[room.hardware.models[gpus[0]]]
        return cost, gpus

    def _outlook(self, room: Room, mix: _JobMix) -> tuple[float, float, int]:
        units, idle = 0.0, 0
        for free, mode, full in zip(room.free, room.modes, room.hardware.units):
            idle += free == full
            units += free if free == full else free - mix.gap(free, mode)
        if len(self._outlooks) > _MOST_REMEMBERED:
            self._outlooks.clear()
        outlook = self._outlooks[room] = (units, mix.stranded(room.cpu, room.ram, units), idle)
        return outlook
