"""Read and set the state of the Trainer's loops, for which Lightning has no public interface.

Lightning counts micro-batches, which mean nothing on another world size, and its restart stages
would skip or repeat an epoch's end. A resumed epoch therefore starts like any other, with only its
counters ahead.
"""

import math
from typing import Any

import lightning.pytorch as pl
import torch

from lightning_rtx._compat import Private
from lightning_rtx._compat.lightning import (
    before_transfer,
    framework_of,
    in_trainer,
    module_trainer,
)

_NEVER = 2**62
_TRAINER, _FIT_LOOP = in_trainer("Trainer"), in_trainer("loops._FitLoop")
_EPOCH_LOOP, _CONNECTORS = in_trainer("loops._TrainingEpochLoop"), "trainer.connectors"
_SIGNALS = in_trainer(f"{_CONNECTORS}.signal_connector._SignalConnector")
_LOGS = in_trainer(f"{_CONNECTORS}.logger_connector._LoggerConnector")
_DATA = in_trainer(f"{_CONNECTORS}.data_connector._DataConnector")
_CHECKPOINTS = in_trainer("callbacks.ModelCheckpoint")

accelerator_connector = Private("_accelerator_connector", *_TRAINER)
checkpoint_connector = Private("_checkpoint_connector", *_TRAINER)
data_connector = Private("_data_connector", *_TRAINER)
logger_connector = Private("_logger_connector", *_TRAINER)
signal_connector = Private("_signal_connector", *_TRAINER)
prepare_dataloader = Private("_prepare_dataloader", *_DATA)
sigterm_handler = Private("_sigterm_notifier_fn", *_SIGNALS)
requeue_handler = Private("_slurm_sigusr_handler_fn", *_SIGNALS)
loaded_path = Private(
    "_ckpt_path", *in_trainer(f"{_CONNECTORS}.checkpoint_connector._CheckpointConnector")
)
end_validation = Private("_on_evaluation_end", *in_trainer("loops._EvaluationLoop"))
_AUTOMATIC = in_trainer("loops.optimization._AutomaticOptimization")
_CLOSURE = in_trainer("loops.optimization.automatic.Closure")
make_closure = Private("_make_closure", *_AUTOMATIC)
training_step = Private("_training_step", *_AUTOMATIC)
zero_grad_fn = Private("_zero_grad_fn", *_CLOSURE)
backward_fn = Private("_backward_fn", *_CLOSURE)
current_hook = Private("_current_fx_name", *in_trainer("LightningModule"))
_should_validate = Private("_should_check_val_fx", *_EPOCH_LOOP)
_training_results = Private("_results", *_EPOCH_LOOP)
_data_fetcher = Private("_data_fetcher", *_FIT_LOOP)
broadcast_sigterm = Private("_broadcast_sigterm_tensor", *_EPOCH_LOOP, since="2.6")
is_last_batch = Private("_num_ready_batches_reached", *_EPOCH_LOOP)
should_accumulate = Private("_should_accumulate", *_FIT_LOOP)
is_resuming = Private("_resuming_from_checkpoint", *_FIT_LOOP, since="2.6")
logged_step = Private("_batches_that_stepped", *_EPOCH_LOOP)
_build_kwargs = Private("_build_kwargs", *_EPOCH_LOOP)
_combined_loader = Private("_combined_loader", *_FIT_LOOP)
is_restarting = Private("_restarting", *_FIT_LOOP)
_time_interval = Private(
    "_val_check_time_interval", *in_trainer("trainer.setup._init_debugging_flags"), since="2.6"
)
_callback_metrics = Private("_callback_metrics", *_LOGS)
_save_last = Private("_save_last_checkpoint", *_CHECKPOINTS)
_save_checkpoint = Private("_save_checkpoint", *_CHECKPOINTS)
_monitored = Private("_monitor_candidates", *_CHECKPOINTS)
_averaged_step = Private(
    "_latest_update_step", *in_trainer("callbacks.WeightAveraging"), since="2.6"
)


def training_loaders(trainer: Any) -> list[Any]:
    return _combined_loader(trainer.fit_loop).flattened


