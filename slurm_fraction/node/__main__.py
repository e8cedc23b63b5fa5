"""The agent's entry point: `python -m slurm_fraction.node --config FILE [--node NAME]`."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from pathlib import Path

from slurm_fraction.core import config_file
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.logs import log_to_stderr
from slurm_fraction.node.service import serve

parser = argparse.ArgumentParser(prog="slurm-fraction agent")
parser.add_argument("--config", type=Path, required=True)
parser.add_argument("--node")
parser.add_argument("--verify", action="store_true", help="only read the settings")
arguments = parser.parse_args()
log_to_stderr()
# The children from before a fresh start, such as the metrics endpoint.
with contextlib.suppress(ChildProcessError):
    while os.waitpid(-1, os.WNOHANG)[0]:
        pass
try:
    config = config_file.load(arguments.config)
    if not arguments.verify and serve(config, arguments.node, arguments.config):
        os.execv(sys.executable, [sys.executable, "-I", "-m", "slurm_fraction.node", *sys.argv[1:]])
except (FractionError, OSError) as error:
    sys.exit(f"slurm-fraction: {describe(error)}")
