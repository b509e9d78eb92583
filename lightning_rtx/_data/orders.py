"""Take an epoch's order from a sampler of the user's own, as a function of a seed and the epoch."""

import copy
import zlib
from typing import Any

import torch
from torch import Tensor

from lightning_rtx._data.random_states import seeded


def draw(sampler: Any, seed: int, epoch: int) -> Tensor:
    """The sampler's indices, with the global generators and its own `generator` seeded for it."""
    seed, own = (seed + epoch) % 2**64, getattr(sampler, "generator", None)
    state = own.get_state() if isinstance(own, torch.Generator) else None
    try:
        if isinstance(own, torch.Generator):
            own.manual_seed(seed)
        with seeded(seed):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            return torch.tensor([index.__index__() for index in sampler], device="cpu")
    finally:
        if isinstance(own, torch.Generator) and state is not None:
            own.set_state(state)


def digest(sampler: Any, dataset: object) -> int | None:
    """A checksum of two epochs' orders, or None if they depend on more than seed and epoch."""
    try:  # a pass may move the sampler's state
        twin = copy.deepcopy(sampler, {id(dataset): dataset})
        first, second, again = (draw(twin, 0, epoch) for epoch in (0, 1, 0))
        is_pure = torch.equal(first, again) and len(first) == len(second) == len(sampler)
    except Exception:  # the user's own code, or keys that are not numbers
        return None
    return zlib.crc32(torch.cat([first, second]).numpy().data) if is_pure else None
