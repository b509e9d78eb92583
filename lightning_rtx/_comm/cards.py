"""Name this rank's card, wait for it, and work on it from another thread."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch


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


def start_thread(
    name: str, device: torch.device, work: Callable[[], None]
) -> tuple[threading.Thread, Future[None]]:
    """Run `work` with `device` current, on a thread that the process does not wait for at exit."""
    outcome: Future[None] = Future()
    device = with_index(device)

    def run() -> None:
        try:
            with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
                work()
            outcome.set_result(None)
        except BaseException as error:  # raised again by `outcome.result`
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread, outcome
