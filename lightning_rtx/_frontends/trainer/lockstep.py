"""Make all ranks leave the Trainer's loop together: at the end of their data, and on SIGTERM."""

import logging
import math
import os
import signal
import warnings
from collections.abc import Callable
from typing import Any

from lightning.fabric.utilities.data import has_iterable_dataset

from lightning_rtx._compat import lightning_loops as loops
from lightning_rtx._compat.lightning import Overrides, framework_of
from lightning_rtx._errors import AgreedRingError
from lightning_rtx._session import Session

_log = logging.getLogger("lightning_rtx")
_MORE, _LAST, _ENDED = b"M", b"L", b"E"


class Lockstep:
    """Keeps ranks with unequal numbers of batches from waiting for each other for ever.

    It compares the loaders' lengths once an epoch. Where a length cannot be trusted, the ranks
    vote before each batch.
    """

    def __init__(self, trainer: Any, session: Session, overrides: Overrides) -> None:
        self._trainer, self._session = trainer, session
        self._votes = self._has_warned = False
        overrides.put(trainer.fit_loop, "advance", self._run_epoch)
        # After the batch is fetched, and before any hook of the user's can reach a collective.
        overrides.put(loops.logger_connector(trainer), "on_batch_start", self._start_batch)

    def _run_epoch(self, original: Callable[[], None]) -> None:
        count = self._trainer.num_training_batches
        loaders = loops.training_loaders(self._trainer)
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
        if len(set(votes)) > 1 and not self._has_warned and self._trainer.is_global_zero:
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
        return self._session.models.comm.gather(payload, self._trainer.strategy.root_device)


def stop_together_on_sigterm(trainer: Any, session: Session, overrides: Overrides) -> None:
    """End the fit on all ranks, at the end of a step, with a checkpoint.

    Lightning's own handler broadcasts, which deadlocks when only one rank gets the signal. Here the
    request travels in the step's agreement, so its broadcast before each batch is not needed.
    """
    loop, signals = trainer.fit_loop.epoch_loop, loops.signal_connector(trainer)

    def on_signal(*_: Any) -> None:
        session.wants_stop = True

    def after_batch(original: Callable[..., None], *args: Any) -> None:
        if not session.must_stop:
            original(*args)
            return
        loops.logged_step.set(loop, loops.logged_step(loop) + 1)
        signals.received_sigterm = True
        path = loops.save_last_checkpoint(trainer)
        if trainer.is_global_zero:
            _log.warning(
                "SIGTERM: stopping after step %d. Checkpoint: %s", trainer.global_step, path
            )
        # It exits with success, as Lightning does, unless torchrun would take the job for finished.
        restarts = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
        status = (128 + signal.SIGTERM,) if restarts else ()
        raise framework_of(trainer).utilities.exceptions.SIGTERMException(*status)

    overrides.put(signals, loops.sigterm_handler, on_signal)
    overrides.put(loop, loops.broadcast_sigterm, lambda _: None)
    overrides.put(loop, "on_advance_end", after_batch)
