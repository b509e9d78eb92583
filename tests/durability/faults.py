"""Faults that strike one rank after a given number of function calls, wherever that is."""

import contextlib
import os
import resource
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.durability.scripts import Events

KINDS = ("SIGKILL", "SIGTERM", "SIGSTOP", "exception", "failed write")
_UNSAFE = ("threading", "queue", "logging", "weakref", "importlib", "multiprocessing", "filelock")
"""These modules' own state does not survive an exception from nowhere."""


class Injected(Exception):
    pass


@dataclass
class StopBefore(Events):
    """Each rank gets a SIGTERM in the step before this one."""

    next_step: int | None

    def step(self, step, net):
        if step + 1 == self.next_step:
            self.next_step = None  # a second signal would end the process
            os.kill(os.getpid(), signal.SIGTERM)


@dataclass
class Fault(Events):
    """It counts calls from the start of a step or of a save, `delay` steps after the first."""

    kind: str
    rank: int | None
    delay: int
    calls: int = 0
    in_save: bool = False
    mark: Path | None = None
    """A file that is made when it strikes."""
    starts: Path | None = None
    """A folder that gets a file named for the step at which the script has started."""
    first: int | None = None
    is_armed: bool = False

    def step(self, step, net):
        if self.first is None:
            self.first = step
            if self.starts:
                (self.starts / str(step)).touch()
        if not self.in_save and self.kind != "failed write" and self._is_due(step):
            sys.setprofile(self._count)

    @contextlib.contextmanager
    def saving(self, step):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if (self.in_save or self.kind == "failed write") and self._is_due(step):
            if self.kind == "failed write":
                self._note()
                resource.setrlimit(resource.RLIMIT_FSIZE, (self.calls, limits[1]))
            else:
                sys.setprofile(self._count)
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    def _is_due(self, step):
        is_mine = os.environ["RANK"] == str(self.rank) and not self.is_armed
        self.is_armed |= (is_due := is_mine and step >= (self.first or 0) + self.delay)
        self.pid = os.getpid()
        return is_due

    def _note(self):
        if self.mark:
            self.mark.touch()

    def _count(self, frame, event, _):
        self.calls -= event in ("call", "c_call")
        if os.getpid() != self.pid:  # a loader's worker
            sys.setprofile(None)
            return
        is_unsafe = str(frame.f_globals.get("__name__")).startswith(_UNSAFE)
        if self.calls >= 0 or (self.kind == "exception" and (is_unsafe or event != "call")):
            return
        sys.setprofile(None)
        self._note()
        if self.kind == "exception":
            raise Injected("from nowhere")
        # torchrun signals a rank's whole process group.
        (os.killpg if self.kind == "SIGTERM" else os.kill)(os.getpid(), getattr(signal, self.kind))
