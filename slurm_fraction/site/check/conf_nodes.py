"""Faults in the lines of slurm.conf and gres.conf that describe nodes and partitions."""

from __future__ import annotations

import re
from collections.abc import Iterator

from slurm_fraction.core import hostlist
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.site.billing import billing_weights, weights
from slurm_fraction.site.check.checked_site import CheckedSite
from slurm_fraction.site.check.findings import CONFIGURE, Finding
from slurm_fraction.site.inventory import declared_gpus
from slurm_fraction.slurm.conf.files import ConfEntry
from slurm_fraction.slurm.gpu_models import site_type
from slurm_fraction.slurm.gres import parse_count
from slurm_fraction.slurm.nodes import unfit_gpus


def nodes(site: CheckedSite) -> Iterator[Finding]:
    """Check each node's shards against its GPUs. Nodes with the same fault share one finding."""
    groups = declared_gpus.node_settings(site.config, site.conf)
    found: dict[tuple[str, str, str], list[str]] = {}
    for node in site.shared_nodes:
        for fault in dict.fromkeys(_node_faults(site, node, groups[node].model)):
            found.setdefault(fault, []).append(node)
    for (code, problem, remedy), names in found.items():
        where = site.conf.nodes[names[0]].statement.where
        yield Finding(code, where, f"on {hostlist.fold(names)}, {problem}", remedy)


def _node_faults(site: CheckedSite, node: str, stated_model: str | None) -> Iterator[tuple[str, str, str]]:
    """The code, the problem and the remedy of each fault of one node."""
    record, config = site.conf.nodes[node], site.config
    if record.count("mps"):
        problem = "gres/mps stands beside shards, so Slurm may give one GPU to two kinds of job at once"
        yield "mps-beside-shard", problem, "remove mps from Gres= and from gres.conf"
    if not record.count("gpu"):
        yield "shard-count", "there are shards but no GPU", "declare the GPUs in Gres=, or remove the shards"
        return
    gpu_types, shard_types = (
        {(gres.type or "").lower() for gres in record.gres if gres.name == name} for name in ("gpu", "shard")
    )
    if not shard_types <= gpu_types:
        problem = "Gres= does not give the shards their GPUs' types, so steps of a typed fraction fail"
        yield "untyped-shards", problem, CONFIGURE
    lines = site.conf.gres_lines(node, "shard")
    listed = sum(parse_count(line.get("Count") or "") or len(line.names("File")) or 1 for line in lines)
    if lines and listed != record.count("shard"):
        problem = f"slurm.conf declares {record.count('shard')} shards and gres.conf {listed}"
        yield "shard-count", problem, CONFIGURE
    for device, shards in site.shards(node):
        name = stated_model or (device.named_type or "").lower()
        only = next(iter(config.models.values())) if len(config.models) == 1 and not name else None
        model = config.models.get(name) or config.models.get(site_type(name)) or only
        if not device.shareable:
            yield "shards-on-mig", "shards stand beside a MIG device or another vendor's GPU", CONFIGURE
        elif shards and model and shards != model.usable_mib // config.shard_mib:
            problem = (
                f"a GPU has {shards} shards, but its {format_mib(model.memory_mib)} make "
                f"{model.usable_mib // config.shard_mib} of {format_mib(config.shard_mib)}"
            )
            yield "shard-count", problem, CONFIGURE


def node_weights(site: CheckedSite) -> Iterator[Finding]:
    """Find a Weight of the site's own in the range by which the agent marks a node with an unfit GPU.

    The agent would lower such a weight on a node with shards, and `configure --remove` on any node.
    """
    marks = unfit_gpus.RAISED_WEIGHTS
    for record in dict.fromkeys(site.conf.nodes.values()):
        weight = re.fullmatch("[0-9]{10}", record.get("Weight") or "")
        if weight and int(weight[0]) in marks:
            problem = (
                f"a Weight from {marks[0]:,} to {marks[-1]:,} marks a node with an unfit GPU, so "
                f"slurm-fraction would lower this one to {int(weight[0]) - marks.start:,}"
            )
            yield Finding(
                "node-weight", record.statement.where, problem, "choose a Weight outside that range"
            )


def partitions(site: CheckedSite) -> Iterator[Finding]:
    conf = site.conf
    counts_memory = "memory" in (conf.get("SelectTypeParameters") or "memory").lower()
    for name, partition in conf.partitions.items():
        statement = partition.statement
        if conf.members(partition).isdisjoint(site.shared_nodes):
            continue
        if _has_free_shards(site, partition):
            problem = f"partition {name} bills gres/gpu but not gres/shard, so fractions are free"
            yield Finding("gpu-billing", statement.where, problem, CONFIGURE)
        elif value := partition.get(billing_weights.KEY):
            factor, is_free = billing_weights.coarseness(
                conf, site.config, partition, value, site.kinds.in_partitions(name)
            )
            if is_free:
                problem = (
                    f"Slurm drops the decimals of a job's bill, so fractions are free in partition {name}"
                )
                remedy = f"multiply every weight by {factor}; `slurm-fraction configure` gives the lines"
                yield Finding("gpu-billing", statement.where, problem, remedy)
        if exclusive := _whole_nodes(partition):
            problem = f"partition {name} gives each job whole nodes, so its fractions share nothing"
            remedy = f"offer fractions in a partition without {exclusive}"
            yield Finding("exclusive-partition", statement.where, problem, remedy, "warning")
        elif counts_memory and not _has_default_memory(site, partition):
            problem = f"in partition {name}, a fraction that names no --mem takes all of its node's RAM"
            remedy = "set DefMemPerCPU; DefMemPerGPU does not apply to shards"
            yield Finding("default-memory", statement.where, problem, remedy, "warning")


def _whole_nodes(partition: ConfEntry) -> str | None:
    """The setting by which a partition gives out whole nodes, if any. Slurm 26.05 renamed it."""
    settings = (f"{key}={(partition.get(key) or '').upper()}" for key in ("OverSubscribe", "Exclusive"))
    return next((s for s in settings if s.endswith(("=EXCLUSIVE", "=NODE", "=TOPO"))), None)


def _has_default_memory(site: CheckedSite, partition: ConfEntry) -> bool:
    """Whether a job without --mem gets a default. To Slurm, 0 and UNLIMITED mean that there is none."""
    values = (where.get(k) for where in (partition, site.conf) for k in ("DefMemPerCPU", "DefMemPerNode"))
    return any(re.match("0*[1-9]", value or "") for value in values)


def _has_free_shards(site: CheckedSite, partition: ConfEntry) -> bool:
    """Whether some type of shared GPU has a price in this partition while its shards have none."""
    value = partition.get(billing_weights.KEY)
    gpu, shard = (weights.of(value, partition.statement, name) for name in ("gres/gpu", "gres/shard"))
    records = (site.shared_nodes[node] for node in site.conf.members(partition) & site.shared_nodes.keys())
    types = {(gres.type or "").lower() for record in records for gres in record.gres if gres.name == "shard"}
    return any((gpu.get("") or gpu.get(name)) and shard.keys().isdisjoint(("", name)) for name in types)
