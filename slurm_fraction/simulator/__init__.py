"""NVIDIA's side of the sandbox, simulated at the vendor's boundary, with the vendor's faults.

The stand-ins in `c/` are thin: they pass each call to one daemon (`__main__.py`), which holds the state.
"""

from slurm_fraction.simulator.simulated import SimulatedDriver

__all__ = ["SimulatedDriver"]
