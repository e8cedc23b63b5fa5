"""The agent's entry point: `python -m slurm_fraction.node --config FILE [--node NAME]`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from slurm_fraction.core import config_file
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.logs import log_to_stderr
from slurm_fraction.node.service import serve

parser = argparse.ArgumentParser(prog="slurm-fraction agent")
parser.add_argument("--config", type=Path, required=True)
parser.add_argument("--node")
arguments = parser.parse_args()
log_to_stderr()
try:
    serve(config_file.load(arguments.config), arguments.node)
except (FractionError, OSError) as error:
    sys.exit(f"slurm-fraction: {describe(error)}")
