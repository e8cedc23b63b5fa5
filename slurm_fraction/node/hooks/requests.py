"""The requests that the agent answers, and who may make each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from slurm_fraction import __version__
from slurm_fraction.core.errors import FractionError
from slurm_fraction.node.agent.arrivals import Arrivals
from slurm_fraction.node.agent.fractions import Fractions
from slurm_fraction.node.agent.survey import Survey
from slurm_fraction.node.agent.views import Views
from slurm_fraction.node.hooks.fifos import FifoServer, HookRequest
from slurm_fraction.node.hooks.server import Caller, SocketServer, is_privileged
from slurm_fraction.node.runtime.settings import Settings, digest

Message = dict[str, Any]


@dataclass
class Requests:
    settings: Settings
    arrivals: Arrivals
    fractions: Fractions
    survey: Survey
    views: Views
    #: This is told the node's name in slurmd, if a prolog gives another name than the agent has.
    on_other_name: Callable[[str], None]

    def __post_init__(self) -> None:
        self._hooks_waiting: set[int] = set()

    def listen(self) -> None:
        paths = self.settings.paths
        FifoServer(paths.run_dir / "hooks", {"admit": self._admit, "release": self._release}).start()
        public = {
            "ping": self._ping,
            "view": self._view,
            "check_in": self._check_in,
            "failing": self._failing,
        }
        SocketServer(paths.socket, public, for_root={"survey": self._survey}).start()

    def is_quiet(self) -> bool:
        """Whether no prolog or epilog is being answered."""
        return not self._hooks_waiting

    def _answer_hook(self, answer: Callable[[], object]) -> None:
        self._hooks_waiting.add(id(answer))
        try:
            answer()
        finally:
            self._hooks_waiting.remove(id(answer))

    def _admit(self, request: HookRequest) -> None:
        if request.node != self.settings.node:
            # Under another name the agent would find no shards here, and let every fraction pass.
            self.on_other_name(request.node)
            raise FractionError(f"slurmd calls this node {request.node}, not {self.settings.node}")
        self._answer_hook(lambda: self.arrivals.admit(request.job_id, request.uid, request.gpus))

    def _release(self, request: HookRequest) -> None:
        self._answer_hook(lambda: self.fractions.release(request.job_id))

    def _survey(self, message: Message, caller: Caller) -> Message:
        self.survey.start()
        return {}

    def _check_in(self, message: Message, caller: Caller) -> Message:
        return {"job": self.arrivals.check_in(caller.pid, caller.uid, str(message.get("restarts", "")))}

    def _failing(self, message: Message, caller: Caller) -> Message:
        status = message.get("status")
        if type(status) is not int or not 0 <= status < 1 << 32:
            raise FractionError("status must be a whole number")
        return {"requeued": self.arrivals.failing(caller.pid, caller.uid, status)}

    def _ping(self, message: Message, caller: Caller) -> Message:
        return {"version": __version__, "settings": digest(self.settings.config), **self.views.faults()}

    def _view(self, message: Message, caller: Caller) -> Message:
        return {"view": asdict(self.views.view(None if is_privileged(caller.uid) else caller.uid))}
