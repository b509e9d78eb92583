"""Let a resumed elastic fit miss nothing that was due just after its checkpoint.

Lightning saves inside hooks, before the validation, the epoch's end or the step of a plateau
scheduler that follows. On resume it leaves those out.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from lightning_rtx._compat import Overrides
from lightning_rtx._compat import lightning_loops as loops
from lightning_rtx._compat.lightning import framework_of
from lightning_rtx._frontends.resumed_hooks import tolerating_empty_epoch

KEY = "lightning_rtx_due"
_VALIDATION, _STEP_END, _EPOCH_END = "validation", "step_end", "epoch_end"
_END_HOOK = "on_train_epoch_end"


class PendingEpochWork:
    """Follows what the loops have yet to do after a batch, and catches up on it after a resume."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._epoch, self._has_trained = trainer, 0, False
        self._pending: set[str] = set()
        self._loaded: dict[str, Any] = {}
        self._begun: list[str] = []
        """The hooks of the epoch's end that have been called, by the profiler's names for them."""

    def step_schedulers(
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

    def call_validation_end_hooks(self, original: Callable[[], None]) -> None:
        self._pending.discard(_VALIDATION)
        original()

    def end_epoch(self, original: Callable[[], None]) -> None:
        if self._has_trained:  # or it leaves out the plateaus of a resumed run's first epoch too
            loops.is_restarting.set(self._trainer.fit_loop, False)
        self._begun = []
        original()
        self._pending.clear()
        self._begun = []

    def note_hook(self, original: Callable[[str], Any], action: str) -> Any:
        """Lightning profiles each hook that it calls, and has no other way to tell which."""
        if action.endswith(f".{_END_HOOK}"):
            self._begun.append(action)
        return original(action)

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
            checkpoint[KEY] = due | {
                "epoch": self._epoch,
                "metrics": metrics,
                "begun": [*self._begun],
            }

    def load(self, checkpoint: dict[str, Any]) -> None:
        """Call this before the loops are restored."""
        self._loaded = checkpoint.get(KEY, {})
        if self._loaded.get("ends_epoch"):  # or the last epoch would count as done
            if "begun" not in self._loaded:  # which 0.3.0 did not record
                has_ended = loops.epoch_counts(checkpoint)["processed"] > self._loaded["epoch"]
                hooks = _end_hooks(self._trainer) if has_ended else []
                self._loaded["begun"] = [action for _, action in hooks]
            loops.rewind_epochs(checkpoint, self._loaded["epoch"], 1)

    def catch_up(self) -> None:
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
            with without_epoch_start_hooks(trainer):
                loop.on_advance_start()
            loops.enter_last_batch(trainer)
        self._pending = {_EPOCH_END} if due["ends_epoch"] else set()
        if by_interval["step"]:
            self._pending.add(_STEP_END)
        if due["validates"]:
            loops.validate(trainer)
        self._step_plateaus(by_interval["step"])
        self._pending.discard(_STEP_END)
        if not due["ends_epoch"]:
            self._step_plateaus(by_interval["epoch"])
            return
        with self._calling_the_rest(due["begun"]):
            loop.on_advance_end()
        loops.is_resuming.set(loop, False)  # so that Lightning starts the loader anew

    def _step_plateaus(self, indices: list[int]) -> None:
        trainer = self._trainer
        for config in map(trainer.lr_scheduler_configs.__getitem__, indices):
            if (value := trainer.callback_metrics.get(config.monitor)) is not None:
                trainer.lightning_module.lr_scheduler_step(config.scheduler, value)

    @contextlib.contextmanager
    def _calling_the_rest(self, begun: list[str]) -> Iterator[None]:
        """Leave out the hooks of the epoch's end that were called before the checkpoint."""

        def call(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            with tolerating_empty_epoch(_END_HOOK):
                original(*args, **kwargs)

        savers, left = framework_of(self._trainer).callbacks.Checkpoint, Counter(begun)
        with contextlib.closing(Overrides()) as overrides:
            for owner, action in _end_hooks(self._trainer):
                left[action] -= 1
                if left[action] >= 0:
                    overrides.set(owner, _END_HOOK, _do_nothing)
                elif not isinstance(owner, savers):
                    overrides.put(owner, _END_HOOK, call)
            yield


def _end_hooks(trainer: Any) -> list[tuple[Any, str]]:
    """Each owner of a hook for the epoch's end, with the profiler's name for that hook."""
    module = trainer.lightning_module
    found = [(each, f"[Callback]{each.state_key}.{_END_HOOK}") for each in trainer.callbacks]
    return [*found, (module, f"[LightningModule]{type(module).__name__}.{_END_HOOK}")]


@contextlib.contextmanager
def without_epoch_start_hooks(trainer: Any) -> Iterator[None]:
    """For an epoch that began before the checkpoint. Only a progress bar must start again."""
    bars = framework_of(trainer).callbacks.ProgressBar
    with contextlib.closing(Overrides()) as overrides:
        for owner in (trainer.lightning_module, *trainer.callbacks):
            if not isinstance(owner, bars):
                overrides.set(owner, "on_train_epoch_start", _do_nothing)
        yield


def _do_nothing(*_: object, **__: object) -> None:
    pass
