"""The `sf1:` record: what a fraction asked for and used, as one word in a job's comment."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from slurm_fraction.core.errors import FractionError

#: A recorded peak may lack this much. It is the size of a CUDA context that came and went between two
#: samples, and that may have been a neighbour's.
UNSEEN_MIB = 576
PREFIX = "sf1:"
#: Marks the record of an earlier run of the same job, on a row that is not that run's own.
EARLIER_PREFIX = "sf1-earlier:"
NOT_MEASURED = "na"
#: A record is kept in the first of these fields that can take it. A job's owner can write `Comment`, so
#: nothing from there is believed or merged.
TRUSTED = ("SystemComment", "AdminComment")

_WORD = re.compile(rf"(?<!\S){PREFIX}\S*")
_LATER_WORD = re.compile(rf"\s{PREFIX}\S*")
_EARLIER_WORD = re.compile(rf"(?<!\S){EARLIER_PREFIX}(\S*)")
_NAME, _NUMBER = "[a-z_]{1,20}", "[0-9]{1,12}"
_MEASURED = f"(?:({_NUMBER})|na)"
_FACTOR = re.compile(r"[1-9][0-9]{0,5}(?:\.[0-9]{1,6})?")
# Keys keep this order, and new ones go at the end. One match per record keeps reports quick.
_RECORD = re.compile(
    rf"(?<!\S){PREFIX}mode=({_NAME});cap=({_NAME});gpus=({_NUMBER});req_mib=({_NUMBER})"
    rf";limit_mib=({_NUMBER});peak_mib={_MEASURED};avg_mib={_MEASURED};sm_pct={_MEASURED}"
    rf"(?:;end=({_NAME}))?((?:;[a-z0-9_]+=[^\s;|'\"]*)*)(?!\S)"
)


def tolerance_mib(peak_mib: int) -> int:
    """How much more than its recorded peak a job may have held."""
    return max(peak_mib // 20, UNSEEN_MIB) if peak_mib else 0


@lru_cache(maxsize=1024)
def _factor(text: str) -> float | None:
    """This is cached, since a long report meets the same few hundred values again and again."""
    return float(text) if _FACTOR.fullmatch(text) else None


class Record(NamedTuple):
    """The usage of one run.

    Sizes are per GPU, and None means not measured. A record without `end` says only what the run was given.
    """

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

    def factor(self, key: str) -> float | None:
        """The value of an optional key, or None if it is absent or no number of 1 or more."""
        return _factor(self.extra.partition(f";{key}=")[2].partition(";")[0])

    @property
    def run(self) -> tuple[int | None, int]:
        """Which run of its job this is: the start, and how many times the job was requeued before."""
        return self.number("run"), self.number("restarts") or 0

    @property
    def least_mib(self) -> int:
        """What the job is known to have used on one GPU: its peak, or else a lower bound of that."""
        if self.peak_mib is not None:
            return self.peak_mib
        return self.number("seen_mib") or self.number("seen_peak_mib") or 0

    @property
    def bound_mib(self) -> int | None:
        """Where the peak is unknown, the most that it can have been. None if that is unknown too."""
        bound = self.number("bound_mib") if self.peak_mib is None else None
        return bound if bound and bound >= self.least_mib else None

    @property
    def oom(self) -> bool:
        """Whether the job is known to have been refused GPU memory, whatever its exit status."""
        return ";oom=" in self.extra and self.number("oom") == 1

    @property
    def refusals(self) -> int | None:
        """How many refusals the driver logged, or None if that is unknown."""
        return self.number("refusals")

    @property
    def starved(self) -> bool:
        """Whether a neighbour took so much that the job may have been refused part of its own share."""
        return ";starved=" in self.extra and self.number("starved") == 1

    @property
    def slowdown(self) -> float | None:
        """About how many times as long the job ran as it would have alone: 1 or more, or None if unknown."""
        return self.factor("slowdown")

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
    # This is twice as quick as calling the class, which counts in a report of a million jobs.
    return tuple.__new__(Record, (mode, cap, int(gpus), int(req), int(limit), *usage, end, extra))


def earlier_runs_in(comment: str) -> list[Record]:
    """The records of earlier runs that a comment carries. `FractionError` if one is damaged."""
    return [record for text in _EARLIER_WORD.findall(comment) if (record := record_in(PREFIX + text))]


def with_record(comment: str, record: Record) -> str:
    """Put `record` in place of the one in `comment`, or else after its text."""
    word = _WORD.search(comment)
    if word is None:
        return f"{comment} {record}" if comment else str(record)
    return comment[: word.start()] + str(record) + _LATER_WORD.sub("", comment[word.end() :])


def without_record(comment: str) -> str:
    """Take every record out of `comment`, each with the one blank that set it apart."""
    return _LATER_WORD.sub("", f" {comment}").removeprefix(" ")


def with_earlier_run(comment: str, record: Record) -> str:
    """Carry `record` in `comment`, in place of what that already carries of the same run."""
    word = EARLIER_PREFIX + str(record).removeprefix(PREFIX)
    for match in _EARLIER_WORD.finditer(comment):
        if record._replace(extra=f";{match[1]}").run == record.run:
            return comment[: match.start()] + word + comment[match.end() :]
    return f"{comment} {word}" if comment else word
