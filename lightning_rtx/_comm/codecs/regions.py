"""Reach many tiles of a flat buffer through a few strided views.

Index tensors would do the same, but must be copied to the card, and torch's deterministic mode
writes through them only after making the whole source contiguous.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class _View(NamedTuple):
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, int(flat.storage_offset()) + self.start)


class Region:
    """Blocks of one shape, at ascending offsets."""

    def __init__(
        self, starts: Iterable[int], shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> None:
        self._shape = shape
        # Twice: tiles join into rows of tiles, and those into a matrix.
        self._views = _stack(_stack([_View(start, shape, strides) for start in starts]))

    def read(self, flat: Tensor) -> Tensor:
        """A copy of the blocks, along a new first dimension."""
        return torch.cat([view.of(flat).reshape(-1, *self._shape) for view in self._views])

    def write(self, flat: Tensor, blocks: Tensor) -> None:
        parts = blocks.flatten().split([math.prod(view.shape) for view in self._views])
        for view, part in zip(self._views, parts, strict=True):
            view.of(flat).copy_(part.view(view.shape))


def _stack(views: list[_View]) -> list[_View]:
    """Join each run of like views at equal distances into one view with another dimension."""
    stacked: list[_View] = []
    for view in views:
        if stacked and (stacked[-1].shape[1:], stacked[-1].strides[1:]) == view[1:]:
            start, (count, *_), (step, *_) = stacked[-1]
            step = view.start - start if count == 1 else step
            if view.start == start + count * step:
                stacked[-1] = _View(start, (count + 1, *view.shape), (step, *view.strides))
                continue
        stacked.append(_View(view.start, (1, *view.shape), (1, *view.strides)))
    return stacked
