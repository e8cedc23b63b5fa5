"""`why` for a terminal."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator

import click

from slurm_fraction.text.terminal import printable
from slurm_fraction.usage.why.answer import Answer

_WIDEST = 110


def lines(answer: Answer, width: int | None) -> Iterator[str]:
    yield click.style(printable(f"Job {answer.job_id}: {answer.state}"), bold=True)
    paragraphs = [*answer.why, *([f"What to do: {answer.advice}"] if answer.advice else [])]
    if answer.members:
        states = Counter(member.state for member in answer.members)
        others = [member.job_id for member in answer.members if member.job_id != answer.job_id]
        ranges = (
            " A range of tasks counts once." if any("[" in each.job_id for each in answer.members) else ""
        )
        example = next((f", as in `slurm-fraction why {job}`" for job in others if "[" not in job), "")
        paragraphs.append(
            f"That is one of several: {', '.join(f'{number} {state}' for state, number in states.items())}."
            f"{ranges} Ask about another by its own id{example}."
        )
    for paragraph in map(printable, paragraphs):
        if width:
            yield from textwrap.wrap(
                paragraph,
                max(min(width, _WIDEST), 20),
                initial_indent="  ",
                subsequent_indent="  ",
                break_on_hyphens=False,
                break_long_words=False,
            )
        else:
            yield f"  {paragraph}"
