"""Running the steps one after another, each in a process of its own and with a time limit."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Collection
from pathlib import Path

import click

from gpu_kit.results import Results
from gpu_kit.steps import STEPS
from slurm_fraction.core.processes import Process
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.simulator import SimulatedDriver

_PACKAGES = Path(__file__).parents[1]
#: For a step to tidy up once it is told to stop.
_GRACE = 10.0
_PR_SET_CHILD_SUBREAPER = 36
_SIOCGIFFLAGS, _SIOCSIFFLAGS, _IFF_UP = 0x8913, 0x8914, 1


@click.command()
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), required=True, metavar="DIR")
@click.option("--simulate", is_flag=True, help="Rehearse on a simulated H100 with driver 580.")
@click.option("--only", type=click.Choice(list(STEPS)), multiple=True, help="Run just this step.")
@click.option("--seconds", type=click.IntRange(30), default=470, show_default=True, help="The time in all.")
@click.option("--slurm", type=click.Path(path_type=Path), hidden=True)
def main(out: Path, simulate: bool, only: tuple[str, ...], seconds: int, slurm: Path | None) -> None:
    """Try slurm-fraction on this host's GPU, and write DIR/results.json. Exits 1 if anything fails."""
    if os.geteuid():
        raise click.UsageError("the kit runs jobs as two other users, so it needs root")
    deadline = time.monotonic() + seconds - 2 * _GRACE
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.umask(0o022)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    out.mkdir(parents=True, exist_ok=True)
    results = Results(out / "results.json", simulate)
    with contextlib.ExitStack() as stack:
        # Not TMPDIR, which may be closed to the jobs' users. So may the kit's own directory.
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpu-kit-", dir="/tmp")))
        work.chmod(0o755)
        (work / "log").mkdir()
        stack.callback(_save_logs, work, out)
        _prepare_host(work, slurm)
        if simulate:
            _simulate(stack, work)
        spared = _children()
        for name, (_, limit) in STEPS.items():
            if only and name not in (*only, "host"):
                continue
            if (left := deadline - time.monotonic()) < 5:
                results.add(name, {"name": name, "status": "fail", "detail": "no time was left for it"})
                continue
            try:
                _run_step(name, work, min(limit, left), results)
            finally:
                _end_orphans(spared)
            _save_logs(work, out)
    results.write(complete=True)
    verdict = "passed" if results.passed else "FAILED"
    click.echo(
        f"\nThe kit {verdict} on {'a SIMULATED' if simulate else 'a real'} GPU: {out / 'results.json'}"
    )
    sys.exit(0 if results.passed else 1)


def _prepare_host(work: Path, slurm: Path | None) -> None:
    shutil.copy(Path(__file__).with_name("workload.py"), work)
    (work / "workload.py").chmod(0o644)
    if slurm and slurm.exists():
        shutil.copytree(slurm, work / "slurm", symlinks=True)
        subprocess.run(["chmod", "-R", "a+rX", work / "slurm"], check=True)
        os.environ["PATH"] = f"{work}/slurm/bin:{work}/slurm/sbin:{os.environ['PATH']}"
    # Slurm's daemons talk over the loopback interface, which is down on some hosts without a network.
    with contextlib.suppress(OSError), socket.socket() as link:
        flags = struct.unpack_from("16xH", fcntl.ioctl(link, _SIOCGIFFLAGS, struct.pack("40s", b"lo")))[0]
        if not flags & _IFF_UP:
            fcntl.ioctl(link, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", flags | _IFF_UP))


def _simulate(stack: contextlib.ExitStack, work: Path) -> None:
    """Put the simulator where the steps look for the host's driver. They do nothing else differently."""
    driver = SimulatedDriver.install(work / "driver", branch=580, nodes=["n1"], gpus=1, memory_mib=81559)
    stack.enter_context(driver.running())
    os.environ["PATH"] = f"{driver.bin_dir}:{os.environ['PATH']}"
    os.environ["LD_LIBRARY_PATH"] = driver.environment(None)["LD_LIBRARY_PATH"]
    os.environ["GPU_KIT_DEVICE_DIR"] = str(driver.device_files("n1")[0].parent)


def _run_step(name: str, work: Path, seconds: float, results: Results) -> None:
    argv = [sys.executable, "-m", "gpu_kit.steps", name, str(work)]
    with (work / "log" / f"{name}.log").open("w") as log:
        step = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, cwd=_PACKAGES, text=True
        )

    def collect() -> None:
        for line in step.stdout or ():
            # A library of the driver's may print too.
            with contextlib.suppress(ValueError, TypeError):
                results.add(name, json.loads(line))

    collector = threading.Thread(target=collect, daemon=True)
    collector.start()
    try:
        problem = step.wait(seconds) and f"its process exited {step.returncode}"
    except subprocess.TimeoutExpired:
        problem = f"it was stopped after {seconds:.0f} s"
    finally:
        step.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            step.wait(_GRACE)
    collector.join(1)
    if problem:
        results.add(name, {"name": name, "status": "fail", "detail": problem})


def _children() -> set[Process]:
    return {process for process in Process.all() if process.parent == os.getpid()}


def _end_orphans(spared: Collection[Process]) -> None:
    """Whatever a step leaves becomes our child, and would keep the GPU from the next step."""

    def none_left() -> bool:
        left = _children().difference(spared)
        for process in left:
            process.kill()
        return not left

    wait_until(none_left, _GRACE / 2)


def _save_logs(work: Path, out: Path) -> None:
    with tarfile.open(out / "logs.tar.gz", "w:gz") as archive:
        for pattern in ("log/*", "sandbox-*/log/*", "sandbox-*/work/*.out"):
            for path in sorted(work.glob(pattern)):
                archive.add(path, str(path.relative_to(work)))


if __name__ == "__main__":
    main(prog_name="gpu-kit/run")
