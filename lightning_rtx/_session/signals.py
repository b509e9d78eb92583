"""Turn a signal into a request that the run stops at the end of a step."""

import ctypes
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

_log = logging.getLogger("lightning_rtx")


class StopSignals:
    """Catches SIGTERM, and under SLURM also SIGUSR1, until `close`. Earlier handlers still run.

    With `only_unhandled`, a signal for which the script has a handler is left to that alone.
    """

    def __init__(self, on_signal: Callable[[], None], *, only_unhandled: bool = False) -> None:
        self._on_signal, self._pid = on_signal, os.getpid()
        self._previous: dict[int, Any] = {}
        self._received: int | None = None
        numbers = [signal.SIGTERM]
        if "SLURM_JOB_ID" in os.environ:
            numbers.append(signal.SIGUSR1)
        for number in numbers:
            if _is_main_thread() and (is_unhandled(number) or not only_unhandled):
                self._previous[number] = signal.signal(number, self._handle)
        if self._previous.get(signal.SIGTERM) == signal.SIG_DFL:
            end_on_second_sigterm()
        self._installed = {number: signal.getsignal(number) for number in self._previous}

    def _handle(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous.get(number)
        if os.getpid() == self._pid:
            self._received = number
            self._on_signal()
        elif previous == signal.SIG_DFL and number == signal.SIGTERM:  # a fork ends as in stock
            _end_by(number)
        if callable(previous):
            previous(number, frame)

    def close(self, *, has_stopped: bool) -> None:
        """Put the earlier handlers back. A signal that came too late for a step then acts."""
        if not _is_main_thread():
            return
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._installed[number]:
                signal.signal(number, previous or signal.SIG_DFL)
        if self._received and not has_stopped and self._previous[self._received] == signal.SIG_DFL:
            self.end_process()

    def end_process(self) -> NoReturn:
        """End as the signal would have ended the process, which may have been another rank's."""
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        _end_by(self._received or signal.SIGTERM)


def _end_by(number: int) -> NoReturn:
    if _is_main_thread():
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    raise SystemExit(128 + number)  # no signal ends a container's first process


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def is_unhandled(number: int) -> bool:
    return signal.getsignal(number) == signal.SIG_DFL


def end_on_second_sigterm() -> None:
    """Let the present handler of SIGTERM run once. The next signal then ends the process."""
    handler = signal.getsignal(signal.SIGTERM)
    if not (callable(handler) and _is_main_thread()):
        return

    def handle_once(number: int, frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)
        handler(number, frame)

    signal.signal(signal.SIGTERM, handle_once)
    # Python runs no handler while the thread is stuck in a collective. With System V's semantics,
    # the kernel itself resets the signal as it delivers it.
    libc: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
    if hasattr(libc, "sysv_signal"):
        get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
            ("PyOS_getsig", ctypes.pythonapi)
        )
        libc.sysv_signal(int(signal.SIGTERM), ctypes.c_void_p(get_handler(signal.SIGTERM)))


def log_stop(step: int, checkpoint: object) -> None:
    _log.warning("A signal has stopped the run after step %d. Checkpoint: %s", step, checkpoint)
