"""Handing a run's final figures to the spool, from which the publisher takes them."""

from __future__ import annotations

from dataclasses import dataclass

from slurm_fraction.node.publish.publisher import Publisher
from slurm_fraction.node.runtime.disk import Disk
from slurm_fraction.node.state.part import Part
from slurm_fraction.node.state.spool import Spool


@dataclass
class Records:
    spool: Spool
    disk: Disk
    publisher: Publisher

    def add(self, part: Part) -> None:
        """Raises unless the part is on the disk. The publisher may deliver it even then."""
        try:
            self.disk.finish(lambda: self.spool.add(part))
        finally:
            self.publisher.wake()
