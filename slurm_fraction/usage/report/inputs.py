"""Where a report's rows come from: sacct, or a file of its output."""

from __future__ import annotations

import contextlib
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from functools import cache, lru_cache, partial

from slurm_fraction.core.errors import FractionError
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.db import gpu_use, job_listing, limits
from slurm_fraction.slurm.nodes import capacity, node_entry
from slurm_fraction.text import terminal
from slurm_fraction.usage.report.figures.usage import YEAR_3000
from slurm_fraction.usage.report.invoices.evidence import Evidence
from slurm_fraction.usage.report.sacct.rows import COLUMNS, Row, Rows
from slurm_fraction.usage.report.sacct.saved import SavedOutput, forgeable
from slurm_fraction.usage.report.sacct.selection import Selection
from slurm_fraction.usage.report.source import Assumptions, LiveCluster, Source

_DAY = 86400
#: sacct is asked for other jobs from this long before a run, to learn what the cluster was like then.
_LOOK_BACK = 7 * _DAY


def _evidence_in(saved: SavedOutput, assume: Assumptions) -> Evidence:
    """What a file's jobs show of the cluster.

    No filter applies, so that one account's bill does not depend on which others are asked for.
    """
    rows = Rows(saved.table(), Selection(), trust_comment=assume.trust_comment, whole_gpus=True)
    return Evidence(rows.read())


def from_file(
    saved: SavedOutput, selection: Selection, assume: Assumptions, needs: Sequence[str] = ()
) -> Source:
    """Read a saved file.

    Each item of `needs` is a column that it must have, or several alternative names separated by blanks.
    """
    evidence = cache(partial(_evidence_in, saved, assume))
    source = Source(saved, selection, assume, lambda row: evidence())
    for column in needs:
        source.table.require(*column.split())
    if assume.prices and (columns := source.table.forgeable_columns):
        earliest = evidence().earliest
        if not (selection.starttime or math.isinf(earliest)):
            selection = replace(selection, starttime=_text(int(earliest)))
        raise forgeable(saved, columns, selection)
    return source


@contextlib.contextmanager
def from_sacct(
    slurm: SlurmClient, selection: Selection, assume: Assumptions, *, ask_about_others: bool = True
) -> Iterator[Source]:
    """Ask sacct. Its output goes through a file, so memory use does not grow with the number of jobs."""
    columns = [*COLUMNS, *(["Comment"] if assume.trust_comment else [])]

    @contextlib.contextmanager
    def exported(wanted: Selection, *, steps: bool = False) -> Iterator[SavedOutput]:
        more = gpu_use.STEP_COLUMNS if steps else ()
        with tempfile.TemporaryFile() as stream:
            job_listing.export(slurm, [*columns, *more], wanted.sacct_flags(), stream, steps=steps)
            stream.seek(0)
            yield SavedOutput(stream, "sacct")

    def look_up(ids: list[str], steps: bool) -> list[Row]:
        wanted = Selection(jobs=",".join(ids), clusters=selection.clusters, allusers=True)
        with exported(wanted, steps=steps) as saved:
            rows = Rows(saved.table(), wanted, trust_comment=assume.trust_comment, whole_gpus=steps)
            return list(rows.read())

    @lru_cache(maxsize=64)
    def evidence_of(others: Selection) -> Evidence:
        with exported(others) as saved:
            return _evidence_in(saved, assume)

    def evidence(row: Row) -> Evidence:
        return evidence_of(_others(selection, row)) if ask_about_others else Evidence(())

    @cache
    def nodes() -> list[node_entry.NodeEntry]:
        """Empty for other clusters, or if sinfo fails. The report then states what it assumes."""
        try:
            return [] if selection.clusters else node_entry.entries(slurm)
        except FractionError:
            return []

    if assume.prices and assume.list_whole_gpus and not _tracks_gpus(slurm):
        raise FractionError(
            "sacct does not show whole GPUs, so they cannot be billed: add gres/gpu to AccountingStorageTRES"
        )
    cluster = LiveCluster(look_up, lambda: capacity.gpu_nodes(nodes()), lambda: capacity.cards(nodes()))
    with contextlib.ExitStack() as stack:
        with terminal.progress("Asking sacct"):
            saved = stack.enter_context(exported(selection))
        yield Source(saved, selection, assume, evidence, cluster)


def _tracks_gpus(slurm: SlurmClient) -> bool:
    return any(name.partition(":")[0] == "gres/gpu" for name in limits.known_tres(slurm))


def _others(selection: Selection, row: Row) -> Selection:
    """The jobs to ask for as evidence of the cluster at a row's time.

    These are everyone's jobs in the period and shortly before it. If single jobs were asked for, they are the
    jobs around the row's own time.
    """
    until: str | None
    if selection.jobs and row.start:
        first, last = (at // _DAY * _DAY for at in (row.start, row.start + (row.seconds or 0)))
        since, until, partition = _text(first - _LOOK_BACK), _text(last + _DAY), row.partition or None
    else:
        since = _text(selection.since - _LOOK_BACK) if selection.since else "now-14days"
        until, partition = selection.endtime, None
    return Selection(
        starttime=since, endtime=until, partition=partition, clusters=selection.clusters, allusers=True
    )


def _text(moment: int) -> str:
    return datetime.fromtimestamp(min(max(moment, 0), YEAR_3000), timezone.utc).isoformat()
