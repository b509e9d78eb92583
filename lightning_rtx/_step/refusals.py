"""Optimizers whose steps cannot be made a transaction."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_rtx._errors import ConfigError
from lightning_rtx._step.gradients import parameters_of


def _too_early(optimizer: object) -> ConfigError:
    return ConfigError(
        f"{type(optimizer).__name__} steps during backward, before the ranks can agree that the "
        "gradients are good. An optimizer in backward cannot be used: step after backward."
    )


def refuse_step_in_backward(optimizer: Optimizer) -> None:
    for parameter in parameters_of(optimizer):
        for inner in getattr(parameter, "_in_backward_optimizers", ()):
            raise _too_early(inner)
    is_lomo = type(optimizer).__name__.lower().endswith("lomo")  # it has no step to watch
    if is_lomo or torch._C._current_graph_task_id() != -1:
        raise _too_early(optimizer)


@contextlib.contextmanager
def no_steps() -> Iterator[None]:
    """Around a backward, for an optimizer that a gradient hook steps."""

    def refuse(optimizer: Optimizer, *_: Any) -> None:
        if torch._C._current_graph_task_id() != -1:
            raise _too_early(optimizer)

    with register_optimizer_step_pre_hook(refuse):
        yield


def refuse_lbfgs(optimizer: Optimizer, is_scaled: bool, accumulation: int) -> None:
    if isinstance(optimizer, LBFGS) and is_scaled:
        raise ConfigError(
            "LBFGS cannot be used with fp16 loss scaling (16-mixed): an overflow would break its "
            "line search. Use 32-true."
        )
    if isinstance(optimizer, LBFGS) and accumulation > 1:
        raise ConfigError(
            f"LBFGS cannot be used with an accumulation of {accumulation}: it evaluates the loss "
            "several times, and only the last micro-batch can be run again."
        )
