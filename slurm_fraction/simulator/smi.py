"""`nvidia-smi`: the summary, `-L`, queries, the compute mode and `memory-limits`."""

from __future__ import annotations

from collections.abc import Sequence

from slurm_fraction.core.sizes import MIB
from slurm_fraction.simulator import hardware, nvml_calls, processes
from slurm_fraction.simulator.hardware import Gpu
from slurm_fraction.simulator.monitor import Peer
from slurm_fraction.simulator.wire import FS, Refusal
from slurm_fraction.simulator.world import World, operation

_MODES = {
    hardware.DEFAULT: "Default",
    hardware.PROHIBITED: "Prohibited",
    hardware.EXCLUSIVE_PROCESS: "Exclusive_Process",
}
_ERRORS = {2: "Invalid Argument", 3: "Not Supported", 4: "Insufficient Permissions", 6: "Not Found"}
_ERRORS |= {15: "GPU is lost", 17: "The operating system has blocked the request"}
_SHORT = {"-i": "--id", "-L": "--list-gpus", "-c": "--compute-mode", "-n": "--namespace"}
_SWITCHES = ("--list-gpus", "--set", "--get")
_GENERAL = ("--id", "--list-gpus", "--compute-mode", "--query-gpu", "--query-compute-apps", "--format")
_LIMITS = ("--id", "--set", "--get", "--namespace", "--soft-limit", "--hard-limit")

#: A query's fields: each value, with its unit.
_Row = dict[str, tuple[object, str]]


@operation("smi.main")
def _main(world: World, peer: Peer, *argv: str) -> str:
    limits = world.settings.has_v3 and argv[:1] == ("memory-limits",)
    options = _parse(argv[limits:], _LIMITS if limits else _GENERAL)
    if not world.loaded_for(peer):
        raise Refusal(9, "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.\n")
    gpus = world.gpus_of(peer)
    if "--id" in options:
        gpus = hardware.select(options["--id"], gpus)
    if not gpus:
        raise Refusal(6, "No devices were found\n")
    action = "set memory limit" if "--set" in options else "get memory limit" if limits else "query the GPU"
    try:
        for gpu in gpus:
            nvml_calls.responsive(world, peer, gpu)
        lines = _memory_limits(world, peer, gpus, options) if limits else _general(world, peer, gpus, options)
    except Refusal as refusal:
        raise Refusal(
            refusal.code, refusal.text or f"Unable to {action}: {_ERRORS[refusal.code]}\n"
        ) from None
    return "".join(f"{line}\n" for line in lines)


def _parse(argv: Sequence[str], known: Sequence[str]) -> dict[str, str]:
    options, words = {}, iter(argv)
    for word in words:
        name, equals, value = word.partition("=")
        name = _SHORT.get(name, name)
        if name not in known:
            raise Refusal(
                2, f"ERROR: Option {word} is not valid for this command. Please run 'nvidia-smi -h'.\n"
            )
        options[name] = value if equals or name in _SWITCHES else next(words, "")
    return options


def _general(world: World, peer: Peer, gpus: list[Gpu], options: dict[str, str]) -> list[str]:
    facts = [_facts(world, peer, gpu) for gpu in gpus]
    if "--list-gpus" in options:
        return [f"GPU {row['index'][0]}: {hardware.NAME} (UUID: {row['uuid'][0]})" for row in facts]
    if "--compute-mode" in options:
        wish = options["--compute-mode"].lower()
        mode = next((code for code, name in _MODES.items() if wish in (str(code), name.lower())), -1)
        for gpu in gpus:
            nvml_calls.set_compute_mode(world, peer, str(gpu.handle), str(mode))
        return [
            *(f"Set compute mode to {_MODES[mode].upper()} for GPU {gpu.bus_id}." for gpu in gpus),
            "All done.",
        ]
    if "--query-gpu" in options:
        return _query(options["--query-gpu"], facts[0], facts, options)
    if "--query-compute-apps" in options:
        rows = [_process(gpu, pid, size) for gpu in gpus for pid, _, size in _processes(gpu)]
        return _query(options["--query-compute-apps"], _process(gpus[0], 0, 0), rows, options)
    version, cuda = world.settings.version, world.settings.cuda_version
    lines = [
        f"NVIDIA-SMI {version}   Driver Version: {version}   CUDA Version: {cuda // 1000}.{cuda % 1000 // 10}"
    ]
    lines.append(f"GPU  {'Name':<35}{'Bus-Id':<18}{'Memory-Usage':>22}  GPU-Util  Compute M.")
    for row in facts:
        memory = f"{row['memory.used'][0]}MiB / {row['memory.total'][0]}MiB"
        lines.append(
            f"{row['index'][0]:>3}  {hardware.NAME:<35}{row['pci.bus_id'][0]:<18}{memory:>22}"
            f"  {row['utilization.gpu'][0]:>7}%  {row['compute_mode'][0]}"
        )
    lines += ["", "Processes:", f"GPU  {'PID':>8}  Type  {'Process name':<30}{'GPU Memory':>12}"]
    for gpu, row in zip(gpus, facts):
        for pid, kind, size in _processes(gpu):
            name = _process_name(gpu, pid)[-29:]
            lines.append(f"{row['index'][0]:>3}  {pid:>8}  {kind:>4}  {name:<30}{size // MIB:>9}MiB")
    return lines


