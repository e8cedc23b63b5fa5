"""Print docs/commands.md, from what each command says of itself."""

from __future__ import annotations

import inspect
from collections.abc import Iterator

import click

from slurm_fraction.cli import main

_HEAD = """# Commands

`make docs` generates this page from each command's `--help`, which also has examples.
A command exits 1 if it fails, and 2 if it is used wrongly."""


def _option(name: str, text: str) -> str:
    return f"`{name}`" + (f" {' '.join(text.split())}" if text else "")


def describe(command: click.Command, context: click.Context) -> Iterator[str]:
    text = inspect.cleandoc(command.help or "").partition("\b\nExamples:\n")[0]
    options = [record for parameter in command.params if (record := parameter.get_help_record(context))]
    name = context.command_path.partition(" ")[2]
    if name:
        arguments = [word for word in command.collect_usage_pieces(context)[1:] if "COMMAND" not in word]
        usage = [f"`{' '.join([name, *arguments])}`."] if arguments else []
        summary = " ".join([*usage, *text.replace("\b", "").split()])
        lines = [
            f"## {name}",
            "",
            summary,
            *[""] * bool(options),
            *(f"- {_option(*each)}" for each in options),
        ]
        yield "\n".join(lines)
    if isinstance(command, click.Group):
        for word in command.list_commands(context):
            child = command.get_command(context, word)
            if child and not child.hidden:
                yield from describe(child, click.Context(child, context, word))


print(_HEAD, *describe(main, click.Context(main, info_name="slurm-fraction")), sep="\n\n")
