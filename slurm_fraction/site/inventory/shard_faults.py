"""What each version of Slurm gets wrong about shards, and what that means for a site."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from slurm_fraction.core import hostlist
from slurm_fraction.core.config import Config
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.conf.files import SlurmConf


def keeps_apart(config: Config, release: tuple[int, int]) -> bool:
    """Whether a node takes only one kind of job: fractions, or whole GPUs."""
    return (
        release < releases.MIXES_WHOLE_GPUS_SAFELY
        if config.mix_whole_gpus is None
        else not config.mix_whole_gpus
    )


def question(config: Config, release: tuple[int, int], nodes: Sequence[str]) -> str:
    """What to ask a site that must keep the two kinds apart, and has not said where."""
    harm = "can give a GPU that holds fractions to a whole-GPU job"
    if release > releases.MENDS_DOUBLE_ALLOCATION:
        harm = "cannot preempt or backfill properly for a whole-GPU job where fractions run"
    elif release == releases.MENDS_DOUBLE_ALLOCATION[:2]:
        harm += " (before 23.11.5), and cannot preempt or backfill properly for one"
    cause = "mix_whole_gpus is false"
    if config.mix_whole_gpus is None:
        cause = "Slurm {}.{:02} {}".format(*release, harm)
    return (
        f"{cause}, so each node takes only one kind of job. Which of {hostlist.fold(nodes)} shall take "
        f"fractions? Name them in fraction.yaml, as in `nodes: [{{names: {nodes[0]}, share: true}}]`; the "
        "others keep to whole GPUs. To let every node take both kinds, set `mix_whole_gpus: true`"
    )


class Fault(NamedTuple):
    since: tuple[int, ...]
    mended: tuple[int, int, int]
    harm: str
    applies: Callable[[SlurmConf, bool], bool] = lambda conf, mixes: True


def mixes_kinds(conf: SlurmConf, mixes: bool) -> bool:
    return mixes


def _several_gpus(conf: SlurmConf, mixes: bool) -> bool:
    return conf.has("SelectTypeParameters", "MULTIPLE_SHARING_GRES_PJ")


def _restricts_cores(conf: SlurmConf, mixes: bool) -> bool:
    return any(node.count("shard") and node.get("RestrictedCoresPerGPU") for node in conf.nodes.values())


_FAULTS = (
    Fault(
        releases.SHARDS,
        releases.MENDS_SPLIT_SHARDS,
        "may take a job's shards from several GPUs and then fail to allocate them",
    ),
    Fault(
        releases.SHARDS,
        releases.MENDS_RESTART,
        "may cancel, hold or misplace jobs with shards when slurmctld restarts",
    ),
    Fault(
        releases.SHARDS,
        releases.MENDS_DOUBLE_ALLOCATION,
        "may give a shared GPU to a whole-GPU job, which is then requeued or cancelled",
        mixes_kinds,
    ),
    Fault(
        releases.EXCLUSIVE_CRASH,
        releases.MENDS_EXCLUSIVE_CRASH,
        "may crash slurmctld when a job with shards gets a node exclusively",
    ),
    Fault(
        releases.SHARDS,
        releases.MENDS_CORE_CHOICE,
        "may count the shards of a GPU that a job has whole as free when it chooses cores",
        mixes_kinds,
    ),
    Fault(
        releases.SHARDS,
        (*releases.MIXES_WHOLE_GPUS_SAFELY, 0),
        "cannot preempt or backfill properly for a whole-GPU job where fractions run",
        mixes_kinds,
    ),
    Fault(
        releases.SHARDS,
        releases.MENDS_COUNT_AFTER_INVALID,
        "keeps a wrong count of shards on each GPU after a node has been invalid",
    ),
    Fault(
        releases.SHARDS_ON_SEVERAL_GPUS,
        releases.MENDS_FULL_GPU_CHOICE,
        "may pick a GPU that is too full for a task's shards",
        _several_gpus,
    ),
    Fault(
        releases.RESTRICTED_CORES,
        releases.MENDS_RESTRICTED_CORES,
        "does not let every fraction on a GPU use its RestrictedCoresPerGPU",
        _restricts_cores,
    ),
)


def find(version: tuple[int, int, int], conf: SlurmConf, config: Config) -> list[Fault]:
    """The faults of this version that the site can meet."""
    mixes = not keeps_apart(config, version[:2])
    return [
        fault for fault in _FAULTS if fault.since <= version < fault.mended and fault.applies(conf, mixes)
    ]
