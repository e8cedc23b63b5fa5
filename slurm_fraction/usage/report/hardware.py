"""The model and size of a job's GPUs, where its record does not say."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from slurm_fraction.core.config import Model
from slurm_fraction.slurm import gpu_models


@dataclass(frozen=True)
class Hardware:
    #: The site's own, from fraction.yaml.
    models: Mapping[str, Model] = field(default_factory=dict)
    shard_mib: int = 256

    def model(self, tres: str | None, gpu_mib: int | None) -> str:
        """Slurm's type if the site tracks it, or else the site's only model of that size."""
        if tres and (named := gpu_models.model_in(tres)):
            return named
        if not (gpu_mib and self.models):
            return ""
        alike = [name for name, m in self.models.items() if gpu_mib in (m.memory_mib, self._offered(m))]
        return alike[0] if len(alike) == 1 else ""

    def offered_mib(self, tres: str | None) -> int | None:
        """What a GPU with these shards offers to fractions."""
        model = self._site_model(tres)
        return self._offered(model) if model else None

    def whole_mib(self, tres: str | None) -> tuple[int | None, bool]:
        """The memory of a whole GPU, and whether that is only what is usual for its name."""
        if model := self._site_model(tres):
            return model.memory_mib, False
        return gpu_models.usual_mib(gpu_models.model_in(tres or "")), True

    def _offered(self, model: Model) -> int:
        return model.usable_mib // self.shard_mib * self.shard_mib

    def _site_model(self, tres: str | None) -> Model | None:
        named = gpu_models.model_in(tres or "")
        if not named and len(self.models) == 1:
            return next(iter(self.models.values()))
        return self.models.get(named)
