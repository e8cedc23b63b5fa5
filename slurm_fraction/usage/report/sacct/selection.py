"""sacct's filter flags. The period and the states are applied here, so that every source is treated alike."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from datetime import datetime, timedelta
from functools import cached_property

from slurm_fraction.core.errors import FractionError, suggest
from slurm_fraction.text.table import Table
from slurm_fraction.text.times import parse_time

#: sacct's own default is midnight, which says little about jobs that run for days.
DEFAULT_START = "now-7days"

_RELATIVE = re.compile(r"now(?:([-+]\d{1,9})(second|minute|hour|day|week)?s?)?")
_DAYS_BACK = {"today": 0, "midnight": 0, "yesterday": 1, "tomorrow": -1}
_HOURS = {"elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_CLOCKS = ("%H:%M", "%H:%M:%S", "%I:%M%p", "%I:%M:%S%p")
_DATE = re.compile(r"(\d\d)[/.]?(\d\d)(?:[/.]?(\d\d))?(?:-(.+))?")
# A local time can mean two moments, so sacct is asked for a little more than the period.
_MARGIN = 3600
_STATE_CODES = {
    "BF": "BOOT_FAIL",
    "CA": "CANCELLED",
    "CD": "COMPLETED",
    "DL": "DEADLINE",
    "F": "FAILED",
    "NF": "NODE_FAIL",
    "OOM": "OUT_OF_MEMORY",
    "PD": "PENDING",
    "PR": "PREEMPTED",
    "R": "RUNNING",
    "RQ": "REQUEUED",
    "RS": "RESIZING",
    "RV": "REVOKED",
    "S": "SUSPENDED",
    "TO": "TIMEOUT",
}

#: slurmdbd keeps these in lower case.
_ANY_CASE = ("Account", "QOS", "Cluster")

UNFINISHED = ("RUNNING", "SUSPENDED", "COMPLETING")

RowTest = Callable[[list[str]], bool]


@dataclass(frozen=True)
class Selection:
    """Which jobs to report. Each field is named after one of sacct's flags, and holds that flag's text."""

    jobs: str | None = None
    user: str | None = None
    accounts: str | None = None
    partition: str | None = None
    qos: str | None = None
    state: str | None = None
    name: str | None = None
    clusters: str | None = None
    nodelist: str | None = None
    starttime: str | None = None
    endtime: str | None = None
    allusers: bool = False

    @cached_property
    def since(self) -> int | None:
        return _moment(self.starttime) if self.starttime else None

    @cached_property
    def until(self) -> int | None:
        until = _moment(self.endtime) if self.endtime else None
        if until is not None and self.since is not None and until < self.since:
            raise FractionError(f"the period ends ({self.endtime}) before it starts ({self.starttime})")
        return until

    @cached_property
    def _states(self) -> set[str]:
        words = self.state.upper().split(",") if self.state else []
        states = {_STATE_CODES.get(word, word) for word in words}
        for word in states - set(_STATE_CODES.values()):
            known = map(str.lower, _STATE_CODES.values())
            raise FractionError(f"{word.lower()!r} is not a job's state: {suggest(word, known)}")
        return states

    @cached_property
    def filters_runs(self) -> bool:
        return bool(self._states or self.since is not None or self.until is not None)

    def admits(self, state: str, start: int | None, seconds: int | None) -> bool:
        """Whether a run has one of the states, and overlaps the period or starts in it."""
        if self._states and state not in self._states:
            return False
        if start is None:
            return True
        if self.until is not None and start >= self.until:
            return False
        unfinished = seconds is None and state in UNFINISHED
        return self.since is None or unfinished or start + (seconds or 1) > self.since

    def within(self, start: int, seconds: int | None) -> int | None:
        """How many of the seconds from `start` lie in the period."""
        if seconds is None:
            return None
        end = start + seconds if self.until is None else min(start + seconds, self.until)
        return max(end - max(start, self.since or 0), 0)

    def sacct_flags(self) -> list[str]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values.update(
            state=None,
            starttime=(None if self.jobs else DEFAULT_START)
            if self.since is None
            else _local(self.since - _MARGIN),
            endtime=None if self.until is None else _local(self.until + _MARGIN),
            allusers=None,
        )
        everyone = ["--allusers"] if self.allusers and not self.user else []
        return [*everyone, *(f"--{flag}={value}" for flag, value in values.items() if value is not None)]

    def row_tests(self, table: Table) -> list[RowTest]:
        """The tests that a saved row must pass. A flag whose column is missing is an error, never ignored."""
        if self.nodelist:
            raise FractionError("--nodelist cannot filter a saved file: give it to sacct when you save it")
        listed = {
            "User": self.user,
            "Account": self.accounts,
            "Partition": self.partition,
            "QOS": self.qos,
            "JobName": self.name,
            "Cluster": None if self.clusters in ("all", "-1") else self.clusters,
        }
        tests = [
            _one_of(table.require(column), text, column in _ANY_CASE)
            for column, text in listed.items()
            if text
        ]
        if self.jobs:
            tests.append(_job_test(table, set(self.jobs.split(","))))
        if self.state:
            table.require("State")
        if self.starttime or self.endtime:
            table.require("Start")
            table.require("End", "ElapsedRaw", "Elapsed")
        for text in (self.starttime, self.endtime):
            if text and text.strip().isdecimal():
                # sacct reads bare digits as MMDD[YY], but in a file they are Unix seconds.
                raise _not_a_time(text)
        return tests


def _one_of(at: int, text: str, in_any_case: bool) -> RowTest:
    if in_any_case:
        lowered = set(text.lower().split(","))
        return lambda row: row[at].strip().lower() in lowered
    wanted = set(text.split(","))
    return lambda row: row[at].strip() in wanted


def _job_test(table: Table, wanted: set[str]) -> RowTest:
    """A bare id also selects every task of that array, and every component of that heterogeneous job."""
    columns = {table.require("JobID", "JobIDRaw"), table.require("JobIDRaw", "JobID")}

    def test(row: list[str]) -> bool:
        ids = [row[at].strip() for at in columns]
        return any(job in wanted or job.replace("+", "_").partition("_")[0] in wanted for job in ids)

    return test


def _local(moment: int) -> str:
    """A moment as a local time for sacct, which reads only the years from 1970 to 2999."""
    return datetime.fromtimestamp(min(max(moment, 2 * 86400), 32_000_000_000)).isoformat()


def _moment(text: str) -> int:
    """Read a time in any of sacct's forms."""
    word = text.strip().lower()
    day = datetime.now().replace(hour=0, minute=0, second=0, microsecond=0)
    try:
        if match := _RELATIVE.fullmatch(word):
            shift = timedelta(**{f"{match[2] or 'second'}s": int(match[1] or 0)})
            return int(time.time() + shift.total_seconds())
        if word in _DAYS_BACK or word in _HOURS:
            return int(
                (day - timedelta(days=_DAYS_BACK.get(word, 0), hours=-_HOURS.get(word, 0))).timestamp()
            )
        if re.match(r"\d{4}-\d\d-", word) and (moment := parse_time(text)) is not None:
            return int(moment)
        if date := _DATE.fullmatch(word):
            day = day.replace(2000 + int(date[3]) if date[3] else day.year, int(date[1]), int(date[2]))
            word = date[4] or "00:00"
        for form in _CLOCKS:
            with contextlib.suppress(ValueError):
                clock = datetime.strptime(word.replace(" ", ""), form).time()
                return int(datetime.combine(day, clock).timestamp())
    except (ValueError, OverflowError):
        pass
    raise _not_a_time(text)


def _not_a_time(text: str) -> FractionError:
    return FractionError(f"{text!r} is not a time: write 2026-01-31, 2026-01-31T12:00, today or now-7days")
