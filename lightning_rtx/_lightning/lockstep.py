"""Keep ranks with unequal numbers of batches from waiting for each other for ever."""

import math
import warnings
from collections.abc import Callable
from typing import Any

from lightning.fabric.utilities.data import has_iterable_dataset

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._errors import AgreedRingError
from lightning_rtx._lightning.overrides import Overrides

_MORE, _LAST, _ENDED = b"M", b"L", b"E"


class Lockstep:
    """Lengths are compared once an epoch. Loaders without one to trust vote on each batch."""

    def __init__(self, trainer: Any, comm: Communicator, overrides: Overrides) -> None:
        self._trainer, self._comm = trainer, comm
        self._votes = self._has_warned = False
        overrides.put(trainer.fit_loop, "advance", self._run_epoch)
        # After the batch is fetched, and before any hook of the user's can reach a collective.
        overrides.put(trainer._logger_connector, "on_batch_start", self._start_batch)

    def _run_epoch(self, original: Callable[[], None]) -> None:
        count = self._trainer.num_training_batches
        loaders = self._trainer.fit_loop._combined_loader.flattened
        self._votes = math.isinf(count) or any(map(has_iterable_dataset, loaders))
        counts = [found.decode().strip() for found in self._gather(f"{count:20}".encode())]
        if len(set(counts)) > 1:
            raise AgreedRingError(
                f"The ranks have unequal numbers of training batches: {', '.join(counts)}. Give "
                "each the same, with a DistributedSampler or limit_train_batches."
            )
        original()
        if self._votes:
            self._vote(_ENDED)

    def _start_batch(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if not (self._votes and self._trainer.training):
            return
        progress = self._trainer.fit_loop.epoch_loop.batch_progress
        votes = self._vote(_LAST if progress.is_last_batch else _MORE)
        progress.is_last_batch = _LAST in votes
        if len(set(votes)) > 1 and not self._has_warned and self._comm.rank == 0:
            self._has_warned = True
            warnings.warn(
                "The ranks have unequal numbers of training batches. Each epoch ends with the last "
                f"batch of the rank that has fewest, here rank {votes.index(_LAST)}, and the "
                "others' remaining batches are left out.",
                stacklevel=1,
            )

    def _vote(self, mine: bytes) -> list[bytes]:
        votes = self._gather(mine)
        if _ENDED in votes and len(set(votes)) > 1:
            raise AgreedRingError(
                f"The ranks have unequal numbers of training batches: the epoch of rank "
                f"{votes.index(_ENDED)} has ended, and not the others'. Its loader is empty, or "
                "shorter than its length says."
            )
        return votes

    def _gather(self, payload: bytes) -> list[bytes]:
        return self._comm.gather(payload, self._trainer.strategy.root_device)
