"""What part of its GPUs a run held, and what an hour of them costs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from slurm_fraction.core.record import NOT_MEASURED, Record
from slurm_fraction.slurm.gpu_models import counts_by_type, mig_slice
from slurm_fraction.usage.report.figures.prices import Prices
from slurm_fraction.usage.report.figures.usage import WHOLE, Span
from slurm_fraction.usage.report.invoices import unbilled
from slurm_fraction.usage.report.invoices.cards import UNLISTED, Cards, Names
from slurm_fraction.usage.report.invoices.evidence import gpu_mib_of
from slurm_fraction.usage.report.invoices.hardware import SiteHardware
from slurm_fraction.usage.report.sacct.rows import Row

_MOST_GPUS_ON_NODE = 64


class Terms(NamedTuple):
    """The terms on which a run is billed, as means over its GPUs."""

    #: The part of each GPU that the run held.
    share: float | None
    #: The price of one of the run's GPU-hours.
    rate: float | None
    #: The memory that the run's largest GPU offers.
    gpu_mib: int | None
    #: Why the share is unknown, or the rate if prices were given. It is one of the reasons in `unbilled.py`.
    doubt: str = ""
    #: The model that set the price, where that had to be found out.
    model: str = ""


class _GpuGroup(NamedTuple):
    """Some of a run's GPUs that have the same type and nodes, weighted by how much the run held of them."""

    weight: float
    kind: str
    nodes: Sequence[str]


