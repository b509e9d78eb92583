"""Follow a loop of the user's own through our sampler's epochs."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from lightning_rtx._data.run import ElasticData
from lightning_rtx._data.sampler import ElasticSampler

T = TypeVar("T")


class Cursor:
    """A pass over the loader starts at the first step of the epoch that is not done."""

    def __init__(self, run: ElasticData, sampler: ElasticSampler) -> None:
        self._run, self.sampler = run, sampler
        self.index: int | None = None
        """The micro-batch that the loop has in hand, counted from the epoch's start."""

    @property
    def epoch(self) -> int:
        return self._run.position[0]

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._run.position = epoch, 0

    def rewind(self) -> int:
        """Aim the sampler at the position. Gives the index of the next micro-batch."""
        epoch, step = self.sampler.start = self._run.position
        self.sampler.epoch, self.index = epoch, None
        return min(step * self.sampler.accumulation, len(self.sampler))

    def follow(self, start: Callable[[], Iterable[T]]) -> Iterator[T]:
        epoch, first = self.epoch, self.rewind()
        for self.index, batch in enumerate(start(), first):
            yield batch
        self._run.position, self.index = (epoch + 1, 0), None

    @property
    def window(self) -> range:
        """The micro-batches of the step under way."""
        assert self.index is not None
        first = self.index - self.index % self.sampler.accumulation
        return range(first, min(first + self.sampler.accumulation, len(self.sampler)))

    @property
    def closes_step(self) -> bool:
        return self.index == self.window[-1]

    def end_step(self) -> None:
        self._run.position = self.epoch, self.window.start // self.sampler.accumulation + 1
