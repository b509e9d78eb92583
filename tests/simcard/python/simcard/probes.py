"""What a test can ask the simulator, and could not ask a card."""

import contextlib
import importlib

import torch


def host_waits():
    """How often a thread of this process has waited for a card."""
    return torch.ops.simcard.host_waits()


def cards_in_use():
    """The cards on which this process has allocated memory."""
    return [
        card for card in range(torch.cuda.device_count()) if torch.ops.simcard.has_context(card)
    ]


@contextlib.contextmanager
def pinning():
    """Give a call that says by how much pinned memory has peaked in the block, as torch rounds."""
    torch.ops.simcard.reset_pinned_peak()
    before, _ = torch.ops.simcard.pinned_bytes()
    yield lambda: torch.ops.simcard.pinned_bytes()[1] - before


@contextlib.contextmanager
def observing_nccl(observer):
    """Call `observer(backend, calls)` for each transfer in the block, with its stream current."""
    observers = importlib.import_module("simcard.nccl").observers
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)
