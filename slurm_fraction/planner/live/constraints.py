"""Which nodes Slurm would let a job use."""

from __future__ import annotations

import re
from collections.abc import Iterator

from slurm_fraction.core import hostlist
from slurm_fraction.planner.live.snapshot import QueueEntry, Snapshot


def has_features(features: frozenset[str], constraint: str) -> bool:
    """Whether a node can take part in a `--constraint`, which Slurm reads from left to right."""
    # Counts, as in [a*1&b*2], describe several kinds of node, and this one may be any of them.
    if "*" in constraint:
        constraint = re.sub(r"(\*\d+)[&,]", r"\1|", constraint)
    return _evaluate(features, iter(re.findall(r"[&|,()\[\]]|[^&|,()\[\]\s]+", constraint)))


def _evaluate(features: frozenset[str], tokens: Iterator[str]) -> bool:
    result, operator = True, "&"
    #: The result and the operator before each bracket that is open.
    outer: list[tuple[bool, str]] = []
    for token in tokens:
        if token in ("&", ",", "|"):
            operator = token
        elif token in ("(", "["):
            outer.append((result, operator))
            result, operator = True, "&"
        elif not token.startswith("*"):
            if token not in (")", "]"):
                value = token.partition("*")[0] in features
            elif outer:
                value, (result, operator) = result, outer.pop()
            else:
                break
            result = (result or value) if operator == "|" else (result and value)
    return result


class EligibleNodes:
    """Finds the nodes that a job may use. Jobs with the same constraints share one answer."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._known: dict[object, frozenset[int]] = {}
        #: Equal answers are one object, which is much quicker to look up.
        self._distinct: dict[frozenset[int], frozenset[int]] = {}

    def nodes(self, job: QueueEntry, required: str, *, now: bool = True) -> frozenset[int]:
        """The nodes' positions in the snapshot.

        Without `now`, passing obstacles such as a drain are ignored.
        """
        time = self._snapshot.now
        overlapping = tuple(
            window
            for window in self._snapshot.reservations
            if now and (window.some_gpus or not window.partial)
            if window.start < time + job.limit and window.end > time
        )
        needs = (job.partitions, job.features, job.reservation, job.excluded_nodes, job.cpus, job.ram_mib)
        key = (*needs, required, job.nodes, overlapping, now)
        if key in self._known:
            return self._known[key]
        barred = set(hostlist.expand(job.excluded_nodes))
        names = job.reservation.split(",")
        own = [window for window in self._snapshot.reservations if window.name in names]
        inside = {name for window in own if not now or window.start <= time for name in window.nodes}
        if any(window.nodes for window in own):
            barred |= {node.name for node in self._snapshot.nodes} - inside
        barred |= {name for window in overlapping for name in window.nodes} - inside
        partitions = job.partitions - self._snapshot.closed_partitions if now else job.partitions
        matching: dict[frozenset[str], bool] = {}
        found = []
        for at, node in enumerate(self._snapshot.nodes):
            if node.features not in matching:
                matching[node.features] = has_features(node.features, job.features)
            if (
                (node.open or not now)
                and matching[node.features]
                and node.name not in barred
                and not partitions.isdisjoint(node.partitions)
                and job.cpus <= node.cpus
                and job.ram_mib <= node.ram_mib
            ):
                found.append(at)
        eligible = frozenset(self._with_required(found, required, job.nodes) if required else found)
        self._known[key] = self._distinct.setdefault(eligible, eligible)
        return self._known[key]

    def _with_required(self, found: list[int], required: str, count: int) -> list[int]:
        """Keep the required nodes. If the job needs more, add the others that have the most free CPUs."""
        nodes, names = self._snapshot.nodes, set(hostlist.expand(required))
        named = [at for at in found if nodes[at].name in names]
        if len(named) < min(count, len(names)):
            return []
        others = sorted(set(found) - set(named), key=lambda at: (-nodes[at].free_cpus, at))
        return named + others[: max(0, count - len(named))]
