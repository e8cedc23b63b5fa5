"""Making a fraction count and cost its share of a GPU. To Slurm, shards have nothing to do with GPUs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from decimal import ROUND_CEILING, Context, Decimal

from slurm_fraction.config import Config
from slurm_fraction.site.edits import Editor
from slurm_fraction.site.inventory import Gpu, Inventory
from slurm_fraction.slurm.conf import SlurmConf
from slurm_fraction.slurm.conf_syntax import Statement, items

# Slurm drops the decimals of a job's bill, so a quarter of 100 must not come out as 24.99999.
_UPWARDS = Context(prec=6, rounding=ROUND_CEILING)


def has_database(conf: SlurmConf) -> bool:
    return (conf.get("AccountingStorageType") or "").lower().endswith("slurmdbd")


def weights(value: str | None, statement: Statement, name: str) -> dict[str, Decimal]:
    """The weights of one GRES in a list such as `CPU=1,GRES/gpu:h100=20`, by type. Untyped is ''."""
    found = {}
    for item in items(value):
        if match := re.fullmatch(rf"(?i)gres/{name}(?::([^=]+))?=(.*)", item):
            if not re.fullmatch(r"(\d{1,15}\.?\d*|\.\d+)([eE][-+]?\d\d?)?", match[2], re.ASCII):
                raise statement.fault(f"the weight in {item!r} is not a plain number")
            found[(match[1] or "").lower()] = Decimal(match[2])
    return found


def edit(editor: Editor, conf: SlurmConf, config: Config, inventory: Inventory) -> list[str]:
    """Make the changes, and return what the admin should know about them."""
    if not has_database(conf):
        return ["This site has no slurmdbd, so fractions will run without usage records, quotas or billing."]
    if config.record_field == "Comment":
        editor.extend("AccountingStoreFlags", ["job_comment"])

    tracked = ["gres/shard"]
    for gpu in _kinds(gpu for node in inventory.nodes for gpu in node.gpus):
        if gpu.gres_type and conf.has("AccountingStorageTRES", f"gres/gpu:{gpu.model}"):
            tracked += [f"gres/gpu:{gpu.gres_type}", f"gres/shard:{gpu.gres_type}"]

    notes = []
    for name, partition in conf.partitions.items():
        value = partition.get("TRESBillingWeights")
        per_gpu = weights(value, partition.statement, "gpu")
        gpus = _kinds(gpu for node in inventory.nodes if name in node.partitions for gpu in node.gpus)
        if not per_gpu or not gpus:
            continue
        added = _shard_weights(per_gpu, gpus, conf.has("PriorityFlags", "MAX_TRES"))
        if not added:
            continue
        if len({gpu.shards for gpu in gpus}) > 1 and not _sized_by_type(gpus):
            notes.append(
                f"In partition {name}, GPUs of several sizes share a type or have none. Their shards are "
                "billed at the largest GPU's rate; give each size its own type to bill exactly."
            )
        own = [item for item in items(value) if not item.lower().startswith("gres/shard")]
        new = [*own, *(f"{tres}={weight.normalize():f}" for tres, weight in added.items())]
        editor.change(partition.statement, "TRESBillingWeights", ",".join(new), partition)
        tracked += added
    editor.extend("AccountingStorageTRES", list({tres.lower(): tres for tres in tracked}.values()))

    # Slurm divides these by the partition's total, so the same weight means the same share.
    for statement in conf.setting("PriorityWeightTRES")[-1:]:
        value = statement.get("PriorityWeightTRES")
        weight = weights(value, statement, "gpu").get("")
        if weight and not weights(value, statement, "shard"):
            editor.extend("PriorityWeightTRES", [f"gres/shard={weight:f}"])
    return notes


def _kinds(gpus: Iterable[Gpu]) -> list[Gpu]:
    return list({(gpu.gres_type, gpu.shards): gpu for gpu in gpus if gpu.shards}.values())


def _sized_by_type(gpus: Sequence[Gpu]) -> bool:
    types = [gpu.gres_type for gpu in gpus]
    return None not in types and len(set(types)) == len(types)


def _shard_weights(per_gpu: dict[str, Decimal], gpus: Sequence[Gpu], highest: bool) -> dict[str, Decimal]:
    """Slurm adds a typed weight to the untyped one, or with MAX_TRES takes the higher."""
    result = {}
    untyped = per_gpu.get("", Decimal(0))
    by_type = len({gpu.shards for gpu in gpus}) > 1 and all(gpu.gres_type for gpu in gpus)
    if untyped and not by_type:
        result["gres/shard"] = _UPWARDS.divide(untyped, max(gpu.shards for gpu in gpus))
    for gpu in sorted(gpus, key=lambda gpu: gpu.shards):
        typed = per_gpu.get(gpu.model.lower(), Decimal(0))
        if typed and gpu.gres_type and gpu.gres_type != gpu.model:
            result[f"gres/gpu:{gpu.gres_type}"] = typed
        if by_type:
            typed = max(typed, untyped) if highest else typed + untyped
        if typed and gpu.gres_type:
            result[f"gres/shard:{gpu.gres_type}"] = _UPWARDS.divide(typed, gpu.shards)
    return result
