"""sacct's filter flags: passed on to sacct, or applied in the same way to a saved file."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta

from slurm_fraction.errors import FractionError
from slurm_fraction.slurm.sacct_table import SacctTable, parse_time

#: sacct starts at midnight, which says little about jobs that run for days.
DEFAULT_START = "now-7days"

_RELATIVE = re.compile(r"now(?:([-+]\d{1,9})(second|minute|hour|day|week)?s?)?")
_DAYS_BACK = {"today": 0, "midnight": 0, "yesterday": 1, "tomorrow": -1}
_STATE_CODES = {
    "BF": "BOOT_FAIL",
    "CA": "CANCELLED",
    "CD": "COMPLETED",
    "DL": "DEADLINE",
    "F": "FAILED",
    "NF": "NODE_FAIL",
    "OOM": "OUT_OF_MEMORY",
    "PR": "PREEMPTED",
    "RQ": "REQUEUED",
    "TO": "TIMEOUT",
}

RowTest = Callable[[list[str]], bool]


@dataclass(frozen=True)
class Selection:
    """Each field is named after sacct's flag, and holds its text."""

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

    def sacct_flags(self) -> list[str]:
        values = {flag: value for flag, value in vars(self).items() if isinstance(value, str)}
        if not self.jobs:
            values.setdefault("starttime", DEFAULT_START)
        if self.state:
            # With a state and no window, sacct shows only the jobs in that state at one instant.
            values.setdefault("starttime", "1970-01-02")
            values.setdefault("endtime", "now")
        everyone = ["--allusers"] if self.allusers and not self.user else []
        return [*everyone, *(f"--{flag}={value}" for flag, value in values.items())]

    def row_tests(self, table: SacctTable) -> list[RowTest]:
        """What a saved row must pass. A flag whose column is missing is an error, never ignored."""
        if self.nodelist:
            raise FractionError("--nodelist cannot filter a saved file: give it to sacct when you save it")
        listed = {
            "User": self.user,
            "Account": self.accounts,
            "Partition": self.partition,
            "QOS": self.qos,
            "JobName": self.name,
            "Cluster": self.clusters,
        }
        tests = [_one_of(table.require(column), text) for column, text in listed.items() if text]
        if self.state:
            at = table.require("State")
            states = {_STATE_CODES.get(word, word) for word in self.state.upper().split(",")}
            tests.append(lambda row: row[at].strip().partition(" ")[0] in states)
        if self.jobs:
            tests.append(_job_test(table, set(self.jobs.split(","))))
        if self.starttime:
            end, since = table.require("End"), _moment(self.starttime)
            tests.append(lambda row: (parse_time(row[end]) or since) >= since)
        if self.endtime:
            began, until = table.require("Eligible", "Submit", "Start"), _moment(self.endtime)
            tests.append(lambda row: (parse_time(row[began]) or until) < until)
        return tests


def _one_of(at: int, text: str) -> RowTest:
    wanted = set(text.split(","))
    return lambda row: row[at].strip() in wanted


def _job_test(table: SacctTable, wanted: set[str]) -> RowTest:
    """A bare id also selects every task of that array, and every component of that heterogeneous job."""
    columns = {table.require("JobID", "JobIDRaw"), table.require("JobIDRaw", "JobID")}

    def test(row: list[str]) -> bool:
        ids = [row[at].strip() for at in columns]
        return any(job in wanted or job.replace("+", "_").partition("_")[0] in wanted for job in ids)

    return test


def _moment(text: str) -> int:
    word = text.strip().lower()
    if word in _DAYS_BACK:
        midnight = datetime.now().replace(hour=0, minute=0, second=0, microsecond=0)
        return int((midnight - timedelta(days=_DAYS_BACK[word])).timestamp())
    try:
        if match := _RELATIVE.fullmatch(word):
            shift = timedelta(**{f"{match[2] or 'second'}s": int(match[1] or 0)})
            return int(time.time() + shift.total_seconds())
        # sacct reads bare digits as MMDD[YY], which is too easy to misread.
        moment = None if word.isdecimal() else parse_time(text)
    except (ValueError, OverflowError):
        moment = None
    if moment is None:
        raise FractionError(f"{text!r} is not a time: write 2026-01-31, 2026-01-31T12:00, today or now-7days")
    return moment
