"""Reading back a dataclass that was stored as JSON."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

T = TypeVar("T")


def rebuild(kind: type[T], stored: Mapping[str, Any], **converted: Any) -> T:
    """Keys that this release does not know are passed over, so that a later one can add some."""
    known = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{key: value for key, value in {**stored, **converted}.items() if key in known})
