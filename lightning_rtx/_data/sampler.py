"""Deal one order of the data out to the ranks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from lightning_rtx._data import orders


@dataclass
class ElasticSampler:
    """A batch sampler whose step k holds the same items on any world size.

    An epoch is one permutation, cut into global batches. Each is spread evenly over the fewest
    micro-batches, of which every rank runs the same number. All sizes count the dataset's items.
    """

    length: int
    global_batch: int
    micro_batch: int
    rank: int
    world_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    source: Any = None
    """A sampler of the user's own, which then gives each epoch's order."""
    epoch: int = 0
    start: tuple[int, int] = (0, 0)
    """An epoch, and the steps of it that are done already. `len` still counts them."""

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    @property
    def steps(self) -> int:
        whole, rest = divmod(self.length, self.global_batch)
        return whole + bool(rest and not self.drop_last)

    @property
    def accumulation(self) -> int:
        return self._rounds(self.global_batch)

    def __len__(self) -> int:
        last = self.steps - 1
        return last * self.accumulation + self._rounds(self._items(last)) if self.steps else 0

    def __iter__(self) -> Iterator[list[int]]:
        order = torch.arange(self.length, device="cpu")
        if self.source is not None:
            order = orders.draw(self.source, self.seed, self.epoch)
            self.length = len(order)
        elif self.shuffle:  # as DistributedSampler does
            generator = torch.Generator().manual_seed((self.seed + self.epoch) % 2**64)
            order = torch.randperm(self.length, generator=generator, device="cpu")
        done = self.start[1] if self.start[0] == self.epoch else 0
        for index in range(done * self.accumulation, len(self)):
            span = self.span(index)
            # A rank without an item still has to run a backward. It repeats one, at weight 0.
            yield order[span.start : span.stop].tolist() or [int(order[span.start - 1])]

    def span(self, index: int) -> range:
        """The places in the epoch's order that this rank's micro-batch `index` holds."""
        step, turn = divmod(index, self.accumulation)
        items, slot = self._items(step), turn * self.world_size + self.rank
        size, extra = divmod(items, self._rounds(items) * self.world_size)
        first = step * self.global_batch + slot * size + min(slot, extra)
        return range(first, first + size + (slot < extra))

    def is_even(self, index: int) -> bool:
        """Whether all micro-batches of that one's step are of one size."""
        items = self._items(index // self.accumulation)
        return items % (self._rounds(items) * self.world_size) == 0

    def _items(self, step: int) -> int:
        return min(self.global_batch, self.length - step * self.global_batch)

    def _rounds(self, items: int) -> int:
        return math.ceil(items / (self.world_size * self.micro_batch))