class Billing:
    def __init__(
        self,
        cards: Cards,
        hardware: SiteHardware,
        prices: Prices | None,
        min_mib: int,
        old_shards: int | None,
    ) -> None:
        """`old_shards` is how many shards made a GPU where their size is unknown."""
        self._cards, self._hardware, self._prices = cards, hardware, prices
        self._min_mib, self._old_shards = min_mib, old_shards
        self._by_model = bool(prices and prices.by_model)
        self._flat = prices.flat if prices else None

    def from_shards(self, row: Row, others: Sequence[Record], was_ours: bool) -> Record:
        """Make a record for a run that has none. `others` are the records of the job's other runs."""
        shards, nodes = row.shards, row.nodes or 1
        shard_mib = self._shard_mib(row, was_ours=was_ours)
        like = others[-1] if others else Record(NOT_MEASURED, NOT_MEASURED, 0, 0, 0)
        least_mib = shards * shard_mib // nodes if shard_mib and self._hardware.one_gpu_a_node else 0
        sizes = self._sizes(row, self._groups_of(row, "shard", nodes), least_mib, shard_mib)
        keys = {key: like.number(key) for key in ("sm_max", "weight", "idle_h")}
        if shard_mib:
            per_gpu = min(size or math.inf for size in sizes) / shard_mib
            is_like = like.gpus and (like.number("nodes") or 1) == nodes and shards % like.gpus == 0
            gpus = like.gpus if is_like else _gpus(shards, nodes, per_gpu)
            mib = shards * shard_mib // gpus
        elif self._old_shards:
            gpus = _gpus(shards, nodes, self._old_shards)
            mib = (sizes[0] or 0) * shards // (gpus * self._old_shards) if len(set(sizes)) == 1 else 0
            keys.update(shards=shards, shards_per_gpu=self._old_shards)
        else:
            gpus, mib = nodes, 0
        limit = like.limit_mib if like.req_mib == mib else mib
        gpu_mib = sizes[0] if len(set(sizes)) == 1 else None
        return Record(like.mode, NOT_MEASURED, gpus, mib, limit).plus(
            **keys, gpu_mib=gpu_mib, nodes=nodes if nodes > 1 else None, shard_mib=shard_mib
        )

    def _shard_mib(self, row: Row, *, was_ours: bool) -> int | None:
        """The size of a shard when the row ran.

        Returns None if the site may have been using shards of its own then, or if the size changed at about
        that time.
        """
        sizes = {self._hardware.shard_mib}
        if not self._cards.is_listed_now(row):
            evidence = self._cards.evidence(row)
            if not was_ours and evidence.may_precede_us(row, had_shards=bool(self._old_shards)):
                return None
            sizes = evidence.shard_sizes(row) or sizes
        mib = max(sizes)
        is_too_small = row.shards * mib < self._min_mib * (row.nodes or 1)
        return None if len(sizes) > 1 or (is_too_small and not was_ours) else mib

    def terms(self, rows: Sequence[Row], record: Record, spans: Sequence[Span]) -> Terms:
        """The terms of a whole run.

        A run that shrank has a row and a span for each size, and may have lost all its GPUs of one model.
        """
        first = self._of_row(rows[0], record)
        if len(rows) == 1 or first.doubt:
            return first
        each = [first, *(self._of_row(row, record) for row in rows[1:])]
        if doubtful := next((terms for terms in each if terms.doubt), None):
            return doubtful
        weights = [(seconds or 0) * (gpus or 0) for _, seconds, gpus in spans]
        return _mean(each, weights) if sum(weights) else first

    def _of_row(self, row: Row, record: Record) -> Terms:
        gpu_mib, mib = gpu_mib_of(record), record.req_mib
        if record.cap == WHOLE:
            return self._of_whole(row, record, gpu_mib)
        if record.gpus == 1 and gpu_mib and mib and not self._by_model:
            return tuple.__new__(Terms, (mib / gpu_mib if mib < gpu_mib else 1, self._flat, gpu_mib, "", ""))
        old_shards = record.number("shards_per_gpu")
        if not (mib or old_shards):
            return Terms(None, None, gpu_mib, unbilled.SHARDS if row.shards else unbilled.SIZE)
        groups = self._groups_of(row, "shard", row.nodes or record.number("nodes") or 1)
        sizes = self._sizes_with(record, row, groups)
        each = []
        for group, size in zip(groups, sizes):
            if old_shards:
                share = (record.number("shards") or 0) / (record.gpus * old_shards)
            elif size:
                share = min(mib / size, 1)
            else:
                return Terms(None, None, gpu_mib, unbilled.GPU)
            each.append(self._priced(row, group, share, size, shared=True))
        return _mean(each, [group.weight for group in groups])

    def _groups_of(self, row: Row, gres: str, nodes_if_even: int) -> list[_GpuGroup]:
        """Divide a run's GPUs into groups by type.

        GPUs of one type are divided by node if the run has `nodes_if_even` nodes, since each then holds as
        much.
        """
        counts, nodes = counts_by_type(row.tres or "", gres), row.node_names
        if len(counts) > 1:
            kinds = {kind for kind, _ in counts if kind}
            untracked = (node for node in nodes if not self._cards.has_only(row, kinds, node))
            return [
                _GpuGroup(number, kind, [""] if kind else [*untracked] or [""]) for kind, number in counts
            ]
        kind = counts[0][0] if counts else ""
        if len(nodes) == nodes_if_even:
            return [_GpuGroup(1, kind, [node]) for node in nodes]
        return [_GpuGroup(1, kind, nodes)]

    def _sizes_with(self, record: Record, row: Row, groups: Sequence[_GpuGroup]) -> list[int | None]:
        """The size of each group's GPUs.

        A record has only the size of the run's largest GPU, which serves for all unless some may be smaller.
        """
        largest, hardware = gpu_mib_of(record), self._hardware
        is_one_card = len(groups) == 1 and (groups[0].kind or not record.number("nodes"))
        is_one_size = len(hardware.offered_mib(*hardware.models)) == 1
        if largest and (is_one_card or is_one_size or record.cap == NOT_MEASURED):
            return [largest] * len(groups)
        sizes = self._sizes(row, groups, record.req_mib, record.number("shard_mib"))
        if not largest or all(sizes):
            return sizes
        known = hardware.offered_mib(*hardware.models) | self._cards.evidence(row).of_type(row, "")
        known.update(size for size in sizes if size)
        may_be_smaller = any(record.req_mib <= mib < largest / 1.1 for mib in known)
        return [size or (None if may_be_smaller else largest) for size in sizes]

    def _sizes(
        self, row: Row, groups: Sequence[_GpuGroup], least_mib: int, shard_mib: int | None
    ) -> list[int | None]:
        found = []
        for group in groups:
            sizes = {
                self._cards.offered_mib(
                    row, group.kind, node, least_mib, shard_mib or self._hardware.shard_mib
                )
                for node in group.nodes
            }
            found.append(sizes.pop() if len(sizes) == 1 else None)
        return found

    def _of_whole(self, row: Row, record: Record, gpu_mib: int | None) -> Terms:
        groups = self._groups_of(row, "gpu", record.gpus)
        # Only a measured size can identify a model, and only if the job's GPUs are all alike.
        is_measured = len(groups) == 1 and not record.number("nodes")
        is_measured &= record.text("source") == "jobstats" or record.avg_mib is not None
        each = []
        for group in groups:
            parts = {part for node in group.nodes for part in self._cards.whole_parts(row, group.kind, node)}
            if len(parts) > 1:
                return Terms(None, None, gpu_mib, unbilled.GPU)
            each.append(self._priced(row, group, parts.pop(), gpu_mib if is_measured else None, shared=False))
        return _mean(each, [group.weight for group in groups])._replace(gpu_mib=gpu_mib)

    def _priced(self, row: Row, group: _GpuGroup, share: float, mib: int | None, *, shared: bool) -> Terms:
        if not (self._prices and self._by_model):
            return Terms(share, self._flat, mib)
        found = [self._cards.models(row, group.kind, node, mib, shared=shared) for node in group.nodes]
        models = set().union(*found) - ({UNLISTED} if self._prices.other is None else set())
        rates = {_rate(self._prices, names) for names in models}
        name = next(filter(None, min(models)), "") if len(models) == 1 else ""
        if not all(found) or len(rates) > 1 or math.inf in rates:
            return Terms(share, None, mib, unbilled.MODEL)
        rate = rates.pop()
        return Terms(share, rate, mib, unbilled.PRICE if rate is None else "", name)


