"""Bringing a sandbox up, and taking it down."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from slurm_fraction.core import commands
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.sandbox import host, interpreter, real_gpus, services, site_files, supervisor
from slurm_fraction.sandbox.layout import SOCKETS_PREFIX, Options, Sandbox
from slurm_fraction.sandbox.members import kill_members, members
from slurm_fraction.simulator import SimulatedDriver, compiler

PRELOAD_SOURCE = Path(__file__).with_name("preload.c")


def up(
    directory: Path,
    options: Options,
    *,
    edit: Callable[[Sandbox], None] | None = None,
    owner: int | None = None,
) -> Sandbox:
    """Start a sandbox, and return once it takes jobs.

    `edit` may change the stock site's files before `configure` reads them. If the process `owner`
    ends, the sandbox takes itself down.
    """
    umask = os.umask(0o022)
    try:
        sandbox = _claim(directory, options)
        try:
            _start(sandbox, edit, owner)
        except BaseException:
            down(sandbox)
            raise
    finally:
        os.umask(umask)
    return sandbox


def down(sandbox: Sandbox) -> None:
    """End every process of the sandbox. Its directory stays, for the logs."""
    if sandbox.owner != os.geteuid():
        # Root too: that user's files would tell it what to kill and to delete.
        raise FractionError(
            f"the sandbox in {sandbox.root} belongs to uid {sandbox.owner}; stop it as that user"
        )
    with contextlib.suppress(supervisor.NotRunning):
        supervisor.dismiss(sandbox)
        # That is its last act. Until then it is needed, to reap the rest.
        wait_until(lambda: not sandbox.sockets.exists(), 30)
    kill_members(sandbox.preload)
    for pid_file in sandbox.root.glob("run/*.pid"):
        pid_file.unlink(missing_ok=True)
    shutil.rmtree(sandbox.sockets, ignore_errors=True)


def configure(sandbox: Sandbox) -> None:
    """Adopt fractions as an admin would."""
    argv = [str(sandbox.root / "bin" / "slurm-fraction"), "configure", "--config", str(sandbox.fraction_yaml)]
    argv += ["--slurm-conf", str(sandbox.slurm_conf), "--output", str(sandbox.root / "generated"), "--apply"]
    argv.append("--force")  # No job is queued yet, and slurmdbd may still be starting.
    done = commands.run(argv, timeout=services.READY_SECONDS, env=services.environment(sandbox))
    sandbox.log("configure").write_text(done.stdout + done.stderr)


def _claim(directory: Path, options: Options) -> Sandbox:
    root = directory.resolve()
    odd = re.search(r"[^\w/.+@~-]", str(root), re.ASCII)
    if odd:
        raise FractionError(
            f"{str(root)!r} has {odd[0]!r} in it; a sandbox's path takes ASCII letters, digits and _.+@~-"
        )
    if root.joinpath("sandbox.json").exists():
        if members(Sandbox.open(root).preload):
            raise FractionError(f"a sandbox is already running in {directory}; stop it with `sandbox down`")
        raise FractionError(f"{directory} holds a stopped sandbox; delete it, or name another directory")
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise FractionError(f"{directory} is not an empty directory; name a new or an empty one")
    host.require_programs()
    root.mkdir(parents=True, exist_ok=True)
    # Of two `up` that race for one directory, the second fails here.
    for name in ("etc", "bin", "lib", "log", "run", "state", "state/slurmctld", "work"):
        root.joinpath(name).mkdir()
    # Not TMPDIR, which may be long or closed to other users.
    sandbox = Sandbox(root, Path(tempfile.mkdtemp(prefix=SOCKETS_PREFIX, dir="/tmp")), options)
    sandbox.save()
    sandbox.private.mkdir(0o700)
    for name in ("run", "spool", "state"):
        sandbox.sockets.joinpath(name).mkdir()
    if os.geteuid() == 0:
        for path, mode in ((root, 0o755), (sandbox.sockets, 0o755), (sandbox.work, 0o1777)):
            path.chmod(mode)
    return sandbox


def _reserve_port() -> socket.socket:
    """Bind a free port without listening. The kernel then offers it to nobody, yet a daemon can take it."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder


def _start(sandbox: Sandbox, edit: Callable[[Sandbox], None] | None, owner: int | None) -> None:
    options = sandbox.options
    compiler.build(PRELOAD_SOURCE, sandbox.preload, compiler.LIBRARY)
    with ThreadPoolExecutor() as pool:
        database = pool.submit(services.create_database, sandbox)
        sandbox.python = interpreter.provide(sandbox.root / "lib" / "python")
        with contextlib.ExitStack() as stack:
            names = ["slurmdbd", "slurmctld", *options.node_names]
            holders = {name: stack.enter_context(_reserve_port()) for name in names}
            sandbox.ports = {name: holder.getsockname()[1] for name, holder in holders.items()}
            sandbox.save()
            supervisor.launch(sandbox, [holder.fileno() for holder in holders.values()], owner)
        site_files.write_accounting(sandbox)

        def start_accounting() -> None:
            database.result()
            services.start(sandbox, "munged", "mariadb")
            services.start(sandbox, "slurmdbd")

        accounting = pool.submit(start_accounting)
        gpus = _use_real_gpus(sandbox) if options.real_gpus else _simulate_gpus(sandbox)
        sandbox.save()
        site_files.write_cluster(sandbox, gpus)
        if not options.real_gpus:
            services.start(sandbox, "driver")
        if edit:
            edit(sandbox)
        if options.site == "fraction":
            configure(sandbox)
        accounting.result()
    ours = []
    if options.site == "fraction":
        ours = [f"agent-{node}" for node in options.node_names]
        ours += ["planner"] if options.placement == "planner" else []
    services.start(sandbox, "slurmctld")
    services.start(sandbox, *ours, *(f"slurmd-{node}" for node in options.node_names))
    services.wait_for_nodes(sandbox)


def _use_real_gpus(sandbox: Sandbox) -> site_files.Gpus:
    options = sandbox.options
    [node] = options.node_names
    files = real_gpus.RealGpus(options.device_dir).device_files()[: options.gpus]
    sandbox.driver_environment = dict.fromkeys(("", node), real_gpus.environment())
    # Jobs here have no cgroups, and those of the host's own Slurm are not the agent's to touch.
    no_cgroups = sandbox.root / "state" / "no-cgroups"
    return site_files.Gpus({node: files}, [], str(no_cgroups))


def _simulate_gpus(sandbox: Sandbox) -> site_files.Gpus:
    options = sandbox.options
    driver = SimulatedDriver.install(
        sandbox.driver_dir,
        branch=options.driver,
        nodes=options.node_names,
        gpus=options.gpus,
        memory_mib=options.gpu_memory_mib,
        backend=options.backend,
        real_cgroups=options.real_cgroups,
    )
    sandbox.driver_environment = {
        node: {**driver.environment(node or None), "PATH": str(driver.bin_dir)}
        for node in ("", *options.node_names)
    }
    files = {node: driver.device_files(node) for node in options.node_names}
    return site_files.Gpus(files, driver.plugstack_lines(host.slurm_version()), driver.cgroup_root_pattern)
