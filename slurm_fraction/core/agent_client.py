"""Asking a node's agent a question, on the socket that is open to all."""

from __future__ import annotations

import json
import socket
from pathlib import Path
from typing import Any


def ask(socket_path: Path | str, operation: str, timeout: float) -> dict[str, Any]:
    """Raises OSError unless the agent gives a whole answer."""
    with socket.socket(socket.AF_UNIX) as link, link.makefile("rb") as replies:
        link.settimeout(timeout)
        link.connect(str(socket_path))
        link.sendall(json.dumps({"op": operation}).encode() + b"\n")
        line = replies.readline()
    if not line.endswith(b"\n"):
        raise ConnectionResetError("the agent closed the connection")
    answer: dict[str, Any] = json.loads(line)
    return answer