def _rate(prices: Prices, names: Names) -> float | None:
    """The price of an hour of a whole card.

    A price for a MIG slice is for an hour of that slice, so it is scaled up. The result is infinite for a
    slice that has no price and whose card is unknown.
    """
    mig = mig_slice(names[0])
    if mig is None:
        return prices.of(names)
    if any(name in prices.by_model for name in names[:2]):
        return (prices.of(names) or 0) / mig.part
    return prices.of(names[2:]) if names[2:] else math.inf


def _mean(each: Sequence[Terms], weights: Sequence[float]) -> Terms:
    if len(each) == 1:
        return each[0]
    held = [weight * (terms.share or 0) for terms, weight in zip(each, weights)]
    rates = [terms.rate for terms in each if terms.rate is not None]
    cost = sum(part * rate for part, rate in zip(held, rates))
    return Terms(
        sum(held) / sum(weights),
        cost / sum(held) if len(rates) == len(each) else None,
        max(terms.gpu_mib or 0 for terms in each) or None,
        next((terms.doubt for terms in each if terms.doubt), ""),
        "+".join(sorted({name for terms in each for name in terms.model.split("+") if name})),
    )


def _gpus(shards: int, nodes: int, shards_per_gpu: float) -> int:
    """The fewest GPUs that hold these shards in equal parts. The GPU-hours do not depend on this guess."""
    least = max(math.ceil(shards / nodes / shards_per_gpu), 1)
    return nodes * next((n for n in range(least, _MOST_GPUS_ON_NODE) if shards % (n * nodes) == 0), least)
