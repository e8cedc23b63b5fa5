"""Parts as an agent would hand them to accounting."""

from slurm_fraction.core.request import Level, Request
from slurm_fraction.node.state.part import End, Part, Run

REQUEST = "sf1:mode=timeslice;cap=na;gpus=1;req_mib=20480;limit_mib=20480;peak_mib=na;avg_mib=na;sm_pct=na"


def run(job_id=7, start_time=1000, nodes=("n1",), address=None):
    return Run(int(job_id), address or str(job_id), start_time, 0, tuple(nodes))


def part(of=None, node="n1", **figures):
    usual = {"request": Request(), "level": Level.HARD, "end": End.OK, "gpus": 1, "gpu_mib": 79360}
    sizes = {"req_mib": 20480, "limit_mib": 20480, "peak_mib": 7680, "avg_mib": 7012, "sm_pct": 43}
    return Part(of or run(), node, **{**usual, **sizes, **figures})