def training_step_of(module: Any, trainer: Any, batch: Any, batch_idx: int) -> Any:
    """Run it outside the loop. From then on the module neither logs nor runs a backward itself."""
    module_trainer.set(module, trainer)
    vars(module).update(dict.fromkeys(("log", "log_dict", "manual_backward"), _ignore))
    arguments = _build_kwargs(trainer.fit_loop.epoch_loop)({}, batch, batch_idx)
    return module.training_step(*arguments.values())


def place_batch(trainer: Any, batch: Any) -> Any:
    """Do to a training batch what the loop does before its first hook."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = before_transfer(trainer.lightning_module)(batch, dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def _ignore(*_: Any, **__: Any) -> None:
    pass


def log(trainer: pl.Trainer, metrics: dict[str, float]) -> None:
    """Log without `LightningModule.log`, which copies each number to the card and back."""
    connector = logger_connector(trainer)
    for name, value in metrics.items():
        _callback_metrics(connector)[name] = torch.tensor(value, dtype=torch.float64, device="cpu")
    if trainer.loggers and connector.should_update_logs:
        connector.log_metrics(dict(metrics))


def weight_averaging(trainer: Any) -> Any:
    """The class of that callback, for `isinstance`. Before Lightning 2.6, it matches nothing."""
    return getattr(framework_of(trainer).callbacks, "WeightAveraging", ())


def skip_weight_averaging(trainer: Any, global_step: int) -> None:
    """The callback updates its average once `global_step` has passed its latest update."""
    for callback in trainer.callbacks:
        if isinstance(callback, weight_averaging(trainer)):
            _averaged_step.set(callback, global_step)


def save_last_checkpoint(trainer: Any) -> str | None:
    """Save where `ckpt_path="last"` will look, whatever else the callback is set to save."""
    kind = framework_of(trainer).callbacks.ModelCheckpoint
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, kind) and not trainer.fast_dev_run:
            settings = callback.save_last, callback.save_weights_only
            metrics, is_link = _monitored(callback)(trainer), callback.save_last == "link"
            callback.save_last, callback.save_weights_only = callback.save_last or True, False
            try:
                if is_link and callback.save_top_k:  # or a plugin could write through the link
                    path = callback.format_checkpoint_name(metrics, "stopped-{step}")
                    _save_checkpoint(callback)(trainer, path)
                _save_last(callback)(trainer, metrics)
            finally:
                callback.save_last, callback.save_weights_only = settings
            return str(callback.last_model_path)
    return None


def epoch_counts(checkpoint: dict[str, Any]) -> dict[str, int]:
    return checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]


def stock_position(checkpoint: dict[str, Any]) -> tuple[int, int]:
    """The epoch and the step at which a checkpoint without elasticity was saved."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs = epoch_counts(checkpoint)
    if epochs["processed"] >= epochs["started"]:
        return epochs["processed"], 0
    if loop["epoch_loop.batch_progress"]["is_last_batch"]:
        return epochs["processed"] + 1, 0
    steps = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
    batches = loop["epoch_loop.batch_progress"]["current"]["processed"]
    return epochs["processed"], steps["current"]["completed"] or batches


def rewind_epochs(checkpoint: dict[str, Any], epoch: int, step: int) -> None:
    """A run that `max_steps` has stopped counts its epoch as done, and might not start again."""
    begun = epoch + (step > 0)
    for counts in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
        counts.update(ready=begun, started=begun, processed=epoch, completed=epoch)


def enter_epoch(trainer: pl.Trainer, epoch: int) -> None:
    """Set the epoch counters, before the first epoch of a resumed run."""
    loop = trainer.fit_loop
    for counts in (loop.epoch_progress.current, loop.epoch_progress.total):
        _set(counts, epoch)
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        is_restarting.set(each, False)
        if hasattr(each, "reset_restart_stage"):  # which Lightning 2.4 lacks
            each.reset_restart_stage()
    loop.epoch_loop.val_loop.batch_progress.reset_on_run()


def enter_step(trainer: pl.Trainer, epoch: int, step: int) -> None:
    """Set the batch counters, after Lightning has reset them for the epoch."""
    loop, accumulation = trainer.fit_loop.epoch_loop, trainer.accumulate_grad_batches
    batches, earlier = step * accumulation, trainer.num_training_batches * epoch
    total = loop.batch_progress.total
    # Without a length the total stays as it was, less a batch that was cut short.
    done = earlier + batches if math.isfinite(earlier) else total.processed  # type: ignore[attr-defined]
    _set(loop.batch_progress.current, batches)
    _set(total, int(done))
    is_automatic = trainer.lightning_module.automatic_optimization
    logged_step.set(loop, trainer.global_step if is_automatic else int(done))


