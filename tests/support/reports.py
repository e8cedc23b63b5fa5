"""Rows of a saved `sacct -P`, for `report` to read."""

import base64
import gzip
import io
import json

from slurm_fraction.core.config import Config
from slurm_fraction.core.record import Record
from slurm_fraction.usage.report.invoices.evidence import Evidence
from slurm_fraction.usage.report.invoices.hardware import SiteHardware
from slurm_fraction.usage.report.sacct.saved import SavedOutput
from slurm_fraction.usage.report.sacct.selection import Selection
from slurm_fraction.usage.report.source import Assumptions, LiveCluster, Source

HEADER = "JobID|JobName|User|Account|State|Submit|Start|End|AdminComment"
TIMES = "2026-03-02T09:50:00|2026-03-02T10:00:00|2026-03-02T12:00:00"
#: What sacct can print as gres/gpumem for INFINITE64, NO_VAL64 and sums of NVML's "not available".
NO_SIZES = ("NONE", "18446744073709551614", "18446744073709551616.00", "16384P", "17179869184G", "16777216T")


def record(req=40960, peak=9216, sm=20, end="ok", gpus=1, mode="timeslice", limit=None, **extra):
    usage, keys = (peak, peak and peak // 2, sm, end), {"gpu_mib": 81920, "slowdown": 1, **extra}
    return Record(mode, "hard", gpus, req, limit or req, *usage).plus(**keys)


def jobstats(*used_gib, busy=10, total_gib=80):
    """As Jobstats writes it, for one node."""
    node = {
        "gpu_used_memory": {str(at): gib * 2**30 for at, gib in enumerate(used_gib)},
        "gpu_total_memory": {str(at): total_gib * 2**30 for at in range(len(used_gib))},
        "gpu_utilization": {str(at): busy for at in range(len(used_gib))},
    }
    return packed({"nodes": {"n1": {"cpus": 4, **node}}, "total_time": 7200, "gpus": len(used_gib)})


def packed(value):
    return "JS1:" + base64.b64encode(gzip.compress(json.dumps(value).encode())).decode()


def row(job=1, comment=None, name="train", user="alice", state="COMPLETED", times=TIMES):
    return f"{job}|{name}|{user}|lab|{state}|{times}|{record() if comment is None else comment}"


def safely(lines):
    """As sacct prints them with a delimiter that no user knows, which an invoice needs beside JobName."""
    return [line.replace("|", "|0123abcd|") for line in lines]


def source_of(text, nodes=None, **assumed):
    """A saved file's runs. With `nodes`, those that sinfo lists, it stands for sacct's own output."""
    saved = SavedOutput(io.BytesIO(text.encode()), "jobs")
    assume = Assumptions(1024, SiteHardware(Config()), **assumed)
    cluster = nodes and LiveCluster(lambda ids, steps: [], lambda: nodes, tuple)
    return Source(saved, Selection(allusers=True), assume, lambda row: Evidence(()), cluster)
