"""What `check` reports."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Severity = Literal["error", "warning"]

CONFIGURE = "run `slurm-fraction configure --apply`, and take the steps that it names"
JOBSTATS_REMEDY = f"{CONFIGURE}; it sets `record_field: SystemComment`"


@dataclass(frozen=True)
class Finding:
    #: A stable name for this kind of fault, which the manual lists and `--ignore` takes.
    code: str
    where: str
    problem: str
    remedy: str
    #: A warning is something that a site may have to live with. It does not fail the check.
    severity: Severity = "error"


@dataclass
class CheckReport:
    #: Which of `files`, `slurm` and `node` were checked.
    checked: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    node: str | None = None
    #: What `--drain` did to the node: `drained`, `resumed` or nothing.
    action: str | None = None

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def fault(self) -> str | None:
        """The reason to drain the node, if there is one.

        An unreadable file or changed settings are no reason, since they would drain every node at once.
        """
        own = (f for f in self.errors if f.code not in ("unreadable", "agent-stale"))
        return next((f"{f.code}: {f.problem}" for f in own), None)

    @property
    def conclusive(self) -> bool:
        """Whether the checks show if the node can run fractions. After an unreadable file they do not."""
        return bool(self.fault) or all(finding.code == "agent-stale" for finding in self.errors)

    def as_json(self) -> dict[str, Any]:
        return {"ok": not self.errors, **asdict(self)}

    def as_text(self) -> str:
        lines = [
            f"{f.severity} [{f.code}] {f.where}: {f.problem}\n    remedy: {f.remedy}" for f in self.findings
        ]
        names = {"files": "the files", "slurm": "the running Slurm", "node": f"node {self.node}"}
        checked = ", ".join(names[name] for name in self.checked) or "nothing, since this node has no shards"
        warnings = len(self.findings) - len(self.errors)
        lines.append(f"Checked {checked}. Errors: {len(self.errors)}. Warnings: {warnings}.")
        if self.action:
            lines.append(f"{self.node} was {self.action}.")
        return "\n".join(lines)
