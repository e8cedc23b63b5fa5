"""The commands of MPS v3: `MODULE VERB ...`. The vendor's error texts are not published; these are ours."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Iterable, Sequence

from slurm_fraction.simulator import hardware, mps, mps_settings, processes
from slurm_fraction.simulator.hardware import Gpu
from slurm_fraction.simulator.monitor import Peer
from slurm_fraction.simulator.mps import Client, ControlSocket, Daemon, Namespace, Server
from slurm_fraction.simulator.mps_settings import failure

_READING = ("list", "get", "describe")
_FEATURES = ("memacct", "context-share")
_CHUNKS = hardware.SM_COUNT // hardware.SMS_PER_CHUNK


def run(daemon: Daemon, peer: Peer, words: list[str]) -> str:
    positional, options = [], {}
    for word in words:
        if option := re.fullmatch(r"--([a-z_-]+)(?:=(.*))?|([a-z_-]+)=(.*)", word):
            name, value = option[1] or option[3], option[2] or option[4] or ""
            options[name.replace("-", "_")] = value
        else:
            positional.append(word)
    module, verb, *arguments = [*positional, "", ""][: max(2, len(positional))]
    if verb not in _READING and peer.uid not in (0, daemon.peer.uid):
        raise failure("permission denied")
    commands = _Commands(daemon, peer, options.pop("format", "table") if verb in _READING else "table")
    name = f"{module}_{verb}".replace("-", "_").rstrip("_")
    command: Callable[..., str] | None = None if name[:1] in "_" else getattr(commands, name, None)
    if command is None or (module == "compute-policy" and not daemon.world.settings.has_weights):
        raise failure(f"unknown command '{module} {verb}'")
    try:
        inspect.signature(command).bind(*arguments, **options)
    except TypeError as error:
        raise failure(f"{module} {verb}: {error}") from None
    reply = command(*arguments, **options)
    if verb not in _READING:
        daemon.settle(peer)
    return reply and f"{reply}\n"


def _size(namespace: Namespace) -> str:
    size = next(iter(namespace.pinned.values()), 0)
    return next(
        (
            f"{size >> shift}{unit}"
            for unit, shift in zip("GMK", (30, 20, 10))
            if size and not size % (1 << shift)
        ),
        "-",
    )


def _word(value: bool) -> str:
    return str(value).lower()


def _pick(facts: dict[str, object], name: str) -> str:
    if name not in facts:
        raise failure(f"unknown field '{name}'")
    return str(facts[name])


class _Commands:
    """Each public method is the command `MODULE VERB` of its name, and its keywords are the options."""

    def __init__(self, daemon: Daemon, peer: Peer, layout: str) -> None:
        self._daemon, self._peer, self._layout = daemon, peer, layout.split(",")
        self._r620 = daemon.world.settings.has_weights

    def _table(self, header: str, rows: Iterable[Sequence[object]]) -> str:
        if self._layout[0] not in ("table", "csv"):
            raise failure(f"unknown format '{self._layout[0]}'")
        lines = [[str(cell) for cell in row] for row in rows]
        if self._layout[0] == "table" and header.startswith("PID"):
            lines = [[row[0] if len(row[0]) < 5 else f"{row[0][:3]}...", *row[1:]] for row in lines]
        if "noheader" not in self._layout:
            lines.insert(0, header.split())
        # Lists inside a field are not quoted.
        return "\n".join(("," if self._layout[0] == "csv" else "  ").join(line) for line in lines)

    def _server(self, name: str) -> Server:
        if name not in self._daemon.servers:
            raise failure(f"server '{name}' not found")
        return self._daemon.servers[name]

    def _servers(self, name: str | None) -> list[Server]:
        return list(self._daemon.servers.values()) if name is None else [self._server(name)]

    def _namespace(self, name: str, server: str) -> Namespace:
        if name not in self._server(server).namespaces:
            raise failure(f"namespace '{name}' not found on server '{server}'")
        return self._server(server).namespaces[name]

    def _client(self, pid: str) -> tuple[Server, Client]:
        for server in self._servers(None):
            for client in server.clients:
                if str(client.pid) == pid:
                    return server, client
        raise failure(f"client {pid} not found")

    def _vacate(self, clients: list[Client], force: str | None) -> None:
        if clients and force is None:
            raise failure(f"{len(clients)} client(s) are still attached")
        for client in clients:
            client.end(mps.TERMINATED)

    def quit(self) -> str:
        self._daemon.quit(force=True)
        self._daemon.world.wait(self._peer, lambda: self._daemon.dead)
        return ""

    def server_create(self, name: str = "", /, **options: str) -> str:
        """Success says nothing of the server's health: one without a GPU ends a moment later."""
        name = name or f"uid_{options.get('uid', '?')}"
        if name in self._daemon.servers or self._daemon.quitting:
            raise failure(f"server '{name}' already exists")
        self._daemon.start(mps_settings.new_server(self._daemon, name, self._peer.uid, options))
        return ""

    def server_delete(self, name: str, /, *, force: str | None = None) -> str:
        server = self._server(name)
        self._vacate(list(server.clients), force)
        server.end(0)
        return ""

    def server_set(self, name: str, /, **options: str) -> str:
        server = self._server(name)
        if not options:
            raise failure("at least one option is required")
        if server.clients:
            raise failure(f"server '{name}' has clients attached")
        mps_settings.set_server(server, options)
        return ""

    def _server_facts(self, server: Server) -> dict[str, object]:
        facts: dict[str, object] = {
            "name": server.name,
            "uid": server.uid,
            "pid": server.pid or "-",
            "status": "Fault" if server.faulted else "Ready" if server.pid else "Initializing",
            "pipe-directory": server.directory(),
            "allowed-devices": ",".join(gpu.uuid for gpu in server.gpus),
            "context-ids": "-",
        }
        return {**facts, "timeslice-pct": server.timeslice_pct or "unset"} if self._r620 else facts

    def server_get(self, name: str, field: str, /) -> str:
        server = self._server(name)
        # The manual lists no field for locality domains; this one is named as the option is.
        return _pick(
            {**self._server_facts(server), "locality-domains": _word(server.locality_domains)}, field
        )

    def server_list(self, name: str | None = None, /) -> str:
        header = "NAME UID PID STATUS PIPE-DIRECTORY ALLOWED-DEVICES CONTEXT-IDS"
        if self._r620:
            header += " TIMESLICE-PCT"
        return self._table(
            header, (list(self._server_facts(server).values()) for server in self._servers(name))
        )

    def namespace_create(self, name: str, /, *, server: str) -> str:
        owner = self._server(server)
        mps_settings.new_namespace(owner, name)
        self._daemon.open(ControlSocket(self._daemon, owner.directory(name), owner, name))
        return ""

    def namespace_delete(self, name: str, /, *, server: str, force: str | None = None) -> str:
        owner, namespace = self._server(server), self._namespace(name, server)
        if name == "default":
            raise failure("the default namespace cannot be deleted")
        self._vacate([client for client in owner.clients if client.namespace is namespace], force)
        del owner.namespaces[name]
        self._daemon.close(owner, name)
        return ""

    def namespace_set(self, name: str, /, *, server: str, **options: str) -> str:
        owner, namespace = self._server(server), self._namespace(name, server)
        if not options:
            raise failure("at least one option is required")
        if any(client.namespace is namespace for client in owner.clients):
            raise failure(f"namespace '{name}' has clients attached")
        mps_settings.set_namespace(owner, namespace, options)
        return ""

    def _namespace_facts(self, server: Server, namespace: Namespace) -> dict[str, object]:
        return {
            "name": namespace.name,
            "server": server.name,
            "server-status": self._server_facts(server)["status"],
            "pinned-memory-limit": _size(namespace),
            "active-thread-percentage": f"{namespace.thread_pct:.2f}" if namespace.thread_pct else "-",
            "client-priority": namespace.priority or "-",
            **({"cgroup": "-", "cgroup-depth": "-"} if self._r620 else {}),
            "pipe-directory": server.directory(namespace.name),
        }

    def namespace_get(self, name: str, server: str, field: str, /) -> str:
        namespace = self._namespace(name, server)
        if field == "sm-partitions" and self._r620:
            return "\n".join(
                f"{gpu.uuid}:{partition.name}" for gpu, partition in namespace.partitions.items()
            )
        return _pick(self._namespace_facts(self._server(server), namespace), field)

    def namespace_list(self, name: str | None = None, /, *, server: str | None = None) -> str:
        header = "NAME SERVER SERVER-STATUS PINNED-MEMORY-LIMIT ACTIVE-THREAD-PERCENTAGE CLIENT-PRIORITY "
        header += "CGROUP CGROUP-DEPTH PIPE-DIRECTORY DEVICE SM-PARTITION" if self._r620 else "PIPE-DIRECTORY"
        rows = []
        for owner in self._servers(server):
            for namespace in owner.namespaces.values():
                bound = [[gpu.uuid, partition.name] for gpu, partition in namespace.partitions.items()]
                if name in (None, namespace.name):
                    facts = self._namespace_facts(owner, namespace).values()
                    rows += [[*facts, *more] for more in ((bound or [["-", "-"]]) if self._r620 else [[]])]
        return self._table(header, rows)

    def _client_facts(self, server: Server, client: Client, gpu: Gpu) -> dict[str, object]:
        assert client.namespace is not None
        number = list(server.namespaces).index(client.namespace.name)
        return {
            "pid": client.pid,
            "server": server.name,
            "device": gpu.uuid,
            "maws-ns": f"{server.name}/{client.namespace.name} ({number})",
            "cmd": processes.command_line(client.pid).replace("\n", " "),
            "pci-id": gpu.bus_id,
            "linux-ns": os.stat("/proc/self/ns/pid").st_ino,
        }

    def client_list(self, *, server: str | None = None, all: str = "") -> str:
        rows = (
            list(self._client_facts(owner, client, gpu).values())[:5]
            for owner in self._servers(server)
            for client in owner.clients
            for gpu in client.contexts or client.gpus[:1]
        )
        return self._table("PID SERVER DEVICE NAMESPACE COMMAND", rows)

    def client_get(self, pid: str, field: str, /) -> str:
        server, client = self._client(pid)
        return _pick(self._client_facts(server, client, next(iter(client.contexts or client.gpus))), field)

    def client_terminate(self, pid: str, /) -> str:
        server, client = self._client(pid)
        self._daemon.world.wait(self._peer, lambda: server.answers)
        client.end(mps.TERMINATED)
        return ""

    def device_list(self, *, server: str | None = None) -> str:
        rows = (
            (ordinal, owner.name, gpu.bus_id, gpu.uuid, hardware.NAME, hardware.SM_COUNT, _CHUNKS, "-")
            for owner in self._servers(server)
            for ordinal, gpu in enumerate(owner.gpus)
        )
        return self._table("ORDINAL SERVER PCI-ID UUID NAME TOTAL-SMS TOTAL-CHUNKS ATTRIBUTES", rows)

    def sm_partition_create(self, name: str, /, *, server: str, device: str, **options: str) -> str:
        partition = mps_settings.new_partition(self._server(server), name, device, options)
        uuid = partition.gpu.uuid
        return (
            f"SM partition '{name}' created on device {uuid} (sm-count={partition.sm_count})\n"
            f"CUDA_MPS_SM_PARTITION={uuid}/{partition.id}"
        )

    def sm_partition_delete(self, name: str, /, *, server: str, device: str) -> str:
        owner = self._server(server)
        partition = mps_settings.find_partition(owner, name, device)
        users: list[Client | Namespace] = [*owner.clients, *owner.namespaces.values()]
        if any(partition in user.partitions.values() for user in users):
            raise failure(f"SM partition '{name}' is in use")
        owner.partitions.remove(partition)
        return f"SM partition '{name}' deleted from device {partition.gpu.uuid}"

    def sm_partition_list(
        self, *, server: str | None = None, device: str | None = None, all: str | None = None
    ) -> str:
        rows: list[list[object]] = []
        for owner in self._servers(server):
            for gpu in owner.gpus if device is None else [mps_settings.find_device(owner, device)]:
                spare = _CHUNKS
                for part in (part for part in owner.partitions if part.gpu is gpu):
                    spare -= part.chunks
                    lending = [_word(part.shareable), part.max_chunks, "-"] if self._r620 else []
                    shape = [part.name, part.chunks, part.sm_count, _word(part.include_remainder), *lending]
                    rows.append(
                        [owner.name, gpu.uuid, *shape, "created" if owner.pid else "configured", part.id]
                    )
                if spare and all is not None:
                    lending = ["-", "-", "-"] if self._r620 else []
                    shape = ["-", spare, spare * hardware.SMS_PER_CHUNK, "-", *lending]
                    rows.append([owner.name, gpu.uuid, *shape, "unallocated", "-"])
        lending_header = "SHAREABLE MAX-CHUNKS CONTRACT-TIMEOUT " if self._r620 else ""
        return self._table(
            f"SERVER DEVICE NAME CHUNKS SM-COUNT INCLUDE-REMAINDER {lending_header}STATUS VISIBLE-UUID", rows
        )

    def _feature(self, name: str) -> str:
        if name not in _FEATURES:
            raise failure(f"unknown feature '{name}'")
        return name

    def feature_enable(self, name: str, /) -> str:
        self._daemon.switches[self._feature(name)] = True
        return ""

    def feature_disable(self, name: str, /) -> str:
        self._daemon.switches[self._feature(name)] = False
        return ""

    def feature_describe(self, name: str | None = None, /) -> str:
        rows = (
            (feature, "enabled (default)" if self._daemon.switches[feature] else "disabled", feature, "-")
            for feature in (_FEATURES if name is None else [self._feature(name)])
        )
        return self._table("FEATURE STATE MODULE COVERS", rows)

    def memacct_set(self, **options: str) -> str:
        mps_settings.set_feature(self._daemon, "memacct", options)
        return ""

    def memacct_describe(self) -> str:
        keys = ["audit_log", "force_polling"] if self._r620 else ["audit_log"]
        return self._table("KEY VALUE", ((key, _word(self._daemon.switches[key])) for key in keys))

    def context_share_set(self, **options: str) -> str:
        mps_settings.set_feature(self._daemon, "context-share", options)
        return ""

    def context_share_describe(self) -> str:
        state = "on" if self._daemon.switches["default_socket"] else "off"
        return self._table("KEY VALUE", [("default_socket", state)])

    def compute_policy_set(self, **options: str) -> str:
        if self._daemon.servers:
            raise failure("the compute policy cannot change while a server exists")
        mps_settings.set_policy(self._daemon, options)
        return ""

    def compute_policy_get(self, field: str, /) -> str:
        return _pick(dict(self._daemon.policy), field)
