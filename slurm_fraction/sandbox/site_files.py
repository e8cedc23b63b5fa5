"""The files of a stock Slurm site, as its admin would have written them before hearing of fractions."""

from __future__ import annotations

import os
import pwd
import secrets
import shlex
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from slurm_fraction.core.config import Config, Model
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.sandbox import host
from slurm_fraction.sandbox.layout import Sandbox, is_search_path
from slurm_fraction.slurm import releases

CLUSTER = "sandbox"


class Gpus(NamedTuple):
    """What Slurm and the agent must be told about the GPUs, simulated or real."""

    device_files: dict[str, list[Path]]
    plugstack_lines: list[str]
    cgroup_root: str


def shards_per_gpu(gpu_memory_mib: int) -> int:
    return Model(gpu_memory_mib).usable_mib // Config().shard_mib


def write_accounting(sandbox: Sandbox) -> None:
    """Write what munged and slurmdbd need, so that they can start before the GPUs exist."""
    _write(sandbox.etc / "munge.key", secrets.token_hex(64), 0o600)
    settings = f"""\
AuthType=auth/munge
AuthInfo=socket={sandbox.sockets}/munge.sock
CommunicationParameters=NoInAddrAny
DbdHost=localhost
DbdAddr=127.0.0.1
DbdPort={sandbox.ports["slurmdbd"]}
MessageTimeout=30
SlurmUser={_user()}
PidFile={sandbox.private}/slurmdbd.pid
LogFile={sandbox.log("slurmdbd")}
StorageType=accounting_storage/mysql
# localhost means the socket in MYSQL_UNIX_PORT. The database has no TCP port.
StorageHost=localhost
StorageUser={CLUSTER}
StorageLoc={CLUSTER}
{_plugin_dir()}"""
    _write(sandbox.etc / "slurmdbd.conf", settings, 0o600)


def write_cluster(sandbox: Sandbox, gpus: Gpus) -> None:
    _write(sandbox.slurm_conf, _slurm_conf(sandbox))
    _write(sandbox.etc / "gres.conf", _gres_conf(sandbox, gpus))
    _write(sandbox.etc / "plugstack.conf", "".join(f"{line}\n" for line in gpus.plugstack_lines))
    if sandbox.options.real_cgroups:
        # No ConstrainDevices: the GPUs' files are links to /dev/null, which jobs would then be denied.
        _write(sandbox.etc / "cgroup.conf", "CgroupPlugin=cgroup/v2\n")
    elif host.slurm_release() >= releases.CGROUP_PLUGIN_DISABLED:
        _write(sandbox.etc / "cgroup.conf", "CgroupPlugin=disabled\n")
    else:
        # slurmd insists on a plugin. That for v1 touches nothing until it is used; that for v2 needs systemd.
        _write(sandbox.etc / "cgroup.conf", "CgroupPlugin=cgroup/v1\n")
    _write(sandbox.etc / "site_task_prolog", _task_prolog(sandbox), 0o755)
    _write(sandbox.root / "bin" / "slurm-fraction", _shim(sandbox), 0o755)
    if sandbox.options.site != "bare":
        _write(sandbox.fraction_yaml, _fraction_yaml(sandbox, gpus.cgroup_root))


def _write(path: Path, text: str, mode: int = 0o644) -> None:
    path.touch(mode)
    path.write_text(text, encoding="utf-8")


def _plugin_dir() -> str:
    """A Slurm that was moved after it was built would look for its plugins in the old place."""
    beside = Path(host.program("slurmd")).parents[1] / "lib" / "slurm"
    return f"PluginDir={beside}\n" if beside.joinpath("auth_munge.so").exists() else ""


def _user() -> str:
    return pwd.getpwuid(os.geteuid()).pw_name


