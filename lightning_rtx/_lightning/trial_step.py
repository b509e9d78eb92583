"""Run `training_step` outside the Trainer's loop."""

from typing import Any


def training_step_of(module: Any, trainer: Any, batch: Any, batch_idx: int) -> Any:
    """From then on the module neither logs nor runs a backward of its own."""
    vars(module).update(_trainer=trainer, log=_ignore, log_dict=_ignore, manual_backward=_ignore)
    arguments = trainer.fit_loop.epoch_loop._build_kwargs({}, batch, batch_idx)
    return module.training_step(*arguments.values())


def _ignore(*_: Any, **__: Any) -> None:
    pass
