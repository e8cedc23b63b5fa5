"""Threads of which only one runs at a time, in a seeded order, so that a history can be repeated."""

import math
import threading
from dataclasses import dataclass

from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.clock import Clock


class Killed(BaseException):
    """The thread's program has been killed. Nothing that waits or calls out works any more."""


@dataclass(eq=False)
class Program:
    """The threads that die, or are frozen, together."""

    is_dead: bool = False
    is_frozen: bool = False


class Task:
    def __init__(self, program):
        self.program, self.is_ready, self.deadline = program, lambda: True, math.inf
        self.turn = threading.Lock()
        self.turn.acquire()


class Scheduler(Clock):
    """Time passes only while every thread waits."""

    def __init__(self, chance):
        self._chance, self._elapsed = chance, 1000.0
        self._tasks, self._current, self._errors = [], None, []
        self._turn = threading.Lock()
        self._turn.acquire()

    def now(self):
        return 4_000_000_000 + self._elapsed

    def monotonic(self):
        return self._elapsed

    def sleep(self, seconds):
        self.wait_for(lambda: False, seconds)

    def wait(self, event, timeout=None):
        return self.wait_for(event.is_set, timeout)

    def acquire(self, lock, timeout=None):
        self.sleep(0)
        # A reentrant lock can be tried only by the thread that wants it.
        return self.wait_until(lambda: lock.acquire(blocking=False), math.inf if timeout is None else timeout)

    def wait_for(self, is_ready, timeout=None):
        """Let other threads run until `is_ready()` holds or the time is up, and return whether it holds."""
        task = self._current
        if not task.program.is_dead:
            task.is_ready = is_ready
            task.deadline = math.inf if timeout is None else self._elapsed + timeout
            self._turn.release()
            task.turn.acquire()
        if task.program.is_dead:
            raise Killed
        return bool(is_ready())

    def take_time(self, seconds=0.02):
        """A call to another program takes up to so long."""
        self.sleep(self._chance.uniform(0, seconds))

    def spawn(self, program, target):
        def run():
            task.turn.acquire()
            try:
                if not program.is_dead:
                    target()
            except Killed:
                pass
            except BaseException as error:
                self._errors.append(error)
            self._tasks.remove(task)
            self._turn.release()

        self._tasks.append(task := Task(program))
        threading.Thread(target=run, daemon=True).start()

    def _give_turn(self, task):
        self._current = task
        task.turn.release()
        assert self._turn.acquire(timeout=60), "a thread waits without the clock"
        if self._errors:
            raise self._errors.pop()

    def kill(self, program):
        program.is_dead = True
        while tasks := [task for task in self._tasks if task.program is program]:
            self._give_turn(tasks[0])

    def run(self, seconds, check, until=lambda: False):
        """Run the threads for so long, or `until` something holds, and call `check` after each turn."""
        end = self._elapsed + seconds
        while not until():
            awake = [task for task in self._tasks if not task.program.is_frozen]
            if ready := [task for task in awake if task.deadline <= self._elapsed or task.is_ready()]:
                self._give_turn(self._chance.choice(ready))
                check()
            elif self._elapsed >= end:
                return
            else:
                # A wait that rounds to no time at all would otherwise come round for ever.
                self._elapsed = min([end, *(task.deadline for task in awake)]) + 1e-6


class ProgramThreads(Background):
    def __init__(self, scheduler, program):
        super().__init__(scheduler)
        self._program = program

    def spawn(self, name, target):
        self.clock.spawn(self._program, target)
