"""Judging a program that was told to fill its memory limit."""

from __future__ import annotations

from gpu_kit.launch import Launch
from gpu_kit.results import report

#: A context and a framework's libraries take a part of the limit, and an allocator leaves gaps.
_LEAST_SHARE = 0.8


def judge(name: str, launch: Launch, limit_mib: int, *, own_limit: bool = False) -> None:
    """With `own_limit` the framework is to refuse the memory itself. Otherwise only MPS may."""
    state, said = launch.wait_ended(), launch.said()
    held = said.get("held_mib")
    filled = held is not None and limit_mib * _LEAST_SHARE <= held <= limit_mib
    recovered = state == "COMPLETED" and said.get("out_of_memory") and said.get("recovered")
    if held is None:
        detail = f"{state} before it had filled its limit: {launch.output()[-300:].strip() or 'no output'}"
    else:
        error, outcome = (
            said.get("error", "no out-of-memory error"),
            "went on" if recovered else "did not go on",
        )
        detail = f"{state}; it got {held} of {limit_mib} MiB, then {error!r}, and {outcome}"
    if said.get("own_limit_mib"):
        detail += f"; its own limit was {said['own_limit_mib']} MiB"
    passed = filled and recovered and bool(said.get("own_limit_mib")) == own_limit
    report(name, "pass" if passed else "fail", detail, said=said, output=launch.output()[-20000:])
