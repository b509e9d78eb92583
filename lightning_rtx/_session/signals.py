"""Turn a signal into a request that the run stops at the end of a step."""

import logging
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_log = logging.getLogger("lightning_rtx")


class StopSignals:
    """Catches SIGTERM, and under SLURM also SIGUSR1, until `close`. Earlier handlers still run."""

    def __init__(self, on_signal: Callable[[], None]) -> None:
        self._on_signal, self._pid = on_signal, os.getpid()
        self._previous: dict[int, Any] = {}
        self._received: int | None = None
        if threading.current_thread() is threading.main_thread():
            slurm = [signal.SIGUSR1] if "SLURM_JOB_ID" in os.environ else []
            self._previous = {n: signal.signal(n, self._handle) for n in [signal.SIGTERM, *slurm]}

    def _handle(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous.get(number)
        if os.getpid() == self._pid:
            self._received = number
            self._on_signal()
        elif (
            number == signal.SIGTERM and previous == signal.SIG_DFL
        ):  # a fork ends as it would have
            signal.signal(number, previous)
            signal.raise_signal(number)
        if callable(previous):
            previous(number, frame)

    def close(self, *, has_stopped: bool) -> None:
        """Put the earlier handlers back. A signal that came too late for a step then acts."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, previous or signal.SIG_DFL)
        if self._received and not has_stopped and self._previous[self._received] == signal.SIG_DFL:
            signal.raise_signal(self._received)


def log_stop(step: int, checkpoint: object) -> None:
    _log.warning("A signal has stopped the run after step %d. Checkpoint: %s", step, checkpoint)


def exit_status() -> tuple[int, ...]:
    """The arguments of `SystemExit`: success, unless torchrun would take the job for finished."""
    restarts = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    return (128 + signal.SIGTERM,) if restarts else ()
