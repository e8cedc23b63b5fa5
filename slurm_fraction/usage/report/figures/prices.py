"""What a GPU-hour costs, by the GPU's model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from slurm_fraction.core.errors import FractionError
from slurm_fraction.slurm.gpu_models import site_type


class Prices:
    def __init__(self, given: Iterable[tuple[str, float]]) -> None:
        """`given` has each model's price.

        An empty name stands for the models that have no price of their own.
        """
        self.by_model: dict[str, float] = {}
        for name, price in given:
            model = site_type(name)
            if self.by_model.setdefault(model, price) != price:
                raise FractionError(f"--price gives two prices for {model or 'all other models'}")
        self.other = self.by_model.pop("", None)
        #: The models whose own price was used, and those that got the price for all other models.
        self.used: set[str] = set()
        self.at_other: set[str] = set()

    @property
    def flat(self) -> float | None:
        """The price, if it is the same whatever the model."""
        return None if self.by_model else self.other

    def of(self, names: Sequence[str]) -> float | None:
        """The price of a GPU that goes by these names, of which the most exact comes first."""
        for name in names:
            if name in self.by_model:
                self.used.add(name)
                return self.by_model[name]
        self.at_other.update([name for name in names if name][:1])
        return self.other
