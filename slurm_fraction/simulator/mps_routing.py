"""How a CUDA process comes by its MPS server and its limits, and what its death does to the server."""

from __future__ import annotations

import os

from slurm_fraction.simulator import hardware, mps
from slurm_fraction.simulator.monitor import Peer
from slurm_fraction.simulator.mps import Client, ControlSocket, Daemon, Namespace, Server
from slurm_fraction.simulator.wire import Refusal
from slurm_fraction.simulator.world import World


def connect(world: World, peer: Peer, token: str) -> Client:
    """Initialise CUDA in a process. One that reached no daemon gets plain CUDA, and no word about it."""
    gpus, control, membership = world.usable(peer), world.sockets.get(token), world.memberships.of(peer.pid)
    names = peer.env.get("CUDA_VISIBLE_DEVICES")
    client = Client(peer.pid, peer.uid, membership.job if membership else None, hardware.select(names, gpus))
    if control and control.daemon.node == world.node_of(peer.pid, peer.env):
        client.daemon = control.daemon
        client.server = _server_behind(world, peer, control)
    if client.server and control:
        # Ordinals now count the server's GPUs, not the node's.
        client.gpus = hardware.select(names, [gpu for gpu in client.server.gpus if gpu in gpus])
        client.namespace = client.server.namespaces.get(control.namespace)
    if not client.gpus:
        raise Refusal(mps.NO_DEVICE)
    if client.server:
        if client.namespace is None:
            raise Refusal(mps.CONNECTION_FAILED)
        _apply_limits(client, client.server, client.namespace, peer.env)
        client.server.clients.append(client)
        client.server.log(f"Client {client.pid} connected")
        client.server.daemon.log(f"NEW CLIENT {client.pid} from user {client.uid}: Server already exists")
    return client


def _server_behind(world: World, peer: Peer, control: ControlSocket) -> Server | None:
    daemon, server = control.daemon, control.server
    uid = daemon.peer.uid if daemon.multiuser else peer.uid
    if server is None:
        if not (daemon.switches["context-share"] and daemon.switches["default_socket"]):
            daemon.log(f"Client {peer.pid}: fallback to normal CUDA operation")
            return None
        if uid != daemon.peer.uid and daemon.peer.uid != 0:
            raise Refusal(mps.CONNECTION_FAILED)
        if daemon.protocol == 2:
            world.wait(peer, lambda: _turn_has_come(daemon, uid))
        if daemon.dead or daemon.quitting:
            raise Refusal(mps.CONNECTION_FAILED)
        server = daemon.servers.get(f"uid_{uid}") or daemon.start_for(uid)
    elif not daemon.multiuser and server.uid != peer.uid:
        raise Refusal(mps.NOT_PERMITTED)
    chosen = server
    world.wait(peer, lambda: (chosen.pid or chosen.ended) and chosen.answers)
    if server.ended or server.draining:
        daemon.settle(peer)
        raise Refusal(mps.CONNECTION_FAILED)
    if server.faulted:
        raise Refusal(mps.NOT_READY)
    # Before r575 a client opens a file that its server has made there.
    if world.settings.branch < 575 and _dev_shm(peer.pid) != _dev_shm(daemon.peer.pid):
        raise Refusal(mps.CONNECTION_FAILED)
    return server


def _dev_shm(pid: int) -> tuple[int, int] | None:
    try:
        found = os.stat(f"/proc/{pid}/root/dev/shm")
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _turn_has_come(daemon: Daemon, uid: int) -> bool:
    """A v2 daemon runs one server at a time, so another user waits for the present one's last client."""
    for server in list(daemon.servers.values()):
        if server.uid != uid and server.pid and not server.clients:
            server.end(0)
    return daemon.dead or all(server.uid == uid for server in daemon.servers.values())


def _apply_limits(client: Client, server: Server, namespace: Namespace, env: dict[str, str]) -> None:
    own = mps.parse_limits(env.get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", ""), client.gpus)
    # One entry for a GPU that the client cannot see cancels every limit, the namespace's included.
    if own is not None:
        client.pinned = dict(namespace.pinned)
        for gpu, size in own.items():
            client.pinned[gpu] = size if client.uid == 0 else min(size, client.pinned.get(gpu, size))
    wish = mps.parse_percentage(env.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", ""))
    client.thread_pct = min(wish or 100, namespace.thread_pct or 100)
    client.partitions = dict(namespace.partitions)
    for partition in server.partitions:
        if env.get("CUDA_MPS_SM_PARTITION") == f"{partition.gpu.uuid}/{partition.id}":
            client.partitions.setdefault(partition.gpu, partition)


def disconnect(world: World, client: Client) -> None:
    """The process has died. If it had work in flight, its server may not get over it."""
    server = client.server
    busy = [gpu for gpu, context in client.contexts.items() if context.busy]
    if server and busy:
        for gpu in busy:
            gpu.note("unsafe_kill", client)
        server.wedged |= world.unsafe_kill == "wedge"
        if world.unsafe_kill == "fault":
            client.fault("illegal_address")
    client.end(mps.TERMINATED)
    world.clients.remove(client)
