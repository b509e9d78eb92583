"""What a test can ask the simulator, and could not ask a card."""

import contextlib
import importlib
from typing import NamedTuple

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


class Upload(NamedTuple):
    """A copy to a card with `non_blocking`."""

    address: int
    nbytes: int
    overlapping_ops: int
    """How many accesses and events its reader queued that may run at the same time."""

    @property
    def is_registered(self):
        ranges = torch.cuda.cudart().registered.items()
        return any(at <= self.address <= at + nbytes - self.nbytes for at, nbytes in ranges)


@contextlib.contextmanager
def logging_uploads():
    """Give a list, which holds the block's uploads once that has ended."""
    found = []
    torch.ops.simcard.log_uploads(True)
    try:
        yield found
    finally:
        numbers = torch.ops.simcard.log_uploads(False)
        found += (Upload(*numbers[start : start + 3]) for start in range(0, len(numbers), 3))


@contextlib.contextmanager
def observing_nccl(observer):
    """Call `observer(backend, calls)` for each transfer in the block, with its stream current."""
    observers = importlib.import_module("simcard.nccl").observers
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)
