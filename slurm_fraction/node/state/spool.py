"""The parts that a node has yet to see in slurmdbd, one file each, kept across crashes and reboots."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import re
import threading
from pathlib import Path
from typing import Any

from slurm_fraction.core import text_file
from slurm_fraction.core.stored import flatten, rebuild
from slurm_fraction.node.state.part import Part, shared_fields

log = logging.getLogger(__name__)

_VERSION = 1


class _LaterFormat(Exception):
    """Only the release that wrote the file knows what its keys mean."""


class Spool:
    """Safe to use from several threads. A file that cannot be read is set aside and costs only its part."""

    def __init__(self, state_dir: Path) -> None:
        self._directory = state_dir / "spool"
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = threading.Lock()
        self._parts: dict[str, Part] = {}
        self._delivered: set[str] = set()
        self._unsaved: set[str] = set()
        text_file.remove_drafts(self._directory)
        # What another release has set aside may be readable to this one.
        for aside in self._directory.glob("*.unreadable"):
            with contextlib.suppress(OSError):
                if not aside.with_suffix(".json").exists():
                    aside.replace(aside.with_suffix(".json"))
        for path in sorted(self._directory.glob("*.json")):
            self._load(path)

    def add(self, part: Part) -> None:
        """Keep a part. The first one for a run and node stays.

        After an `OSError` it is delivered all the same, but only another call can get it onto the disk.
        """
        name = _name(part)
        with self._lock:
            if name in self._parts and name not in self._unsaved:
                return
            self._unsaved.add(name)
            stored = {"version": _VERSION, "part": flatten(self._parts.setdefault(name, part))}
            text_file.replace(self._directory / name, json.dumps(stored), os.fsync)
            _sync(self._directory)
            self._unsaved.remove(name)

    def parts(self) -> list[Part]:
        with self._lock:
            return list(self._parts.values())

    def mark(self, part: Part, *, delivered: bool) -> None:
        """Note whether sacct shows the part. It stays here until its write is known to last."""
        with self._lock:
            (self._delivered.add if delivered else self._delivered.discard)(_name(part))

    def remove(self, part: Part) -> None:
        name = _name(part)
        with self._lock:
            self._parts.pop(name, None)
            self._delivered.discard(name)
            self._unsaved.discard(name)
            try:
                (self._directory / name).unlink(missing_ok=True)
            except OSError as error:
                log.error("job %s: cannot drop it from the spool: %s", part.run.address, error)

    def depth(self) -> int:
        """How many parts sacct does not show yet."""
        with self._lock:
            return len(self._parts) - len(self._delivered)

    def _load(self, path: Path) -> None:
        try:
            part = _decode(json.loads(path.read_text(encoding="utf-8")))
            if _name(part) != path.name:
                raise ValueError("its name and content disagree")
            self._parts[path.name] = part
        except _LaterFormat:
            log.warning("%s is in a later release's format, and waits here for that release", path)
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            aside = path.with_suffix(".unreadable")
            log.error("cannot read %s (%r); setting it aside as %s", path, error, aside.name)
            try:
                path.replace(aside)
            except OSError as failure:
                log.error("cannot set %s aside: %s", path, failure)


def _name(part: Part) -> str:
    return f"{part.run.job_id}-{part.run.start_time}-{part.run.restart_count}-{part.node}.json"


def _decode(stored: dict[str, Any]) -> Part:
    if stored["version"] > _VERSION:
        raise _LaterFormat
    part = rebuild(Part, stored["part"], **shared_fields(stored["part"]))
    measured = (part.peak_mib, part.avg_mib, part.sm_pct, part.gpu_mib, part.seen_mib, part.bound_mib)
    shortage = (part.refusals, part.after_refusal_s, part.retry_mib)
    identity = (part.run.job_id, part.run.start_time, part.run.restart_count, part.run.submit_time)
    numbers = (*identity, part.gpus, part.req_mib, part.limit_mib)
    known = (n for n in (*measured, *shortage) if n is not None)
    if not all(isinstance(n, int) and n >= 0 for n in (*numbers, *known)):
        raise ValueError("a figure is no whole number")
    if not re.fullmatch("[a-z_]{0,20}", part.no_retry or ""):
        raise ValueError("the reason why it was not retried is no word")
    factors = (1 if part.slowdown is None else part.slowdown, part.working_slowdown)
    if not all(1 <= factor < math.inf for factor in factors):
        raise ValueError("its slowdown is no factor")
    # sacct refuses a whole list for one bad id, which would hold up every other record.
    if not re.fullmatch(r"[1-9][0-9]*([_+][0-9]+)?", part.run.address):
        raise ValueError("its address is no job id")
    return part


def _sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
