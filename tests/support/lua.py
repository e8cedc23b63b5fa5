"""Running the Lua plugins outside Slurm, under each Lua version, on made-up sites."""

from __future__ import annotations

import json
import os
import re
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from slurm_fraction.core import hostlist, resources
from slurm_fraction.core.config import Config
from slurm_fraction.core.request import Mode, read_submitted
from slurm_fraction.site.files import templates
from slurm_fraction.site.hooks import history_directory, lua_settings
from slurm_fraction.site.inventory.cluster_gpus import Inventory, SlurmGpu, SlurmNode

INTERPRETERS = ("lua5.1", "lua5.2", "lua5.3", "lua5.4")
SHIPPED = resources.shipped("etc/lua")
OWNER = 424242
H100_SHARDS, A100_SHARDS = 310, 155
TIMESLICE, SM = Mode.TIMESLICE, Mode.SM

IN_20G_JOB = {
    "SLURM_JOB_ID": "7",
    "SLURM_FRACTION_JOB_ID": "7",
    "SLURM_FRACTION_LEVEL": "hard",
    "SLURM_FRACTION_MODE": "timeslice",
    "SLURM_FRACTION_REQUEST_MIB": "20480",
    "SLURM_FRACTION_LIMIT_MIB": "20480",
}

_HOST = Path(__file__).with_name("lua_host.lua")
_NO_VAL, _NO_VAL16 = 0xFFFFFFFE, 0xFFFE
_UNSET = {
    **dict.fromkeys(("min_nodes", "max_nodes", "num_tasks", "het_job_offset", "time_limit"), _NO_VAL),
    **dict.fromkeys(
        ("ntasks_per_node", "ntasks_per_tres", "sockets_per_node", "cpus_per_task", "shared"), _NO_VAL16
    ),
    "requeue": _NO_VAL16,
    **dict.fromkeys(("begin_time", "bitflags"), 0),
}
_CLIENT_UNSET = {"nodes": "1-0", "deadline": "Unknown", "jobid": "unset", "cpus-per-gpu": "0", "wrap": "true"}


def gpus(count, model="h100", mode=TIMESLICE, gres_type="", shards=None):
    """GPUs for `node`. They are typed as their model unless `gres_type` says otherwise."""
    size = {"h100": H100_SHARDS, "a100": A100_SHARDS}.get(model, 0) if shards is None else shards
    return [(model, model if gres_type == "" else gres_type, size, mode)] * count


@dataclass(frozen=True)
class PlacedNode(SlurmNode):
    partitions: tuple = ()


def node(name, specs, driver=620, partitions=("gpu",), cpus=128):
    devices = tuple(SlurmGpu(index, *spec) for index, spec in enumerate(specs))
    return PlacedNode(name, devices, driver, cpus, partitions)


@dataclass
class Outcome:
    code: int
    job: dict
    message: str
    log: str
    #: For a site that `is_traced`: the `calls` between modules, and the modules `loaded` after the plugin.
    trace: dict | None = None

    def accepted(self):
        assert (self.code, self.log) == (0, ""), self
        return self.job

    def refusal(self):
        assert self.code != 0, self
        assert not self.log, self
        assert self.message.startswith("slurm-fraction: "), self
        return self.message


def request_of(job):
    """The request in a job that the plugin has accepted, as `key=value;...` without its history's key."""
    entry = job.get("tres_per_socket", "").partition("sf1/")[2].removesuffix(":0")
    return re.sub(";key=[0-9]+", "", entry.replace("/", "="))


def submitted(job):
    """The request in such a job as the agent reads it."""
    return read_submitted(job.get("tres_per_socket", ""), "")


