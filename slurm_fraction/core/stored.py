"""Storing a dataclass as JSON and reading it back, also where a later release wrote it.

After a rollback the files hold keys and values that this release does not know. They are carried along.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any, TypeVar

T = TypeVar("T")
E = TypeVar("E", bound=Enum)

_UNKNOWN_KEYS = "_unknown_keys"


def rebuild(kind: type[T], stored: Mapping[str, Any], **converted: Any) -> T:
    """Keys that this release does not know stay with the object, for `flatten` to write them back."""
    known = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    made = kind(**{key: value for key, value in {**stored, **converted}.items() if key in known})
    object.__setattr__(made, _UNKNOWN_KEYS, {key: stored[key] for key in stored if key not in known})
    return made


def flatten(value: Any) -> Any:
    """The reverse of `rebuild`, at every depth."""
    if value is None or isinstance(value, (int, float, str)):
        return value  # Most values are scalars, and the test for a dataclass is slow.
    if is_dataclass(value):
        known = {field.name: flatten(getattr(value, field.name)) for field in fields(value)}
        return {**getattr(value, _UNKNOWN_KEYS, {}), **known}
    return [flatten(item) for item in value] if isinstance(value, (list, tuple)) else value


def member(kind: type[E], value: Any) -> E:
    """The member of an enum of words. A word that it lacks gets a stand-in, which is none of its members.

    Raises ValueError for what is no word, and so could not stand in a record.
    """
    if value in list(kind) or not (isinstance(value, str) and re.fullmatch("[a-z_]{1,20}", value)):
        return kind(value)
    stand_in: E = str.__new__(kind, value)  # type: ignore[type-var]
    stand_in._name_, stand_in._value_ = value.upper(), value
    return stand_in
