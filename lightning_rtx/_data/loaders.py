"""Read a user's loader, and make one like it with other batches."""

import copy
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

from torch import Generator
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)


@dataclass(frozen=True)
class Order:
    """The order in which a loader gives its items."""

    shuffle: bool
    seed: int | None
    """It is None unless the user chose one for this loader."""


def obstacle(loader: object) -> str | None:
    """Why the loader cannot be re-batched, if it cannot."""
    if not isinstance(loader, DataLoader):
        return f"it is a {type(loader).__name__}, not a DataLoader"
    if isinstance(loader.dataset, IterableDataset) or not isinstance(loader.dataset, Sized):
        return "its dataset is iterable or has no length"
    if hasattr(loader, "load_state_dict"):
        return "it keeps a state of its own"
    if has_own_batch_sampler(loader):
        return f"it has a batch sampler of its own, {type(loader.batch_sampler).__name__}"
    sampler = _sampler(loader)
    if not isinstance(sampler, Sized):
        return f"its sampler, {type(sampler).__name__}, has no length"
    return None


def own_sampler(loader: Any) -> Any:
    """The loader's sampler, unless it only goes through the dataset once, shuffled or not."""
    sampler, length = _sampler(loader), len(loader.dataset)
    if type(sampler) is DistributedSampler and len(sampler.dataset) == length:  # type: ignore[arg-type]
        return None
    is_plain = type(sampler) is SequentialSampler or (
        type(sampler) is RandomSampler and not sampler.replacement
    )
    return None if is_plain and len(sampler) == length else sampler


def has_own_batch_sampler(loader: object) -> bool:
    is_loader = isinstance(loader, DataLoader)
    return is_loader and type(getattr(loader, "batch_sampler", None)) not in (
        BatchSampler,
        type(None),
    )


def order_of(loader: DataLoader[Any]) -> Order:
    sampler = _sampler(loader)
    if isinstance(sampler, DistributedSampler):
        return Order(sampler.shuffle, sampler.seed)
    if isinstance(sampler, RandomSampler):
        return Order(True, sampler.generator.initial_seed() if sampler.generator else None)
    generator = getattr(sampler, "generator", None)
    return Order(False, generator.initial_seed() if isinstance(generator, Generator) else None)


def is_shuffled(loader: DataLoader[Any]) -> bool:
    return order_of(loader).shuffle


def items_per_batch(loader: object) -> int | None:
    """The batch size that the loader states, if it states one."""
    if not isinstance(loader, DataLoader):
        return None
    size = getattr(loader.batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else None


def dataset_length(loader: object) -> int | None:
    """The length of a map-style dataset. An iterable one may count only this rank's part."""
    dataset = loader.dataset if isinstance(loader, DataLoader) else None
    is_known = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    return len(dataset) if is_known else None  # type: ignore[arg-type]


def drops_last(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.batch_sampler, BatchSampler) and loader.batch_sampler.drop_last


def with_batches(
    loader: DataLoader[Any], batches: Iterable[list[int]], size: int, **attributes: Any
) -> DataLoader[Any]:
    """Copy the loader, which keeps a subclass and its settings whatever its constructor takes."""
    made = copy.copy(loader)
    if loader.batch_sampler is None:
        vars(made).update(sampler=_Single(batches))
    else:
        vars(made).update(sampler=batches, batch_sampler=batches, batch_size=size)
    vars(made).update(attributes, _iterator=None)
    if not getattr(made, "in_order", True):  # a batch's weight goes by its place
        made.in_order = True
    return made


def read(loader: DataLoader[Any], batches: list[list[int]]) -> DataLoader[Any]:
    """A loader of just these batches, beside the one that trains."""
    # In a worker if the user has any: a dataset that opens files must not do so before the fork.
    return with_batches(
        loader,
        batches,
        len(batches[-1]),
        num_workers=min(loader.num_workers, 1),
        persistent_workers=False,
        pin_memory=False,
        generator=None,
    )


def ahead(loader: DataLoader[Any]) -> int:
    """How many batches the workers, and a framework's wrapper, may ask for ahead of the loop."""
    return loader.num_workers * (loader.prefetch_factor or 0) + 1


def with_sampler(loader: DataLoader[Any], sampler: Any) -> DataLoader[Any]:
    """The same batch size in another order."""
    made = copy.copy(loader)
    vars(made).update(sampler=sampler)
    if size := items_per_batch(loader):
        vars(made).update(batch_sampler=BatchSampler(sampler, size, drops_last(loader)))
    return made


def resized(loader: DataLoader[Any], size: int) -> DataLoader[Any]:
    """The same order in batches of another size."""
    batches = BatchSampler(_sampler(loader), size, drops_last(loader))
    return with_batches(loader, batches, size, sampler=_sampler(loader))


def _sampler(loader: DataLoader[Any]) -> Any:
    batches = loader.batch_sampler
    return batches.sampler if isinstance(batches, BatchSampler) else loader.sampler


class _Single:
    """Batches of one, for a loader that does no batching."""

    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def set_epoch(self, epoch: int) -> None:
        self._batches.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[int]:
        return (index for (index,) in self._batches)
