"""Where the ring's work is queued, beside the caller's."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from lightning_rtx._comm.stats import Meter


def new_future(device: torch.device) -> Future[Tensor]:
    """On a card, whoever waits for it is ordered after the stream on which its result was set."""
    return Future(devices=[device] if device.type == "cuda" else None)


class SideStream:
    """A CUDA stream, ordered against the caller's by events. Nothing here blocks the host.

    `cuda` is `torch.cuda`, or a stand-in for it.
    """

    def __init__(self, device: torch.device, cuda: Any = torch.cuda) -> None:
        self._device, self._cuda = device, cuda
        # High priority, or our short kernels would queue behind backward's and idle the link.
        self._stream = cuda.Stream(device, priority=-1)
        self._unread: deque[tuple[Any, Any, Meter]] = deque()
        self._spare: list[Any] = []

    def mark(self) -> Any:
        """The point that the caller's stream has reached."""
        return self._cuda.current_stream(self._device).record_event()

    @contextlib.contextmanager
    def after(self, mark: Any) -> Iterator[None]:
        """Queue the block's work here, behind `mark`. Any thread may."""
        with self._cuda.device(self._device), self._cuda.stream(self._stream):
            self._stream.wait_event(mark)
            yield

    def rejoin(self, meter: Meter | None = None) -> None:
        """Order the caller's stream behind this one. A later call adds the stall to `meter`."""
        caller = self._cuda.current_stream(self._device)
        if meter is None:
            caller.wait_stream(self._stream)
            return
        self.read_stalls()
        start = caller.record_event(self._timer())
        caller.wait_stream(self._stream)
        self._unread.append((start, caller.record_event(self._timer()), meter))

    def read_stalls(self) -> None:
        """Count the stalls that are over."""
        while self._unread and self._unread[0][1].query():
            start, end, meter = self._unread.popleft()
            meter.wait_seconds += start.elapsed_time(end) / 1000
            self._spare += start, end

    def _timer(self) -> Any:
        return self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
