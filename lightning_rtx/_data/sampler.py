"""Deal one order of the data out to the ranks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_rtx._data import orders
from lightning_rtx._data.shares import Limits, Shares

_KEPT_CHANGES = 256


@dataclass(eq=False)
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
    order: torch.Tensor | None = field(default=None, repr=False)
    """That of the latest pass."""
    _passes: dict[object, int] = field(default_factory=dict)
    """The step that each pass under way has reached. Loader workers keep it ahead of the loop."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"order": None, "_passes": {}}

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    @property
    def steps(self) -> int:
        whole, rest = divmod(self.length, self.global_batch)
        return whole + bool(rest and not self.drop_last)

    @property
    def first_step(self) -> int:
        return self.start[1] if self.start[0] == self.epoch else 0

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
        self.order, key = order, object()
        try:
            for step in range(self.first_step, self.steps):
                self._passes[key] = step
                for span in list(map(self.span, self.window(step))):
                    # A rank without an item still runs a backward. It repeats one, at weight 0.
                    yield order[span.start : span.stop].tolist() or [int(order[span.start - 1])]
        finally:
            self._passes.pop(key, None)

    @property
    def _stride(self) -> int:
        return self.accumulation

    def first_index(self, step: int) -> int:
        """An index names one of this rank's micro-batches in the epoch. They rise in order."""
        return step * self._stride

    def step_of(self, index: int) -> int:
        return index // self._stride

    def window(self, step: int) -> range:
        """The indices of a step's micro-batches."""
        first = self.first_index(step)
        return range(first, first + self._rounds(self._items(step)))

    def index_after(self, index: int) -> int:
        step = self.step_of(index)
        return index + 1 if index + 1 in self.window(step) else self.first_index(step + 1)

    def batches_of(self, step: int) -> range:
        """A step's numbers among the `len` batches that a framework counts."""
        first = step * self.accumulation
        return range(first, first + self._rounds(self._items(step)))

    def indices_of(self, batch: int) -> range:
        """The micro-batches that run as one of those batches."""
        step, turn = divmod(batch, self.accumulation)
        window = self.window(step)
        part = _part(len(window), len(self.batches_of(step)), turn)
        return window[part.start : part.stop]

    def span(self, index: int) -> range:
        """The places in the epoch's order that this rank's micro-batch `index` holds."""
        step, turn = divmod(index, self._stride)
        items, slot = self._items(step), turn * self.world_size + self.rank
        return _part(items, self._rounds(items) * self.world_size, slot, step * self.global_batch)

    def is_even(self, index: int) -> bool:
        """Whether all micro-batches of that one's step are of one size."""
        items = self._items(self.step_of(index))
        return items % (self._rounds(items) * self.world_size) == 0

    def is_full(self, step: int) -> bool:
        return self._items(step) == self.global_batch

    def relative_share(self, step: int) -> float:
        """How many times an even share this rank has, if it is meant to have another."""
        return 1.0

    def _items(self, step: int) -> int:
        return min(self.global_batch, self.length - step * self.global_batch)

    def _rounds(self, items: int) -> int:
        return math.ceil(items / (self.world_size * self.micro_batch))


@dataclass(eq=False, kw_only=True)
class UnevenSampler(ElasticSampler):
    """Gives each rank a share of its own, which may change between steps.

    `len` and `accumulation` stay as they were at the start, so a step may have more micro-batches
    than a framework counts. One that cannot follow that runs several as one of its batches.
    """

    limits: Limits
    given: Sequence[float] | None
    """The ranks' relative shares. With None they start even."""
    ahead: int
    """How many micro-batches the loader may ask for before the loop gets them."""

    def __post_init__(self) -> None:
        self.initial, self._accumulation = self.limits.first(self.global_batch, self.given)
        self.fewest = self._accumulation if self.limits.may_differ else 1
        """No rank may have fewer micro-batches in a full step."""
        self._changes = [((-1, 0), self.initial)]

    @property
    def latest(self) -> Shares:
        return self._changes[-1][1]

    def shares(self, step: int) -> Shares:
        due = (shares for since, shares in reversed(self._changes) if since <= (self.epoch, step))
        usual, items = next(due, self._changes[0][1]), self._items(step)
        if self.is_full(step):
            return usual
        return self.limits.shortened(usual, items, self._rounds(items))

    def first_free(self, step: int) -> int:
        """The first step whose shares can still change, when the loop is at the end of `step`."""
        asked = max(self._passes.values(), default=step + math.ceil(self.ahead / self.fewest))
        return max(step, asked) + 1

    def change_shares(self, step: int, shares: Shares) -> None:
        """Use these shares from a step of this epoch on."""
        earlier = [each for each in self._changes if each[0] < (self.epoch, step)]
        self._changes = [*earlier[-_KEPT_CHANGES:], ((self.epoch, step), shares)]

    @property
    def _stride(self) -> int:
        return self.global_batch

    def window(self, step: int) -> range:
        first = self.first_index(step)
        return range(first, first + self.shares(step).micro_batches[self.rank])

    def span(self, index: int) -> range:
        step, turn = divmod(index, self._stride)
        shares, rank = self.shares(step), self.rank
        first = step * self.global_batch + sum(shares.items[:rank])
        return _part(shares.items[rank], shares.micro_batches[rank], turn, first)

    def is_even(self, index: int) -> bool:
        shares = self.shares(self.step_of(index))
        return len(set(shares.items)) == 1 and not shares.items[0] % shares.micro_batches[0]

    def relative_share(self, step: int) -> float:
        return self.shares(step).fractions[self.rank] * self.world_size

    def _rounds(self, items: int) -> int:
        return math.ceil(self._accumulation * items / self.global_batch)


def _part(total: int, parts: int, number: int, offset: int = 0) -> range:
    """One of the parts of an even division. The first ones are longer by one, if some must be."""
    size, extra = divmod(total, parts)
    first = offset + number * size + min(number, extra)
    return range(first, first + size + (number < extra))