def _slurm_conf(sandbox: Sandbox) -> str:
    options = sandbox.options
    gres, names = f"gpu:{options.model}:{options.gpus}", ["gpu"]
    if options.site == "bare":
        gres += f",shard:{options.model}:{options.gpus * shards_per_gpu(options.gpu_memory_mib)}"
        names.append("shard")
    nodes = "\n".join(
        f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={sandbox.ports[node]} "
        f"CPUs=128 RealMemory=1048576 Gres={gres}"
        for node in options.node_names
    )
    return f"""\
ClusterName={CLUSTER}
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={sandbox.ports["slurmctld"]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
MessageTimeout=30
SlurmUser={_user()}
SlurmdUser={_user()}
AuthType=auth/munge
AuthInfo=socket={sandbox.sockets}/munge.sock
MailProg=/bin/true
{_plugin_dir()}
StateSaveLocation={sandbox.root}/state/slurmctld
SlurmdSpoolDir={sandbox.sockets}/spool/%n
SlurmctldPidFile={sandbox.private}/slurmctld.pid
SlurmdPidFile={sandbox.private}/slurmd-%n.pid
SlurmctldLogFile={sandbox.log("slurmctld")}
SlurmdLogFile={sandbox.log("slurmd-%n")}

ProctrackType=proctrack/{"cgroup" if options.real_cgroups else "linuxproc"}
TaskPlugin=task/{"cgroup" if options.real_cgroups else "none"}
TaskProlog={sandbox.etc}/site_task_prolog
MpiDefault=none
PropagateResourceLimits=NONE
KillWait=2
ReturnToService=2
# The nodes claim more CPUs and memory than the host has, so that only GPUs make a job wait.
SlurmdParameters=config_overrides

SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1024
PriorityType=priority/multifactor
PriorityWeightQOS=1000
SchedulerType=sched/backfill
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=2

AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort={sandbox.ports["slurmdbd"]}
AccountingStoragePass={sandbox.sockets}/munge.sock
AccountingStorageTRES={",".join(f"gres/{name}" for name in names)}
AccountingStoreFlags=job_comment

GresTypes={",".join(names)}
{nodes}
PartitionName=gpu Nodes={",".join(options.node_names)} Default=YES MaxTime=INFINITE State=UP
"""


def _gres_conf(sandbox: Sandbox, gpus: Gpus) -> str:
    kinds = ["Name=gpu"]
    if sandbox.options.site == "bare":
        kinds.append(f"Name=shard Count={shards_per_gpu(sandbox.options.gpu_memory_mib)}")
    return "".join(
        f"NodeName={node} {kind} Type={sandbox.options.model} File={file}\n"
        for node in sandbox.options.node_names
        for kind in kinds
        for file in gpus.device_files[node]
    )


def _task_prolog(sandbox: Sandbox) -> str:
    lines = [
        "#!/bin/sh",
        "# Gives every task what a real node has system-wide, also under --export=NONE.",
        'prepend() { case :$3: in *:"$2":*) ;; *) echo "export $1=$2${3:+:$3}" ;; esac; }',
    ]
    for name, value in sandbox.variables().items():
        if is_search_path(name):
            lines.append(f'prepend {name} {shlex.quote(value)} "${{{name}-}}"')
        else:
            lines.append(f'[ -n "${{{name}-}}" ] || echo {shlex.quote(f"export {name}={value}")}')
    return "\n".join([*lines, ""])


def _shim(sandbox: Sandbox) -> str:
    lines = [
        "#!/bin/sh",
        "# Finds the sandbox's Slurm and driver even under `env -i`, as a real node's command would.",
        'prepend() { case :$3: in *:"$2":*) export "$1=$3" ;; *) export "$1=$2${3:+:$3}" ;; esac; }',
    ]
    for name, value in sandbox.variables().items():
        if is_search_path(name):
            lines.append(f'prepend {name} {shlex.quote(value)} "${{{name}-}}"')
        else:
            lines.append(f'[ -n "${{{name}-}}" ] || export {name}={shlex.quote(value)}')
    return "\n".join([*lines, f'exec {shlex.quote(sandbox.python)} -I -m slurm_fraction "$@"', ""])


def _fraction_yaml(sandbox: Sandbox, cgroup_root: str) -> str:
    options = sandbox.options
    paths = {
        "run_dir": str(sandbox.run_dir("%n")),
        "state_dir": str(sandbox.state_dir("%n")),
        "cgroup_root": cgroup_root,
    }
    slurm_bin = os.path.dirname(host.program("scontrol"))
    if slurm_bin not in host.SYSTEM_PATH.split(":"):
        paths["slurm_bin"] = slurm_bin
    settings: dict[str, Any] = {
        "version": 1,
        "models": {options.model: {"memory": format_mib(options.gpu_memory_mib)}},
        "driver": options.driver,
        "placement": options.placement,
        "several_gpus": True,
        "mix_whole_gpus": True,
        "paths": paths,
    }
    if options.sm_gpus:
        last = list(range(options.gpus - options.sm_gpus, options.gpus))
        sm_gpus = "all" if options.sm_gpus == options.gpus else last
        settings["nodes"] = [{"names": ",".join(options.node_names), "sm_gpus": sm_gpus}]
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
