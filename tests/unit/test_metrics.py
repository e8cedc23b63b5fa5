import shutil
import socket
import subprocess
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.view import FractionView, GpuView, NodeView
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.usage import metrics

GIB = 1 << 30
VIEW = NodeView(
    'n"1\\\n',
    (
        GpuView(0, "GPU-a", 81920, 9216, "hard", "timeslice"),
        GpuView(1, "GPU-b", 81920, None, None, None, faulty=True),
        GpuView(2, "GPU-c", 81920, 1024, "hard", None, full=True),
    ),
    (
        FractionView(
            11, 1000, "GPU-a", "timeslice", "hard", 20480, 40960, 8192, 9216, 50, 0.25, slowdown=1.5
        ),
        FractionView(12, 1001, "GPU-a", "timeslice", "hard", 2048, 2048, 1024, 1024, None, 0.025),
    ),
    over_limit_total=3,
    evictions_total=2,
    mps_restarts_total=1,
    spool_depth=4,
)


@pytest.fixture(scope="module")
def scraped():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    metrics.serve(f"127.0.0.1:{port}", lambda: VIEW)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=60) as answer:
        return answer.read().decode()


def test_each_figure_is_served_and_what_was_not_measured_has_no_sample(scraped):
    samples = [sample for family in text_string_to_metric_families(scraped) for sample in family.samples]
    assert {sample.labels["node"] for sample in samples} == {VIEW.node}
    values = {}
    for name, labels, value, *_ in samples:
        values.setdefault(name.removeprefix("slurm_fraction_"), {})[
            labels.get("job_id", labels.get("gpu"))
        ] = value
    assert values == {
        "job_memory_used_bytes": {"11": 8 * GIB, "12": GIB},
        "job_memory_peak_bytes": {"11": 9 * GIB, "12": GIB},
        "job_memory_request_bytes": {"11": 20 * GIB, "12": 2 * GIB},
        "job_memory_limit_bytes": {"11": 40 * GIB, "12": 2 * GIB},
        "job_share_ratio": {"11": 0.25, "12": 0.025},
        "job_sm_utilization_ratio": {"11": 0.5},
        "job_sm_utilization_normalized_ratio": {"11": 2},
        "job_slowdown_ratio": {"11": 1.5},
        "gpu_memory_bytes": {"0": 80 * GIB, "1": 80 * GIB, "2": 80 * GIB},
        "gpu_memory_used_bytes": {"0": 9 * GIB, "2": GIB},
        "gpu_memory_request_bytes": {"0": 22 * GIB, "1": 0, "2": 0},
        "gpu_fractions": {"0": 2, "1": 0, "2": 0},
        "gpu_healthy": {"0": 1, "1": 0, "2": 1},
        "gpu_ready": {"0": 1, "1": 0, "2": 0},
        "spool_depth": {None: 4},
        "over_limit_total": {None: 3},
        "evictions_total": {None: 2},
        "mps_restarts_total": {None: 1},
    }


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, from the package prometheus")
def test_promtool_finds_no_fault(scraped):
    done = subprocess.run(["promtool", "check", "metrics"], input=scraped, capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_a_port_in_use_is_named():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(FractionError, match="metrics_listen"),
    ):
        metrics.serve(f"127.0.0.1:{taken.getsockname()[1]}", lambda: VIEW)


def test_a_port_that_is_taken_is_served_once_it_is_free(monkeypatch, caplog):
    monkeypatch.setattr(metrics, "_RETRY_PAUSE", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = taken.getsockname()
        metrics.serve_when_possible(f"127.0.0.1:{address[1]}", lambda: VIEW)
        assert "going on without metrics" in caplog.text

    def answers():
        with socket.socket() as link:
            return link.connect_ex(address) == 0

    assert wait_until(answers, 60)
