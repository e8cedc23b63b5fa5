"""Installing, starting and steering a simulated driver."""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from slurm_fraction.core.errors import FractionError
from slurm_fraction.simulator import build, hardware, wire
from slurm_fraction.simulator.cgroups import HOST_ROOT
from slurm_fraction.simulator.settings import BRANCHES, NODE_VARIABLE, Settings


class SimulatedDriver:
    """Simulated H100s for several nodes, and a stand-in for their cgroups.

    To use one, `install` it, run its `commands` (or enter `running`), and give each process its
    `environment`. Jobs' users must be able to enter `root`. Where the vendor wants root, the user who
    runs the daemon counts as root.

    The test controls need the daemon. They name a GPU by node and Slurm's index, which is its place in
    `device_files`; NVML counts the other way round, and the minor numbers match neither.

    - Looking: `state`, `gpu`.
    - Jobs: `adopt`; without Slurm, `start_step` and `end_step`.
    - Faults: `inject_fault`, `wedge`, `set_unsafe_kill`, `set_lost`, `set_hung`, `set_loaded`.
    - Set-ups: `set_exclusive`, `set_mig`, `set_graphics`, `set_rigged`, `set_version`, `set_uncounted`,
      `set_server_start`, `set_constrain_devices`, `set_credits_clients`, `set_pid_namespace`.

    A context costs 448 MiB, of which an MPS limit overlooks 96. An MPS server costs 30 MiB on each of its
    GPUs, and the driver keeps 1/160.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.settings = Settings.load(self.root)

    @classmethod
    def install(
        cls,
        root: Path,
        *,
        branch: int,
        nodes: Sequence[str],
        gpus: int,
        memory_mib: int,
        backend: str = "misc",
        real_cgroups: bool = False,
    ) -> SimulatedDriver:
        """Build the stand-ins in `root`. With `real_cgroups`, limits apply to the host's own cgroup tree."""
        root = root.resolve()
        if branch not in BRANCHES:
            raise FractionError(
                f"cannot simulate driver {branch}: choose from {BRANCHES[0]} to {BRANCHES[-1]}"
            )
        if backend not in ("misc", "dmem") or (real_cgroups and backend != "misc"):
            raise FractionError(
                f"cannot simulate the back end {backend!r}: use misc, or dmem without real cgroups"
            )
        if not nodes or not 1 <= gpus <= 64 or memory_mib < 1024:
            raise FractionError("the simulated driver needs a node, 1 to 64 GPUs on each, and 1G on each GPU")
        if re.search(r"[\s:]", str(root)):
            raise FractionError(
                f"the dynamic linker cannot use {str(root)!r}: choose a path without blanks or colons"
            )
        settings = Settings(
            branch, list(nodes), gpus, memory_mib, backend, real_cgroups, secrets.randbits(62)
        )
        for name in ("", "bin", "lib", "cgroup", "mps", "dev", *(f"dev/{node}" for node in nodes)):
            (root / name).mkdir(parents=True, exist_ok=True)
            (root / name).chmod(0o1777 if name == "mps" else 0o755)
        build.stand_ins(root, settings)
        settings.save(root)
        driver = cls(root)
        for file in (file for node in nodes for file in driver.device_files(node)):
            file.unlink(missing_ok=True)
            file.symlink_to(os.devnull)
        return driver

    @property
    def bin_dir(self) -> Path:
        return self.root / "bin"

    @property
    def cgroup_root_pattern(self) -> str:
        return str(HOST_ROOT if self.settings.real_cgroups else self.root / "cgroup" / "%n")

    def device_files(self, node: str) -> list[Path]:
        return [self.root / "dev" / node / f"nvidia{minor}" for minor in self.settings.minors]

    def commands(self) -> list[list[str]]:
        """What must run first and stop last. MPS daemons and servers end with it."""
        return [[sys.executable, "-m", __package__, str(self.root)]]

    def environment(self, node: str | None) -> dict[str, str]:
        """The variables to add for a node's daemons. None is for users, who start on the first node."""
        variables = {"LD_LIBRARY_PATH": str(self.root / "lib")}
        if node is not None:
            variables[NODE_VARIABLE] = node
        if not self.settings.real_cgroups:
            variables["LD_PRELOAD"] = str(self.root / build.CGROUP_PRELOAD)
            tree = self.cgroup_root_pattern.replace("%n", node or self.settings.nodes[0])
            variables["SLURM_FRACTION_CGROUP_ROOT"] = tree
        return variables

    def plugstack_lines(self, slurm_version: tuple[int, int, int]) -> list[str]:
        """Lines for plugstack.conf. Without them jobs have no cgroup, and reach the wrong GPUs."""
        plugin = self.root / build.SPANK_PLUGIN
        return [f"required {plugin if plugin.exists() else build.spank_plugin(self.root, slurm_version)}"]

    def wait_ready(self, timeout: float = 60) -> None:
        deadline = time.monotonic() + timeout
        while True:
            try:
                self._control("ping")
                return
            except FractionError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    @contextlib.contextmanager
    def running(self) -> Iterator[SimulatedDriver]:
        """Run the daemon without a sandbox."""
        with subprocess.Popen(self.commands()[0], stdin=subprocess.DEVNULL) as daemon:
            try:
                self.wait_ready()
                yield self
            finally:
                daemon.kill()

    def state(self) -> dict[str, Any]:
        """All of it: `{"nodes": {NODE: {"gpus", "daemons", "cgroups"}}, "waiting", "cost"}`

        `gpus` is in Slurm's order (see `gpu`), `daemons` lists the MPS control daemons, `cgroups` maps each
        cgroup to its controllers, and `waiting` lists the pids that hang in a call.
        """
        state: dict[str, Any] = self._control("state")
        return state

    def gpu(self, node: str, index: int) -> dict[str, Any]:
        """One GPU's part of `state`.

        Now: `uuid`, `minor`, `nvml_index`, `total_mib`, `used_mib`, `free_mib`; `processes` (`pid`, `uid`,
        `job`, `used_mib`, `server`, `namespace`, `pinned_mib`, `sm_count`, `busy`, `error`); `servers`
        (`pid`, `name`, `daemon`, `clients`, `namespaces`, `partitions`, `timeslice_pct`, `faulted`,
        `wedged`); `limits` by cgroup, stale ones included; `leaked_mib`, the dmem reservation that nothing
        accounts for; `guaranteed_mib`, the sum of the soft limits of the processes on it.

        So far: `peak_guaranteed_mib`; `mixed_modes`, whether a server with an SM ceiling or several jobs ever
        ran beside other work; `history`, every context with `started`, `ended` and `peak_mib`; `events`, each
        with `pid` and `job`: `out_of_memory` (`cause` is `pinned_limit`, `cgroup_limit` or `device_full`),
        `evicted` and `unsafe_kill`.
        """
        gpu: dict[str, Any] = self.state()["nodes"][node]["gpus"][index]
        return gpu

    def adopt(self, pid: int, node: str, job_id: int) -> None:
        """Move a process into a job that has a step running, as pam_slurm_adopt does.

        With real cgroups this gives it only the job's node and GPUs: write to `cgroup.procs` yourself.
        """
        self._control("adopt", pid, node, job_id)

    def start_step(self, pid: int, node: str, job_id: int, step: int = 0, gpus: Sequence[int] = (0,)) -> None:
        """Make a step's cgroups as Slurm would, with this process as its task."""
        self._control("start_step", pid, node, job_id, step, list(gpus))

    def end_step(self, node: str, job_id: int, step: int = 0) -> None:
        """Kill a step's processes and remove its cgroups, and the job's with its last step."""
        self._control("end_step", node, job_id, step)

    def inject_fault(
        self, pid: int, kind: Literal["illegal_address", "trap", "assert"] = "illegal_address"
    ) -> None:
        """Fault a process's kernel. All but an assert also hit the other clients of its MPS server."""
        self._control("fault", pid, kind)

    def wedge(self, server_pid: int) -> None:
        """Make an MPS server hang new clients and terminations, while it reports good health."""
        self._control("wedge", server_pid)

    def set_unsafe_kill(self, outcome: Literal["harmless", "fault", "wedge"]) -> None:
        """Choose what follows when a busy MPS client dies without having been terminated through MPS."""
        self._control("set_world", "unsafe_kill", outcome)

    def set_lost(self, node: str, index: int, lost: bool = True) -> None:
        self._control("set_gpu", node, index, "lost", lost)

    def set_hung(self, node: str, index: int, hung: bool = True) -> None:
        """Block every NVML and CUDA call on this GPU until it is set right again."""
        self._control("set_gpu", node, index, "hung", hung)

    def set_loaded(self, node: str, loaded: bool) -> None:
        self._control("set_loaded", node, loaded)

    def set_exclusive(self, node: str, index: int, exclusive: bool = True) -> None:
        mode = hardware.EXCLUSIVE_PROCESS if exclusive else hardware.DEFAULT
        self._control("set_gpu", node, index, "compute_mode", mode)

    def set_capability(self, node: str, index: int, major: int, minor: int) -> None:
        self._control("set_gpu", node, index, "capability", [major, minor])

    def set_persistent(self, node: str, index: int, persistent: bool = True) -> None:
        """Change what NVML reports. Limits are kept either way."""
        self._control("set_gpu", node, index, "persistent", persistent)

    def set_mig(self, node: str, index: int, enabled: bool = True) -> None:
        self._control("set_gpu", node, index, "mig", enabled)

    def set_graphics(self, node: str, index: int, pid: int, mib: int) -> None:
        """Let a process hold graphics memory, which neither compute list shows. 0 frees it."""
        self._control("set_graphics", node, index, pid, mib)

    def set_rigged(self, rigged: bool = True) -> None:
        """Accept and report every limit, and enforce none."""
        self._control("set_world", "rigged", rigged)

    def set_constrain_devices(self, constrain: bool) -> None:
        """Choose whether a task can open only the GPUs that Slurm gave it."""
        self._control("set_world", "constrain_devices", constrain)

    def set_credits_clients(self, clients: bool) -> None:
        """Choose whether accounting mode credits an MPS client's memory to it, or to its server."""
        self._control("set_world", "credits_clients", clients)

    def set_pid_namespace(self, inside: bool) -> None:
        """Treat NVML's callers as if they were in a pid namespace. From r570 they see no ended account."""
        self._control("set_world", "in_pid_namespace", inside)

    def set_logs_errors(self, logs: bool) -> None:
        """Choose whether libcuda writes CUDA_LOG_FILE, on the drivers that have it."""
        self._control("set_world", "logs_errors", logs)

    def set_version(self, version: str) -> None:
        """Be another release of the same branch. Those of r535 before 535.104 garble NVML's process lists."""
        self._control("set_world", "version", version)

    def set_uncounted(self, mib: int) -> None:
        """Choose how much of each context an MPS limit overlooks."""
        self._control("set_world", "uncounted_mib", mib)

    def set_server_start(self, seconds: float) -> None:
        """Keep each new MPS server INITIALIZING for this long."""
        self._control("set_world", "server_start_seconds", seconds)

    def _control(self, name: str, *arguments: object) -> Any:
        try:
            with socket.socket(socket.AF_UNIX) as line, wire.socket_path(self.root) as path:
                line.connect(path)
                line.settimeout(60)
                wire.send(line, 0, wire.RS + wire.fields("control", name, json.dumps(arguments)))
                code, text = wire.receive(line)
        except OSError as error:
            raise FractionError(f"the simulated driver in {self.root} is not running") from error
        if code:
            raise FractionError(f"the simulated driver refuses {name}: {text}")
        return json.loads(text)
