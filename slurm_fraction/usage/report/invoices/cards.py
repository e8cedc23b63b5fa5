"""Which GPU a run had, from its GRES type, its nodes, its partition and other jobs' records.

Each answer is the set of what is possible, taken from the first source that knows anything. Sources that cost
a command or another reading of the file are asked only when a run needs them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from slurm_fraction.slurm.gpu_models import MigSlice, counts_by_type, mig_slice
from slurm_fraction.slurm.nodes.capacity import Card
from slurm_fraction.usage.report.invoices.evidence import Evidence
from slurm_fraction.usage.report.invoices.hardware import SiteHardware, is_one_size
from slurm_fraction.usage.report.sacct.rows import Row
from slurm_fraction.usage.report.sacct.selection import UNFINISHED

#: The names that one GPU goes by, the most exact one first.
Names = tuple[str, ...]
#: A model that fraction.yaml does not list. It is taken to exist only if a bare price is given for it.
UNLISTED: Names = ("",)


class Cards:
    """Finds the size and the model of a run's GPUs.

    In each method, `kind` is a type in the run's AllocTRES and `node` is one of its nodes. Either is empty if
    it is unknown.
    """

    def __init__(
        self,
        hardware: SiteHardware,
        stated_mib: int | None,
        read_cards: Callable[[], Sequence[Card]],
        evidence: Callable[[Row], Evidence],
    ) -> None:
        self._hardware, self._stated_mib = hardware, stated_mib
        self._read_cards, self.evidence = read_cards, evidence
        #: The jobs for which nothing but other jobs in the same partition gave a GPU's size.
        self.by_partition: set[str] = set()

    @cached_property
    def _today(self) -> dict[tuple[str, str], set[tuple[str, int]]]:
        """The types and shards of the GPUs that sinfo lists, for each node and each partition."""
        found = defaultdict(set)
        for card in self._read_cards():
            found["node", card.node].add((card.type, card.shards))
            found["partition", card.partition].add((card.type, card.shards))
        return dict(found)

    def _listed(self, row: Row, kind: str, node: str) -> list[tuple[str, int]]:
        cards = self._today.get(("node", node) if node else ("partition", row.partition), ())
        return [card for card in cards if not kind or card[0] == kind]

    def is_listed_now(self, row: Row) -> bool:
        """Whether sinfo describes the GPUs that the run has at this moment."""
        return row.state in UNFINISHED and bool(self._today)

    def has_only(self, row: Row, kinds: set[str], node: str) -> bool:
        """Whether the node's GPUs are known to be of these types."""
        if node and (listed := self._listed(row, "", node)):
            return all(kind in kinds for kind, _ in listed)
        seen = self.evidence(row).types_on(row, node)
        return seen <= kinds if seen else self._hardware.node_models.get(node) in kinds

    def offered_mib(self, row: Row, kind: str, node: str, least_mib: int, shard_mib: int) -> int | None:
        """What the GPU offered to fractions, given that it offered `least_mib` or more."""
        for sizes in self._sizes(row, kind, node, least_mib, shard_mib):
            if sizes:
                fitting = {mib for mib in sizes if mib >= least_mib} or sizes
                return fitting.pop() if len(fitting) == 1 else self._stated(least_mib)
        return None

    def _stated(self, least_mib: int) -> int | None:
        """The size from `--gpu-memory`. It is given for all jobs, so it does not apply to a larger one."""
        return self._stated_mib if self._stated_mib and self._stated_mib >= least_mib else None

    def _sizes(self, row: Row, kind: str, node: str, least_mib: int, shard_mib: int) -> Iterator[set[int]]:
        """Yield the sizes that each source allows, the most reliable source first."""
        hardware = self._hardware
        shard_today = hardware.shard_mib if hardware.models else shard_mib
        listed = {shards * shard_today for _, shards in self._listed(row, kind, node) if shards}
        if row.state in UNFINISHED or (node and not is_one_size(listed)):
            yield listed
        evidence = self.evidence(row)
        yield evidence.on_node(row, node, kind)
        yield listed
        yield hardware.offered_mib(hardware.node_models.get(node, ""))
        if kind:
            yield evidence.of_type(row, kind)
            yield hardware.offered_mib(kind)
        if stated_mib := self._stated(least_mib):
            yield {stated_mib}
        models = hardware.offered_mib(*hardware.models)
        if len({mib for mib in models if mib >= least_mib} or models) == 1:
            yield models
        # A partition may have other cards than its records show, so it is no evidence if the node or the type
        # is known.
        if not (node or kind) and (row.partition or not models):
            sizes = {mib for mib in evidence.in_partition(row) if mib >= least_mib}
            if len(sizes) == 1:
                self.by_partition.add(row.job_id)
            yield sizes

    def whole_parts(self, row: Row, kind: str, node: str) -> set[float]:
        """The part of a card that each of the run's GPUs may be, which is less than 1 for a MIG slice."""
        kinds = [kind] if kind else [name for name, _ in self._listed(row, kind, node)]
        return {mig.part if (mig := mig_slice(name)) else 1 for name in kinds} or {1}

    def models(self, row: Row, kind: str, node: str, mib: int | None, *, shared: bool) -> set[Names]:
        """The models that the GPU may have been, or an empty set if it may have been any.

        `mib` is the GPU's size, if that is known.
        """
        hardware = self._hardware
        if named := self._named_models(row, kind, node, mib, shared=shared):
            return named
        if hardware.models and not mib:
            sizes = self.evidence(row).on_node(row, node, kind)
            mib = max(sizes) if sizes and is_one_size(sizes) else None
        if mib or shared or not hardware.models:
            return {(name,) for name in (hardware.models_of_size(mib) if mib else hardware.models)}
        # A model whose type is tracked would show in AllocTRES. fraction.yaml need list only the models that
        # are shared, so the GPU may also be of an unlisted one.
        untracked = hardware.models.keys() - self.evidence(row).tracked_types(row)
        return {(name,) for name in untracked} | {UNLISTED} if untracked else set()

    def whole_models(self, row: Row) -> list[str]:
        """The best name for each model among a run's whole GPUs, or none if one of them has no name.

        Other jobs' records are not asked, since that would cost every report a second pass.
        """
        kinds = [kind for kind, _ in counts_by_type(row.tres or "", "gpu")] or [""]
        if len(kinds) > 1 or mig_slice(kinds[0]):
            return kinds if all(kinds) else []
        found = [self._named_models(row, kinds[0], node, None, shared=False) for node in row.node_names]
        return sorted({names[0] for models in found for names in models}) if all(found) else []

    def _named_models(self, row: Row, kind: str, node: str, mib: int | None, *, shared: bool) -> set[Names]:
        """The models that the run's type, sinfo or the node's entry in fraction.yaml name. May be empty."""
        stated = self._hardware.node_models.get(node, "")
        kinds = {kind} if kind else self._listed_types(row, node, mib if shared else None)
        if kinds:
            return {names for name in kinds for names in self._names(name, stated, mib)}
        return {(stated,)} if stated else set()

    def _listed_types(self, row: Row, node: str, offered_mib: int | None) -> set[str]:
        """The types that sinfo lists. A card of another size than the run's GPU is newer, and is left out."""
        shard_mib = self._hardware.shard_mib
        return {
            name
            for name, shards in self._listed(row, "", node)
            if name and (not offered_mib or is_one_size((shards * shard_mib, offered_mib)))
        }

    def _names(self, kind: str, stated: str, mib: int | None) -> list[Names]:
        if mig := mig_slice(kind):
            cards = [mig.card or stated] if mig.card or stated else self._cards_with(mig)
            return [(kind, mig.profile, stated, card) for card in cards] or [(kind, mig.profile)]
        own = self._hardware.offered_mib(kind)
        # One type may cover two sizes, which fraction.yaml then tells apart.
        if not stated and mib and own and not is_one_size({*own, mib}):
            return [(name, kind) for name in self._hardware.models_of_size(mib) or [""]]
        return [(stated, kind) if stated else (kind,)]

    def _cards_with(self, mig: MigSlice) -> list[str]:
        """The site's models of a size that has such a slice. The smallest slice comes in two sizes."""
        return [
            name
            for name, model in self._hardware.models.items()
            if mig.part * 0.8 <= mig.mib / model.memory_mib <= mig.part * (1.9 if mig.part < 0.2 else 1.25)
        ]
