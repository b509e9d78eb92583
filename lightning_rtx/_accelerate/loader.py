"""The prepared training loader under elasticity."""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard, SkipBatchSampler
from accelerate.state import GradientState
from accelerate.utils import concatenate, gather_object, recursively_apply, send_to_device
from torch.utils.data import DataLoader

from lightning_rtx._data.cursor import Cursor


class ElasticShard(DataLoaderShard):  # type: ignore[misc]
    """`iteration` is the epoch that the next pass belongs to, also after `load_state`."""

    def __init__(self, loader: DataLoader[Any], cursor: Cursor, **kwargs: Any) -> None:
        self.cursor = cursor
        super().__init__(loader.dataset, iteration=cursor.epoch, **kwargs)
        self.base_dataloader = loader
        self.batch_sampler = _Unskippable(cursor)
        self.sets_sync = True
        """False where the front end decides by itself when to step."""

    @property
    def iteration(self) -> int:
        return self.cursor.epoch

    @iteration.setter
    def iteration(self, epoch: int) -> None:
        self.cursor.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        self.cursor.set_epoch(epoch)
        self.cursor.sampler.epoch = epoch
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    @property
    def total_batch_size(self) -> int:
        return self.cursor.sampler.micro_batch * self.cursor.sampler.world_size

    def begin(self) -> None:
        super().begin()
        self.remainder = -1  # there is no padding to cut off

    def __iter__(self) -> Iterator[Any]:
        try:
            for batch in self.cursor.follow(super().__iter__):
                # Also a script without `accumulate` then steps once for each global batch.
                if self.sets_sync:
                    self.gradient_state._set_sync_gradients(self.cursor.closes_step)
                yield batch
        finally:
            self.end()


class _Unskippable:
    """What `accelerate.skip_first_batches` wraps. The loader is at the right place already, so this
    gives it blanks to skip."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor, self.batch_size = cursor, cursor.sampler.micro_batch
        self.next_index = 0

    def __len__(self) -> int:
        return len(self.cursor.sampler)

    def __iter__(self) -> Iterator[list[int]]:
        self.next_index = self.cursor.rewind()
        if skipping := _skipping():
            yield from [[]] * skipping.skip_batches
        yield from self.cursor.sampler


def _skipping() -> SkipBatchSampler | None:
    sampler = getattr(GradientState().active_dataloader, "batch_sampler", None)
    is_ours = isinstance(sampler, SkipBatchSampler) and isinstance(
        sampler.batch_sampler, _Unskippable
    )
    return sampler if is_ours else None


def follows(loader: object) -> bool:
    return isinstance(loader, ElasticShard) or _skipping() is not None


def advance_if_skipping() -> bool:
    """The loader that `skip_first_batches` makes does not move the cursor. Once for each batch."""
    if skipping := _skipping():
        ours = skipping.batch_sampler
        ours.cursor.index, ours.next_index = ours.next_index, ours.next_index + 1
    return skipping is not None


def gather_ragged(data: Any, cursor: Cursor, device: torch.device, as_objects: bool) -> Any | None:
    """The real samples' values, if the ranks' micro-batches differ in size. Else None."""
    assert cursor.index is not None
    if cursor.sampler.is_even(cursor.index):
        return None
    is_filler = not cursor.sampler.span(cursor.index)
    if as_objects:
        return gather_object([] if is_filler else data)
    mine = recursively_apply(lambda tensor: torch.atleast_1d(tensor.detach()).cpu(), data)
    return send_to_device(concatenate(gather_object([] if is_filler else [mine])), device)
