"""The prepared training loader, and the place of the script's loop in it."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from accelerate.data_loader import (
    DataLoaderDispatcher,
    DataLoaderShard,
    IterableDatasetShard,
    SkipBatchSampler,
)
from accelerate.state import GradientState, PartialState
from accelerate.utils import concatenate, gather_object, recursively_apply, send_to_device
from torch.utils.data import DataLoader

from lightning_rtx._compat import accelerate as private
from lightning_rtx._session import Cursor, ElasticData


class ElasticShard(DataLoaderShard):  # type: ignore[misc]
    """The training loader in the elastic order.

    `iteration` is the epoch that the next pass belongs to, also after `load_state`.
    """

    def __init__(self, loader: DataLoader[Any], cursor: Cursor, **kwargs: Any) -> None:
        super().__init__(loader.dataset, **kwargs)
        self.cursor, self.base_dataloader = cursor, loader
        self.batch_sampler = _Unskippable(cursor)
        self._passes = 0
        self.sets_sync = True
        """False where the front end decides by itself when to step."""

    @property
    def iteration(self) -> int:
        return self.cursor.epoch

    @iteration.setter
    def iteration(self, epoch: int) -> None:
        if "cursor" in vars(self):  # Accelerate's `__init__` must not rewind a loaded position
            self.cursor.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        self.cursor.begin_epoch(epoch)
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    @property
    def total_batch_size(self) -> int:
        return self.cursor.micro_batch_size * PartialState().num_processes

    def begin(self) -> None:
        super().begin()
        self.remainder = -1  # there is no padding to cut off

    def _batches(self) -> Iterator[Any]:
        """For a pass with nothing left, an older Accelerate would yield one batch of None."""
        if self.cursor.batches_left > 0:
            yield from super().__iter__()

    def __iter__(self) -> Iterator[Any]:
        self._passes = number = self._passes + 1
        try:
            for batch in self.cursor.wrap_iterator(self._batches):
                # Also a script without `accumulate` then steps once for each global batch.
                if self.sets_sync:
                    private.set_sync_gradients(self.gradient_state)(self.cursor.closes_step)
                yield batch
        finally:
            # A pass that was left unfinished ends when it is collected, which may be in the next.
            if number == self._passes:
                self.end()


def wrap_accepted(prepared: Any, data: ElasticData) -> bool:
    """Check the batches of a loader that has stayed as it is. Return whether its place is kept."""
    base = getattr(prepared, "base_dataloader", None)
    if base is None:
        return False
    dataset = (
        base.dataset.dataset if isinstance(base.dataset, IterableDatasetShard) else base.dataset
    )
    # With a dispatcher, rank 0 reads the batches of all ranks.
    per_batch = PartialState().num_processes if isinstance(prepared, DataLoaderDispatcher) else 1
    if keeping_place := data.stream_wrapper(base, dataset, per_batch):
        vars(base)["__iter__"] = partial(keeping_place, base.__iter__)  # which it calls by name
        prepared.iteration = data.position[0]
    if checking := data.checking_wrapper():
        vars(base)["__iter__"] = partial(checking, base.__iter__)
    return keeping_place is not None


class _Unskippable:
    """The batch sampler that `accelerate.skip_first_batches` wraps.

    The loader is at the right place already, so this gives the wrapper blanks to skip.
    """

    def __init__(self, cursor: Cursor) -> None:
        self.cursor, self.batch_size = cursor, cursor.micro_batch_size
        self.next_index = 0

    def __len__(self) -> int:
        return self.cursor.batches_per_epoch

    def __iter__(self) -> Iterator[list[int]]:
        self.next_index = self.cursor.rewind()
        if skipping := _skipping():
            yield from [[]] * skipping.skip_batches
        yield from self.cursor.batch_indices()


def _skipping() -> SkipBatchSampler | None:
    sampler = getattr(GradientState().active_dataloader, "batch_sampler", None)
    is_ours = isinstance(sampler, SkipBatchSampler) and isinstance(
        sampler.batch_sampler, _Unskippable
    )
    return sampler if is_ours else None


def is_elastic(loader: object) -> bool:
    return isinstance(loader, ElasticShard) or _skipping() is not None


def _advance_if_skipping() -> bool:
    """Move the cursor by a batch for a loader from `skip_first_batches`, which does not move it."""
    if skipping := _skipping():
        ours = skipping.batch_sampler
        ours.cursor.move_to(ours.next_index)
        ours.next_index = ours.cursor.index_after(ours.next_index)
    return skipping is not None


def gather_ragged(
    data: Any,
    cursor: Cursor,
    device: torch.device,
    as_objects: bool = False,
    keeps_fillers: bool = False,
) -> Any | None:
    """Gather the real samples' values if the ranks' micro-batches differ in size, or give None."""
    if cursor.is_even:
        return None
    is_filler = cursor.is_filler and not keeps_fillers
    if as_objects:
        return gather_object([] if is_filler else data)
    mine = recursively_apply(lambda tensor: torch.atleast_1d(tensor.detach()).cpu(), data)
    return send_to_device(concatenate(gather_object([] if is_filler else [mine])), device)


class Window:
    """Follows where a script's loop is within a step.

    Under elasticity the place in the data says when to step, and otherwise Accelerate does.
    """

    def __init__(self) -> None:
        self.micro_batches = 0
        """How many this step has under elasticity, and otherwise how many it has had so far."""
        self._state = GradientState()
        self._uses_accumulate = self._is_held = False
        # These two follow a loader that `skip_first_batches` has made, which moves no cursor.
        self._has_advanced = self._is_skipping = False

    def enter_accumulate(self, cursor: Cursor | None) -> bool:
        """Return whether the cursor has decided if this micro-batch ends the step."""
        self.micro_batches = 1 if self._state.sync_gradients else self.micro_batches + 1
        self._has_advanced, self._uses_accumulate = False, True
        return self._take_place(cursor)

    def enter_backward(self, cursor: Cursor | None) -> bool:
        has_place = self._take_place(cursor)
        # Without `accumulate`, each backward is a batch.
        self._has_advanced &= self._uses_accumulate or self._is_held
        return has_place

    @contextlib.contextmanager
    def holding(self, cursor: Cursor | None) -> Iterator[None]:
        """All backward passes in the block belong to one batch."""
        self._take_place(cursor)
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
            self._has_advanced &= self._uses_accumulate

    def end_step(self, cursor: Cursor | None) -> None:
        self._has_advanced = False
        if self._is_skipping and cursor and self._state.end_of_dataloader:
            cursor.set_epoch(cursor.epoch + 1)

    def _take_place(self, cursor: Cursor | None) -> bool:
        if cursor and not self._has_advanced:
            self._has_advanced, self._is_skipping = True, _advance_if_skipping()
        if cursor is None or cursor.index is None:
            return False
        private.set_sync_gradients(self._state)(cursor.closes_step)
        self.micro_batches = len(cursor.window)
        return True
