"""What `configure` tells the admin, as text or as JSON."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from slurm_fraction.site.configure.admin_steps import AdminStep
from slurm_fraction.site.files.changes import Change

ShowCommand = Callable[[str], None]

#: More of our own files than this are only counted, so that the steps stay in view. The JSON has them all.
_MOST_NAMED = 5


@dataclass
class ConfigureResult:
    changes: list[Change]
    applied: bool
    notes: list[str] = field(default_factory=list)
    backup: Path | None = None
    #: The sacctmgr commands that were run, or that must be.
    limits: list[str] = field(default_factory=list)
    #: What the admin must do after these changes, in order.
    steps: list[AdminStep] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        return {
            "applied": self.applied,
            "changes": [{"path": str(c.path), "action": c.action, "diff": c.diff()} for c in self.changes],
            "limits": self.limits,
            "backup": self.backup and str(self.backup),
            "notes": self.notes,
            "steps": list(map(asdict, self.steps)),
        }

    def as_text(self, output: Path | None) -> str:
        theirs = [change for change in self.changes if not change.is_ours]
        if not self.changes:
            lines = ["No file needs a change.\n" if self.limits else "Nothing to change.\n"]
        elif self.applied:
            lines = [f"{change.action}d {change.path}\n" for change in theirs]
            lines += (f"{action}d {files}\n" for action, files in self._our_files())
        else:
            lines = [change.diff() for change in theirs]
            lines += (f"would {action} {files}\n" for action, files in self._our_files())
            lines.append("No live file was changed. To change them, add --apply.\n")
        if self.limits and not self.applied:
            lines.append(
                "These keep the worth of the site's limits. To run them, add --apply --set-limits.\n"
            )
            lines += (f"  {command}\n" for command in self.limits)
        if output:
            lines.append(f"The new files and the diffs are in {output}.\n")
        if self.backup:
            lines.append(f"The files as they were are in {self.backup}.\n")
        lines += (f"Note: {note}\n" for note in self.notes)
        if self.steps:
            lines.append("Now, in this order:\n" if self.applied else "After --apply, in this order:\n")
            lines += (f"  {n}. On {step.hosts}: {step.command}\n" for n, step in enumerate(self.steps, 1))
        return "".join(lines)

    def _our_files(self) -> Iterator[tuple[str, str]]:
        """Each action on our own files, with a file's path or the number of the files."""
        for action in ("create", "change", "delete"):
            paths = [change.path for change in self.changes if change.is_ours and change.action == action]
            if len(paths) > _MOST_NAMED:
                yield action, f"{len(paths)} files in {os.path.commonpath(paths)}"
            else:
                yield from ((action, str(path)) for path in paths)
