"""Measure how fast the backend's own all-reduce runs, from which DDP's step is estimated."""

import time

import torch

from lightning_rtx._comm import Communicator, wait_for_cards

DDP_BUCKET = 25 << 20
FIRST_BYTES = 1 << 19
"""The first message that is timed. The time of a smaller one is mostly latency."""
_ENOUGH_SECONDS = 0.04


def measure_link(comm: Communicator, device: torch.device, gradient_bytes: int) -> float | None:
    """Return the bytes that a rank sends in a second. All ranks call this together.

    It takes about half a second at most, and gives None if a card has no room.
    """
    if comm.size == 1 or not gradient_bytes:
        return None
    nbytes = min(max(gradient_bytes // 8, FIRST_BYTES), gradient_bytes, DDP_BUCKET)
    most = -(-nbytes // 4)

    def least(number: float) -> float:
        return min(each for (each,) in comm.all_gather_known([number], device))

    def seconds(count: int) -> float:
        """The last rank to come has waited for no other."""
        started = time.perf_counter()
        with comm.contact(comm.previous):
            comm.all_reduce(values[:count])
        wait_for_cards()
        return least(time.perf_counter() - started)

    try:
        values = torch.zeros(most, dtype=torch.float32, device=device)
    except torch.OutOfMemoryError:
        values = torch.zeros(0, device="cpu")
    if not least(len(values)):
        return None
    count = min(FIRST_BYTES // 4, most)
    while seconds(count) < _ENOUGH_SECONDS and count < most:
        count = min(4 * count, most)
    # The first run of a size has connected the ranks, and has used up any burst that a link allows.
    taken, latency = seconds(count), seconds(1)
    return sent_by_ddp(4 * count, comm.size) / max(taken - latency, taken / 2) if taken else None


def sent_by_ddp(gradient_bytes: float, ranks: int) -> float:
    return gradient_bytes * 2 * (ranks - 1) / ranks
