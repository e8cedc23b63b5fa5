"""A study as a table with bars, as JSON, and as an SVG chart."""

from __future__ import annotations

import html
import math
import textwrap
from collections.abc import Iterator
from typing import Any

from slurm_fraction.planner.simulator.pack import DEMAND_PCT
from slurm_fraction.planner.simulator.study import Study
from slurm_fraction.text import terminal
from slurm_fraction.text.terminal import Column

#: A figure's key, title and format, and how soon it goes from a narrow terminal.
_COLUMNS = {
    "pack": [
        ("allocated_pct", "ALLOCATED", "{:.2f}%", 0),
        ("allocated_sd", "SD", "{:.2f}", 3),
        ("allocated_at_100_pct", "AT 100%", "{:.2f}%", 2),
        ("fragmented_pct", "FRAGMENTED", "{:.2f}%", 0),
        ("idle_pct", "IDLE", "{:.2f}%", 0),
        ("jobs_placed", "PLACED", "{:,.0f}", 1),
        ("jobs_dropped", "DROPPED", "{:,.0f}", 1),
    ],
    "replay": [
        ("utilization_pct", "UTIL", "{:.1f}%", 0),
        ("fragmented_pct", "FRAG", "{:.1f}%", 3),
        ("mean_turnaround_hours", "TURNAROUND", "{:.2f}", 0),
        ("slowdown", "SLOWDOWN", "{:.2f}", 1),
        ("jobs_timed_out", "TIMEOUTS", "{:,.0f}", 0),
        ("mean_wait_hours", "WAIT", "{:.2f}", 0),
        ("p95_wait_hours", "P95", "{:.1f}", 4),
        ("max_wait_hours", "MAX", "{:.1f}", 0),
        ("multi_gpu_wait_hours", "MULTI", "{:.1f}", 2),
        ("jobs_completed", "DONE", "{:,.0f}", 5),
        ("weighted_completions", "W-DONE", "{:,.0f}", 0),
        ("weighted_gpu_hours", "W-HOURS", "{:,.0f}", 2),
    ],
}
_LEGENDS = {
    "pack": f"Shares of all GPU memory, once demand has reached {DEMAND_PCT}% of it.",
    "replay": "TURNAROUND is the mean time from submission to end, in hours.\n"
    "SLOWDOWN is the jobs' run time over their run time alone.\n"
    "Waits are in hours: the mean, p95, maximum, and the mean of multi-GPU jobs.\n"
    "W-DONE and W-HOURS are completed jobs and GPU-hours, weighted by priority.",
}
_BARS = {
    "pack": [("allocated_pct", "Allocated", "{:.1f}%")],
    "replay": [
        ("mean_turnaround_hours", "Mean turnaround", "{:.2f} h"),
        ("weighted_completions", "Weighted completions", "{:,.0f}"),
        ("mean_wait_hours", "Mean wait", "{:.2f} h"),
    ],
}
#: A curve's key, its title, and the title and the end of its x axis.
_PANELS = {
    "pack": [("curve", "GPU memory allocated (%)", "Demand (% of GPU memory)", DEMAND_PCT)],
    "replay": [
        ("utilization_curve", "Utilisation (%)", "Time (% of the horizon)", 100),
        ("waiting_curve", "Jobs waiting", "Time (% of the horizon)", 100),
    ],
}
_COLOURS = (
    *("#999999", "#e69f00", "#56b4e9", "#009e73", "#0072b2"),
    *("#d55e00", "#cc79a7", "#000000", "#8c564b", "#9467bd", "#17becf"),
)
_LEFT, _WIDTH, _HEIGHT, _PANEL = 70, 520, 220, 310
_NOTE_CHARACTERS, _NOTE_LINE = 100, 18


def as_json(study: Study) -> dict[str, Any]:
    """The top level repeats the figures of the last policy asked for."""
    results = [
        {
            "policy": scenario.policy,
            "sharing": scenario.sharing,
            **{k: _rounded(v) for k, v in figures.items()},
        }
        for scenario, figures in study.results
    ]
    chosen = [result for result in results if result["sharing"] in ("mixed", "dynamic")][-1]
    sm = study.suggested_sm_gpus
    return {
        "version": 1,
        "experiment": study.experiment,
        "gpus": study.gpus,
        "jobs": study.jobs,
        **{key: value for key, value in chosen.items() if not key.endswith("curve")},
        "suggested_pools": None if sm is None else {"sm": sm, "timeslice": study.gpus - sm},
        "notes": study.notes,
        "results": results,
    }


