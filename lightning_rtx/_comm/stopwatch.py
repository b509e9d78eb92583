"""Time a rank's own work, apart from its waiting for the others."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

_MOST_LAPS = 4096


class Stopwatch:
    """Adds up the intervals between `start` and `stop`. Either may be called again, to no effect.

    On a card it records events, and reads them only once the card has passed them, so the host
    never waits.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_on = False
        self._device = device
        self._start: Any = None
        self._laps: deque[tuple[Any, Any]] = deque(maxlen=_MOST_LAPS)
        self._steps: deque[tuple[list[tuple[Any, Any]], float]] = deque(maxlen=4)

    def start(self) -> None:
        if self.is_on and self._start is None:
            self._start = self._now()

    def stop(self) -> None:
        if self._start is not None:
            self._laps.append((self._start, self._now()))
            self._start = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_running = self._start is not None
        self.stop()
        yield
        if was_running:
            self.start()

    def reset(self) -> None:
        """Forget the step under way."""
        self._start = None
        self._laps.clear()

    def read_speed(self, work: float) -> float:
        """Give the work per second of the oldest step that is finished and not read, or else 0."""
        if self._laps and work:
            self._steps.append((list(self._laps), work))
        self.reset()
        is_card = self._device.type == "cuda"
        if not self._steps or (is_card and not self._steps[0][0][-1][1].query()):
            return 0.0
        laps, work = self._steps.popleft()
        seconds = sum(a.elapsed_time(b) / 1000 if is_card else b - a for a, b in laps)
        return work / seconds if seconds > 0 else 0.0

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        stream = torch.cuda.current_stream(self._device)
        return stream.record_event(torch.cuda.Event(enable_timing=True))
