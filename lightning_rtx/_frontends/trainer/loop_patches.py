"""Every method of the Trainer's loops that we replace, in the order in which a fit calls them.

Lightning has no hook at these points. Each replacement is set on the live object, gets the original
as its first argument, and is removed at teardown. No method is replaced twice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_rtx._compat import Overrides, Private
from lightning_rtx._compat import lightning_loops as loops

Replacement = Callable[..., Any] | None


@dataclass(kw_only=True)
class LoopPatches:
    """The strategy and the elasticity callback each fill in the replacements that they need."""

    load_checkpoint: Replacement = None
    register_signal_handlers: Replacement = None
    on_sigterm: Replacement = None
    on_requeue_signal: Replacement = None
    prepare_loader: Replacement = None
    start_epoch: Replacement = None
    run_epoch: Replacement = None
    reset_batch_counts: Replacement = None
    broadcast_sigterm: Replacement = None
    start_batch: Replacement = None
    make_closure: Replacement = None
    step_schedulers: Replacement = None
    after_batch: Replacement = None
    start_validation: Replacement = None
    finish_validation: Replacement = None
    call_validation_end_hooks: Replacement = None
    end_epoch: Replacement = None
    profile_hook: Replacement = None
    end_fit: Replacement = None

    def install(self, trainer: Any, overrides: Overrides) -> None:
        for holder, method, replacement in self._in_order(trainer):
            if replacement is not None:
                overrides.put(holder, method, replacement)

    def _in_order(self, trainer: Any) -> list[tuple[object, Private | str, Replacement]]:
        fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        validation, signals = epoch.val_loop, loops.signal_connector(trainer)
        return [
            # Each rank has looked on its own disk, and all must load what rank 0 has found.
            (loops.checkpoint_connector(trainer), "resume_start", self.load_checkpoint),
            # A signal only asks for a stop. The request travels in the step's agreement.
            (signals, "register_signal_handlers", self.register_signal_handlers),
            (signals, loops.sigterm_handler, self.on_sigterm),
            (signals, loops.requeue_handler, self.on_requeue_signal),
            # Elasticity needs the loader before Lightning replaces its sampler.
            (loops.data_connector(trainer), loops.prepare_dataloader, self.prepare_loader),
            # A resumed epoch has had its start hooks.
            (fit, "on_advance_start", self.start_epoch),
            # The ranks compare their numbers of batches.
            (fit, "advance", self.run_epoch),
            # A resumed epoch starts at its step.
            (epoch, "reset", self.reset_batch_counts),
            # Lightning's broadcast before each batch is not needed.
            (epoch, loops.broadcast_sigterm, self.broadcast_sigterm),
            # The batch has been fetched, and no hook of the user's can have reached a collective.
            (loops.logger_connector(trainer), "on_batch_start", self.start_batch),
            # One batch may run as several micro-batches.
            (epoch.automatic_optimization, loops.make_closure, self.make_closure),
            # From here until the epoch's end, a checkpoint must say what is still to do.
            (epoch, "update_lr_schedulers", self.step_schedulers),
            # The run stops here after a signal. The original runs the validation.
            (epoch, "on_advance_end", self.after_batch),
            # Local steps give the workers one model, before a callback may swap its weights.
            (validation, "on_run_start", self.start_validation),
            # In stage 3, ranks with fewer batches serve the others their shards.
            (validation, "on_run_end", self.finish_validation),
            # A checkpoint of these hooks has had its validation.
            (validation, loops.end_validation, self.call_validation_end_hooks),
            # A checkpoint of these hooks must say which of them have been called.
            (fit, "on_advance_end", self.end_epoch),
            (trainer.profiler, "profile", self.profile_hook),
            # Local steps give the workers one model, before a callback may save it.
            (fit, "on_run_end", self.end_fit),
        ]
