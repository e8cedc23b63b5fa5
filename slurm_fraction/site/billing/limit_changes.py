"""Showing the limits in slurmdbd that must change, and setting either all of them or none."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction

from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.errors import FractionError
from slurm_fraction.site.billing import billing_weights, quotas
from slurm_fraction.site.billing.kinds import GpuKinds
from slurm_fraction.site.inventory import slurm_settings
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.conf.files import SlurmConf
from slurm_fraction.slurm.conf.syntax import items
from slurm_fraction.slurm.db import limits
from slurm_fraction.slurm.db.limits import Setting


@dataclass
class LimitChanges:
    cluster: SlurmClient
    needs: quotas.LimitNeeds = field(default_factory=quotas.LimitNeeds)
    #: What the admin must do before any limit can be set.
    first: list[str] = field(default_factory=list)
    #: The error, if slurmdbd could not be asked.
    failure: CommandError | None = None
    #: Whether Slurm enforces limits at all. This matters only after a failure.
    enforced: bool = False

    @classmethod
    def find(
        cls,
        cluster: SlurmClient,
        live: SlurmConf,
        new: SlurmConf,
        ratio: Fraction | None,
        *,
        add: bool = True,
    ) -> LimitChanges:
        """Ask slurmdbd for the limits, and work out their new values as `quotas.needs` describes."""
        if not slurm_settings.has_database(live):
            return cls(cluster)
        enforced = any(live.has("AccountingStorageEnforce", word) for word in ("limits", "safe", "all", "2"))
        try:
            needs = quotas.needs(_read(cluster, live), new, GpuKinds(live, new), ratio, add=add)
            wanted = dict.fromkeys(tres for setting in needs.settings for tres in setting.counts)
            known = limits.known_tres(cluster) if wanted else set()
        except CommandError as error:
            return cls(cluster, failure=error, enforced=enforced)
        first = [
            f"{' '.join(limit.owner)}: {problem}; {remedy}." for limit, problem, remedy in needs.obstacles
        ]
        if unknown := [tres for tres in wanted if tres not in known]:
            tracked = ",".join(dict.fromkeys([*items(live.get("AccountingStorageTRES")), *unknown]))
            first.append(
                f"slurmdbd does not know {', '.join(unknown)} yet. First set AccountingStorageTRES={tracked} "
                f"in {live.where('AccountingStorageTRES')}, and restart slurmctld."
            )
        return cls(cluster, needs, first)

    @property
    def commands(self) -> list[str]:
        return [setting.command for setting in self.needs.settings]

    def notes(self) -> list[str]:
        if self.failure:
            cause = self.failure.output.rpartition("\n")[2] or self.failure
            return [f"The limits in slurmdbd were not looked at, so fractions may escape them: {cause}"]
        return self.first

    def require(self, *, set_limits: bool, force: bool) -> None:
        """Raise `FractionError` unless the limits are right already, or `set_limits` lets us set them."""
        if self.failure and self.enforced and not force:
            raise FractionError(
                "will not go on without knowing the site's limits; start slurmdbd, or give --force"
            ) from self.failure
        if not self.first and (set_limits or not self.commands):
            return
        lines = ["the limits in slurmdbd would not keep their worth, so nothing was changed.", *self.first]
        if self.needs.converts:
            lines.append(
                "A shard's size changes, and its limits must change with the files, once. Add --set-limits, "
                "and configure runs:"
            )
        elif self.commands:
            lines.append("Run these and try again, or add --set-limits and configure runs them:")
        raise FractionError("\n".join([*lines, *(f"  {command}" for command in self.commands)]))

    @contextlib.contextmanager
    def applied(self, show: Callable[[str], None]) -> Iterator[None]:
        """Set the limits, and put them back if setting one fails or the `with` block does."""
        done: list[Setting] = []
        try:
            for setting in self.needs.settings:
                show(setting.command)
                setting.run(self.cluster)
                done.append(setting)
            yield
        except BaseException:
            for setting in map(Setting.reverse, reversed(done)):
                show(setting.command)
                try:
                    setting.run(self.cluster)
                except CommandError:
                    show("That failed. Run it yourself, to put the limit back.")
            raise


def _read(cluster: SlurmClient, conf: SlurmConf) -> list[limits.TresLimit]:
    return limits.read(cluster, conf.get("ClusterName") or "")


def with_billing_limits(
    error: billing_weights.CoarseWeights, cluster: SlurmClient, conf: SlurmConf
) -> FractionError:
    """Add to the error the sacctmgr commands that multiply the limits on billing by the same factor."""
    found = []
    with contextlib.suppress(CommandError):
        found = [
            limit for limit in _read(cluster, conf) if limit.counts.get("billing") and not limit.is_relative
        ]
    settings = (Setting(limit, {"billing": limit.counts["billing"] * error.factor}) for limit in found)
    return FractionError("\n".join([str(error), *(f"  {setting.command}" for setting in settings)]))
