"""The real agent, with faults that a test turns on by making a file in a directory.

python faulty_agent.py DIRECTORY ARGUMENTS...
"""

import errno
import runpy
import sqlite3
import sys
import time
from pathlib import Path

from slurm_fraction.core.processes import Process
from slurm_fraction.node.limit import watchdog
from slurm_fraction.node.measure.sampler import Sampler
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.state.spool import Spool

faults = Path(sys.argv.pop(1))


def hanging(fault, function):
    def call(*args, **more):
        while (faults / fault).exists():
            time.sleep(0.05)
        return function(*args, **more)

    return call


def failing_once(fault, error, function, applies=lambda *_: True):
    def call(*args):
        if (faults / fault).exists() and applies(*args):
            (faults / fault).unlink()
            raise error
        return function(*args)

    return call


class Connection(sqlite3.Connection):
    execute = hanging("disk", sqlite3.Connection.execute)


connect = sqlite3.connect
sqlite3.connect = lambda *args, **more: connect(*args, **more, factory=Connection)
Spool.add = hanging("disk", Spool.add)
Sampler.has_news = hanging("watchdog", Sampler.has_news)
watchdog._HUNG_AFTER = 2
Process.kill = failing_once("kill", OSError(errno.EMFILE, "Too many open files"), Process.kill)
Background.start = failing_once(
    "thread", RuntimeError("can't start new thread"), Background.start, lambda _, name, task: "a stop" in name
)
runpy.run_module("slurm_fraction.node", run_name="__main__")
