"""Name this rank's card, wait for it, and work on it from another thread."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from lightning_rtx._comm.helper_thread import HelperThread


def with_index(device: torch.device) -> torch.device:
    """Turn "cuda" into this thread's current card. To a new thread, it would mean card 0."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def on_card(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make the device current in the block, if it is a card."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def wait_for_cards() -> None:
    """Wait for all that this process has queued, on each card on which it holds memory."""
    if torch.cuda.is_initialized():
        for index in range(torch.cuda.device_count()):
            if torch.cuda.memory_allocated(index):
                torch.cuda.synchronize(index)


def start_on(helper: HelperThread, device: torch.device, work: Callable[[], None]) -> Future[None]:
    """Run `work` on a helper thread, with `device` current."""
    device = with_index(device)

    def run() -> None:
        with on_card(device):
            work()

    return helper.submit(run)


class HostCopies:
    """Lets another thread copy a card's tensors to the host, while the training stream waits."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._written: torch.cuda.Event | None = None

    def mark_written(self) -> None:
        """The thread that trains calls this after it has changed the tensors."""
        if self._stream is not None:
            self._written = torch.cuda.current_stream(self._device).record_event()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Return the other thread's context, whose copies follow the last `mark_written`."""
        with contextlib.ExitStack() as stack:
            if self._stream is not None:
                stack.enter_context(torch.cuda.device(self._device))
                stack.enter_context(torch.cuda.stream(self._stream))
                if self._written is not None:
                    self._stream.wait_event(self._written)
            yield


def on_host(tensor: Tensor | None) -> Any:
    """Return a copy in host memory, or None for None."""
    return None if tensor is None else tensor.detach().to("cpu", copy=True)
