"""Records and spool files that commit 19a7c83 wrote, in a sandbox on Slurm 22.05 with simulated GPUs."""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from slurm_fraction.cli import main
from slurm_fraction.core.record import record_in
from slurm_fraction.node.publish.tally import Tally
from slurm_fraction.node.state.spool import Spool

DATA = Path(__file__).parents[1] / "data" / "19a7c83"
RECORDS = {
    int(line.partition("|")[0]): record_in(line.split("|")[-2])
    for line in (DATA / "sacct.txt").read_text().splitlines()[1:]
}


@pytest.fixture
def parts(tmp_path):
    shutil.copytree(DATA / "spool", tmp_path / "spool")
    return Spool(tmp_path).parts()


def summed(parts):
    tally = Tally.of_part(parts[0])
    for part in parts:
        tally = tally.merged(Tally.of_part(part))
    return tally.record(parts[0])


def test_spool_files_give_the_records_that_were_written_from_them(parts):
    assert len(parts) == len(list(DATA.glob("spool/*.json"))) == 10
    assert {part.slowdown for part in parts} == {record.slowdown for record in RECORDS.values()} == {None}
    for job in (1, 2, 3, 5, 6):
        assert summed([part for part in parts if part.run.job_id == job]) == RECORDS[job].plus(refusals="na")


def test_an_unfinished_record_is_completed_by_its_last_node(parts):
    *_, last = of_job = [part for part in parts if part.run.job_id == 7]
    assert RECORDS[7].text("seen") == "3"
    assert Tally.of_record(RECORDS[7], last).merged(Tally.of_part(last)).record(last) == summed(of_job)


def test_report_reads_every_record():
    printed = CliRunner().invoke(main, ["report", str(DATA / "sacct.txt"), "--json"]).stdout
    found = json.JSONDecoder().raw_decode(printed)[0]
    assert [(job["name"], job["peak_mib"], job["elapsed_s"], job["gib_hours"]) for job in found["jobs"]] == [
        ("plain", 3520, 4, 0.0111),
        ("sm", 2496, 1, 0.0022),
        ("two", 2496, 3, 0.0083),
        ("shrunk", 1472, 17, 0.0722),
        ("requeued", None, 1, 0.0028),
        ("requeued", 2496, 1, 0.0028),
        ("partial", None, 3, 0.0125),
    ]
    assert {reason: count for reason, count in found["skipped"].items() if count} == {"never_started": 1}
