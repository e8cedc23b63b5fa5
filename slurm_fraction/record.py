"""The `sf1:` record: what a fraction asked for and used, as one word in a job's comment."""

from __future__ import annotations

import re
from typing import NamedTuple

from slurm_fraction.errors import FractionError
from slurm_fraction.request import Mode, Request

PREFIX = "sf1:"
NOT_MEASURED = "na"

_WORD = re.compile(rf"(?<!\S){PREFIX}\S*")
_LATER_WORD = re.compile(rf"\s{PREFIX}\S*")
_NAME, _NUMBER = "[a-z_]{1,20}", "[0-9]{1,12}"
_MEASURED = f"(?:({_NUMBER})|na)"
# Keys keep this order, and new ones go at the end. One match per record keeps reports quick.
_RECORD = re.compile(
    rf"(?<!\S){PREFIX}mode=(timeslice|sm);cap=({_NAME});gpus=({_NUMBER});req_mib=({_NUMBER})"
    rf";limit_mib=({_NUMBER});peak_mib={_MEASURED};avg_mib={_MEASURED};sm_pct={_MEASURED}"
    rf"(?:;end=({_NAME}))?((?:;[a-z0-9_]+=[^\s;|'\"]*)*)(?!\S)"
)


class Record(NamedTuple):
    """Sizes are per GPU. None means not measured, and a record without `end` is only the request."""

    mode: str
    cap: str
    gpus: int
    req_mib: int
    limit_mib: int
    peak_mib: int | None = None
    avg_mib: int | None = None
    sm_pct: int | None = None
    end: str | None = None
    #: The optional keys as written, each with its leading `;`.
    extra: str = ""

    def __str__(self) -> str:
        fixed = zip(self._fields[:8], self)
        text = ";".join(f"{key}={NOT_MEASURED if value is None else value}" for key, value in fixed)
        return PREFIX + text + (f";end={self.end}" if self.end else "") + self.extra

    def text(self, key: str) -> str | None:
        """The value of an optional key."""
        _, found, rest = self.extra.partition(f";{key}=")
        return rest.partition(";")[0] if found else None

    def number(self, key: str) -> int | None:
        """The value of an optional key, or None if it is absent or no whole number."""
        value = self.extra.partition(f";{key}=")[2].partition(";")[0]
        return int(value) if value.isdecimal() and len(value) < 19 else None

    @property
    def least_mib(self) -> int:
        """What the job is known to have used on one GPU: its peak, or else a lower bound of that."""
        if self.peak_mib is not None:
            return self.peak_mib
        return self.number("seen_mib") or self.number("seen_peak_mib") or 0

    @property
    def oom(self) -> bool:
        """Whether the job ran out of GPU memory, whatever its exit status."""
        return ";oom=" in self.extra and self.number("oom") == 1

    def plus(self, **keys: int | str | None) -> Record:
        """This record with more optional keys. Those that are None are left out."""
        more = "".join(f";{key}={value}" for key, value in keys.items() if value is not None)
        return self._replace(extra=self.extra + more)


def record_in(comment: str) -> Record | None:
    """Read the record in a comment. None if there is none; `FractionError` if it is damaged."""
    match = _RECORD.search(comment)
    if match is None:
        word = _WORD.search(comment)
        if word:
            raise FractionError(f"the record {word[0][:200]!r} is damaged")
        return None
    mode, cap, gpus, req, limit, peak, avg, sm, end, extra = match.groups()
    usage = (peak and int(peak), avg and int(avg), sm and int(sm))
    # Twice as quick as calling the class, which counts in a report of a million jobs.
    return tuple.__new__(Record, (mode, cap, int(gpus), int(req), int(limit), *usage, end, extra))


def request_in(comment: str) -> Request | None:
    """Read the options of a job from its AdminComment. None if it has no record."""
    record = record_in(comment)
    if record is None:
        return None
    for key in ("sm_max", "weight"):
        if record.text(key) is not None and not record.number(key):
            raise FractionError(f"the record {str(record)!r} is damaged: {key} is not a positive number")
    return Request(
        mode=Mode(record.mode),
        burst_mib=record.limit_mib if record.limit_mib > record.req_mib else None,
        sm_max_pct=record.number("sm_max"),
        weight=record.number("weight"),
    )


def with_record(comment: str, record: Record) -> str:
    """Put `record` in place of the one in `comment`, or else after its text."""
    word = _WORD.search(comment)
    if word is None:
        return f"{comment} {record}" if comment else str(record)
    return comment[: word.start()] + str(record) + _LATER_WORD.sub("", comment[word.end() :])


def without_record(comment: str) -> str:
    """Take every record out of `comment`, each with the one blank that set it apart."""
    return _LATER_WORD.sub("", f" {comment}").removeprefix(" ")
