"""The kit's command line, and what it sets up before the first step."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import itertools
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from gpu_kit import frameworks, parts
from gpu_kit.logs import Logs
from gpu_kit.results import Results
from gpu_kit.runner import Runner
from slurm_fraction.simulator import SimulatedDriver

#: For the last archive of logs, and for removing the work directory.
_CLOSING_SECONDS = 5
_PR_SET_CHILD_SUBREAPER = 36
_SIOCGIFFLAGS, _SIOCSIFFLAGS, _IFF_UP = 0x8913, 0x8914, 1


@click.command()
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), required=True, metavar="DIR")
@click.option("--simulate", is_flag=True, help="Rehearse on a simulated H100 with driver 580.")
@click.option("--only", type=click.Choice(parts.NAMES), multiple=True, help="Run just this part or step.")
@click.option("--seconds", type=click.IntRange(30), default=535, show_default=True, help="The time in all.")
@click.option("--slurm", type=click.Path(path_type=Path), hidden=True)
def main(out: Path, simulate: bool, only: tuple[str, ...], seconds: int, slurm: Path | None) -> None:
    """Try slurm-fraction on this host's GPU, and write DIR/results.json. Exits 1 if anything fails.

    The parts are main, speed, neighbours and driver, and each takes under nine minutes.
    """
    if os.geteuid():
        raise click.UsageError("the kit runs jobs as two other users, so it needs root")
    deadline = time.monotonic() + seconds - _CLOSING_SECONDS
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    os.umask(0o022)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    out.mkdir(parents=True, exist_ok=True)
    _set_aside_earlier_run(out)
    planned = parts.plan(only)
    results = Results(out / "results.json", simulate, ["host", *(each.step for each in planned), "after"])
    with contextlib.ExitStack() as stack:
        # Not TMPDIR, which may be closed to the jobs' users. So may the kit's own directory.
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpu-kit-", dir="/tmp")))
        work.chmod(0o755)
        (work / "log").mkdir()
        logs = stack.enter_context(Logs(work, out / "logs.tar.gz").kept())
        _prepare_host(work, slurm)
        if simulate:
            _simulate(stack, work)
        Runner(work, results, logs).run_all(planned, deadline)
    results.write(complete=True)
    verdict = "passed" if results.passed else "FAILED"
    click.echo(
        f"\nThe kit {verdict} on {'a SIMULATED' if simulate else 'a real'} GPU: {out / 'results.json'}"
    )
    if results.steps_left:
        options = " ".join(f"--only {step}" for step in results.steps_left)
        click.echo(f"There was no time for the remaining steps. Run the kit again with: {options}")
    sys.exit(0 if results.passed else 1)


def _set_aside_earlier_run(out: Path) -> None:
    """The parts may be run one after another with the same `--out`."""
    number = next(n for n in itertools.count(1) if not any(out.glob(f"*.{n}.*")))
    for name, ending in (("results", "json"), ("logs", "tar.gz")):
        with contextlib.suppress(FileNotFoundError):
            (out / f"{name}.{ending}").rename(out / f"{name}.{number}.{ending}")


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
    """Put the simulator where the steps look for the host's driver. They are not told."""
    driver = SimulatedDriver.install(work / "driver", branch=580, nodes=["n1"], gpus=1, memory_mib=81559)
    stack.enter_context(driver.running())
    os.environ["PATH"] = f"{driver.bin_dir}:{os.environ['PATH']}"
    os.environ["LD_LIBRARY_PATH"] = driver.environment(None)["LD_LIBRARY_PATH"]
    os.environ["GPU_KIT_DEVICE_DIR"] = str(driver.device_files("n1")[0].parent)
    for name in frameworks.NAMES:
        frameworks.remember(work, frameworks.Framework(name, obstacle=f"{name} cannot use a simulated GPU"))


if __name__ == "__main__":
    main(prog_name="gpu-kit/run")
