"""End a fit on SIGTERM: on all ranks, at the end of a step, with a checkpoint.

Lightning's own handler broadcasts, which deadlocks when only one rank gets the signal. Here the
request travels in the step's agreement, and Lightning's broadcast before each batch is not needed.
"""

import logging
import os
import signal
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl

from lightning_rtx._lightning.imports import framework_of
from lightning_rtx._lightning.overrides import Overrides
from lightning_rtx._step.transaction import Transaction

_log = logging.getLogger("lightning_rtx")


def install(trainer: pl.Trainer, transaction: Transaction, overrides: Overrides) -> None:
    loop = trainer.fit_loop.epoch_loop
    transaction.wants_stop = False

    def on_signal(*_: Any) -> None:
        transaction.wants_stop = True

    def after_batch(original: Callable[..., None], *args: Any) -> None:
        if not transaction.must_stop:
            original(*args)
            return
        loop._batches_that_stepped += 1
        trainer._signal_connector.received_sigterm = True
        path = _save_last(trainer)
        if trainer.is_global_zero:
            _log.warning(
                "SIGTERM: stopping after step %d. Checkpoint: %s", trainer.global_step, path
            )
        raise framework_of(trainer).utilities.exceptions.SIGTERMException(*_exit_status())

    overrides.put(trainer._signal_connector, "_sigterm_notifier_fn", on_signal)
    overrides.put(loop, "_broadcast_sigterm_tensor", lambda _: None)
    overrides.put(loop, "on_advance_end", after_batch)


def _save_last(trainer: Any) -> str | None:
    """Where `ckpt_path="last"` will find it, whatever else the callback is set to save."""
    kind = framework_of(trainer).callbacks.ModelCheckpoint
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, kind) and not trainer.fast_dev_run:
            settings = callback.save_last, callback.save_weights_only
            callback.save_last, callback.save_weights_only = True, False
            try:
                callback._save_last_checkpoint(trainer, callback._monitor_candidates(trainer))
            finally:
                callback.save_last, callback.save_weights_only = settings
            return str(callback.last_model_path)
    return None


def _exit_status() -> tuple[int, ...]:
    """Success, as in Lightning, unless torchrun would then take the job for finished."""
    restarts = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    return (128 + signal.SIGTERM,) if restarts else ()