class Host:
    """A Lua interpreter that runs lua_host.lua, and serves one case after another."""

    def __init__(self, interpreter):
        self.interpreter, self._process = interpreter, None

    def ask(self, case):
        if self._process is None:
            self._process = subprocess.Popen(
                [self.interpreter, _HOST, SHIPPED],
                # With an empty slurm.conf, the squeue that cli_filter may run fails without calling anyone.
                env={"PATH": os.environ["PATH"], "SLURM_CONF": os.devnull},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
            )
        try:
            print(templates.literal(case), file=self._process.stdin, flush=True)
            answer = self._process.stdout.readline()
            assert answer, "Lua has exited; its error is in the captured stderr"
            return json.loads(answer)
        except BaseException:
            self.close()
            raise

    def close(self):
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None


class Site:
    """The plugins for a cluster of `nodes`. A file in `directory` replaces the shipped one of its name."""

    def __init__(self, directory, host, nodes, release=(22, 5), sharing=False, foreign=(), **config):
        window = config.pop("backfill_minutes", None)
        defaults = {name: config.pop(name) for name in ("requeues", "appends") if name in config}
        self.directory, self.host, self.release = directory, host, release
        self.partitions = {"gpu": {"flag_default": 1, "max_share": 1}, "cpu": {"max_share": 1}}
        for name in {name for each in nodes for name in each.partitions}:
            members = hostlist.fold(each.name for each in nodes if name in each.partitions)
            self.partitions.setdefault(name, {"max_share": 1})["nodes"] = members
        for partition in self.partitions.values():
            partition.update(default_time=_NO_VAL, max_time=_NO_VAL + 1, state_up=3)
        #: The site's own rules, as the text of a Lua table.
        self.rules = None
        self.is_traced = False
        apart = config.get("mix_whole_gpus") is False
        inventory = Inventory(
            tuple(nodes), sharing, release, foreign, ("nvme", "nvram"), apart, {}, str(directory), window
        )
        inventory = replace(inventory, **defaults)
        (directory / history_directory.NAME).mkdir(parents=True)
        (directory / "settings.lua").write_text(lua_settings.render(Config(**config), inventory))

    def evaluate(self, code, *values):
        """The list that Lua code returns. It gets the plugins' `use` and then `values` as its `...`."""
        result = self._run({"call": "evaluate", "code": code, "values": values})
        return [result[str(index + 1)] for index in range(len(result))]

    def listed(self, gres):
        """A `--gres` value as this release's clients send it."""
        prefix = "gres/" if self.release >= (23, 11) else "gres:"
        return ",".join(prefix + item for item in gres.split(","))

    def submit(self, gres=None, after=(), uid=OWNER, jobs=None, is_stale=False, **fields):
        """`after` lists what the same plugin handles first: a request, a job of root's, or a command.

        `jobs` is `slurm.jobs`, which Slurm has renewed for this call unless it `is_stale`.
        """
        job = {**_UNSET, "tres_per_node": gres and self.listed(gres), **fields}
        case = {"call": "submit", "job": job, "uid": uid, "earlier": after}
        return self._call({**case, "jobs": jobs, "is_stale": is_stale})

    def modify(self, record, uid=OWNER, **change):
        record = {"job_id": 7, "job_state": 0, "partition": "gpu", **record}
        return self._call({"call": "modify", "job": {**_UNSET, **change}, "record": record, "uid": uid})

    def client(self, command, gres=None, env=None, **options):
        options = {name.replace("_", "-"): value for name, value in options.items()}
        job = {**_CLIENT_UNSET, "type": command, "gres": gres and self.listed(gres), **options}
        return self._call({"call": "pre_submit", "job": job}, env)

    def measure(self, calls, most_steps):
        """Each call's cost in one plugin (see lua_host.lua), the fields that were read, and the log."""
        calls = [{**call, "job": {**_UNSET, **call["job"]}} for call in calls]
        return self._run({"call": "measure", "calls": calls, "most_steps": most_steps})

    def _call(self, case, env=None):
        return Outcome(**self._run(case, env))

    def _run(self, case, env=None):
        case = {**case, "partitions": self.partitions, "has_sharing_flag": self.release >= (23, 11)}
        case.update(rules=self.rules, directory=str(self.directory), env=env or {})
        if self.is_traced:
            case["trace"] = {"calls": {}, "loaded": {}}
        return self.host.ask(case)
