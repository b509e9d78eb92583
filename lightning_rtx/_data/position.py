"""The position in the data, for a loop of the user's own."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

from lightning_rtx._data.sampler import ElasticSampler

T = TypeVar("T")


class Positioned(Protocol):
    """What a cursor needs of `ElasticData`."""

    position: tuple[int, int]
    on_batch: Callable[[], None]


class Cursor:
    """Follows the passes over the training loader, and knows which micro-batch is in hand.

    A pass starts at the first step of the epoch that is not done. One that trains on nothing, such
    as a preview or a pass for statistics, leaves the position as it was.
    """

    def __init__(self, data: Positioned, sampler: ElasticSampler) -> None:
        self._data, self.sampler = data, sampler
        self.index: int | None = None
        """The micro-batch that the loop has in hand, counted from the epoch's start."""
        self.uses = 0
        """How often the loop has run a backward or a step."""
        self._open: dict[object, int] = {}
        """The passes under way, each with the `uses` at its start."""

    @property
    def epoch(self) -> int:
        return self._data.position[0]

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._data.position = epoch, 0

    def begin_epoch(self, epoch: int) -> None:
        """As `set_epoch`, and also for the length and the shares that the sampler tells."""
        self.set_epoch(epoch)
        self.sampler.epoch = epoch

    def move_to(self, index: int | None) -> None:
        """Name the micro-batch in hand, for a loop that draws its batches ahead of their use."""
        self.index = index

    def index_after(self, index: int) -> int:
        return self.sampler.index_after(index)

    def batch_indices(self) -> Iterator[list[int]]:
        """Yield the dataset's indices for each micro-batch of a pass, as a batch sampler does."""
        return iter(self.sampler)

    @property
    def micro_batch_size(self) -> int:
        return self.sampler.micro_batch

    @property
    def steps_per_epoch(self) -> int:
        return self.sampler.steps

    @property
    def batches_per_epoch(self) -> int:
        return len(self.sampler)

    @property
    def batches_left(self) -> int:
        """How many batches a pass has that starts where the sampler was last aimed."""
        return len(self.sampler) - self.sampler.start[1] * self.sampler.accumulation

    @property
    def is_even(self) -> bool:
        """Whether all ranks' micro-batches of the step under way are of one size."""
        assert self.index is not None
        return self.sampler.is_even(self.index)

    @property
    def is_filler(self) -> bool:
        """Whether the micro-batch in hand only repeats a sample, at weight 0."""
        assert self.index is not None
        return not self.sampler.span(self.index)

    @property
    def groups(self) -> list[range]:
        """For each batch that a framework counts in this step, the micro-batches that it runs."""
        batches = self.sampler.batches_of(self.sampler.step_of(self.window.start))
        return [self.sampler.indices_of(batch) for batch in batches]

    def rewind(self, *, to_start: bool = False) -> int:
        """Aim the sampler at the position, and return the index of the next micro-batch."""
        epoch, step = self.sampler.start = self.epoch, 0 if to_start else self._data.position[1]
        self.sampler.epoch, self.index = epoch, None
        return self.sampler.first_index(step)

    def wrap_iterator(self, start: Callable[[], Iterable[T]]) -> Iterator[T]:
        """Make one pass over the loader, which `start` begins."""
        is_nested = any(uses < self.uses for uses in self._open.values())
        outer = (self.index, self.sampler.start) if self._open else None
        position, uses = self._data.position, self.uses
        first = self.rewind(to_start=is_nested)
        key = object()
        self._open[key] = uses
        try:
            index, begun = first, self.sampler.step_of(first)
            for batch in start():
                self.index, index = index, self.sampler.index_after(index)
                self._data.on_batch()
                yield batch
            is_empty, has_trained = begun >= self.sampler.steps, self.uses > uses
            self._data.position = (position[0] + 1, 0) if has_trained or is_empty else position
            self.index = None
            if first and not (has_trained or is_empty):
                warnings.warn(
                    f"A pass over the training loader trained on nothing, and began at batch "
                    f"{begun * self.sampler.accumulation} of its epoch, where training goes on. To "
                    "read all the data, use another loader.",
                    stacklevel=1,
                )
        finally:
            del self._open[key]
            if outer and self.uses == uses:
                self.index, self.sampler.start = outer

    def pass_length(self) -> int:
        """How many micro-batches the pass under way yields, or else an epoch has."""
        return self.batches_per_epoch if self.index is None else self.batches_left

    @property
    def window(self) -> range:
        """The micro-batches of the step under way."""
        assert self.index is not None
        return self.sampler.window(self.sampler.step_of(self.index))

    @property
    def closes_step(self) -> bool:
        return self.index == self.window[-1]

    def end_step(self) -> None:
        self.uses += 1
        self._data.position = self.epoch, self.sampler.step_of(self.window.start) + 1
