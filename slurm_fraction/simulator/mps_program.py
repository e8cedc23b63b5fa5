"""`nvidia-cuda-mps-control`: its flags, and the way from a command to the daemon's protocol."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from slurm_fraction.simulator import hardware, mps, mps_config, mps_v2, mps_v3
from slurm_fraction.simulator.monitor import Peer
from slurm_fraction.simulator.mps import ControlSocket, Daemon
from slurm_fraction.simulator.mps_settings import failure
from slurm_fraction.simulator.settings import Settings
from slurm_fraction.simulator.wire import Refusal, fields, send
from slurm_fraction.simulator.world import World, operation

_BE_DAEMON, _BE_CLIENT = 1000, 1001
_PROTOCOLS = {2: mps_v2.run, 3: mps_v3.run}
_LONG = {"--daemon": "-d", "--foreground": "-f", "--multiuser": "-m", "--apply": "-a", "--protocol": "-p"}
_LONG |= {"--quit": "-q", "--version": "-v", "--help": "-h"}


@dataclass
class _Arguments:
    flags: dict[str, str] = field(default_factory=dict)
    command: list[str] = field(default_factory=list)
    protocol: int = 2


def _parse(settings: Settings, peer: Peer, argv: Sequence[str]) -> _Arguments:
    known = {"-d", "-f", "-h"}
    known |= {"-multiuser-server"} if settings.has_multiuser else set()
    known |= {"-M"} if settings.branch >= 580 else set()
    known |= {"-S", "-v"} if settings.branch >= 590 else set()
    known |= set(_LONG.values()) if settings.has_v3 else set()
    parsed, words = _Arguments(), iter(argv)
    for word in words:
        flag = _LONG.get(word, word) if settings.has_v3 else word
        if flag in known:
            parsed.flags[flag] = next(words, "") if flag in ("-p", "-a") else ""
        elif settings.has_v3 and not word.startswith("-"):
            parsed.command = [word, *words]
        elif not 580 <= settings.branch < 615:
            # Nobody has seen what r580's parser does with an unknown word. Here it skips it, the worse case.
            # To the other branches such a word is no error either: the program just acts as a client.
            return _Arguments()
    if settings.has_v3 and peer.env.get("CUDA_MPS_PROTOCOL_VERSION", parsed.flags.get("-p")) == "3":
        parsed.protocol = 3
    return parsed


@operation("mps.main")
def _main(world: World, peer: Peer, *argv: str) -> str:
    parsed = _parse(world.settings, peer, argv)
    flags = parsed.flags
    if "-h" in flags:
        return "nvidia-cuda-mps-control - NVIDIA CUDA Multi Process Service management program\n"
    if "-v" in flags:
        return f"Binary version: {world.settings.cuda_version}\n"
    if "-d" in flags or "-f" in flags:
        # In the foreground, v3 is reported to end with its input. v2 was seen not to.
        reads_input = parsed.protocol == 3 and "-d" not in flags
        raise Refusal(_BE_DAEMON, fields(int("-d" in flags), int(reads_input), flags.get("-a", "")))
    raise Refusal(_BE_CLIENT, fields(int(not parsed.command and "-q" not in flags)))


@operation("mps.daemon")
def _start_daemon(world: World, peer: Peer, directory: str, config: str, *argv: str) -> None:
    parsed = _parse(world.settings, peer, argv)
    multiuser = not parsed.flags.keys().isdisjoint(("-m", "-M", "-multiuser-server"))
    if multiuser and not peer.privileged:
        raise failure("multiuser mode needs root")
    if "-a" in parsed.flags and parsed.protocol != 3:
        raise failure("--apply needs protocol 3")
    gpus = hardware.select(peer.env.get("CUDA_VISIBLE_DEVICES"), world.usable(peer))
    node = world.node_of(peer.pid, peer.env)
    daemon = Daemon(world, peer, node, gpus, directory, parsed.protocol, multiuser)
    servers = mps_config.apply(daemon, config) if "-a" in parsed.flags else []
    # From here on the line carries orders, so the reply must be on it before them.
    send(peer.line, 0, "")
    world.daemons.append(daemon)
    world.on_hangup(peer, daemon.died)
    daemon.log(f"Starting control daemon using socket {daemon.directory}/control")
    daemon.open(ControlSocket(daemon, daemon.directory))
    for server in servers:
        daemon.start(server)
    greeting = f"To connect CUDA applications to this daemon, set CUDA_MPS_PIPE_DIRECTORY={directory}\n"
    daemon.order(mps.READY, greeting if parsed.protocol == 3 else "")


def _daemon(world: World, token: str) -> Daemon:
    if token not in world.sockets:
        raise Refusal(1, fields("", "Cannot find MPS control daemon process\n"))
    return world.sockets[token].daemon


@operation("mps.input")
def _input(world: World, peer: Peer, token: str, line: str) -> str:
    daemon, words = _daemon(world, token), line.split() or [""]
    daemon.log(f"Cmd:{line.strip()}")
    return _PROTOCOLS[daemon.protocol](daemon, peer, words)


@operation("mps.arguments")
def _arguments(world: World, peer: Peer, token: str, *argv: str) -> str:
    daemon, parsed = _daemon(world, token), _parse(world.settings, peer, argv)
    words = ["quit"] if "-q" in parsed.flags else parsed.command
    return _PROTOCOLS[daemon.protocol](daemon, peer, words)


@operation("mps.done")
def _done(world: World, peer: Peer) -> None:
    for daemon in world.daemons:
        if daemon.peer is peer:
            daemon.obeyed += 1


@operation("mps.stop")
def _stop(world: World, peer: Peer) -> None:
    for daemon in world.daemons:
        if daemon.peer is peer:
            daemon.quit(force=True)


@operation("mps.server_forked")
def _server_forked(world: World, peer: Peer, key: str) -> str:
    server = world.servers.get(key)
    if server is None:
        raise Refusal(1)
    world.on_hangup(peer, lambda: server.end(1))
    return ""


@operation("mps.server")
def _server_started(world: World, peer: Peer, key: str) -> str:
    server = world.servers.get(key)
    if server is None:
        raise Refusal(1)
    server.pid, daemon = peer.pid, server.daemon
    daemon.log(f"Starting new server {server.pid} for user {server.uid}")
    problem = None
    if not server.gpus or daemon.node in world.unloaded or any(gpu.lost for gpu in server.gpus):
        problem = "no CUDA-capable device is detected"
    elif not all(gpu.admits(server.pid) for gpu in server.gpus):
        problem = "CUDA-capable device(s) is/are busy or unavailable"
    elif any(gpu.free < hardware.SERVER_BYTES for gpu in server.gpus):
        problem = "out of memory"
    if problem:
        server.log(f"Failed to start : {problem}")
        server.end(1)
        raise Refusal(1)
    server.line, server.ready_at = peer.line, time.monotonic() + world.server_start_seconds
    for gpu in server.gpus:
        gpu.servers.append(server.pid)
    server.log("Server has started")
    return ""
