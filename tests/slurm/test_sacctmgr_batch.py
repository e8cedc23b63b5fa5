"""A batch of writes in which a line fails, with the real sacctmgr."""

import pytest

from slurm_fraction.core.commands import CommandError
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.db.accounting import Accounting, Write

pytestmark = pytest.mark.every_release

NO_SUCH_JOB = ("jobid=999",)


@pytest.fixture(scope="module")
def c(make_module_cluster):
    return make_module_cluster(site="bare", nodes=1)


@pytest.fixture
def db(c):
    return Accounting(SlurmClient(slurm_conf=c.sandbox.slurm_conf))


@pytest.fixture
def rows(c, db):
    """The rows of three jobs that have ended."""
    jobs = [c.sbatch(script="true") for _ in range(3)]
    c.wait_for(lambda: sum(row.end is not None for row in db.rows(jobs)) == 3, "the ends to reach sacct")
    return db.rows(jobs)


@pytest.mark.parametrize(
    "failing",
    [
        pytest.param(NO_SUCH_JOB, id="sacctmgr goes on"),
        pytest.param(("jobid=999", "users=no_such_user"), id="sacctmgr may stop"),
    ],
)
def test_the_writes_that_were_made_count_although_a_line_fails(db, rows, failing):
    targets = [db.target(rows[0], rows), failing, db.target(rows[2], rows)]
    landed = db.write([Write(row, target, {"SystemComment": "a=1"}) for row, target in zip(rows, targets)])

    stored = {row.job_id: row.comments["SystemComment"] for row in db.rows([row.address for row in rows])}
    assert landed == [stored[row.job_id] == "a=1" for row in rows]
    assert landed[:2] == [True, False]
    assert landed[2] or failing != NO_SUCH_JOB


def test_a_batch_that_changes_nothing_is_an_error(db, rows):
    with pytest.raises(CommandError, match="exited 1"):
        db.write([Write(row, NO_SUCH_JOB, {"SystemComment": "a=1"}) for row in rows])
