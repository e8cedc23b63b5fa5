"""Settings that are harmless on stock Slurm, and harm jobs or records once fractions run."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from slurm_fraction.site.files.edits import Editor
from slurm_fraction.site.inventory import slurm_settings
from slurm_fraction.site.inventory.cluster_gpus import Release
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.conf.files import SlurmConf
from slurm_fraction.slurm.conf.syntax import Statement, is_yes

#: This is longer than our prolog or epilog ever waits for the agent and for slurmctld.
HOOK_SECONDS = 720
#: Slurm's default for MessageTimeout.
MESSAGE_SECONDS = 10

_LOOPBACK = re.compile(r"(?i)localhost(\.localdomain)?|127\.[\d.]+|::1")


class Fix(NamedTuple):
    """A setting with the value that it must get, and the problem that the present value would cause."""

    key: str
    value: str
    #: The line that has the harmful value, or None if that value is Slurm's default.
    line: Statement | None
    problem: str


def find(conf: SlurmConf, shared_nodes: Collection[str], release: Release | None) -> Iterator[Fix]:
    if shared_nodes:
        yield from _timeouts(conf)
        if release and release < releases.PROLOG_WAIT_IN_SECONDS:
            yield from _message_timeout(conf)
        yield from _database_host(conf, shared_nodes)
        yield from _device_memory(conf)


def edit(editor: Editor, conf: SlurmConf, shared_nodes: Collection[str], release: Release) -> list[str]:
    """Make the changes, and return what the admin should know about them."""
    notes = []
    for fix in find(conf, shared_nodes, release):
        if fix.line:
            editor.change(fix.line, fix.key, fix.value)
        else:
            editor.append_setting(fix.key, fix.value)
        notes.append(f"{fix.key} becomes {fix.value}, because {fix.problem}.")
    return notes


def _timeouts(conf: SlurmConf) -> Iterator[Fix]:
    for key in ("PrologEpilogTimeout", "PrologTimeout", "EpilogTimeout"):
        seconds = conf.get(key) or ""
        if re.fullmatch("[0-9]{1,5}", seconds) and 0 < int(seconds) < HOOK_SECONDS:
            problem = f"Slurm would drain a node whose hook waits over {seconds} s for the agent or slurmctld"
            yield Fix(key, str(HOOK_SECONDS), conf.setting(key)[-1], problem)


def _message_timeout(conf: SlurmConf) -> Iterator[Fix]:
    key = "MessageTimeout"
    seconds = conf.get(key) or ""
    if re.fullmatch("[0-9]{1,5}", seconds) and int(seconds) < MESSAGE_SECONDS:
        problem = f"with a {key} of {seconds} s, this Slurm can drain a node on which many jobs start at once"
        yield Fix(key, str(MESSAGE_SECONDS), conf.setting(key)[-1], problem)


def _database_host(conf: SlurmConf, shared_nodes: Collection[str]) -> Iterator[Fix]:
    """Replace a loopback address for slurmdbd by the controller's, so that the nodes can reach it too.

    slurmdbd listens on every address of its host, so the new address works for slurmctld as well.
    """
    key = "AccountingStorageHost"
    if not slurm_settings.has_database(conf) or not _LOOPBACK.fullmatch(conf.get(key) or "localhost"):
        return
    first = next((line.get("SlurmctldHost") for line in conf.setting("SlurmctldHost")), None)
    name, _, address = (first or conf.get("ControlMachine") or "").rstrip(")").partition("(")
    address = address or conf.get("ControlAddr") or name
    if address and not _LOOPBACK.fullmatch(address) and set(shared_nodes) != {name}:
        problem = "the GPU nodes write usage records to slurmdbd, and would look for it on their own host"
        yield Fix(key, address, next(reversed(conf.setting(key)), None), problem)


def _device_memory(conf: SlurmConf) -> Iterator[Fix]:
    """Turn off Slurm's own cap on GPU memory. It applies only to shards, and all of those are ours."""
    key = "ConstrainDeviceMemory"
    line = next((line for line in reversed(conf.beside("cgroup.conf")) if line.pair(key)), None)
    if line and is_yes(line.get(key)):
        problem = "Slurm would cap each step at its own shards, often one, and contend with the agent's cap"
        yield Fix(key, "no", line, problem)
