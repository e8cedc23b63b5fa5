"""The HTML page, as a real browser lays it out."""

import html
import json
import os
import re
import shutil
import subprocess
from typing import get_args

import pytest
from support.reports import HEADER, jobstats, record, row, safely

from slurm_fraction.usage.report.figures.totals import By

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
WIDTHS = (1280, 360)
MAY = ("-S", "2026-05-01", "-E", "2026-06-01")
# The page allows no script, so it is measured from a frame around it.
MEASURE = """<script>onload = () => {
  const box = element => element.getBoundingClientRect();
  document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument;
    return {
      text: page.body.innerText,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      tables: [...page.querySelectorAll(".scroll")].map(scroll => ({
        heading: scroll.parentNode.querySelector("h2").innerText,
        overflow: scroll.scrollWidth - scroll.clientWidth,
        tallest: Math.max(...[...scroll.querySelectorAll("tr")].map(row => box(row).height)),
      })),
      charts: [...page.querySelectorAll(".chart")].map(chart => {
        const all = selector => [...chart.querySelectorAll(selector)].filter(each => each.offsetParent);
        const plot = all(".columns")[0], top = +all(".ticks small")[0].innerText.replaceAll(",", "");
        const value = pixels => pixels / plot.clientHeight * top, labels = all(".axis").map(box);
        return {
          titles: all(".x-title, .y-title").map(each => each.innerText),
          labels: labels.length,
          crowded: labels.some((label, at) => at && label.left < labels[at - 1].right),
          level: all("hr.level").map(line => value(box(plot).bottom - 1 - box(line).bottom)),
          columns: all(".columns > div").map(column =>
            [...column.querySelectorAll("i")].reduce((sum, part) => sum + value(box(part).height), 0)),
        };
      }),
    };
  }));
}</script>"""


def days(first, last):
    return f"2026-{first}T00:00:00|2026-{first}T00:00:00|2026-{last}T00:00:00"


LINES = [
    f"{HEADER}|Cluster|AllocTRES",
    row(1, times=days("04-01", "04-11")) + "|aurora|gres/shard=160",
    row(2, record(gpus=4), name="x" * 200, times=days("05-01", "05-11")) + "|aurora|gres/shard=640",
    row(3, jobstats(9, 9, 9), times=days("05-06", "05-21")) + "|aurora|gres/gpu=3",
    row(4, record(every_s=30, mem_series="25,110,50", sm_series="0,50,100")) + "|aurora|gres/shard=160",
]


def page(report, tmp_path, lines, *options):
    report(safely(lines), *options, "--html", str(tmp_path / "page.html"))
    return (tmp_path / "page.html").read_text()


def measured(scratch, pages, widths):
    """What the browser shows of each page, at each width."""
    if not BROWSER:
        pytest.skip("there is no Chromium")
    frames = [
        f'<iframe width="{width}" srcdoc="{html.escape(text)}"></iframe>'
        for text in pages
        for width in widths
    ]
    (scratch / "frames.html").write_text("<!DOCTYPE html>" + MEASURE + "".join(frames))
    argv = [BROWSER, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    argv += [
        "--disable-background-networking",
        "--disable-component-update",
        f"--user-data-dir={scratch}/own",
    ]
    argv += ["--no-sandbox"] * (os.geteuid() == 0)
    argv += ["--dump-dom", (scratch / "frames.html").as_uri()]
    dom = subprocess.run(argv, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))


@pytest.fixture(scope="module")
def shown(report, tmp_path_factory):
    """A month's page and a job's, each wide and narrow."""
    scratch = tmp_path_factory.mktemp("browser")
    month = page(report, scratch, LINES, *MAY, "--capacity=8", "--price=2.5", "--currency=$")
    return measured(scratch, (month, page(report, scratch, LINES, "-j", "4")), WIDTHS)


def large_site():
    """Names without a place to break them, every option of --gres, and a large cluster's hours."""
    lines = [f"{HEADER}|QOS|Partition|AllocTRES"]
    times = "2025-01-01T00:00:00|2025-05-01T00:00:00|2025-12-30T23:00:00"
    options = {"gpus": 512, "nodes": 64, "mode": "sm", "sm_max": 100, "weight": 4, "retry": 3}
    for job in range(40):
        name = f"{job % 15}{'W' * 60}"
        comment, tres = [
            (record(10496, 1300, limit=79360, sm=2, **options), "shard"),
            (record(10496, 7000, sm=100, slowdown="12.50", end="over_limit", **options), "shard"),
            (
                record(130560, None, seen_mib=123456, slowdown=None, sm=None, gpu_mib=143360, **options),
                "shard",
            ),
            (jobstats(*[17] * 8), "gpu"),
        ][job % 4]
        state = "OUT_OF_MEMORY" if job % 4 == 1 else "COMPLETED"
        names = f"{67108000 + job}_1000000|{name}|{name}|{name}"
        lines.append(f"{names}|{state}|{times}|{comment}|{name}|{name}|gres/{tres}:{name}=8")
    return lines


def test_every_table_fits_1100_pixels(report, tmp_path):
    options = ("--whole-gpus", "--price=1234.5", "--currency=EUR")
    pages = [page(report, tmp_path, large_site(), f"--by={by}", *options) for by in get_args(By)]
    frames = measured(tmp_path, pages, [1100])
    tables = [table for frame in frames for table in frame["tables"]]
    assert [frame["overflow"] for frame in frames] == [0] * len(pages)
    assert [table for table in tables if table["overflow"] or table["tallest"] > 200] == []
    # Each page has its groups, the whole GPUs and the jobs to shrink, and the first has every job too.
    assert len(tables) == 3 * len(pages) + 1


def test_nothing_overflows_and_every_axis_is_labelled(shown):
    assert [(frame["overflow"], len(frame["charts"])) for frame in shown] == [(0, 3), (0, 3), (0, 2), (0, 2)]
    for chart in (chart for frame in shown for chart in frame["charts"]):
        assert len(list(filter(None, chart["titles"]))) == 2
        assert chart["labels"] >= 2
        assert not chart["crowded"]


def test_a_director_sees_use_against_capacity_and_the_month_before(shown):
    for frame in shown[:2]:
        use = frame["charts"][0]
        assert use["columns"] == pytest.approx([2] * 5 + [5] * 5 + [3] * 10 + [0] * 11, abs=0.1)
        assert use["level"] == pytest.approx([8], abs=0.1)
        for words in (
            "GPU usage: aurora",
            "2026-04-01 to 2026-04-30",
            "$1,200.00",
            "before: $300.00 (+300%)",
        ):
            assert words in frame["text"]


def test_a_jobs_use_is_drawn_against_its_limit(shown):
    memory, sm = shown[2]["charts"]
    assert memory["columns"] + memory["level"] == pytest.approx([10, 44, 20, 40], abs=0.5)
    assert sm["columns"] == pytest.approx([0, 50, 100], abs=1)


def test_a_file_that_does_not_reach_back_is_not_compared(report, tmp_path):
    straddling = row(9, times=days("04-29", "05-02")) + "|aurora|gres/shard=160"
    assert "period before" not in page(report, tmp_path, [LINES[0], straddling, LINES[2]], *MAY)
