"""Looking for what a sandbox left behind, by other means than the sandbox's own."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path


def processes_naming(*paths) -> dict[int, str]:
    """Return the processes with one of these paths in their command line, environment, directory or files."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        traces = []
        for name in ("cmdline", "environ"):
            with contextlib.suppress(OSError):
                traces.append((entry / name).read_bytes().decode(errors="replace"))
        with contextlib.suppress(OSError):
            for link in (entry / "cwd", *(entry / "fd").iterdir()):
                with contextlib.suppress(OSError):
                    traces.append(os.readlink(link))
        if int(entry.name) != os.getpid() and any(str(path) in trace for path in paths for trace in traces):
            found[int(entry.name)] = traces[0].replace("\0", " ")
    return found
