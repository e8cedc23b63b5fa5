"""The hooks' client of the agent.

The hooks run this file by its path, with `python -IS`. The prolog and the epilog do so only if etc/ask_agent
has got no answer. It imports little, since `socket` and `json` alone would double its start-up time.

    hook.py prolog|epilog|task|whole RUN_DIR CONFIG
    hook.py failing RUN_DIR STATUS
"""

import _socket
import _struct
import posix
import select
import sys
import time

#: A live agent acknowledges at once. Waiting longer would delay whole-GPU jobs while it is frozen.
_GREETING_TIMEOUT = 3.0
_ANSWER_TIMEOUT = 180.0
#: How long a task keeps trying, and how long it waits for one answer. A whole-GPU job then runs anyway.
_CHECK_IN_LIMITS = {"task": (60.0, _ANSWER_TIMEOUT), "whole": (8.0, 30.0)}
#: How long a job that may be retried waits for an agent that is restarting.
_RESTART_GRACE = 10.0


def exchange(socket_path: str, line: bytes, timeout: float) -> bytes:
    """Send one line and return the answer. Raises OSError unless the agent gives a whole one."""
    link = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        # Only a blocking socket waits for its turn while another user keeps the agent's queue full.
        seconds, fraction = divmod(timeout, 1)
        limit = _struct.pack("ll", int(seconds), int(fraction * 1e6))
        link.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDTIMEO, limit)
        link.connect(socket_path)
        link.settimeout(timeout)
        link.sendall(line + b"\n")
        answer = b""
        while not answer.endswith(b"}\n"):
            chunk = link.recv(65536)
            if not chunk:
                raise ConnectionResetError("the agent closed the connection")
            answer += chunk
        return answer.strip()
    finally:
        link.close()


def _is_down(run_dir: str) -> bool:
    """A FIFO does not show whether an agent runs, but its socket does. A full queue does not delay this."""
    link = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK)
    try:
        link.connect(f"{run_dir}/agent.sock")
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    finally:
        link.close()
    return False


def _is_done(reply: int) -> bool:
    """Read the agent's reply from a FIFO, which ends early if the agent dies."""
    said, timeout = b"", _GREETING_TIMEOUT
    while select.select([reply], [], [], timeout)[0] and (chunk := posix.read(reply, 64)):
        said, timeout = said + chunk, _ANSWER_TIMEOUT
    return said.endswith(b"done\n")


def ask_agent(run_dir: str, operation: str, node: str, job_id: int, uid: int) -> bool:
    """Have the agent admit or release a job, as hooks/fifos.py describes. Return whether it did."""
    if _is_down(run_dir):
        return False
    request = f"{run_dir}/hooks/{posix.getpid()}.{time.monotonic_ns()}:{operation}:{job_id}:{uid}::{node}"
    try:
        posix.mkfifo(request, 0o600)
        with open(posix.open(request, posix.O_RDONLY | posix.O_NONBLOCK), "rb", buffering=0) as reply:
            if _is_done(reply.fileno()):
                return True
        posix.unlink(request)
    except OSError:
        pass
    return False


def check_in(run_dir: str, patience: float, timeout: float) -> int:
    """Print the id of the job that this process is in, once the agent has admitted it, or else why not."""
    import json

    restarts = posix.environ.get(b"SLURM_RESTART_COUNT", b"").decode(errors="replace")[:10]
    request = json.dumps({"op": "check_in", "restarts": restarts}).encode()
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        try:
            answer = json.loads(exchange(f"{run_dir}/agent.sock", request, timeout))
        except OSError:
            time.sleep(0.1)  # The agent is restarting, or busy with this user's other tasks.
        else:
            print(answer["job"] if answer["ok"] else " ".join(answer["error"].split()))
            return 0 if answer["ok"] else 1
    print("it does not answer")
    return 1


def tell_of_failure(run_dir: str, status: str) -> int:
    """Say that the job of this process is about to fail. Return 0 if the agent has requeued it."""
    request = b'{"op": "failing", "status": %d}' % int(status)
    deadline = time.monotonic() + _RESTART_GRACE
    while time.monotonic() < deadline:
        try:
            answer = exchange(f"{run_dir}/agent.sock", request, _ANSWER_TIMEOUT)
        except OSError:
            time.sleep(0.1)
        else:
            return 0 if answer == b'{"ok": true, "requeued": true}' else 1
    return 1


def main(hook: str, run_dir: str, config: str) -> None:
    if hook in _CHECK_IN_LIMITS:
        sys.exit(check_in(run_dir, *_CHECK_IN_LIMITS[hook]))
    node = posix.environ[b"SLURMD_NODENAME"].decode()
    job_id, uid = int(posix.environ[b"SLURM_JOB_ID"]), int(posix.environ[b"SLURM_JOB_UID"])
    if ask_agent(run_dir, "admit" if hook == "prolog" else "release", node, job_id, uid):
        return
    if hook == "prolog":
        arguments = [run_dir, config, node, str(job_id), str(uid)]
        posix.execv(sys.executable, [sys.executable, "-I", "-m", "slurm_fraction.node.fallback", *arguments])
    # A job can be retried only while it is completing, so its epilog waits for a restarting agent.
    deadline = time.monotonic() + _RESTART_GRACE
    while posix.access(f"{run_dir}/jobs/{job_id}/retry", posix.F_OK) and time.monotonic() < deadline:
        time.sleep(0.1)
        if ask_agent(run_dir, "release", node, job_id, uid):
            return
    try:  # noqa: SIM105
        open(f"{run_dir}/jobs/{job_id}/released", "w").close()
    except OSError:
        pass  # The agent will find out from Slurm instead.


if __name__ == "__main__":
    if sys.argv[1] == "failing":
        sys.exit(tell_of_failure(*sys.argv[2:]))
    main(*sys.argv[1:])
