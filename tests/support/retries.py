"""Following a job through its retries, without the two minutes for which Slurm keeps each waiting."""

import re

from slurm_fraction.core.record import earlier_runs_in, record_in
from support.cluster import ENDED


def _standing(c, job):
    fields = "State:|,RestartCnt:|,tres-per-socket:"
    state, restarts, request = c.out(
        "squeue", "--noheader", "--array", "--states=all", f"--jobs={job}", f"--Format={fields}", user=c.admin
    ).split("|")
    size = re.search(r"req_mib/(\d+)", request)[1]
    return state, int(restarts), size if "was_mib" in request else None


def wait_resized(c, job, restarts):
    c.wait_for(lambda: (found := _standing(c, job))[:2] == ("PENDING", restarts) and found[2])


def finish(c, *jobs):
    """Let each job start as soon as it has a new size, and return the states in which they end."""
    hurried = dict.fromkeys(jobs)

    def have_ended():
        states = []
        for job in jobs:
            state, _, size = _standing(c, job)
            if state == "PENDING" and size != hurried[job]:
                hurried[job] = size
                c.hurry(job)
            states.append(state)
        return set(states) <= set(ENDED) and states

    return c.wait_for(have_ended, f"jobs {jobs} to end")


def runs(c, job, count):
    """Wait until the job has so many runs with a record, and return the state and the record of each."""

    def recorded():
        argv = ["sacct", "-nDXP", f"--jobs={job}", "--format=State,SystemComment"]
        rows = [line.split("|") for line in c.out(*argv, user=c.admin).splitlines()]
        found = [each for _, text in rows for each in (*earlier_runs_in(text), record_in(text))]
        records = {record.run[1]: record for record in found if record and record.end}
        return len(records) == len(rows) == count and [(row[0], records[n]) for n, row in enumerate(rows)]

    return c.wait_for(recorded, f"the records of job {job}")
