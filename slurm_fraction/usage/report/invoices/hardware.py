"""What fraction.yaml and the names of Slurm's types say about a job's GPUs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property

from slurm_fraction.core import hostlist
from slurm_fraction.core.config import Config, Model
from slurm_fraction.slurm import gpu_models


def is_one_size(sizes: Collection[int]) -> bool:
    """Whether these sizes are close enough to be one card's, before and after a change of its settings."""
    return not sizes or max(sizes) <= 1.1 * min(sizes)


class SiteHardware:
    def __init__(self, config: Config) -> None:
        self.shard_mib, self._config = config.shard_mib, config
        self.models = {name.lower(): model for name, model in config.models.items()}
        #: Whether it is known that a fraction has only one GPU on each of its nodes.
        self.one_gpu_a_node = bool(self.models) and not config.several_gpus

    @cached_property
    def node_models(self) -> dict[str, str]:
        groups = self._config.nodes
        return {
            node: each.model.lower() for each in groups if each.model for node in hostlist.expand(each.names)
        }

    def model(self, tres: str | None, gpu_mib: int | None) -> str:
        """A run's GPU model: its type if the site tracks types, or else the only model of that size."""
        if tres and (named := gpu_models.model_in(tres)):
            return named
        alike = self.models_of_size(gpu_mib) if gpu_mib and self.models else []
        return alike[0] if len(alike) == 1 else ""

    def models_of_size(self, mib: int) -> list[str]:
        """The models that have or offer exactly this much memory, or else about this much."""
        sizes = {name: (model.memory_mib, self._offered(model)) for name, model in self.models.items()}
        exact = [name for name, pair in sizes.items() if mib in pair]
        return exact or [name for name, (_, offered) in sizes.items() if is_one_size((mib, offered))]

    def offered_mib(self, *names: str) -> set[int]:
        """What these models offer to fractions. A name that is no model of the site's adds nothing."""
        return {self._offered(self.models[name]) for name in names if name in self.models}

    def offered_by(self, names: Sequence[str]) -> int | None:
        """What the smallest of these whole GPUs would offer to fractions."""
        model = self._site_model(names)
        return self._offered(model) if model else None

    def whole_mib(self, names: Sequence[str]) -> int | None:
        """The memory of the smallest of these whole GPUs, or of a MIG slice."""
        if len(names) == 1 and (mig := gpu_models.mig_slice(names[0])):
            return mig.mib
        model = self._site_model(names)
        return model.memory_mib if model else None

    def _offered(self, model: Model) -> int:
        return model.usable_mib // self.shard_mib * self.shard_mib

    def _site_model(self, names: Sequence[str]) -> Model | None:
        """The smallest of these models in fraction.yaml.

        Without names, the site's model if it has only one.
        """
        if not names and len(self.models) == 1:
            return next(iter(self.models.values()))
        if not (names and all(name in self.models for name in names)):
            return None
        return min((self.models[name] for name in names), key=lambda model: model.memory_mib)
