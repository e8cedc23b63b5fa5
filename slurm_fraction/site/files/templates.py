"""Rendering the templates under `etc/`, with a filter that quotes for each language."""

from __future__ import annotations

import functools
import re
import shlex
from collections.abc import Mapping
from typing import Any

import jinja2

from slurm_fraction.core import resources

#: The bytes that a Lua string holds unescaped.
_PLAIN = re.compile(rb"[A-Za-z0-9 _.,:\[\]/-]")


def lua_string(value: object) -> str:
    return literal(str(value))


def shell_word(value: object) -> str:
    return shlex.quote(str(value))


def shell_glob(pattern: str) -> str:
    """Quote a pattern for the shell, so that only `*`, `?` and simple `[...]` sets keep their meaning."""
    pieces = re.split(r"([*?]|\[!?[\w.-]+\])", pattern, flags=re.ASCII)
    return "".join(piece if i % 2 else shlex.quote(piece) for i, piece in enumerate(pieces) if piece)


def unit_word(value: object) -> str:
    """Quote one argument for a systemd unit's ExecStart."""
    text = str(value)
    if re.fullmatch(r"[\w/.+@=:-]+", text, re.ASCII):
        return text
    escaped = re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", r"\n")
    return '"' + escaped.replace("%", "%%").replace("$", "$$") + '"'


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(resources.shipped("etc")),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(lua=lua_string, lua_literal=literal, sh=shell_word, glob=shell_glob)
    return environment


def render(name: str, **values: Any) -> str:
    return _environment().get_template(name).render(values)


def literal(value: object) -> str:
    """Write a value as Lua data. Every byte of a string that could mean anything else is escaped."""
    if value is None:
        return "nil"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, (int, float)):
        return str(value)
    if isinstance(value, str):
        data = value.encode("utf-8", "backslashreplace")
        return '"' + "".join(chr(b) if _PLAIN.match(bytes([b])) else f"\\{b:03d}" for b in data) + '"'
    if isinstance(value, Mapping):
        pairs = (f"[{literal(key)}] = {literal(item)}" for key, item in value.items() if item is not None)
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, (list, tuple)):
        return "{" + ", ".join(map(literal, value)) + "}"
    raise TypeError(f"{value!r} has no form in Lua")