def _rounded(value: Any) -> Any:
    if isinstance(value, list):
        return [round(point, 2) for point in value]
    return None if value is None else round(value, 4)


def as_text(study: Study, width: int | None) -> Iterator[str]:
    mixed = study.results[0][0].sharing == "mixed"
    sizes = f"{terminal.count(study.jobs, 'job')} on {terminal.count(study.gpus, 'GPU')}"
    yield f"{sizes}; modes {'may share' if mixed else 'never share'} a GPU.\n"
    shown = _COLUMNS[study.experiment]
    columns = [Column("POLICY"), *(Column(title, True, expendable) for _, title, _, expendable in shown)]
    rows = [
        [
            scenario.label,
            *("" if figures[key] is None else form.format(figures[key]) for key, _, form, _ in shown),
        ]
        for scenario, figures in study.results
    ]
    yield from terminal.table(columns, rows, width)
    yield f"\n{_LEGENDS[study.experiment]}"
    if study.experiment == "replay" and any(scenario.policy == "spread" for scenario, _ in study.results):
        yield "Slurm does `spread-in-node` by default, `spread` in a partition for fractions, and `backfill`"
        yield "with `spread: false`."
    indent = max(len(scenario.label) for scenario, _ in study.results)
    for key, title, form in _BARS[study.experiment]:
        top = 100 if key.endswith("_pct") else max(figures[key] for _, figures in study.results) or 1
        yield f"\n{title}"
        for scenario, figures in study.results:
            bar = terminal.bar(figures[key] / top, 40)
            yield f"  {scenario.label:{indent}}  {bar} {form.format(figures[key])}"
    yield ""
    if (sm := study.suggested_sm_gpus) is not None:
        yield f"Suggested pools, in GPUs: {sm:,} for mode:sm and {study.gpus - sm:,} for mode:timeslice."
    yield from map(terminal.printable, study.notes)


def as_svg(study: Study) -> str:
    """The notes stand below the curves, since a chart is passed on without the table."""
    panels = _PANELS[study.experiment]
    notes = [
        line
        for note in study.notes
        for line in textwrap.wrap(terminal.printable(note), _NOTE_CHARACTERS, break_on_hyphens=False)
    ]
    below = _PANEL * len(panels)
    height = below + _NOTE_LINE * (len(notes) + 1)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="800" height="{height}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>'
    ]
    for number, panel in enumerate(panels):
        parts += [
            f'<g transform="translate({_LEFT} {40 + number * _PANEL})">',
            *_panel(study, *panel),
            "</g>",
        ]
    for number, ((scenario, _), colour) in enumerate(zip(study.results, _COLOURS)):
        x, y = _LEFT + _WIDTH + 20, 50 + 20 * number
        parts.append(f'<path d="M{x} {y - 4}h18" stroke="{colour}" stroke-width="3"/>')
        parts.append(f'<text x="{x + 24}" y="{y}">{scenario.label}</text>')
    for number, line in enumerate(notes, 1):
        parts.append(f'<text x="20" y="{below + _NOTE_LINE * number}">{html.escape(line)}</text>')
    return "\n".join([*parts, "</svg>\n"])


def _panel(study: Study, key: str, title: str, x_title: str, x_end: int) -> Iterator[str]:
    highest = max(1, *(round(max(figures[key]), 6) for _, figures in study.results))
    power = 10 ** math.floor(math.log10(highest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= highest)
    steps = math.ceil(highest / step)
    yield f'<text y="-14" font-weight="bold">{title}</text>'
    yield f'<text x="{_WIDTH / 2}" y="{_HEIGHT + 38}" text-anchor="middle">{x_title}</text>'
    for tick in range(steps + 1):
        y = _HEIGHT * (1 - tick / steps)
        yield f'<path d="M0 {y:.1f}h{_WIDTH}" stroke="#ddd"/>'
        yield f'<text x="-8" y="{y + 4:.1f}" text-anchor="end">{tick * step:,g}</text>'
    for tick in range(0, x_end + 1, 20):
        yield f'<text x="{_WIDTH * tick / x_end:.1f}" y="{_HEIGHT + 18}" text-anchor="middle">{tick}</text>'
    for (_, figures), colour in zip(study.results, _COLOURS):
        curve = figures[key]
        points = " ".join(
            f"{_WIDTH * at / (len(curve) - 1):.1f},{_HEIGHT * (1 - value / (steps * step)):.1f}"
            for at, value in enumerate(curve)
        )
        yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
