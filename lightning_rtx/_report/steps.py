"""Time this rank's own steps."""

import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import psutil
import torch

from lightning_rtx._comm import Lap, laps
from lightning_rtx._compat.loaders import wrap_next_batch
from lightning_rtx._data.splitting import samples_of
from lightning_rtx._report.timeline import Row

_MEMORY_EVERY = 16
_MOST_UNSENT = 64
_timers: list["StepTimer"] = []
"""The open ones. Unlike a set, a list may change while a loading thread reads it."""


class StepTimer:
    """Gives a `Row` for each step after the first, as soon as the card has finished it."""

    def __init__(self, device: torch.device) -> None:
        self.unsent: deque[Row] = deque(maxlen=_MOST_UNSENT)
        self.thread = os.getpid(), threading.get_ident()
        """Only its batches hold a step up. Another thread or a worker loads ahead."""
        self.batches = self.loaded_samples = self.called_samples = 0
        self._passes = laps.backward_passes
        self._device, self._number, self._memory = device, 0, 0
        self._before: list[float] | None = None
        laps.add_reader(self, device)
        _time_loaders()
        _timers.append(self)

    def end_step(self) -> None:
        if self not in laps.readers:  # a later run has moved to another device
            return
        if self._number < _MEMORY_EVERY or not self._number % _MEMORY_EVERY:
            self._memory = max(self._memory, _peak_memory(self._device))
        samples = self.loaded_samples or self.called_samples
        known = Row(self._number, samples=samples, memory=self._memory)
        passes, self._passes = laps.backward_passes - self._passes, laps.backward_passes
        laps.mark(functools.partial(self._add_row, known, self.batches, max(passes, 1)))
        self.batches = self.loaded_samples = self.called_samples = 0
        self._number += 1
        laps.read()

    def _add_row(self, known: Row, batches: int, passes: int, totals: list[float]) -> None:
        before, self._before = self._before, totals
        if before is None:
            return
        compute, backward, between, loader, waiting, upload = (
            totals[lap] - before[lap] for lap in Lap
        )
        if batches:  # then the rest is other work, such as a frozen encoder's
            compute, between = compute + between, 0.0
        times = compute + backward, between, loader, waiting, upload, backward / passes
        self.unsent.append(Row(known.number, *times, known.samples, known.memory))

    def close(self) -> None:
        if self in laps.readers:
            laps.read(is_last=True)
        laps.readers.discard(self)
        _timers.remove(self)


@functools.cache
def _time_loaders() -> None:
    wrap_next_batch(_next_batch)


def _next_batch(stock: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    thread = os.getpid(), threading.get_ident()
    timers = [timer for timer in _timers if timer.thread == thread]
    if not timers:
        return stock(*args, **kwargs)
    with laps.during(Lap.LOADER, "the next batch"):
        batch = stock(*args, **kwargs)
    samples = samples_in(batch)
    for timer in timers:
        timer.batches += 1
        timer.loaded_samples += samples
    return batch


def samples_in(batch: object) -> int:
    try:
        return samples_of(batch) or 0
    except Exception:  # a batch may be any object of the user's, and this only reports
        return 0


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
