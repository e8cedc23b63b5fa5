"""Processes as the kernel describes them."""

import os
import re
import time
from pathlib import Path

import pytest

from slurm_fraction.core.processes import Process, boot_time


def test_times_are_known_on_a_python_that_was_built_for_an_old_glibc(monkeypatch):
    monkeypatch.delattr(time, "CLOCK_BOOTTIME", raising=False)
    by_kernel = int(re.search(r"btime (\d+)", Path("/proc/stat").read_text())[1])
    assert boot_time() == pytest.approx(by_kernel, abs=2)
    assert by_kernel < Process.find(os.getpid()).start_time() < time.time()
