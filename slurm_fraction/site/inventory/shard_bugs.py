"""What each version of Slurm gets wrong about shards, and what that means for a site."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from slurm_fraction.core import hostlist
from slurm_fraction.core.config import Config
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.conf.files import SlurmConf


def needs_separate_nodes(config: Config, release: tuple[int, int]) -> bool:
    """Whether a node takes only one kind of job: fractions, or whole GPUs."""
    if config.mix_whole_gpus is None:
        return release < releases.MIXES_WHOLE_GPUS_SAFELY
    return not config.mix_whole_gpus


def question(config: Config, release: tuple[int, int], nodes: Sequence[str]) -> str:
    """The message for a site that must keep fractions on separate nodes, and has not said on which."""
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


class ShardBug(NamedTuple):
    """A bug of Slurm's, from the version `since` up to the one that has `mended` it."""

    since: tuple[int, ...]
    mended: tuple[int, int, int]
    harm: str
    #: Whether a site can meet it, given its files and whether its nodes take whole-GPU jobs beside fractions.
    applies: Callable[[SlurmConf, bool], bool] = lambda conf, mixes: True


def mixes_kinds(conf: SlurmConf, mixes: bool) -> bool:
    return mixes


def _several_gpus(conf: SlurmConf, mixes: bool) -> bool:
    return conf.has("SelectTypeParameters", "MULTIPLE_SHARING_GRES_PJ")


def _restricts_cores(conf: SlurmConf, mixes: bool) -> bool:
    return any(node.count("shard") and node.get("RestrictedCoresPerGPU") for node in conf.nodes.values())


_BUGS = (
    ShardBug(
        releases.SHARDS,
        releases.MENDS_SPLIT_SHARDS,
        "may take a job's shards from several GPUs and then fail to allocate them",
    ),
    ShardBug(
        releases.SHARDS,
        releases.MENDS_RESTART,
        "may cancel, hold or misplace jobs with shards when slurmctld restarts",
    ),
    ShardBug(
        releases.SHARDS,
        releases.MENDS_DOUBLE_ALLOCATION,
        "may give a shared GPU to a whole-GPU job, which is then requeued or cancelled",
        mixes_kinds,
    ),
    ShardBug(
        releases.EXCLUSIVE_CRASH,
        releases.MENDS_EXCLUSIVE_CRASH,
        "may crash slurmctld when a job with shards gets a node exclusively",
    ),
    ShardBug(
        releases.SHARDS,
        releases.MENDS_CORE_CHOICE,
        "may count the shards of a GPU that a job has whole as free when it chooses cores",
        mixes_kinds,
    ),
    ShardBug(
        releases.SHARDS,
        (*releases.MIXES_WHOLE_GPUS_SAFELY, 0),
        "cannot preempt or backfill properly for a whole-GPU job where fractions run",
        mixes_kinds,
    ),
    ShardBug(
        releases.SHARDS,
        releases.MENDS_COUNT_AFTER_INVALID,
        "keeps a wrong count of shards on each GPU after a node has been invalid",
    ),
    ShardBug(
        releases.SHARDS_ON_SEVERAL_GPUS,
        releases.MENDS_FULL_GPU_CHOICE,
        "may pick a GPU that is too full for a task's shards",
        _several_gpus,
    ),
    ShardBug(
        releases.RESTRICTED_CORES,
        releases.MENDS_RESTRICTED_CORES,
        "does not let every fraction on a GPU use its RestrictedCoresPerGPU",
        _restricts_cores,
    ),
)


def find(version: tuple[int, int, int], conf: SlurmConf, config: Config) -> list[ShardBug]:
    """The bugs of this version of Slurm that can affect a site with these settings."""
    mixes = not needs_separate_nodes(config, version[:2])
    return [bug for bug in _BUGS if bug.since <= version < bug.mended and bug.applies(conf, mixes)]
