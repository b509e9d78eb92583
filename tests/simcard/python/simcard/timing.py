"""A model of how long cards would take. `card/timing.h` has its rules."""

import contextlib
from typing import NamedTuple

import torch

CALL_LAUNCHES = 4
"""A collective, or a launch through Triton, costs the host as much as so many of torch's ops."""
_ops = torch.ops.simcard


class Rates(NamedTuple):
    """The defaults are round figures for an RTX 4090 in bf16, on half of its PCIe lanes."""

    flops: float = 150e12
    memory_bytes: float = 900e9
    link_bytes: float = 12e9
    """In each direction, for uploads and between cards alike."""
    latency: float = 20e-6
    launch: float = 10e-6


@contextlib.contextmanager
def modelled(rates):
    """In the block, work moves the modelled time on, and events measure that time."""
    _ops.set_rates(*rates)
    try:
        yield
    finally:
        _ops.set_rates(0, 0, 0, 0, 0)


@contextlib.contextmanager
def hollow(most_filled_bytes=1 << 20):
    """In the block, a card's larger tensors hold no values, and ops on them give zeros."""
    _ops.fill_at_most(most_filled_bytes)
    try:
        yield
    finally:
        _ops.fill_at_most(-1)


def now():
    """Wait for the card, and give the modelled time in seconds."""
    torch.cuda.synchronize()
    return _ops.host_seconds()


def time_transfer(calls, start):
    """Keep the current stream busy with a batch of NCCL's calls, from `start` on."""
    sent, received, hops = zip(*map(_traffic, calls), strict=True)
    _ops.time_transfer(calls[0].card, start, max(sum(sent), sum(received)), max(hops))


def _traffic(call):
    """The bytes that this rank sends and receives, and the hops in a row, by NCCL's algorithms."""
    peers = call.group.size() - 1
    written, read = (sum(tensor.nbytes for tensor in each) for each in (call.outputs, call.inputs))
    if call.is_point_to_point:
        return (written, 0, 1) if call.name == "send" else (0, written, 1)
    if call.name.startswith("all_to_all"):
        sent, received = map(sum, zip((0, 0), *map(call.counts, call.peers), strict=True))
        return sent * call.outputs[0].itemsize, received * call.outputs[0].itemsize, 1
    theirs = max(written, read) * peers / (peers + 1)
    if call.name.startswith("all_reduce"):
        return 2 * theirs, 2 * theirs, 2 * peers
    moved = written if call.name in ("broadcast", "reduce") else theirs
    return moved, moved, peers
