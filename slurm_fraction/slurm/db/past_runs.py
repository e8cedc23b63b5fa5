"""How each run of one job ended, whatever it asked for."""

from __future__ import annotations

from dataclasses import dataclass

from slurm_fraction.slurm import gres
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.rows import split_rows, unguessable_delimiter

_TIMES = ("Submit", "Start", "End", "ElapsedRaw")
_FIELDS = ("JobID", "JobIDRaw", "UID", "State", "ExitCode", *_TIMES, "AllocTRES")


@dataclass(frozen=True)
class PastRun:
    """One run of a job as sacct shows it. Times are Unix seconds."""

    address: str
    id: int
    uid: str
    state: str
    #: The uid that cancelled the run, where Slurm knows that.
    cancelled_by: str = ""
    #: `STATUS:SIGNAL`, or empty if it is unknown.
    exit_code: str = ""
    submit: int = 0
    start: int | None = None
    end: int | None = None
    has_shards: bool = False
    #: The seconds that counted against its time limit, which leave out suspended time.
    ran_s: int | None = None


def of_job(slurm: SlurmClient, address: str) -> list[PastRun]:
    """The runs of a job that slurmdbd shows to the caller, oldest first.

    The bare id of an array or a heterogeneous job means every task or component.
    """
    delimiter = unguessable_delimiter()
    printed = slurm.run(
        "sacct",
        *("--local", "--allusers", "--allocations", "--duplicates", "--noheader", "--parsable"),
        *("--noconvert", f"--delimiter={delimiter}", f"--format={','.join(_FIELDS)}", f"--jobs={address}"),
    )
    runs = []
    for own, raw_id, uid, state, exit_code, *times, tres in split_rows(printed, delimiter, len(_FIELDS)):
        submit, start, end, ran = (int(text) if text.isdecimal() else None for text in times)
        state, _, by = state.partition(" by ")
        shards = bool(gres.named(tres, "shard"))
        # A job that is cancelled while it waits may be given a start, but never resources.
        started = start if tres else None
        runs.append(
            PastRun(own, int(raw_id), uid, state, by, exit_code, submit or 0, started, end, shards, ran)
        )
    return sorted(runs, key=lambda run: run.submit)
