"""Following a queue of many jobs."""

import re
import time


def unfinished(c):
    """None while slurmctld does not answer."""
    argv = ["squeue", "--noheader", "--format=%i %S %r"]
    done = c.run(*argv, user=c.admin, check=False, env={"SLURM_TIME_FORMAT": "%s"})
    return None if done.returncode else [line.split(None, 2) for line in done.stdout.splitlines()]


def hurry_requeued(c, queue):
    """Slurm makes a requeued job wait for two minutes."""
    for job, start, reason in queue or ():
        if reason == "BeginTime" and start.isdigit() and int(start) > time.time() + 10:
            c.hurry(job, check=False)
    return queue


def story(c, *jobs):
    """The jobs' output, and what the daemons said of them. A failure shows only the end of their logs."""
    names = ["slurmctld", *(f"{daemon}-{node}" for daemon in ("slurmd", "agent") for node in c.nodes)]
    jobs = [job for job in jobs if job]
    ids = "|".join(map(str, jobs))
    mention = re.compile(rf"(?i)(job |JobId=|\[)({ids})\b|cannot answer|is serving| started on")
    said = [f"{name}: {line}" for name in names for line in c.log(name).splitlines() if mention.search(line)]
    rows = c.out(
        "sacct", "-anXDP", f"--jobs={ids.replace('|', ',')}", "-oJobID,State,Submit,Start,End,SystemComment"
    )
    return "\n".join([*(f"job {job}: {c.output(job)}" for job in jobs), *said, rows])
