"""Give all workers the same values of tensors that are in no fragment, such as buffers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_rtx._comm import Communicator
from lightning_rtx._local_steps.fragments import MOST_ELEMENTS
from lightning_rtx._params.masters import Masters
from lightning_rtx._params.partition import buckets_of
from lightning_rtx._step.gradients import checksum

_ALWAYS_COPIED = 1 << 16
"""A checksum misses a change of order, as in a mask. So small tensors are copied in any case."""


def make_equal(
    comm: Communicator,
    masters: Masters,
    averaged: Sequence[Tensor],
    copied: Sequence[Tensor],
    weight: float,
) -> None:
    """Average some tensors exactly, and take others from the first rank, wherever the ranks differ.

    The ranks' `weight`s add up to 1. A tensor whose shape differs is a cache, and is left alone.
    """
    tensors = [*averaged, *copied]
    held = [(t, masters.values[t]) if t in masters.values else (t,) for t in tensors]
    sums = [list(map(checksum, each)) for each in held]  # all are queued before the host waits
    mine = [(t.shape, sum(map(int, each))) for t, each in zip(tensors, sums, strict=True)]
    ranks = comm.all_gather_object(mine)
    means: dict[object, list[Tensor]] = {}
    firsts = []
    for index, (tensor, *found) in enumerate(zip(tensors, *ranks, strict=True)):
        differs, is_copied = len(set(found)) > 1, index >= len(averaged)
        if len({shape for shape, _ in found}) > 1:
            continue
        if is_copied and (differs or tensor.numel() <= _ALWAYS_COPIED):
            firsts.append(tensor.data)
        elif differs:
            means.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    comm.broadcast_coalesced(firsts)
    for alike in means.values():
        for bucket in buckets_of(alike, Tensor.numel, MOST_ELEMENTS):
            parts = [masters.read(tensor).reshape(-1) for tensor in bucket]
            flat = torch.cat(parts).mul_(weight)
            comm.all_reduce(flat)
            for tensor, mean in zip(bucket, flat.split(list(map(len, parts))), strict=True):
                masters.write(tensor, mean)
