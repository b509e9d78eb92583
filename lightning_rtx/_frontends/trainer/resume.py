"""Let a resumed fit miss nothing that was due just after its checkpoint.

Lightning saves inside hooks, before the validation, the epoch's end or the step of a plateau
scheduler that follows. On resume it leaves those out.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lightning_rtx._compat import Overrides
from lightning_rtx._compat import lightning_loops as loops
from lightning_rtx._compat.lightning import framework_of
from lightning_rtx._frontends.due import tolerating_empty_epoch

KEY = "lightning_rtx_due"
_VALIDATION, _STEP_END, _EPOCH_END = "validation", "step_end", "epoch_end"


class Due:
    """Follows what the loops have yet to do after a batch, and catches up on it after a resume."""

    def __init__(self, trainer: Any, overrides: Overrides) -> None:
        self._trainer, self._epoch, self._has_trained = trainer, 0, False
        self._pending: set[str] = set()
        self._loaded: dict[str, Any] = {}
        loop = trainer.fit_loop
        overrides.put(loop.epoch_loop, "update_lr_schedulers", self._step_schedulers)
        overrides.put(loop.epoch_loop.val_loop, loops.end_validation, self._end_validation)
        overrides.put(loop, "on_advance_end", self._end_epoch)

    def _step_schedulers(
        self, original: Callable[..., None], interval: str, update_plateau_schedulers: bool
    ) -> None:
        """Lightning calls this after each batch, and again for plateaus after its validation."""
        original(interval, update_plateau_schedulers=update_plateau_schedulers)
        if update_plateau_schedulers:
            self._pending -= {_VALIDATION, _STEP_END} if interval == "step" else {_EPOCH_END}
        elif interval == "step":
            self._epoch, self._has_trained = self._trainer.current_epoch, True
            self._pending = {_VALIDATION, _STEP_END}
            if loops.is_last_batch(self._trainer.fit_loop.epoch_loop)():
                self._pending.add(_EPOCH_END)

    def _end_validation(self, original: Callable[[], None]) -> None:
        self._pending.discard(_VALIDATION)
        original()

    def _end_epoch(self, original: Callable[[], None]) -> None:
        if self._has_trained:  # or it leaves out the plateaus of a resumed run's first epoch too
            loops.is_restarting.set(self._trainer.fit_loop, False)
        original()
        self._pending.clear()

    def save(self, checkpoint: dict[str, Any]) -> None:
        """All ranks call this together."""
        trainer, pending = self._trainer, self._pending
        if self._loaded:
            checkpoint[KEY] = self._loaded
            return
        if not pending:
            return
        ends_epoch = _EPOCH_END in pending and trainer.current_epoch == self._epoch
        intervals = {"step": _STEP_END in pending, "epoch": _EPOCH_END in pending}
        due = {
            "validates": _VALIDATION in pending and loops.is_validation_due(trainer),
            "ends_epoch": ends_epoch,
            "plateaus": [
                index
                for interval in filter(intervals.__getitem__, intervals)
                for index in loops.due_plateaus(trainer, interval, self._epoch)
            ],
        }
        if any(due.values()):
            metrics = loops.scalar_metrics(trainer, with_epoch_means=ends_epoch)
            checkpoint[KEY] = due | {"epoch": self._epoch, "metrics": metrics}

    def load(self, checkpoint: dict[str, Any]) -> None:
        """Call this before the loops are restored."""
        self._loaded = checkpoint.get(KEY, {})
        if self._loaded.get("ends_epoch"):  # or the last epoch would count as done
            loops.rewind_epochs(checkpoint, self._loaded["epoch"], 1)

    def catch_up(self, *, is_elastic: bool) -> None:
        """Call this after all `on_train_start` hooks."""
        trainer, due, self._loaded = self._trainer, self._loaded, {}
        if not due:
            return
        loop, self._epoch = trainer.fit_loop, due["epoch"]
        by_interval: dict[str, list[int]] = {"step": [], "epoch": []}
        for index in due["plateaus"]:
            by_interval[trainer.lr_scheduler_configs[index].interval].append(index)
        loops.restore_metrics(trainer, due["metrics"])
        if due["ends_epoch"]:
            loops.enter_epoch(trainer, self._epoch)
            loop.on_advance_start()
            loops.enter_last_batch(trainer)
        elif not is_elastic and loops.validates_on_restart(trainer):
            due, by_interval["step"] = due | {"validates": False}, []
        self._pending = {_EPOCH_END} if due["ends_epoch"] else set()
        self._pending |= {_STEP_END} if by_interval["step"] else set()
        if due["validates"]:
            loops.validate(trainer)
        self._step_plateaus(by_interval["step"])
        self._pending.discard(_STEP_END)
        if not due["ends_epoch"]:
            self._step_plateaus(by_interval["epoch"])
            return
        with self._tolerating_empty_epoch():
            loop.on_advance_end()
        loops.is_resuming.set(loop, False)  # so that Lightning starts the loader anew

    def _step_plateaus(self, indices: list[int]) -> None:
        trainer = self._trainer
        for config in map(trainer.lr_scheduler_configs.__getitem__, indices):
            if (value := trainer.callback_metrics.get(config.monitor)) is not None:
                trainer.lightning_module.lr_scheduler_step(config.scheduler, value)

    @contextlib.contextmanager
    def _tolerating_empty_epoch(self) -> Iterator[None]:
        def call(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            with tolerating_empty_epoch("on_train_epoch_end"):
                original(*args, **kwargs)

        trainer, overrides = self._trainer, Overrides()
        savers = framework_of(trainer).callbacks.Checkpoint
        for owner in (trainer.lightning_module, *trainer.callbacks):
            if not isinstance(owner, savers):
                overrides.put(owner, "on_train_epoch_end", call)
        try:
            yield
        finally:
            overrides.close()
