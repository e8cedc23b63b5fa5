"""NVIDIA's side of the sandbox, simulated at the vendor's boundary, with the vendor's faults.

The stand-ins in `c/` are thin: they pass each call to one daemon (`__main__.py`), which holds the state.

The simulator takes the less convenient reading where NVIDIA's sources are silent. Only the replies of MPS
v2's control program have been compared with real ones, from driver 550. These are our assumptions:

- The sizes of a context and of an MPS server, and the error texts of MPS v3.
- libcuda logs a refused allocation to CUDA_LOG_FILE. `set_logs_errors(False)` turns that off.
- NVML's accounts credit an MPS client's memory to its server. `set_credits_clients(True)` turns that off.
- A v3 daemon logs each client in the words of the v2 daemon.
- A switch between time slices costs nothing, and kernels do not compete for SMs, bandwidth or cache.

Programs on the CUDA runtime, such as PyTorch, do not start on it, since they need undocumented driver calls.
"""

from slurm_fraction.simulator.simulated import SimulatedDriver

__all__ = ["SimulatedDriver"]
