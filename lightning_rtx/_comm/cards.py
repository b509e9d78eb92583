"""Name this rank's card, wait for it, and work on it from another thread."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future

import torch

from lightning_rtx._comm.helper_thread import HelperThread


def with_index(device: torch.device) -> torch.device:
    """Turn "cuda" into this thread's current card. To a new thread, it would mean card 0."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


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
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            work()

    return helper.submit(run)
