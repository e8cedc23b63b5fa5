"""The daemon's side of `SimulatedDriver`'s test controls, and the state that it reports."""

from __future__ import annotations

import errno
import json
import os
from typing import Any, cast

from slurm_fraction.core.sizes import MIB
from slurm_fraction.simulator import hardware, mps, nvml_calls, slurm_steps
from slurm_fraction.simulator.hardware import Context, Gpu
from slurm_fraction.simulator.monitor import Peer
from slurm_fraction.simulator.mps import Client, Server
from slurm_fraction.simulator.wire import Refusal
from slurm_fraction.simulator.world import World, operation


@operation("control")
def _control(world: World, peer: Peer, name: str, arguments: str) -> str:
    if not peer.privileged:
        raise Refusal(errno.EPERM, "only the simulator's owner may control it")
    try:
        return json.dumps(getattr(_Controls(world, peer), name)(*json.loads(arguments)))
    except Refusal as refusal:
        raise Refusal(refusal.code, refusal.text or os.strerror(refusal.code)) from None
    except OSError as error:
        raise Refusal(error.errno or 1, str(error)) from None


class _Controls:
    def __init__(self, world: World, peer: Peer) -> None:
        self._world, self._peer = world, peer

    def _gpus(self, node: str) -> list[Gpu]:
        if node not in self._world.gpus:
            raise Refusal(errno.ENOENT, f"there is no node {node}")
        return sorted(self._world.gpus[node], key=lambda gpu: gpu.slurm_index)

    def _gpu(self, node: str, index: int) -> Gpu:
        gpu = hardware.find(str(index), self._gpus(node))
        if gpu is None:
            raise Refusal(errno.ENOENT, f"{node} has no GPU {index}")
        return gpu

    def ping(self) -> None:
        pass

    def set_gpu(self, node: str, index: int, name: str, value: object) -> None:
        setattr(self._gpu(node, index), name, value)

    def set_world(self, name: str, value: object) -> None:
        setattr(self._world, name, value)

    def set_loaded(self, node: str, loaded: bool) -> None:
        self._gpus(node)
        (self._world.unloaded.discard if loaded else self._world.unloaded.add)(node)

    def set_graphics(self, node: str, index: int, pid: int, mib: int) -> None:
        gpu = self._gpu(node, index)
        gpu.graphics = {other: size for other, size in {**gpu.graphics, pid: mib * MIB}.items() if size}

    def fault(self, pid: int, kind: str) -> None:
        client = next(
            (client for client in self._world.clients if client.pid == pid and client.contexts), None
        )
        if client is None or kind not in mps.FAULTS:
            raise Refusal(errno.ESRCH, f"process {pid} has no CUDA context, or {kind!r} is no kind of fault")
        client.fault(kind)

    def wedge(self, pid: int) -> None:
        server = next((server for server in self._world.servers.values() if server.pid == pid), None)
        if server is None:
            raise Refusal(errno.ESRCH, f"process {pid} is no MPS server")
        server.wedged = True

    def adopt(self, pid: int, node: str, job: int) -> None:
        self._world.memberships.move(pid, slurm_steps.adoption_membership(self._world, node, str(job)))

    def start_step(self, pid: int, node: str, job: int, step: int, gpus: list[int]) -> None:
        slurm_steps.step_start(self._world, self._peer, node, str(job), str(step))
        membership = slurm_steps.task_membership(
            self._world, node, str(job), str(step), "0", ",".join(map(str, gpus))
        )
        self._world.memberships.move(pid, membership)

    def end_step(self, node: str, job: int, step: int) -> None:
        slurm_steps.step_end(self._world, self._peer, node, str(job), str(step))

    def state(self) -> dict[str, Any]:
        world = self._world
        return {
            "nodes": {node: self._node(node) for node in world.gpus},
            "waiting": sorted(peer.pid for peer in world.waiting),
        }

    def _node(self, node: str) -> dict[str, Any]:
        world = self._world
        return {
            "gpus": [self._gpu_state(gpu) for gpu in self._gpus(node)],
            "daemons": [
                {
                    "pid": daemon.peer.pid,
                    "pipe_directory": daemon.directory,
                    "protocol": daemon.protocol,
                    "multiuser": daemon.multiuser,
                    "gpus": [gpu.uuid for gpu in daemon.gpus],
                    "servers": list(daemon.servers),
                    "settings": {**daemon.switches, **daemon.policy},
                }
                for daemon in world.daemons
                if daemon.node == node
            ],
            "cgroups": {group.name: sorted(group.controllers) for group in world.trees[node].groups()},
        }

    def _gpu_state(self, gpu: Gpu) -> dict[str, Any]:
        world, backend = self._world, self._world.backend
        groups = [group for group in world.trees[gpu.node].groups() if group.parent]
        return {
            "uuid": gpu.uuid,
            "minor": gpu.minor,
            "nvml_index": world.gpus[gpu.node].index(gpu),
            "total_mib": gpu.total // MIB,
            "used_mib": gpu.used // MIB,
            "free_mib": gpu.free // MIB,
            "processes": [_process(context) for context in gpu.contexts],
            "servers": [
                _server(server, gpu) for server in world.servers.values() if server.pid in gpu.servers
            ],
            "limits": {
                group.name: {
                    "soft_mib": budget.soft // MIB,
                    "hard_mib": _mib(budget.hard),
                    "used_mib": budget.used // MIB,
                }
                for group in groups
                if (budget := backend.own(group, gpu)) and budget.limited
            },
            "leaked_mib": max((backend.leaked(group, gpu) for group in groups), default=0) // MIB,
            "guaranteed_mib": nvml_calls.guaranteed(world, gpu) // MIB,
            "peak_guaranteed_mib": gpu.peak_guaranteed // MIB,
            "mixed_modes": gpu.mixed_modes,
            "history": [_process(context) for context in gpu.history],
            "events": list(gpu.events),
        }


def _mib(size: int | None) -> int | None:
    return None if size is None else size // MIB


def _process(context: Context) -> dict[str, Any]:
    client = cast(Client, context.client)
    return {
        "pid": client.pid,
        "uid": client.uid,
        "job": client.job,
        "used_mib": context.used // MIB,
        "peak_mib": context.peak // MIB,
        "server": client.server and client.server.pid,
        "namespace": client.namespace and client.namespace.name,
        "pinned_mib": _mib(client.pinned.get(context.gpu)),
        "sm_count": client.sm_count(context.gpu),
        "busy": context.busy,
        "error": client.error if context.ended is None else 0,
        "started": context.started,
        "ended": context.ended,
    }


def _server(server: Server, gpu: Gpu) -> dict[str, Any]:
    return {
        "pid": server.pid,
        "name": server.name,
        "uid": server.uid,
        "daemon": server.daemon.peer.pid,
        "clients": [client.pid for client in server.clients],
        "faulted": server.faulted,
        "wedged": server.wedged,
        "timeslice_pct": server.timeslice_pct,
        "locality_domains": server.locality_domains,
        "partitions": {
            part.name: {"chunks": part.chunks, "shareable": part.shareable, "max_chunks": part.max_chunks}
            for part in server.partitions
            if part.gpu is gpu
        },
        "namespaces": {
            name: {"thread_pct": namespace.thread_pct, "pinned_mib": _mib(namespace.pinned.get(gpu))}
            for name, namespace in server.namespaces.items()
        },
    }
