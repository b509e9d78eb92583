"""Make all ranks leave the Trainer's loop together: at the end of their data, and on a signal."""

import math
import signal
import warnings
from collections.abc import Callable
from typing import Any

from lightning.fabric.utilities.data import has_iterable_dataset

from lightning_rtx._compat import Overrides
from lightning_rtx._compat import lightning_loops as loops
from lightning_rtx._compat.lightning import framework_of
from lightning_rtx._errors import AgreedRingError
from lightning_rtx._session import Session, signals
from lightning_rtx._step.decision import Request

_MORE, _LAST, _ENDED = b"M", b"L", b"E"


class Lockstep:
    """Keeps ranks with unequal numbers of batches from waiting for each other for ever.

    It compares the loaders' lengths once an epoch. Where a length cannot be trusted, the ranks
    vote before each batch.
    """

    def __init__(self, trainer: Any, session: Session, overrides: Overrides) -> None:
        self._trainer, self._session = trainer, session
        self._votes = self._has_warned = False
        self._is_off = _counts_only_steps(trainer)
        overrides.put(trainer.fit_loop, "advance", self._run_epoch)
        # After the batch is fetched, and before any hook of the user's can reach a collective.
        overrides.put(loops.logger_connector(trainer), "on_batch_start", self._start_batch)

    def _run_epoch(self, original: Callable[[], None]) -> None:
        if self._is_off:
            original()
            return
        count = self._trainer.num_training_batches
        loaders = loops.training_loaders(self._trainer)
        self._votes = math.isinf(count) or any(map(has_iterable_dataset, loaders))
        counts = [found.decode().strip() for found in self._gather(f"{count:20}".encode())]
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


def _counts_only_steps(trainer: Any) -> bool:
    """Whether nothing ends, validates or saves by epochs, so that the ranks' epochs may differ."""
    validates = trainer.enable_validation and trainer.check_val_every_n_epoch is not None
    saves = any(getattr(each, "every_n_epochs", 1) for each in trainer.checkpoint_callbacks)
    return trainer.max_steps != -1 and trainer.max_epochs in (None, -1) and not (validates or saves)


def stop_together_on_signals(trainer: Any, session: Session, overrides: Overrides) -> None:
    """End the fit on all ranks, at the end of a step, with a checkpoint.

    Lightning's own handlers broadcast or save at once, in the middle of a step and perhaps on one
    rank alone. Here the request travels in the step's agreement, so Lightning's broadcast before
    each batch is not needed.
    """
    loop, connector = trainer.fit_loop.epoch_loop, loops.signal_connector(trainer)
    requeue = loops.requeue_handler(connector)

    def after_batch(original: Callable[..., None], *args: Any) -> None:
        # A validation may outlast the launcher's patience. An elastic run catches up on it.
        if not session.stop or trainer.global_step == trainer.max_steps:
            original(*args)
        elif session.data:
            loops.logged_step.set(loop, loops.logged_step(loop) + 1)
        else:
            if loops.is_validation_due(trainer):
                loops.save_last_checkpoint(trainer)
            original(*args)
        if not session.stop:
            return
        connector.received_sigterm = True
        path = loops.save_last_checkpoint(trainer)
        if Request.REQUEUE in session.stop:
            requeue(signal.SIGUSR1, None)  # it saves where a requeued job looks, and calls scontrol
        if trainer.is_global_zero:
            signals.log_stop(trainer.global_step, path)
        raise framework_of(trainer).utilities.exceptions.SIGTERMException

    def register_handlers(original: Callable[[], None]) -> None:
        is_unhandled = signals.is_unhandled(signal.SIGTERM)
        original()
        if is_unhandled:
            signals.end_on_second_sigterm()

    session.can_stop = True
    overrides.put(connector, "register_signal_handlers", register_handlers)
    overrides.put(connector, loops.sigterm_handler, lambda *_: session.request_stop())
    overrides.put(connector, loops.requeue_handler, lambda *_: session.request_stop(requeues=True))
    overrides.put(loop, loops.broadcast_sigterm, lambda _: None)
    overrides.put(loop, "on_advance_end", after_batch)
