"""End a fit on all ranks after a signal: at the end of a step, and with a checkpoint.

Lightning's own handlers broadcast or save at once, in the middle of a step and perhaps on one rank
alone. Here the request travels in the step's agreement.
"""

import signal
from collections.abc import Callable
from typing import Any

from lightning_rtx._compat import lightning_loops as loops
from lightning_rtx._compat.lightning import framework_of
from lightning_rtx._session import Session, end_on_second_sigterm, is_unhandled, log_stop


class StopOnSignal:
    """Takes the place of Lightning's signal handlers, and acts once the ranks have agreed."""

    def __init__(self, trainer: Any, session: Session) -> None:
        self._trainer, self._session = trainer, session
        self._requeue = loops.requeue_handler(loops.signal_connector(trainer))
        session.expect_stop_requests()

    def register_handlers(self, original: Callable[[], None]) -> None:
        was_unhandled = is_unhandled(signal.SIGTERM)
        original()
        if was_unhandled:
            end_on_second_sigterm()

    def on_sigterm(self, *_: object) -> None:
        self._session.request_stop()

    def on_requeue_signal(self, *_: object) -> None:
        self._session.request_stop(requeues=True)

    def after_batch(self, original: Callable[..., None], *args: Any) -> None:
        trainer, session = self._trainer, self._session
        loop = trainer.fit_loop.epoch_loop
        # A validation may outlast the launcher's patience. An elastic run catches up on it.
        if not session.is_stopping or trainer.global_step == trainer.max_steps:
            original(*args)
        elif session.data:
            loops.logged_step.set(loop, loops.logged_step(loop) + 1)
        else:
            if loops.is_validation_due(trainer):
                loops.save_last_checkpoint(trainer)
            original(*args)
        if session.is_stopping:
            self._stop()

    def _stop(self) -> None:
        trainer = self._trainer
        loops.signal_connector(trainer).received_sigterm = True
        path = loops.save_last_checkpoint(trainer)
        if self._session.is_requeueing:
            self._requeue(signal.SIGUSR1, None)  # it saves for the next job, and calls scontrol
        if trainer.is_global_zero:
            log_stop(trainer.global_step, path)
        raise framework_of(trainer).utilities.exceptions.SIGTERMException