def limit_in_steps(limit: float, batches: int | None, accumulation: int) -> float:
    """`limit_train_batches`, read as a number or a share of steps, in micro-batches."""
    if isinstance(limit, int):
        return limit * accumulation
    steps = int(math.ceil((batches or 0) / accumulation) * limit)
    return steps * accumulation if steps and limit < 1 else limit


def validate_by_steps(trainer: Any, step: int | None) -> None:
    """Read `val_check_interval` in steps. `step` of this epoch has just ended, or none has."""
    interval, accumulation = trainer.val_check_interval, trainer.accumulate_grad_batches
    is_whole_epoch = isinstance(interval, float) and interval == 1.0
    if accumulation == 1 or is_whole_epoch or _time_interval(trainer, None) is not None:
        return
    assert isinstance(interval, int | float)
    if isinstance(interval, float):
        interval = max(1, int(math.ceil(trainer.num_training_batches / accumulation) * interval))
    if step is not None and trainer.check_val_every_n_epoch is None:
        step = trainer.global_step
    trainer.val_check_batch = 1 if step is not None and step % interval == 0 else _NEVER


def pending_plateau_metrics(trainer: pl.Trainer, epoch: int) -> dict[int, float]:
    """The metric of `epoch` that each plateau scheduler has yet to be stepped with.

    Lightning steps them after it has saved the epoch's checkpoint.
    """
    is_over = trainer.fit_loop.epoch_progress.current.completed > epoch
    metrics, configs = trainer.callback_metrics, trainer.lr_scheduler_configs
    due = [] if is_over else due_plateaus(trainer, "epoch", epoch)
    return {i: float(metrics[name]) for i in due if (name := configs[i].monitor or "") in metrics}


def due_plateaus(trainer: pl.Trainer, interval: str, epoch: int) -> list[int]:
    """The plateau schedulers that Lightning steps after the batch in hand, or after `epoch`."""
    loop, is_step = trainer.fit_loop, interval == "step"
    if not trainer.lightning_module.automatic_optimization or (
        is_step and should_accumulate(loop)()
    ):
        return []
    count = (loop.batch_idx if is_step else epoch) + 1
    return [
        index
        for index, config in enumerate(trainer.lr_scheduler_configs)
        if config.reduce_on_plateau and config.interval == interval and not count % config.frequency
    ]


def is_validation_due(trainer: pl.Trainer) -> bool:
    loop = trainer.fit_loop
    return bool(_should_validate(loop.epoch_loop)(_data_fetcher(loop)))


def validate(trainer: pl.Trainer) -> None:
    """Run a whole validation, as between two batches."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    is_restarting.set(loop, False)
    trainer.validating = True
    loop.run()
    trainer.training = True


def enter_last_batch(trainer: pl.Trainer) -> None:
    """Set the batch counters as they are when an epoch's last batch is over."""
    loop = trainer.fit_loop.epoch_loop
    for counts in (loop.batch_progress.current, loop.batch_progress.total):
        _set(counts, counts.ready)
    loop.batch_progress.is_last_batch = True
    is_automatic = trainer.lightning_module.automatic_optimization
    logged_step.set(loop, trainer.global_step if is_automatic else loop.batch_progress.total.ready)


def scalar_metrics(trainer: pl.Trainer, *, with_epoch_means: bool) -> dict[str, float]:
    """What callbacks may monitor. All ranks compute the training epoch's means together."""
    metrics = dict(trainer.callback_metrics)
    if with_epoch_means:
        metrics |= _training_results(trainer.fit_loop.epoch_loop).metrics(False)["callback"]
    return {name: float(v) for name, v in metrics.items() if torch.is_tensor(v) and v.numel() == 1}


def restore_metrics(trainer: pl.Trainer, metrics: dict[str, float]) -> None:
    tensors = {name: torch.tensor(value, device="cpu") for name, value in metrics.items()}
    _callback_metrics(logger_connector(trainer)).update(tensors)


def _set(counts: Any, value: int) -> None:
    counts.ready = counts.started = counts.processed = counts.completed = value
