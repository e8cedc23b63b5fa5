"""The Prometheus endpoint. The agent runs it as an unprivileged child: `python -m ... HOST:PORT`."""

from __future__ import annotations

import contextlib
import json
import logging
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.logs import log_to_stderr
from slurm_fraction.core.sizes import MIB
from slurm_fraction.core.stored import rebuild
from slurm_fraction.core.view import FractionView, GpuView, NodeView

log = logging.getLogger(__name__)

_RETRY_PAUSE = 5.0


def _bytes(mib: int | None) -> int | None:
    return None if mib is None else mib * MIB


def _sm_ratio(fraction: FractionView, of: float = 1) -> float | None:
    return None if fraction.sm_pct is None or of <= 0 else fraction.sm_pct / 100 / of


_PER_FRACTION: tuple[tuple[str, str, Callable[[FractionView], float | None]], ...] = (
    ("memory_used_bytes", "GPU memory that the job uses.", lambda f: _bytes(f.used_mib)),
    ("memory_peak_bytes", "The most GPU memory that the job has used.", lambda f: _bytes(f.peak_mib)),
    ("memory_request_bytes", "GPU memory guaranteed to the job.", lambda f: _bytes(f.req_mib)),
    ("memory_limit_bytes", "GPU memory that the job may not pass.", lambda f: _bytes(f.limit_mib)),
    ("share_ratio", "The job's share of the GPU's shards.", lambda f: f.share),
    ("sm_utilization_ratio", "Share of time in which the job's kernels ran.", _sm_ratio),
    (
        "sm_utilization_normalized_ratio",
        "SM utilization divided by the job's share of the GPU. Above 1, it uses its neighbours' idle time.",
        lambda f: _sm_ratio(f, f.share),
    ),
    ("slowdown_ratio", "About how many times as long the job's work takes as alone.", lambda f: f.slowdown),
)


def families(view: NodeView) -> Iterator[Metric]:
    """The metrics of one moment. What was not measured has no sample."""

    def gauge(name: str, text: str, samples: list[tuple[dict[str, str], float | None]]) -> Metric:
        family = GaugeMetricFamily(f"slurm_fraction_{name}", text)
        for labels, value in samples:
            if value is not None:
                family.add_sample(family.name, {"node": view.node, **labels}, value)
        return family

    index = {gpu.uuid: str(gpu.index) for gpu in view.gpus}

    def of_gpu(uuid: str) -> dict[str, str]:
        return {"gpu": index.get(uuid, ""), "uuid": uuid}

    def of_job(f: FractionView) -> dict[str, str]:
        return {
            **of_gpu(f.gpu_uuid),
            "job_id": str(f.job_id),
            "uid": str(f.uid),
            "mode": f.mode,
            "level": f.level,
            **f.labels,
        }

    for name, text, read in () if view.hides_jobs else _PER_FRACTION:
        yield gauge(f"job_{name}", text, [(of_job(f), read(f)) for f in view.fractions])

    gpus = [(of_gpu(g.uuid), g, [f for f in view.fractions if f.gpu_uuid == g.uuid]) for g in view.gpus]
    yield gauge("gpu_memory_bytes", "The GPU's memory.", [(at, _bytes(g.total_mib)) for at, g, _ in gpus])
    yield gauge(
        "gpu_memory_used_bytes",
        "GPU memory in use by anyone.",
        [(at, _bytes(g.used_mib)) for at, g, _ in gpus],
    )
    yield gauge(
        "gpu_memory_request_bytes",
        "GPU memory guaranteed to fractions.",
        [(at, _bytes(sum(f.req_mib for f in held))) for at, _, held in gpus],
    )
    yield gauge(
        "gpu_fractions", "Jobs that hold a fraction of the GPU.", [(at, len(held)) for at, _, held in gpus]
    )
    yield gauge(
        "gpu_healthy",
        "1 if no fault keeps fractions off the GPU.",
        [(at, int(not g.faulty)) for at, g, _ in gpus],
    )
    yield gauge(
        "gpu_ready",
        "1 if a new fraction would be admitted.",
        [(at, int(bool(g.level) and not g.full)) for at, g, _ in gpus],
    )
    yield gauge("spool_depth", "Usage records that sacct does not show yet.", [({}, view.spool_depth)])

    for name, text, count in (
        ("over_limit", "Jobs that were stopped for passing their memory limit.", view.over_limit_total),
        ("evictions", "Jobs that were evicted from burst memory.", view.evictions_total),
        ("refusals", "Jobs that Slurm placed here and the agent did not let start.", view.refusals_total),
        ("mps_restarts", "MPS daemons that had to be restarted.", view.mps_restarts_total),
    ):
        counter = CounterMetricFamily(f"slurm_fraction_{name}", text, labels=["node"])
        if count is not None:
            counter.add_metric([view.node], count)
        yield counter


def serve(listen: str, view: Callable[[], NodeView]) -> None:
    """Answer scrapes at `HOST:PORT`, on a daemon thread."""

    class Agent(Collector):
        def collect(self) -> Iterator[Metric]:
            return families(view())

    registry = CollectorRegistry()
    registry.register(Agent())
    host, _, port = listen.rpartition(":")
    try:
        start_http_server(int(port), host.strip("[]") or "0.0.0.0", registry)
    except (OSError, ValueError, OverflowError) as error:
        raise FractionError(f"cannot serve metrics at {listen} (metrics_listen)") from error


def serve_when_possible(listen: str, view: Callable[[], NodeView]) -> None:
    """As `serve`, but a port that is taken is only logged, and tried again until it is free."""

    def retry() -> None:
        while True:
            time.sleep(_RETRY_PAUSE)
            with contextlib.suppress(FractionError):
                serve(listen, view)
                log.info("now serving metrics at %s", listen)
                return

    try:
        serve(listen, view)
    except FractionError as error:
        log.error("%s; going on without metrics until that works", describe(error))
        threading.Thread(target=retry, name="metrics", daemon=True).start()


def main(listen: str) -> None:
    log_to_stderr()
    asking, views = threading.Lock(), queue.SimpleQueue[str]()

    def view() -> NodeView:
        with asking:
            print(flush=True)
            found = json.loads(views.get())
        gpus = tuple(rebuild(GpuView, gpu) for gpu in found["gpus"])
        fractions = tuple(rebuild(FractionView, fraction) for fraction in found["fractions"])
        return rebuild(NodeView, found, gpus=gpus, fractions=fractions)

    serve_when_possible(listen, view)
    for line in sys.stdin:
        views.put(line)


if __name__ == "__main__":
    main(sys.argv[1])
