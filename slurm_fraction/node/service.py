"""The agent as a service: its directories, its threads, and its start and end."""

from __future__ import annotations

import ctypes
import fcntl
import logging
import os
import signal
import stat
import threading
from pathlib import Path

from slurm_fraction import __version__
from slurm_fraction.core import config_file
from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError
from slurm_fraction.node import metrics_child, reload
from slurm_fraction.node.assembly import Agent, Host
from slurm_fraction.node.hooks.requests import Requests
from slurm_fraction.node.hooks.server import is_privileged
from slurm_fraction.node.publish import presence
from slurm_fraction.node.runtime.liveness import tell_systemd
from slurm_fraction.node.runtime.settings import Settings
from slurm_fraction.node.state import job_links
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.local.slurmd import local_node_name

log = logging.getLogger(__name__)

#: From glibc's malloc.h.
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8


def claim_directory(directory: Path, mode: int) -> None:
    """Create a directory, and make sure that no other user could put anything in its place."""
    directory.mkdir(mode=mode, parents=True, exist_ok=True)
    for path in {*directory.parents, directory, *directory.resolve().parents, directory.resolve()}:
        found = path.lstat()
        open_to_others = stat.S_ISDIR(found.st_mode) and found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        guarded = found.st_mode & stat.S_ISVTX and path != directory.resolve()
        # An agent without root has no more power than its own user, whose group is then trusted too.
        trusted_group = os.getuid() != 0 and not found.st_mode & stat.S_IWOTH
        if not is_privileged(found.st_uid) or (open_to_others and not guarded and not trusted_group):
            raise FractionError(f"another user can write to {path}, so {directory} is not safe to use")


def _be_the_only_agent(run_dir: Path) -> None:
    # Users must not be able to open this file, or one of them could take the lock first.
    handle = os.open(run_dir / "agent.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise FractionError(f"another agent is using {run_dir}") from None


def _keep_heap_small() -> None:
    """glibc's variables would do the same, but the MPS servers would inherit them."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        # glibc allows eight arenas for each core, and every job's threads would leave freed memory in one.
        mallopt(_M_ARENA_MAX, 2)
        # This is the default. Unless it is set, glibc raises it, and large blocks leave holes in the heap.
        mallopt(_M_MMAP_THRESHOLD, 128 << 10)


def _learned_name(config: Config) -> Path:
    """Before slurmd has started, and for `slurmd -N`, only an earlier prolog can have told us the name."""
    return config.paths.on_node("").state_dir / "node"


def _node_name(config: Config, client: SlurmClient) -> str:
    learned = _learned_name(config)
    return learned.read_text() if learned.exists() else local_node_name(client)


def tell_of_stop(config_path: Path, name: str | None) -> None:
    config = config_file.load_or_default(config_path)
    client = SlurmClient(config.paths.slurm_bin_dir)
    name = name or _node_name(config, client)
    presence.announce_stop(client, name, config.paths.on_node(name).run_dir)


def serve(reloads: reload.Reloads, name: str | None) -> bool:
    """Run until a signal, and return whether to start afresh. Jobs keep their limits and MPS daemons."""
    os.umask(0o022)
    _keep_heap_small()
    config = reloads.first
    client = SlurmClient(config.paths.slurm_bin_dir)
    learned_name = None if name else _learned_name(config)
    name = name or _node_name(config, client)
    paths = config.paths.on_node(name)
    claim_directory(paths.run_dir, 0o755)
    for directory in (paths.run_dir / "jobs", paths.run_dir / "whole"):
        claim_directory(directory, job_links.UNLISTED)
    job_links.prepare(paths.run_dir)
    claim_directory(paths.state_dir, 0o700)
    _be_the_only_agent(paths.run_dir)

    settings = Settings(config, name)
    host = Host.local(settings)
    agent = Agent(settings, host)
    agent.ended_runs.start()
    agent.cuda_logs.follow_writes()
    if config.metrics_listen:
        arguments = (config.metrics_listen, agent.views.labelled_view)
        threading.Thread(target=metrics_child.keep_running, args=arguments, daemon=True).start()

    stop, afresh = threading.Event(), threading.Event()
    ending_signals: list[int] = []

    def end(number: int, frame: object) -> None:
        ending_signals.append(number)
        threading.Thread(target=stop.set).start()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, end)
    threading.Thread(target=agent.publisher.run, args=(stop,), name="publisher", daemon=True).start()

    renaming = threading.Lock()

    def misnamed(name: str) -> None:
        # Prologs keep asking while the agent exits, and a later write could be cut off halfway.
        with renaming:
            if learned_name and learned_name.parent == paths.state_dir and not stop.is_set():
                log.warning("restarting as %s", name)
                learned_name.write_text(name)
                stop.set()

    announcer = presence.Presence(settings, client, host.background.clock)
    requests = Requests(settings, agent.arrivals, agent.fractions, agent.survey, agent.views, misnamed)

    def follow_reloads() -> None:
        reloads.follow(settings, agent.ledger, requests, announcer)
        afresh.set()
        stop.set()

    requests.listen()
    announcer.start()
    threading.Thread(target=follow_reloads, name="reloads", daemon=True).start()
    log.info("agent %s is serving %s, with %d jobs taken over", __version__, name, len(agent.ledger.jobs()))
    tell_systemd("READY=1")
    agent.run(stop)
    announcer.end()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A fresh start would otherwise swallow the signal.
    if afresh.is_set() and not ending_signals:
        return True
    presence.announce_stop(client, name, paths.run_dir)
    return False
