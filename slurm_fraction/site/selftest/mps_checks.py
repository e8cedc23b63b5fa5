"""Checks of NVML and MPS v2, which the `watched` level rests on. See `runner.CHECKS` for what each claims."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path

from slurm_fraction.core.waiting import wait_until
from slurm_fraction.node.state.gate import gate
from slurm_fraction.nvidia.client import STEP_MIB, Client
from slurm_fraction.nvidia.cuda import CLIENT_TERMINATED, Allocator
from slurm_fraction.nvidia.daemon import COMMAND_TIMEOUT
from slurm_fraction.nvidia.mps2 import Mps2
from slurm_fraction.nvidia.trial import CONTEXT_MIB
from slurm_fraction.site.selftest.bench import LIMIT_MIB, OVER_HALF_MIB, Bench, Unavailable, require

SM_PCT = 25
_SAMPLE_TIMEOUT = 10.0
_OFFERED_SINCE = {"multiuser": 555, "v3": 615, "weights": 620}
_NO_SUCH_GPU = "GPU-00000000-0000-0000-0000-000000000000"


def require_limit(client: Client, limit_mib: int = LIMIT_MIB, allocator: Allocator = "plain") -> int:
    """Have a process take all that it can, and return how much that was. It must fit the limit."""
    held = client.fill(limit_mib + STEP_MIB, allocator)
    require(held <= limit_mib, f"a process took more than its limit of {limit_mib} MiB")
    require(held >= limit_mib - CONTEXT_MIB, f"a process got only {held} of its {limit_mib} MiB")
    return held


def require_ceiling(bench: Bench, client: Client) -> str:
    allowed, whole = client.info().sm_count, bench.client().info().sm_count
    require(0 < allowed <= whole * SM_PCT / 100, f"a ceiling of {SM_PCT}% left {allowed} of {whole} SMs")
    return f"{SM_PCT}% gave {allowed} of {whole} SMs"


def busy_pids(bench: Bench, wanted: Collection[int]) -> set[int]:
    """Which of these processes NVML credits with work, once it credits any."""
    since = time.time()
    if bench.device.sm_use(since) is None:
        raise Unavailable("this GPU does not measure it")

    def credited() -> set[int]:
        return set(bench.device.sm_use(since) or ()) & set(wanted)

    wait_until(credited, _SAMPLE_TIMEOUT)
    return credited()


def _require_seen(bench: Bench, client: Client) -> int:
    """Require that NVML shows an allocation, and return how much more it shows, which is the context."""
    require(client.takes(1024), "a process could not take 1024 MiB")
    seen = bench.device.processes().get(client.pid)
    require(seen is not None, "NVML does not say what the process holds")
    assert seen is not None
    require(1024 <= seen <= 1024 + CONTEXT_MIB, f"NVML shows {seen} MiB for a process that took 1024")
    return seen - 1024


def process_memory(bench: Bench) -> str:
    return f"a context costs {_require_seen(bench, bench.client())} MiB"


def process_utilization(bench: Bench) -> str:
    client = bench.client()
    client.work()
    require(
        busy_pids(bench, [client.pid]), f"NVML credited a busy process with nothing in {_SAMPLE_TIMEOUT:g} s"
    )
    return ""


def features(bench: Bench) -> str:
    """Compare MPS with its driver's branch. A broken installation would otherwise only skip checks."""
    if os.geteuid():
        raise Unavailable("needs root")
    found, branch = asdict(bench.features), int(bench.driver.partition(".")[0])
    missing = [name for name, since in _OFFERED_SINCE.items() if not found[name] and branch >= since]
    require(
        not missing, f"no daemon with {', '.join(missing)} would start; is MPS from driver {bench.driver}?"
    )
    early = [name for name in found if found[name] and name != "multiuser" and branch < _OFFERED_SINCE[name]]
    require(not early, f"the daemon of driver {bench.driver} passed for one with {', '.join(early)}")
    return ", ".join(["v2", *filter(found.get, found)])


def client_memory(bench: Bench) -> str:
    mps = bench.mps2()
    context_mib = _require_seen(bench, bench.client(mps.daemon.pipe_dir))
    servers, held = mps.servers(), bench.device.processes()
    require(servers, "the process did not become a client")
    return f"a client's context costs {context_mib} MiB, and a server {held.get(servers[0]) or '?'} MiB"


def client_utilization(bench: Bench) -> str:
    mps = bench.mps2()
    client = bench.client(mps.daemon.pipe_dir)
    client.work()
    roles = {client.pid: "the client", **dict.fromkeys(mps.servers(), "the server")}
    credited = " and ".join(sorted(roles[pid] for pid in busy_pids(bench, roles)))
    drain(mps)
    return credited or "nobody"


def limit(bench: Bench) -> str:
    return f"got {require_limit(bench.client(bench.mps2().daemon.pipe_dir))} of {LIMIT_MIB} MiB"


def limit_exact(bench: Bench) -> str:
    # MPS shows both limits as 3G.
    less, more = (
        require_limit(bench.client(bench.mps2(mib).daemon.pipe_dir), mib)
        for mib in (LIMIT_MIB, LIMIT_MIB + 512)
    )
    require(abs(more - less - 512) <= STEP_MIB, f"512 MiB more limit gave {more - less} MiB more memory")
    return ""


def summed(first: Client, second: Client) -> str:
    require(first.takes(OVER_HALF_MIB), f"a process could not take {OVER_HALF_MIB} MiB")
    return "per process" if second.takes(OVER_HALF_MIB) else "summed"


