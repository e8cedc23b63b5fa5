"""Write the man pages, shell completion and units of a package, from the code that it holds.

Usage: generate.py SITE_PACKAGES ROOT VERSION
"""

from __future__ import annotations

import inspect
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, sys.argv[1])

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from slurm_fraction.cli import main
from slurm_fraction.core.config import Config
from slurm_fraction.planner import heartbeat
from slurm_fraction.site.files import templates

NAME = "slurm-fraction"
PYTHON = f"/usr/lib/{NAME}/bin/python"
COMPLETIONS = {
    f"bash-completion/completions/{NAME}": BashComplete,
    f"zsh/site-functions/_{NAME}": ZshComplete,
    f"fish/vendor_completions.d/{NAME}.fish": FishComplete,
}


def roff(text: str) -> str:
    for plain, escaped in (("\\", r"\e"), ("-", r"\-"), ("'", r"\(aq"), ("`", r"\(ga")):
        text = text.replace(plain, escaped)
    return "\n".join(rf"\&{line}" if line.startswith(".") else line for line in text.splitlines())


def page_name(context: click.Context) -> str:
    names = [context.info_name or ""]
    return "-".join([page_name(context.parent), *names] if context.parent else names)


def children(context: click.Context) -> list[click.Context]:
    group = context.command
    if not isinstance(group, click.Group):
        return []
    commands = {word: group.get_command(context, word) for word in group.list_commands(context)}
    return [click.Context(each, context, word) for word, each in commands.items() if each and not each.hidden]


def manual(context: click.Context, version: str) -> Iterator[str]:
    command, name = context.command, page_name(context)
    day = time.strftime("%Y-%m-%d", time.gmtime(int(os.environ["SOURCE_DATE_EPOCH"])))
    yield f'.TH "{roff(name.upper())}" 1 {day} "{NAME} {version}"'
    yield f".SH NAME\n{roff(name)} \\- {roff(command.get_short_help_str(200))}"
    yield f".SH SYNOPSIS\n.B {roff(context.command_path)}"
    yield roff(" ".join(command.collect_usage_pieces(context)))
    yield ".SH DESCRIPTION"
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        verbatim = paragraph.startswith("\b\n")
        yield f".PP\n.nf\n{roff(paragraph[2:])}\n.fi" if verbatim else f".PP\n{roff(paragraph)}"
    yield ".SH OPTIONS"
    for parameter in command.get_params(context):
        if record := parameter.get_help_record(context):
            yield f".TP\n\\fB{roff(record[0])}\\fR\n{roff(record[1])}"
    if below := children(context):
        yield ".SH COMMANDS"
        for child in below:
            yield f".TP\n.BR {roff(page_name(child))} (1)\n{roff(child.command.get_short_help_str(200))}"
    yield '.SH "SEE ALSO"'
    if context.parent:
        yield f".BR {roff(page_name(context.parent))} (1),"
    yield f".I {roff(f'/usr/share/doc/{NAME}/')}"


def manuals(context: click.Context, version: str) -> Iterator[tuple[str, str]]:
    yield f"usr/share/man/man1/{page_name(context)}.1", "\n".join(manual(context, version)) + "\n"
    for child in children(context):
        yield from manuals(child, version)


def files(version: str) -> Iterator[tuple[str, str]]:
    yield from manuals(click.Context(main, info_name=NAME, **main.context_settings), version)
    for path, shell in COMPLETIONS.items():
        yield f"usr/share/{path}", shell(main, {}, NAME, "_SLURM_FRACTION_COMPLETE").source()
    # For the usual paths and SlurmUser. `configure` writes units that fit any site, and those go first.
    for service, entry in (("agent", "slurm_fraction.node"), ("planner", "slurm_fraction planner")):
        unit = f"{NAME}-{service}.service"
        text = templates.render(
            f"{unit}.j2",
            command=f"{PYTHON} -I -m {entry} --config /etc/slurm/fraction/fraction.yaml",
            slurm_user="slurm",
            own_directory=heartbeat.path_of(Config()).parent,
        )
        yield f"usr/lib/systemd/system/{unit}", text


if __name__ == "__main__":
    for relative, content in files(sys.argv[3]):
        target = Path(sys.argv[2], relative)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(content, encoding="utf-8")
