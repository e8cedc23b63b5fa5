"""When a row of sacct's output started and how long it lasted, also across a change of the clocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product
from typing import Optional

from slurm_fraction.core.record import Record
from slurm_fraction.slurm.durations import parse_duration
from slurm_fraction.text.times import RepeatedTime, parse_time

#: The submission, the start, the length in seconds, and whether a repeated hour has left that in doubt.
Times = tuple[Optional[int], Optional[int], Optional[int], bool]
#: The columns for `Table.positions`, in the order in which the functions below take them.
TIME_COLUMNS = ("Start", "Submit", "End", "ElapsedRaw Elapsed", "Suspended")
_HOUR = 3600


def times_of(texts: Sequence[str], record: Record | None) -> Times:
    """Read Start, Submit, End, Elapsed and Suspended, of which any may be empty. ValueError for a bad one.

    A suspended job keeps its GPU memory, so that time counts, although Elapsed leaves it out.
    """
    start_text, submit_text, end_text, elapsed_text, suspended_text = texts
    start, submit, end = parse_time(start_text), parse_time(submit_text), parse_time(end_text)
    repeated = type(start) is RepeatedTime or type(end) is RepeatedTime or type(submit) is RepeatedTime
    if start and end and not repeated:
        seconds = end - start
        if elapsed_text and (seconds < 0 or not end_text.isdecimal()):
            seconds = _by_elapsed(seconds, elapsed_text, suspended_text)
        return submit, start, seconds if seconds >= 0 else None, False
    elapsed = parse_duration(elapsed_text) + parse_duration(suspended_text or "0") if elapsed_text else None
    if not (start and repeated):
        return submit, start, elapsed, False
    run = record.number("run") if record else None
    submit, start, length, ambiguous = _decided(submit, start, end, elapsed, run)
    if length is not None and elapsed_text:
        length = _by_elapsed(length, elapsed_text, suspended_text)
    return submit, start, length, ambiguous


def _by_elapsed(seconds: int, elapsed_text: str, suspended_text: str) -> int:
    """Correct by Elapsed a length that was worked out from Start and End.

    Local times from another time zone are an hour out if only one of the two zones changed its clocks.
    """
    try:
        more = seconds - parse_duration(elapsed_text)
        if suspended_text and suspended_text != "00:00:00":
            more -= parse_duration(suspended_text)
    except ValueError:  # Start and End have given the row its hours, so it still counts.
        return seconds
    if more in (_HOUR, -_HOUR):
        return seconds - more
    # Without the column Suspended, `more` is the suspended time. That cannot be negative, so an hour is
    # missing.
    return seconds + _HOUR if -_HOUR < more < -1 and not suspended_text else seconds


def suspended_of(texts: Sequence[str], seconds: int | None) -> int:
    """The part of a row's `seconds` that Suspended gives, or else that Elapsed leaves out."""
    _, _, _, elapsed_text, suspended_text = texts
    if not seconds or suspended_text == "00:00:00" or not (suspended_text or elapsed_text):
        return 0
    try:
        if suspended_text:
            return min(parse_duration(suspended_text), seconds)
        return max(seconds - parse_duration(elapsed_text), 0)
    except ValueError:  # Start and End have given the row its hours, so it still counts.
        return 0


def _decided(submit: int | None, start: int, end: int | None, elapsed: int | None, run: int | None) -> Times:
    """Choose among the readings of local times in an hour that the clocks repeated."""
    evidence: list[Callable[[int, int, int], bool]] = [
        lambda submit, start, end: start <= end,
        lambda submit, start, end: start == run,
        lambda submit, start, end: end - start == elapsed,
        lambda submit, start, end: submit <= start,
    ]
    choices = list(product(_readings(submit), _readings(start), _readings(end)))
    for test in evidence:
        choices = [choice for choice in choices if test(*choice)] or choices
    waits = {start - submit for submit, start, _ in choices}
    lengths = {end - start for _, start, end in choices if end >= start}
    seconds = min(lengths) if len(lengths) == 1 else elapsed
    submit, start, _ = choices[0]
    return (
        submit if submit and len(waits) == 1 else None,
        start,
        seconds,
        seconds is None and len(lengths) > 1,
    )


def _readings(moment: int | None) -> list[int]:
    """The one or two moments that a local time may mean."""
    return [int(moment), moment.later] if isinstance(moment, RepeatedTime) else [moment or 0]
