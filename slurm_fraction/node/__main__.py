"""The agent's entry point: `python -m slurm_fraction.node --config FILE [--node NAME]`."""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import logging
import os
import signal
import sys
from pathlib import Path

from slurm_fraction.core import config_file
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.logs import log_to_stderr
from slurm_fraction.node import service
from slurm_fraction.node.reload import Reloads

parser = argparse.ArgumentParser(prog="slurm-fraction agent")
parser.add_argument("--config", type=Path, required=True)
parser.add_argument("--node")
parser.add_argument("--verify", action="store_true", help="only read the settings")
parser.add_argument("--stopped", action="store_true", help="only tell Slurm that the agent has stopped")
arguments = parser.parse_args()
log_to_stderr()
# systemd ends an agent that hangs with SIGABRT, and the log then shows where each thread was.
faulthandler.enable()
# Reap the children from before a fresh start, such as the metrics endpoint.
with contextlib.suppress(ChildProcessError):
    while os.waitpid(-1, os.WNOHANG)[0]:
        pass
try:
    if arguments.verify:
        config_file.load(arguments.config)
    elif arguments.stopped:
        service.tell_of_stop(arguments.config, arguments.node)
    elif service.serve(Reloads(arguments.config), arguments.node):
        # The next agent reads the settings only once it handles this signal, so it misses no change.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        logging.shutdown()
        os.execv(sys.executable, [sys.executable, "-I", "-m", "slurm_fraction.node", *sys.argv[1:]])
except (FractionError, OSError) as error:
    sys.exit(f"slurm-fraction: {describe(error)}")
