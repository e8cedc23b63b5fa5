"""What this driver's MPS can do, found by trying it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from slurm_fraction.nvidia.daemon import MpsStartError
from slurm_fraction.nvidia.mps2 import Mps2
from slurm_fraction.nvidia.mps3 import Mps3

FEWEST_CLIENTS = 48
#: Before this driver, an MPS client opens a file that its server has made in /dev/shm.
FIRST_DRIVER_WITHOUT_SHM = 575


@dataclass(frozen=True)
class MpsFeatures:
    #: One server for several users (r555 on).
    multiuser: bool = False
    #: Named servers, namespaces and eviction (r615 on).
    v3: bool = False
    #: Weighted time slices, and SM partitions that borrow and lend (r620 on).
    weights: bool = False


def max_clients(driver_version: str) -> int:
    """How many CUDA contexts an MPS server takes on one GPU."""
    return 60 if int(driver_version.partition(".")[0]) >= 580 else FEWEST_CLIENTS


def needs_shm(driver_version: str) -> bool:
    return int(driver_version.partition(".")[0]) < FIRST_DRIVER_WITHOUT_SHM


def probe_mps(scratch: Path, uuid: str) -> MpsFeatures:
    """Start daemons in `scratch` and stop them again. With no client they never touch the GPU."""
    v3, v2 = Mps3(scratch), Mps2(scratch)
    v3.stop()
    # A user who reached these daemons could hold up the probe.
    scratch.mkdir(mode=0o700)
    try:
        v3.start(uuids=[uuid])
        if v3.answers():
            return MpsFeatures(multiuser=True, v3=True, weights=v3.timeslice() is not None)
        v3.daemon.kill()
    except MpsStartError:
        pass
    finally:
        v3.stop()
    scratch.mkdir(mode=0o700)
    try:
        v2.start([uuid], multiuser=True)
        return MpsFeatures(multiuser=True)
    except MpsStartError:
        v2.start([uuid], multiuser=False)
        return MpsFeatures()
    finally:
        v2.stop()
