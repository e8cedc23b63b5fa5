"""Running the metrics endpoint without root, so that nothing from the network reaches the agent."""

from __future__ import annotations

import contextlib
import json
import logging
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict

from slurm_fraction.core import commands
from slurm_fraction.core.view import NodeView

log = logging.getLogger(__name__)

_RESTART_PAUSE = 5.0


def keep_running(listen: str, view: Callable[[], NodeView]) -> None:
    """The child asks for a view by writing a byte, and ends when its input does."""
    argv = [*commands.as_nobody(), sys.executable, "-I", "-m", "slurm_fraction.usage.metrics", listen]
    while True:
        pipe = subprocess.PIPE
        with contextlib.suppress(OSError), subprocess.Popen(argv, stdin=pipe, stdout=pipe, cwd="/") as child:
            while child.stdin and child.stdout and child.stdout.read(1):
                child.stdin.write(json.dumps(asdict(view())).encode() + b"\n")
                child.stdin.flush()
        log.error("the metrics endpoint has ended; starting it again")
        time.sleep(_RESTART_PAUSE)
