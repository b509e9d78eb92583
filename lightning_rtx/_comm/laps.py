"""Divide this process's time among the things that a training step does, without a host wait.

On a card, each change is an event on the training stream. So a part counts for as long as it has
held the card up, and not for as long as the host has spent in it.
"""

import contextlib
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from lightning_rtx._compat.autograd import is_profiling

_MOST_STAMPS = 8192
_MOST_MARKS = 8


class Lap(IntEnum):
    """What the process is doing."""

    COMPUTE = 0
    BACKWARD = 1
    BETWEEN = 2
    """It is between a step and the next forward."""
    LOADER = 3
    RANKS = 4
    """It waits for the link or for another rank."""
    UPLOAD = 5


class _Stamp(NamedTuple):
    """The end of a lap. If it is a mark, `then` takes the totals up to it."""

    lap: Lap
    seconds: float
    event: Any
    then: Callable[[list[float]], None] | None


class Laps:
    """Adds up the seconds of each `Lap`, while any of its `readers` is alive."""

    def __init__(self) -> None:
        self.readers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.backward_passes = 0
        self._start(torch.device("cpu"))

    def _start(self, device: torch.device) -> None:
        self._device, self._lap, self._is_inside = device, Lap.COMPUTE, False
        self._totals, self._marks = [0.0] * len(Lap), 0
        self._unread: deque[_Stamp] = deque()
        self._last: _Stamp | None = None
        self._spare: list[Any] = []

    def add_reader(self, reader: object, device: torch.device) -> None:
        if not self.readers or device != self._device:
            self.readers.clear()
            self._start(device)
        self.readers.add(reader)

    def switch(self, lap: Lap) -> None:
        """Begin a lap that lasts until the next."""
        if lap is self._lap:
            return
        self.backward_passes += lap is Lap.BACKWARD
        if self.readers and not self._is_inside:
            has_unseen_forward = (self._lap, lap) == (Lap.BETWEEN, Lap.BACKWARD)
            self._stamp(Lap.COMPUTE if has_unseen_forward else self._lap)
        self._lap = lap

    def recount(self, lap: Lap, instead: Lap) -> None:
        """If this lap is running, count its time so far as the other."""
        if self.readers and not self._is_inside and lap is self._lap:
            self._stamp(instead)

    @contextlib.contextmanager
    def during(self, lap: Lap, name: str) -> Iterator[None]:
        """Count the block as this lap, unless it lies in another. The profiler shows its name."""
        is_timed = bool(self.readers) and not self._is_inside
        with named_range(name):
            if not is_timed:
                yield
                return
            self._stamp(self._lap)
            self._is_inside = True
            try:
                yield
            finally:
                self._is_inside = False
            self._stamp(lap)

    def mark(self, then: Callable[[list[float]], None]) -> None:
        """Call `then` with the totals up to now, from a later `read` once the card has got here."""
        self._marks += 1
        self._stamp(self._lap, then)

    def read(self, *, is_last: bool = False) -> None:
        """Add up the laps that the card has passed. If it is far behind, go by the host."""
        unread = self._unread
        while unread:
            stamp = unread[0]
            is_passed = stamp.event is None or stamp.event.query()
            if not (
                is_passed or is_last or self._marks > _MOST_MARKS or len(unread) > _MOST_STAMPS
            ):
                return
            unread.popleft()
            last, self._last = self._last, stamp if is_passed else stamp._replace(event=None)
            if last is not None:
                seconds = stamp.seconds - last.seconds
                if last.event is not None and is_passed:
                    seconds = last.event.elapsed_time(stamp.event) / 1000
                    self._spare.append(last.event)
                self._totals[stamp.lap] += max(seconds, 0.0)
            if stamp.then:
                self._marks -= 1
                stamp.then(self._totals.copy())

    def _stamp(self, lap: Lap, then: Callable[[list[float]], None] | None = None) -> None:
        event = None
        if self._device.type == "cuda":
            event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._device))
        self._unread.append(_Stamp(lap, time.perf_counter(), event, then))
        if len(self._unread) > _MOST_STAMPS:  # as in a long evaluation
            self.read()


def named_range(name: str) -> contextlib.AbstractContextManager[Any]:
    """Show a block in torch's profiler. Outside a profile, that would only cost time."""
    if is_profiling():
        return torch.profiler.record_function(f"rtx: {name}")
    return contextlib.nullcontext()


laps = Laps()
