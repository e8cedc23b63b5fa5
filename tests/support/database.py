"""A sandbox's own accounting database, for what sacct cannot show and Slurm cannot be made to do."""

from slurm_fraction.sandbox import host
from slurm_fraction.sandbox.site_files import CLUSTER

JOBS, STEPS, EVENTS = (f"{CLUSTER}_{name}_table" for name in ("job", "step", "event"))


def sql(c, statement):
    socket = f"--socket={c.sandbox.private}/mariadb.sock"
    return c.out(host.program("mariadb"), "--no-defaults", socket, "-NBe", statement, CLUSTER, user=c.admin)