def limit_scope(bench: Bench) -> str:
    pipes = bench.mps2().daemon.pipe_dir
    return summed(bench.client(pipes), bench.client(pipes))


def limit_escape(bench: Bench) -> str:
    variable = {"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": f"{_NO_SUCH_GPU}=1G"}
    client = bench.client(bench.mps2().daemon.pipe_dir, env=variable)
    return "yes" if client.takes(LIMIT_MIB + STEP_MIB) else "no"


def user_client(bench: Bench) -> str:
    user, mps = bench.user, bench.mps2(multiuser=bench.features.multiuser)
    client = bench.client(mps.daemon.pipe_dir, user=user)
    client.info()
    require(client.pid in mps.clients(), f"{user.pw_name} ran without MPS")
    require_limit(client)
    return f"as {user.pw_name}, through a pipe directory of root's with mode 0755"


def closed_pipes(bench: Bench) -> str:
    user, mps = bench.user, bench.mps2(multiuser=bench.features.multiuser)
    mps.daemon.directory.chmod(0o700)
    client = bench.client(mps.daemon.pipe_dir, user=user)
    client.info()
    require(client.pid not in mps.clients(), f"{user.pw_name} became a client")
    return ""


def access_list(bench: Bench) -> str:
    user, mps = bench.user, bench.mps2(multiuser=bench.features.multiuser)
    for guests in ([], [user.pw_uid]):
        gate(mps.daemon.directory, guests)
        client = bench.client(mps.daemon.pipe_dir, user=user)
        client.info()
        wrong = "kept out" if guests else "let in"
        require((client.pid in mps.clients()) == bool(guests), f"{user.pw_name} was {wrong}")
    return ""


def server_status(bench: Bench) -> str:
    mps = bench.mps2()
    bench.client(mps.daemon.pipe_dir).info()
    require(mps.servers(), "the process did not become a client")
    require(not mps.faulted(), "a server with a working client says that it has faulted")
    return mps.server_status(mps.servers()[0])


def private_shm(bench: Bench) -> str:
    if os.geteuid():
        raise Unavailable("needs root")
    mps = bench.mps2()
    launcher = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh")
    client = bench.client(mps.daemon.pipe_dir, launcher=launcher)
    if code := client.error():
        return f"no: CUDA error {code}"
    return "yes" if client.pid in mps.clients() else "no: it ran without MPS"


def shm_cleanup(bench: Bench) -> str:
    handle, name = tempfile.mkstemp(prefix="sf-selftest-cuda-", dir="/dev/shm")
    os.close(handle)
    bench.callback(Path(name).unlink, missing_ok=True)
    mps = bench.mps2()
    client = bench.client(mps.daemon.pipe_dir)
    client.info()
    client.close()
    mps.stop()
    require(os.path.exists(name), f"the daemon deleted {name}, and would delete other jobs' files too")
    return ""


def two_daemons(bench: Bench) -> str:
    for user in (bench.user, None):
        mps = bench.mps2(multiuser=bench.features.multiuser)
        client = bench.client(mps.daemon.pipe_dir, user=user)
        require(client.takes(1024) and client.pid in mps.clients(), "a process could not use its own daemon")
    return ""


def shared_server(bench: Bench) -> str:
    user, mps = bench.user, bench.mps2(multiuser=True)
    clients = [bench.client(mps.daemon.pipe_dir, user=who) for who in (user, None)]
    require(all(client.takes(1024) for client in clients), "a process could not take 1024 MiB")
    servers = [mps.clients().get(client.pid) for client in clients]
    require(servers[0] and servers[0] == servers[1], "the two users did not share a server")
    return ""


def user_cannot_command(bench: Bench) -> str:
    user, mps = bench.user, bench.mps2(multiuser=True)
    pipes = mps.daemon.pipe_dir
    neighbour = bench.client(pipes)
    neighbour.info()
    for server in mps.servers():
        bench.command_as_user(pipes, stdin=f"set_device_pinned_mem_limit {server} 0 {2 * LIMIT_MIB}M\n")
        bench.command_as_user(pipes, stdin=f"terminate_client {server} {neighbour.pid}\n")
    require(neighbour.error() is None, f"{user.pw_name} ended another user's client")
    require_limit(bench.client(pipes, user=user))
    return ""


def sm_variable(bench: Bench) -> str:
    variable = {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(SM_PCT)}
    return require_ceiling(bench, bench.client(bench.mps2().daemon.pipe_dir, env=variable))


def drain(mps: Mps2) -> None:
    """Have MPS end every client, since killing a client with work in flight can harm its server."""
    for client, server in mps.clients().items():
        mps.terminate(server, client, COMMAND_TIMEOUT)


def terminate(bench: Bench) -> str:
    mps = bench.mps2()
    leaving, staying = bench.client(mps.daemon.pipe_dir), bench.client(mps.daemon.pipe_dir)
    leaving.work()
    staying.work()
    clients, started = mps.clients(), time.monotonic()
    require(leaving.pid in clients, "the process did not become a client")
    mps.terminate(clients[leaving.pid], leaving.pid, COMMAND_TIMEOUT)
    seconds = time.monotonic() - started
    require(
        (code := leaving.error()) == CLIENT_TERMINATED, f"the client's next call gave {code or 0}, not 810"
    )
    leaving.close()
    require((code := staying.error()) is None, f"its neighbour got CUDA error {code}")
    require(bench.client(mps.daemon.pipe_dir).takes(1024), "the next client could not take 1024 MiB")
    drain(mps)
    return f"took {seconds:.2f} s"
