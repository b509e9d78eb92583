"""Call an optimizer's `step`: with a multiplier still to apply, or with a closure."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Adam, AdamW, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_rtx._compat import autograd
from lightning_rtx._errors import ConfigError
from lightning_rtx._step import gradients

_SAMPLED_PARAMETERS, _SAMPLED_VALUES = 4, 64
_evaluate_again: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
"""The optimizers that have been seen to call their closure at other weights."""


class SkippedError(Exception):
    """Leaves an optimizer's step from inside its closure, or from a hook."""


def is_from_torch(optimizer: Optimizer) -> bool:
    """torch's optimizers call a closure first, and most of them step each parameter by itself."""
    return type(optimizer).__module__.startswith("torch.optim.")


def is_plain_fused(optimizer: Optimizer) -> bool:
    """Whether nothing but torch's fused kernel reads the gradients in its step."""
    return (
        type(optimizer) in (Adam, AdamW)
        and all(group["fused"] for group in optimizer.param_groups)
        and not autograd.has_step_hooks(optimizer)
    )


@contextlib.contextmanager
def multiplying(optimizer: Optimizer, multiplier: float) -> Iterator[None]:
    """Multiply the gradients for the step that runs in the block.

    A fused optimizer does that in its own pass: it divides by `grad_scale`, and stores the result.
    """
    parameters = gradients.parameters_of(optimizer) if multiplier != 1 else []
    if not (parameters and 1e-30 < multiplier < 1e30 and is_plain_fused(optimizer)):
        gradients.multiply(parameters, multiplier)
        yield
        return
    device = parameters[0].device
    vars(optimizer)["grad_scale"] = torch.full((), 1 / multiplier, dtype=torch.float, device=device)
    try:
        yield
    finally:
        del vars(optimizer)["grad_scale"]


def step_with_closure(
    optimizer: Optimizer,
    run: Callable[..., Any],
    first_loss: Any,
    evaluate: Callable[[], tuple[Any, bool]],
    *,
    has_evaluated: bool,
) -> Any:
    """Step an optimizer that may evaluate the model again, and take it all back if that goes bad.

    If the closure `has_evaluated` already, the optimizer's first call of it gets `first_loss`,
    unless the weights or the gradients have changed since. `evaluate` gives a later loss, and
    whether its gradients are clean.
    """
    parameters = gradients.parameters_of(optimizer)
    marks = _marks(optimizer) if has_evaluated else None
    weights: list[Tensor] = []
    if isinstance(optimizer, LBFGS) or optimizer in _evaluate_again:
        weights = [parameter.detach().clone() for parameter in parameters]
    state = {p: copy.deepcopy(own) for p, own in optimizer.state.items()} if weights else {}

    def closure() -> Any:
        nonlocal marks
        before, marks = marks, None
        if before is not None and before == _marks(optimizer):
            return first_loss
        _evaluate_again.add(optimizer)
        loss, is_clean = evaluate()
        # With no copy to go back to, the optimizer finishes on zero gradients.
        if weights and not is_clean:
            raise SkippedError
        return loss

    try:
        return run(closure=closure)
    except SkippedError:
        with torch.no_grad():
            autograd.foreach("copy_", parameters, weights)
        optimizer.state.clear()
        optimizer.state.update(state)
        return first_loss


def _marks(optimizer: Optimizer) -> list[Any]:
    """Something that changes when the optimizer edits a weight or drops a gradient.

    An edit through `data` shows only in the values, so some of those are read too.
    """
    parameters = gradients.parameters_of(optimizer)
    marks: list[Any] = autograd.versions_of(parameters)
    trained = [] if is_from_torch(optimizer) else [p for p in parameters if p.grad is not None]
    if sampled := trained[:: len(trained) // _SAMPLED_PARAMETERS + 1]:
        rows = (torch.atleast_2d(autograd.local_shard(p).detach())[0].flatten() for p in sampled)
        marks += [len(trained), *(row[:_SAMPLED_VALUES].tolist() for row in rows)]
    return marks


def check_steps_after_backward(optimizer: Optimizer, *_: Any) -> None:
    """Refuse an optimizer that steps before the ranks can agree that its gradients are good."""
    found = [
        o for p in gradients.parameters_of(optimizer) for o in autograd.optimizers_in_backward(p)
    ]
    is_lomo = type(optimizer).__name__.lower().endswith("lomo")  # it has no step to watch
    if found or is_lomo or autograd.is_in_backward():
        raise ConfigError(
            f"{type(found[0] if found else optimizer).__name__} steps during backward, before the "
            "ranks can agree that the gradients are good. An optimizer in backward cannot be used: "
            "step after backward."
        )


def forbidding_steps() -> contextlib.AbstractContextManager[Any]:
    """A context for a backward, in which a gradient hook may not step an optimizer."""
    return register_optimizer_step_pre_hook(check_steps_after_backward)


def check_lbfgs(optimizer: Optimizer, is_scaled: bool, accumulation: int) -> None:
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
