"""Make all ranks come to the end of their data together."""

import math
import warnings
from collections.abc import Callable
from typing import Any

from lightning.fabric.utilities.data import has_iterable_dataset

from lightning_rtx._compat import lightning_loops as loops
from lightning_rtx._errors import AgreedRingError
from lightning_rtx._session import Session

_MORE, _LAST, _ENDED = b"M", b"L", b"E"


class Lockstep:
    """Keeps ranks with unequal numbers of batches from waiting for each other for ever.

    It compares the loaders' lengths once an epoch. Where a length cannot be trusted, the ranks
    vote before each batch.
    """

    def __init__(self, trainer: Any, session: Session) -> None:
        self._trainer, self._session = trainer, session
        self._votes = self._has_warned = False
        self._is_off = _counts_only_steps(trainer)

    def run_epoch(self, original: Callable[[], None]) -> None:
        if self._is_off:
            original()
            return
        count = self._trainer.num_training_batches
        loaders = loops.training_loaders(self._trainer)
        self._votes = math.isinf(count) or any(map(has_iterable_dataset, loaders))
        found = self._session.all_gather_bytes(f"{count:20}".encode())
        counts = [each.decode().strip() for each in found]
        # With a number of steps, ranks in different epochs still take every step together.
        self._is_off = len(set(counts)) > 1 and self._trainer.max_steps != -1
        self._votes &= not self._is_off
        if len(set(counts)) > 1 and not self._is_off:
            raise AgreedRingError(
                f"The ranks have unequal numbers of training batches: {', '.join(counts)}. Give "
                "each the same, with a DistributedSampler or limit_train_batches."
            )
        original()
        if self._votes:
            self._vote(_ENDED)

    def start_batch(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if not (self._votes and self._trainer.training):
            return
        progress = self._trainer.fit_loop.epoch_loop.batch_progress
        votes = self._vote(_LAST if progress.is_last_batch else _MORE)
        progress.is_last_batch = _LAST in votes
        if len(set(votes)) > 1 and not self._has_warned and self._trainer.is_global_zero:
            self._has_warned = True
            warnings.warn(
                "The ranks have unequal numbers of training batches. Each epoch ends with the last "
                f"batch of the rank that has fewest, here rank {votes.index(_LAST)}, and the "
                "others' remaining batches are left out.",
                stacklevel=1,
            )

    def _vote(self, mine: bytes) -> list[bytes]:
        votes = self._session.all_gather_bytes(mine)
        if _ENDED in votes and len(set(votes)) > 1:
            raise AgreedRingError(
                f"The ranks have unequal numbers of training batches: the epoch of rank "
                f"{votes.index(_ENDED)} has ended, and not the others'. Its loader is empty, or "
                "shorter than its length says."
            )
        return votes


def _counts_only_steps(trainer: Any) -> bool:
    """Whether nothing ends, validates or saves by epochs, so that the ranks' epochs may differ."""
    validates = trainer.enable_validation and trainer.check_val_every_n_epoch is not None
    saves = any(getattr(each, "every_n_epochs", 1) for each in trainer.checkpoint_callbacks)
    return trainer.max_steps != -1 and trainer.max_epochs in (None, -1) and not (validates or saves)
