"""What a simulated driver was installed as, and what each branch of the vendor's can do."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from slurm_fraction.core.errors import FractionError

BRANCHES = range(535, 621)
NODE_VARIABLE = "SIMULATED_GPU_NODE"

_RELEASES = {535: "261.03", 550: "163.01", 580: "95.05", 615: "71.09", 620: "70.06"}
_CUDA_SINCE = {620: 13050, 615: 13040, 590: 13010, 580: 13000, 555: 12050, 550: 12040, 535: 12020}


@dataclass(frozen=True)
class Settings:
    branch: int
    nodes: list[str]
    gpus: int
    memory_mib: int
    backend: str
    real_cgroups: bool
    #: Tells this installation's GPUs and processes from those of any other on the host.
    seed: int

    def save(self, root: Path) -> None:
        (root / "driver.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, root: Path) -> Settings:
        try:
            return cls(**json.loads((root / "driver.json").read_text()))
        except FileNotFoundError:
            raise FractionError(f"no simulated driver is installed in {root}") from None

    @property
    def version(self) -> str:
        return f"{self.branch}.{_RELEASES.get(self.branch, '42.01')}"

    @property
    def cuda_version(self) -> int:
        return next(cuda for since, cuda in _CUDA_SINCE.items() if self.branch >= since)

    @property
    def has_multiuser(self) -> bool:
        return self.branch >= 555

    @property
    def has_error_log(self) -> bool:
        return self.branch >= 575

    @property
    def has_v3(self) -> bool:
        """MPS v3, and memory limits on cgroups."""
        return self.branch >= 615

    @property
    def has_weights(self) -> bool:
        """Weighted time slices, and SM partitions that borrow and lend."""
        return self.branch >= 620

    @property
    def minors(self) -> range:
        """The device files' numbers in Slurm's order. They start at 1, so that none is Slurm's index."""
        return range(1, self.gpus + 1)
