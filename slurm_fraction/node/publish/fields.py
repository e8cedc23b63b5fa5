"""Which of a row's comment fields get a record, so that nobody else's text is harmed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping

from slurm_fraction.core.config import RecordField
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.record import (
    TRUSTED,
    Record,
    earlier_runs_in,
    record_in,
    with_earlier_run,
    with_record,
    without_record,
)

# Jobstats and its readers decode the whole field, and break on anything added to it.
_JOBSTATS = "JS1:"

Comments = Mapping[str, str]
Survives = Callable[[str], bool]


def trusted_records(comments: Comments) -> list[Record]:
    """The readable records in the fields that only admins can write, those of earlier runs too."""
    found = []
    for field in TRUSTED:
        with contextlib.suppress(FractionError):
            found += earlier_runs_in(comments[field])
        if record := _readable(comments[field]):
            found.append(record)
    return found


def placing(record: Record, comments: Comments, shown_in: RecordField, survives: Survives) -> Comments | None:
    """The fields to change on the run's own row. None if no trusted field can take the record unharmed."""

    def rewritten(field: str) -> str:
        text, present = comments[field], _readable(comments[field])
        if field == TRUSTED[0] and present and present.run[0] and present.run != record.run:
            # A requeue made an earlier run's record land on this row. Its node has yet to notice.
            text = with_earlier_run(text, present)
        return with_record(text, record)

    wanted = _first_unharmed({field: rewritten(field) for field in TRUSTED}, survives)
    if not wanted:
        return None
    if record.end:
        wanted.update(_first_unharmed({shown_in: rewritten(shown_in)}, survives))
    return _changed(wanted, comments)


def carrying(record: Record, comments: Comments, survives: Survives) -> Comments | None:
    """The fields to change so that a later run's row holds the record, marked as an earlier run's."""
    cleared = {
        field: without_record(text)
        for field, text in comments.items()
        if (present := _readable(text)) and present.run == record.run and survives(without_record(text))
    }
    texts = {field: with_earlier_run(cleared.get(field, comments[field]), record) for field in TRUSTED}
    wanted = _first_unharmed(texts, survives)
    return _changed({**cleared, **wanted}, comments) if wanted else None


def _readable(comment: str) -> Record | None:
    try:
        return record_in(comment)
    except FractionError:
        return None


def _first_unharmed(texts: Comments, survives: Survives) -> dict[str, str]:
    for field, text in texts.items():
        if _JOBSTATS not in text.upper() and survives(text):
            return {field: text}
    return {}


def _changed(wanted: Comments, comments: Comments) -> Comments:
    return {field: text for field, text in wanted.items() if text != comments[field]}
