"""The one rule from a job's runs to its next size, for `report`, `why` and `gpu_mem:auto`.

etc/lua/history/sizing.lua is the same rule for job_submit, and tests/data/sizing_cases.txt tests both.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from slurm_fraction.core.record import UNSEEN_MIB

#: The margin above the peak after a single run. After N runs it is `MARGIN_PCT + DOUBT_PCT / N`, if that is
#: less.
HEADROOM_PCT = 15
MARGIN_PCT, DOUBT_PCT = 4, 40
#: The further margin for a job that cannot be retried.
CARE_PCT = 15
#: How many rounds are kept, and how many of the latest count for a job that can be retried.
ROUNDS, RECENT = 16, 4
#: A run of this many seconds is taken for real work, rather than a test or a mistake that was cancelled.
LONG_S = 600

#: The outcomes of a run follow. With this one the run finished, and `mib` is its peak.
DONE = "done"
#: The run finished, and its peak lies between `mib` and `bound_mib`.
BOUNDED = "bounded"
#: The run finished, but the program takes whatever memory it is given, so its peak shows nothing.
FULL = "full"
#: The run did not show its whole need, which is at least `mib`.
PARTIAL = "partial"
EVICTED = "evicted"
#: The run failed, or ended early, and may have been refused memory without our seeing it.
FAILED, UNSURE = "failed", "unsure"
#: The run died for lack of memory. `OOM` becomes `EARLIER` once a later run has finished.
OOM, EARLIER = "oom", "earlier"
#: This stands in for the runs that a damaged history may have lost.
UNREAD = "unread"
#: This is only ever the reason for a size: the runs were too short to predict a job with this time limit.
BRIEF = "brief"
#: This too is only a reason: two rounds in a row have `FAILED`, and the second was no larger than the first.
FAILING = "failing"

_SEVERITY = {UNREAD: 0, PARTIAL: 0, BOUNDED: 0, DONE: 0, FULL: 1, EVICTED: 2, UNSURE: 3, FAILED: 4}
_FINISHED, _REFUSED = (DONE, BOUNDED, FULL), (OOM, EARLIER)
_FULL_PCT, _FOLLOWS_PCT = 88, 70
_TESTS, _LONG_LIMIT_S, _FAR_LONGER = 4, 3600, 100


class HistoryRun(NamedTuple):
    """One run, or a round: the runs that were submitted before any of them had ended."""

    id: str
    outcome: str
    #: The most memory that the run was seen to use, and the size that it ran in, which is 0 if unknown.
    mib: int
    had_mib: int
    seconds: int
    #: These are Unix seconds. A requeued run has `submitted` 0, so that it joins the round before it.
    ended: int = 0
    submitted: int = 0
    #: The largest bound among the round's `BOUNDED` runs, or 0. It is only a floor for the next size.
    bound_mib: int = 0


class Size(NamedTuple):
    mib: int
    #: Why the size is what it is: an outcome, `BRIEF` or `FAILING`.
    reason: str
    #: The figure to show with the reason. That is the bound for `BOUNDED`, the size that the run had for
    #: `FULL`, `OOM`, `EARLIER` and `FAILING`, and otherwise the memory used.
    figure_mib: int
    #: Whether `mib` is expected to be enough. If not, it is only a lower bound.
    is_enough: bool


def _with_room(mib: int, room_pct: int, step_mib: int) -> int:
    return -(-max(mib * (100 + room_pct), (mib + UNSEEN_MIB) * 100) // (100 * step_mib)) * step_mib


def fitting_mib(peak_mib: int) -> int:
    """A size for this peak, in whole GiB, with a margin for what sampling missed."""
    return peak_mib and _with_room(peak_mib, HEADROOM_PCT, 1024)


def _joined(known: HistoryRun, run: HistoryRun) -> HistoryRun:
    """Add a run to a round, which keeps the worse outcome and the larger figures."""
    worst = max(
        known, run, key=lambda r: (_SEVERITY[r.outcome], r.had_mib if _SEVERITY[r.outcome] else r.mib)
    )
    outcome, both = worst.outcome, (known.outcome, run.outcome)
    if outcome in (PARTIAL, BOUNDED):
        # One run's bound says nothing about another run, so a round is `BOUNDED` only if every run is.
        outcome = DONE if DONE in both else PARTIAL if PARTIAL in both else outcome
    mib, seconds = max(known.mib, run.mib), max(known.seconds, run.seconds)
    ended, bound_mib = min(known.ended, run.ended), max(known.bound_mib, run.bound_mib)
    return HistoryRun(known.id, outcome, mib, worst.had_mib, seconds, ended, bound_mib=bound_mib)


def _follows_its_size(last: HistoryRun, run: HistoryRun) -> bool:
    """Whether the run took the same large part of its size as the last one did of another, as JAX does."""
    if run.outcome not in (DONE, BOUNDED) or last.outcome not in _FINISHED:
        return False
    if not (last.had_mib and run.had_mib):
        return False
    is_same_part = abs(run.mib * last.had_mib - last.mib * run.had_mib) * 200 <= run.had_mib * last.had_mib
    is_resized = abs(run.had_mib - last.had_mib) * 10 >= run.had_mib
    is_large = run.mib * 100 >= run.had_mib * _FOLLOWS_PCT
    return is_same_part and is_large and (is_resized or last.outcome == FULL)


def add(runs: list[HistoryRun], run: HistoryRun) -> None:
    """Add a run to a history.

    The history holds the latest rounds, oldest first, and after them the largest refusal that still counts.
    """
    refusal = runs.pop() if runs and runs[-1].outcome in _REFUSED else None
    if run.outcome in _REFUSED:
        runs.append(refusal if refusal and refusal.had_mib > run.had_mib else run)
        return
    if refusal and run.outcome in _FINISHED:
        if run.id == refusal.id and run.had_mib > refusal.had_mib:
            run, refusal = run._replace(mib=max(run.mib, refusal.mib)), None
        elif run.submitted >= refusal.ended:
            refusal = refusal._replace(outcome=EARLIER, ended=run.ended) if refusal.outcome == OOM else None
    if runs and run.submitted < runs[-1].ended:
        runs[-1] = _joined(runs[-1], run)
    else:
        runs.append(run._replace(outcome=FULL) if runs and _follows_its_size(runs[-1], run) else run)
    del runs[:-ROUNDS]
    if refusal:
        runs.append(refusal)


def _is_filled(run: HistoryRun) -> bool:
    return run.had_mib * _FULL_PCT <= run.mib * 100 <= run.had_mib * 100


def _for_bound(run: HistoryRun, can_retry: bool) -> int:
    """The least size that a round's bound calls for.

    The margin above a bound never shrinks, or the next run's bound would be too near its size to count.
    """
    fit_mib = fitting_mib(run.bound_mib)
    if can_retry or not fit_mib:
        return fit_mib
    return max(fit_mib, min(_with_room(run.bound_mib, HEADROOM_PCT + CARE_PCT, 1024), run.had_mib))


def _need(run: HistoryRun, runs: Sequence[HistoryRun], fit_mib: int, is_alone: bool) -> tuple[int, bool]:
    """The size that one round calls for, and whether that is simply the size which the round filled."""
    if run.outcome == EVICTED:
        return max(fit_mib, run.had_mib), False
    if run.outcome == FULL and run.mib <= run.had_mib:
        return run.had_mib, True
    # A program that once left room beside nearly as much does not take whatever it gets.
    if _is_filled(run) and not any(
        other.outcome == DONE and not _is_filled(other) and other.mib * 5 >= run.mib * 4 for other in runs
    ):
        return run.had_mib, True
    is_good_fit = is_alone and run.mib <= run.had_mib and fit_mib * 10 > run.had_mib * 9
    return run.had_mib if is_good_fit else fit_mib, False


def _recent(rounds: list[HistoryRun], longest_s: int) -> list[HistoryRun]:
    """The latest rounds. Only finished ones of a known size and a usual length push out older ones."""
    count = 0
    for at in reversed(range(len(rounds))):
        run = rounds[at]
        count += run.outcome in _FINISHED and run.had_mib > 0 and run.seconds * 10 >= longest_s
        if count == RECENT:
            return rounds[at:]
    return rounds


def next_size(runs: Sequence[HistoryRun], *, can_retry: bool = True, time_limit_s: int = 0) -> Size:
    """The size for the next run. `runs` are as `add` keeps them, and the caller caps the size at a GPU's."""
    rounds = [run for run in runs if run.outcome not in _REFUSED]
    finished = [run for run in rounds if run.outcome in _FINISHED]
    longest_s = max((run.seconds for run in finished), default=LONG_S)
    is_alone = len(finished) <= 1
    room_pct = HEADROOM_PCT if is_alone else min(HEADROOM_PCT, MARGIN_PCT + DOUBT_PCT // len(finished))
    room_pct += 0 if can_retry else CARE_PCT
    step_mib = 1024 if is_alone else 256

    mib, used, bound, is_kept = 0, 0, 0, False
    before = last = None
    for run in _recent(rounds, longest_s) if can_retry else rounds:
        floor_mib = _for_bound(run, can_retry)
        fit_mib = max(_with_room(run.mib, room_pct, step_mib), floor_mib)
        need = _need(run, rounds, fit_mib, is_alone and can_retry)
        mib, is_kept = max((mib, is_kept), need, (floor_mib, False))
        used, bound = max(used, run.mib), max(bound, run.bound_mib)
        if run.outcome not in (PARTIAL, UNREAD):
            before, last = last, run

    if len(rounds) < len(runs):
        refusal = runs[-1]
        mib = max(mib, 2 * refusal.had_mib, fitting_mib(refusal.mib))
        return Size(mib, refusal.outcome, refusal.had_mib, can_retry)
    if before and last and before.outcome == last.outcome == FAILED and 0 < last.had_mib <= before.had_mib:
        return Size(max(mib, 2 * last.had_mib), FAILING, last.had_mib, False)
    if last and last.outcome in (FAILED, UNSURE):
        return Size(max(mib, last.had_mib), last.outcome, used, False)
    if any(run.outcome == UNREAD for run in rounds):
        return Size(mib, UNREAD, used, False)
    if last is None:
        return Size(mib, PARTIAL, used, False)
    is_far_longer = time_limit_s >= max(_LONG_LIMIT_S, _FAR_LONGER * longest_s)
    if longest_s < LONG_S and is_far_longer and not (can_retry and len(finished) > _TESTS):
        return Size(mib, BRIEF, used, False)
    if is_kept:
        return Size(mib, FULL, mib, True)
    return Size(mib, BOUNDED, bound, True) if bound > used else Size(mib, DONE, used, True)
