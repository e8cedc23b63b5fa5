"""Reading and changing jobs' comments in slurmdbd, through sacct and sacctmgr."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.errors import FractionError
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.client import SlurmClient, Version
from slurm_fraction.slurm.rows import split_rows, unguessable_delimiter

COMMENT_FIELDS = ("AdminComment", "SystemComment", "Comment")
#: What slurmdbd keeps of a comment.
LONGEST_COMMENT = 65535
#: In seconds, for each read and each write.
TIMEOUT = 15

# sacctmgr turns quotes into backticks, drops a leading `=` and trims blanks. What it does to backslashes,
# control characters and other alphabets depends on the database.
_SURVIVES = re.compile(r"(?![ =])[ !#-&(-\[\]-~]*(?<! )")
_MODIFIED = re.compile(r"(?m)^ *(\d+) submitted at \S+T\d\d:(\d\d):(\d\d)")
# sacctmgr splits its input into commands and words itself, so only words of these characters go there. Any
# other text, such as a user's comment, is passed as an argument.
_PLAIN_WORD = re.compile(r"[A-Za-z0-9_=:;,.+-]+")
#: sacctmgr may read a longer line as two commands. A pipe takes this much in one write, so a crash of ours
#: cannot leave half a command in it.
_LONGEST_INPUT = 4000
#: sacctmgr makes its writes one after another, and waits about a quarter of a second for each.
_MOST_WRITES = 5


@dataclass(frozen=True)
class JobRow:
    """One run of a job, or one size of it if it was resized. Times are Unix seconds, None if yet to come."""

    job_id: int
    address: str
    uid: str
    state: str
    submit: int | None
    start: int | None
    end: int | None
    nodes: int
    comments: Mapping[str, str]
    #: Names this row alone. None on releases whose sacctmgr reaches only a job's newest row.
    sluid: str | None = None


@dataclass(frozen=True)
class Write:
    """New text for whole comment fields of one row."""

    row: JobRow
    #: The sacctmgr conditions that reach the row.
    target: tuple[str, ...]
    comments: Mapping[str, str]

    @property
    def words(self) -> list[str]:
        values = (f"{field}={text}" for field, text in self.comments.items())
        return ["modify", "job", "where", *self.target, "set", *values]

    @property
    def line(self) -> str:
        return " ".join(self.words) + "\n"


def batches(writes: Iterable[Write]) -> list[list[Write]]:
    """Group writes so that one sacctmgr can make those of each group."""
    groups = []
    shared: list[Write] = []
    room = 0
    for write in writes:
        size = len(write.line)
        if size > _LONGEST_INPUT or not all(map(_PLAIN_WORD.fullmatch, write.words)):
            groups.append([write])
            continue
        if size > room or len(shared) == _MOST_WRITES:
            shared, room = [], _LONGEST_INPUT
            groups.append(shared)
        shared.append(write)
        room -= size
    return groups


class Accounting:
    """The local cluster's jobs in slurmdbd."""

    def __init__(self, slurm: SlurmClient) -> None:
        self._slurm = slurm

    @cached_property
    def _release(self) -> Version:
        return self._slurm.version()

    def rows(self, addresses: Collection[str]) -> list[JobRow]:
        """Every row that one of the addresses has ever named, oldest first."""
        fields = ["JobIDRaw", "JobID", "UID", "State", "Submit", "Start", "End", "NNodes", *COMMENT_FIELDS]
        if self._release >= releases.SACCTMGR_ADDRESSES_RUNS:
            fields.append("SLUID")
        delimiter = unguessable_delimiter()
        printed = self._slurm.run(
            "sacct",
            *("--local", "--allusers", "--allocations", "--duplicates", "--noheader", "--parsable"),
            "--noconvert",
            f"--delimiter={delimiter}",
            f"--format={','.join(fields)}",
            f"--jobs={','.join(sorted(addresses))}",
            timeout=TIMEOUT,
        )
        rows = [_job_row(values) for values in split_rows(printed, delimiter, len(fields))]
        return sorted(rows, key=lambda row: row.submit or 0)

    def target(self, row: JobRow, rows: Sequence[JobRow]) -> tuple[str, ...] | None:
        """The sacctmgr conditions that reach `row` and none of the other `rows`. None if there are none."""
        if row.sluid:
            return (f"jobid={row.sluid}",)
        if row is not [other for other in rows if other.job_id == row.job_id][-1]:
            return None
        # Once ids have wrapped round, the address may also name an old array or heterogeneous job.
        namesakes = {
            other.uid
            for other in rows
            if other.job_id != row.job_id
            and row.address in (other.address, re.split("[_+]", other.address)[0])
        }
        if row.uid in namesakes:
            return None
        return (f"jobid={row.address}", *([f"users={row.uid}"] if namesakes else []))

    def survives(self, text: str) -> bool:
        """Whether sacctmgr would store `text` byte for byte."""
        if len(text) > LONGEST_COMMENT or not _SURVIVES.fullmatch(text):
            return False
        return text == text.lower() or self._release >= releases.SACCTMGR_KEEPS_CASE

    def write(self, batch: Sequence[Write]) -> list[bool]:
        """Make the writes of one of `batches`. For each, return whether it reached the intended row.

        A write misses its row if the job has been requeued since the row was read. Raises `CommandError` if
        sacctmgr fails without having made any of the writes.
        """
        for write in batch:
            for field, text in write.comments.items():
                if not self.survives(text):
                    raise FractionError(f"sacctmgr would damage the {field} {text!r}")
        try:
            if len(batch) == 1:
                printed = self._slurm.run("sacctmgr", "--immediate", *batch[0].words, timeout=TIMEOUT)
            else:
                lines = "".join(write.line for write in batch)
                printed = self._slurm.run("sacctmgr", "--immediate", stdin=lines, timeout=TIMEOUT)
        except CommandError as error:
            # One line that fails makes sacctmgr exit 1, although it has committed others.
            landed = [_names_as_modified(error.stdout, write.row) for write in batch]
            if len(batch) == 1 or not any(landed):
                raise
            return landed
        return [bool(write.row.sluid) or _names_as_modified(printed, write.row) for write in batch]


def _names_as_modified(printed: str, row: JobRow) -> bool:
    """Whether sacctmgr's output lists this row, by its job and its time of submission."""
    # These times are in slurmdbd's zone, which differs from UTC by whole quarters of an hour.
    return any(
        int(job_id) == row.job_id and (int(minute) * 60 + int(second)) % 900 == (row.submit or 0) % 900
        for job_id, minute, second in _MODIFIED.findall(printed)
    )


def _job_row(values: Sequence[str]) -> JobRow:
    raw_id, address, uid, state = values[:4]
    submit, start, end, nodes = (int(text) if text.isdecimal() else None for text in values[4:8])
    comments = dict(zip(COMMENT_FIELDS, values[8:11]))
    return JobRow(int(raw_id), address, uid, state, submit, start, end, nodes or 0, comments, *values[11:])