def _facts(world: World, peer: Peer, gpu: Gpu) -> _Row:
    memory = zip(("total", "reserved", "free", "used"), nvml_calls.memory_seen(world, peer.pid, gpu))
    plain = {
        "index": world.gpus_of(peer).index(gpu),
        "uuid": gpu.uuid,
        "name": hardware.NAME,
        "pci.bus_id": gpu.bus_id,
        "driver_version": world.settings.version,
        "compute_mode": _MODES[gpu.compute_mode],
        "compute_cap": "{}.{}".format(*gpu.capability),
        "mig.mode.current": "Enabled" if gpu.mig else "Disabled",
        "accounting.mode": "Enabled" if gpu.accounting else "Disabled",
        "persistence_mode": "Enabled",
    }
    return {
        **{name: (value, "") for name, value in plain.items()},
        **{f"memory.{name}": (size // MIB, "MiB") for name, size in memory},
        "utilization.gpu": (nvml_calls.utilization(gpu), "%"),
    }


def _processes(gpu: Gpu) -> list[tuple[int, str, int]]:
    return [
        *((pid, "C", hardware.SERVER_BYTES) for pid in gpu.servers),
        *((each.client.pid, "M+C" if each.client.server else "C", each.used) for each in gpu.contexts),
    ]


def _process_name(gpu: Gpu, pid: int) -> str:
    return "nvidia-cuda-mps-server" if pid in gpu.servers else processes.command_line(pid).partition(" ")[0]


def _process(gpu: Gpu, pid: int, size: int) -> _Row:
    return {
        "pid": (pid, ""),
        "gpu_uuid": (gpu.uuid, ""),
        **dict.fromkeys(("name", "process_name"), (_process_name(gpu, pid), "")),
        **dict.fromkeys(("used_memory", "used_gpu_memory"), (size // MIB, "MiB")),
    }


def _query(query: str, sample: _Row, rows: list[_Row], options: dict[str, str]) -> list[str]:
    names, layout = [name.strip() for name in query.split(",")], options.get("--format", "csv").split(",")
    for name in names:
        if name not in sample:
            raise Refusal(2, f'Field "{name}" is not a valid field to query.\n')
    header = ", ".join(f"{name} [{sample[name][1]}]" if sample[name][1] else name for name in names)
    width = 1 if "nounits" in layout else 2
    lines = [", ".join(" ".join(map(str, row[name][:width])).strip() for name in names) for row in rows]
    return lines if "noheader" in layout else [header, *lines]


def _memory_limits(world: World, peer: Peer, gpus: list[Gpu], options: dict[str, str]) -> list[str]:
    def size(flag: str, default: int) -> str:
        text = options.get(flag, "default")
        if text not in ("max", "default") and not (text.isascii() and text.isdigit()):
            raise Refusal(2, f"{flag} must be a non-negative MebiByte value\n")
        return str(
            {"max": nvml_calls.NO_LIMIT, "default": default}.get(text) if text.isalpha() else int(text) * MIB
        )

    path, lines = options.get("--namespace", ""), []
    for gpu in gpus:
        if "--set" in options:
            soft, hard = size("--soft-limit", 0), size("--hard-limit", nvml_calls.NO_LIMIT)
            nvml_calls.set_limits(world, peer, str(gpu.handle), path, soft, hard)
            continue
        sizes = map(int, nvml_calls.get_limits(world, peer, str(gpu.handle), path).split(FS))
        lines.append(f"namespace: {path}")
        for label, value in zip(("soft limit", "hard limit", "current used"), sizes):
            lines.append(f"{label}: {min(value, gpu.total) // MIB} MiB")
    return lines
