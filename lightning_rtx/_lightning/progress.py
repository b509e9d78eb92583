"""Put Lightning's counters at a place that is known in epochs and steps.

Lightning's own counts are of micro-batches, which mean nothing on another world size, and its
restart stages would skip or repeat an epoch's end. A resumed epoch therefore starts like any other,
with only its counters ahead.
"""

import math
from typing import Any

import lightning.pytorch as pl

_NEVER = 2**62


def stock_position(checkpoint: dict[str, Any]) -> tuple[int, int]:
    """Of a checkpoint that was saved without elasticity."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs = loop["epoch_progress"]["current"]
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
    """Before the first epoch of a resumed run."""
    loop = trainer.fit_loop
    for counts in (loop.epoch_progress.current, loop.epoch_progress.total):
        _set(counts, epoch)
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        each._restarting = False
        each.reset_restart_stage()
    loop.epoch_loop.val_loop.batch_progress.reset_on_run()


def enter_step(trainer: pl.Trainer, epoch: int, step: int) -> None:
    """After the epoch's own reset."""
    loop, accumulation = trainer.fit_loop.epoch_loop, trainer.accumulate_grad_batches
    batches, earlier = step * accumulation, trainer.num_training_batches * epoch
    total = loop.batch_progress.total
    # Without a length the total stays as it was, less a batch that was cut short.
    done = earlier + batches if math.isfinite(earlier) else total.processed  # type: ignore[attr-defined]
    _set(loop.batch_progress.current, batches)
    _set(total, int(done))
    is_automatic = trainer.lightning_module.automatic_optimization
    loop._batches_that_stepped = trainer.global_step if is_automatic else int(done)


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
    if accumulation == 1 or is_whole_epoch or trainer._val_check_time_interval is not None:
        return
    assert isinstance(interval, int | float)
    if isinstance(interval, float):
        interval = max(1, int(math.ceil(trainer.num_training_batches / accumulation) * interval))
    if step is not None and trainer.check_val_every_n_epoch is None:
        step = trainer.global_step
    trainer.val_check_batch = 1 if step is not None and step % interval == 0 else _NEVER


def unheard_plateaus(trainer: pl.Trainer, epoch: int) -> dict[int, float]:
    """What each plateau scheduler is about to be told of `epoch`.

    Lightning steps them after it has saved the epoch's checkpoint.
    """
    is_over = trainer.fit_loop.epoch_progress.current.completed > epoch
    if is_over or not trainer.lightning_module.automatic_optimization:
        return {}
    return {
        index: float(trainer.callback_metrics[config.monitor])
        for index, config in enumerate(trainer.lr_scheduler_configs)
        if config.reduce_on_plateau
        and config.interval == "epoch"
        and (epoch + 1) % config.frequency == 0
        and config.monitor in trainer.callback_metrics
    }


def _set(counts: Any, value: int) -> None:
    counts.ready = counts.started = counts.processed = counts.completed = value
