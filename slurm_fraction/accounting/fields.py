"""Which of a job's comment fields gets the record, so that nobody else's text is harmed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from slurm_fraction.config import RecordField
from slurm_fraction.errors import FractionError
from slurm_fraction.record import Record, record_in, with_record, without_record

#: A job's owner can write `Comment`, so nothing is ever believed or merged from there.
TRUSTED = ("AdminComment", "SystemComment")

# Jobstats and its readers decode the whole field, and break on anything added to it.
_JOBSTATS = "JS1:"

Survives = Callable[[str], bool]


def trusted_records(comments: Mapping[str, str]) -> Iterator[tuple[str, Record]]:
    """The readable records in the fields that only admins can write, each with its field."""
    for field in TRUSTED:
        try:
            record = record_in(comments[field])
        except FractionError:
            continue
        if record:
            yield field, record


def placing(
    record: Record, comments: Mapping[str, str], field: RecordField, survives: Survives
) -> dict[str, str] | None:
    """The fields to change so that they hold `record`. None if no trusted field can take it unharmed."""

    def rewritten(name: str) -> str | None:
        text = with_record(comments[name], record)
        return text if _JOBSTATS not in text.upper() and survives(text) else None

    for name in TRUSTED if field == "AdminComment" else reversed(TRUSTED):
        text = rewritten(name)
        if text is not None:
            break
    else:
        return None
    wanted = {name: text}
    if field == "Comment" and record.end and (copy := rewritten("Comment")):
        wanted["Comment"] = copy
    return {name: text for name, text in wanted.items() if text != comments[name]}


def clearing(field: str, comments: Mapping[str, str], survives: Survives) -> dict[str, str]:
    """The change that takes our word out of `field`, if it has one and the rest can be kept as it is."""
    text = without_record(comments[field])
    return {field: text} if text != comments[field] and survives(text) else {}
