"""The agent as a service: its directories, its threads, and its start and end."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import logging
import os
import signal
import stat
import threading
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from slurm_fraction import __version__
from slurm_fraction.core import config_file
from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError
from slurm_fraction.node import metrics_child, reload
from slurm_fraction.node.agent import Agent
from slurm_fraction.node.context import Node
from slurm_fraction.node.hooks.fifos import FifoServer
from slurm_fraction.node.hooks.server import Caller, Server, is_privileged
from slurm_fraction.node.housekeeping import Housekeeping
from slurm_fraction.node.observer import Observer
from slurm_fraction.node.publish import presence
from slurm_fraction.node.publish.ended_runs import History
from slurm_fraction.node.publish.publisher import Publisher
from slurm_fraction.node.runtime.disk import Disk
from slurm_fraction.node.runtime.liveness import tell_systemd
from slurm_fraction.node.state import job_links
from slurm_fraction.node.state.part import Part
from slurm_fraction.node.state.spool import Spool
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.jobs.controller import Controller
from slurm_fraction.slurm.local.slurmd import local_node_name

log = logging.getLogger(__name__)

#: From glibc's malloc.h.
_M_ARENA_MAX = -8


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
    # In a file that users cannot open, or one of them could take the lock first.
    handle = os.open(run_dir / "agent.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise FractionError(f"another agent is using {run_dir}") from None


def _limit_malloc_arenas() -> None:
    """glibc allows eight for each core, and every job's threads would leave freed memory in another.

    Not through MALLOC_ARENA_MAX, which the MPS servers would inherit.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 2)


def _number(message: dict[str, Any], key: str) -> int:
    value = message.get(key)
    if type(value) is not int or not 0 <= value < 1 << 32:
        raise FractionError(f"{key} must be a whole number")
    return value


def _listen(
    node: Node, agent: Agent, observer: Observer, reloads: reload.Reloads, misnamed: Callable[[str], None]
) -> None:
    def admit(message: dict[str, Any], caller: Caller | None = None) -> dict[str, Any]:
        if message.get("node") != node.name:
            # Under another name we would find no shards here, and let every fraction pass.
            misnamed(str(message.get("node")))
            raise FractionError(f"slurmd calls this node {message.get('node')}, not {node.name}")
        with reloads.answering():
            agent.admit(_number(message, "job"), _number(message, "uid"), str(message.get("gpus", "")))
        return {}

    def release(message: dict[str, Any], caller: Caller | None = None) -> dict[str, Any]:
        with reloads.answering():
            agent.release(_number(message, "job"))
        return {}

    def check_in(message: dict[str, Any], caller: Caller) -> dict[str, Any]:
        return {"job": agent.check_in(caller.pid, caller.uid, str(message.get("restarts", "")))}

    def failing(message: dict[str, Any], caller: Caller) -> dict[str, Any]:
        return {"requeued": agent.failing(caller.pid, caller.uid, _number(message, "status"))}

    def survey(message: dict[str, Any], caller: Caller | None = None) -> dict[str, Any]:
        node.background.start("survey the GPUs", observer.survey)
        return {}

    def ping(message: dict[str, Any], caller: Caller) -> dict[str, Any]:
        return {
            "version": __version__,
            "settings": reload.digest(node.config),
            "failed_trials": dict(agent.trials.failures),
            "disk_fault": node.ledger.fault(),
        }

    def view(message: dict[str, Any], caller: Caller) -> dict[str, Any]:
        return {"view": asdict(observer.view(None if is_privileged(caller.uid) else caller.uid))}

    FifoServer(node.paths.run_dir / "hooks", {"admit": admit, "release": release}).start()
    private = {"admit": admit, "release": release, "survey": survey}
    Server(node.paths.run_dir / "hooks.sock", private, public=False).start()
    public = {"ping": ping, "view": view, "check_in": check_in, "failing": failing}
    Server(node.paths.socket, public, public=True).start()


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
    _limit_malloc_arenas()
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

    spool, spool_disk = Spool(paths.state_dir), Disk(paths.state_dir / "spool")
    history = History(Controller(client))
    history.start()
    publisher = Publisher(spool, client, config.record_field, history.add)

    def report(part: Part) -> None:
        try:
            spool_disk.finish(lambda: spool.add(part))
        finally:
            publisher.wake()

    node = Node(config, name)
    agent = Agent(node, report)
    observer = Observer(node, agent, spool.depth)
    if config.metrics_listen:
        arguments = (config.metrics_listen, observer.labelled_view)
        threading.Thread(target=metrics_child.keep_running, args=arguments, daemon=True).start()

    stop, afresh = threading.Event(), threading.Event()
    ending_signals: list[int] = []

    def end(number: int, frame: object) -> None:
        ending_signals.append(number)
        threading.Thread(target=stop.set).start()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, end)
    threading.Thread(target=publisher.run, args=(stop,), name="publisher", daemon=True).start()

    renaming = threading.Lock()

    def misnamed(name: str) -> None:
        # Prologs keep asking while the agent exits, and a later write could be cut off halfway.
        with renaming:
            if learned_name and learned_name.parent == paths.state_dir and not stop.is_set():
                log.warning("restarting as %s", name)
                learned_name.write_text(name)
                stop.set()

    announcer = presence.Presence(node)

    def follow_reloads() -> None:
        reloads.follow(node, announcer.renew)
        afresh.set()
        stop.set()

    _listen(node, agent, observer, reloads, misnamed)
    announcer.start()
    threading.Thread(target=follow_reloads, name="reloads", daemon=True).start()
    log.info("agent %s is serving %s, with %d jobs taken over", __version__, name, len(node.ledger.jobs()))
    tell_systemd("READY=1")
    Housekeeping(node, agent, observer).run(stop)
    agent.watchdog.settle()
    for job in node.ledger.running():
        node.ledger.save_soon(job)
    for job in node.observed.all():
        node.observed.save_soon(job)
    with contextlib.suppress(FractionError):
        node.ledger.flush()
        node.observed.flush()
    announcer.end()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Or a fresh start would swallow it.
    if afresh.is_set() and not ending_signals:
        return True
    presence.announce_stop(client, name, paths.run_dir)
    return False
