"""Clip and step an optimizer inside the transaction."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_pre_hooks

from lightning_rtx._step import gradients
from lightning_rtx._step.refusals import refuse_lbfgs
from lightning_rtx._step.transaction import Transaction

_evaluate_again: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


class _SkippedError(Exception):
    """Leaves an optimizer's step from inside its closure."""


def clip(
    transaction: Transaction, optimizer: Optimizer, max_norm: float, *, in_step: bool = False
) -> None:
    """Clip the true gradients by their norm.

    `in_step` says that nobody has edited them since the agreement, or reads them before the step.
    Clipping then costs no pass of its own.
    """
    if transaction.is_agreed(optimizer) and not in_step:
        transaction.unscale(optimizer)
        parameters = gradients.parameters_of(optimizer)
        gradients.clip_by_norm(parameters, max_norm, shards=transaction.keeper.shards)
        return
    decision = transaction.sync_found_inf(optimizer)
    if decision.is_clean:
        transaction.defer_multiply(optimizer, min(max_norm / (decision.norm + 1e-6), 1.0))
    if not in_step:
        transaction.unscale(optimizer)


def step(
    transaction: Transaction,
    optimizer: Optimizer,
    closure: Callable[[], Any] | None = None,
    on_settled: Callable[[], None] = lambda: None,
    run: Callable[..., Any] | None = None,
) -> Any:
    """Run the closure, agree, call `on_settled`, and step through `run` or skip.

    If `on_settled` reads the gradients, it must call `transaction.unscale` first.
    """
    run = run or optimizer.step
    refuse_lbfgs(optimizer, transaction.scale.is_active, transaction.reduction.divisor)

    def evaluate() -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        decision = transaction.sync_found_inf(optimizer)
        with torch.enable_grad():
            on_settled()
        if isinstance(optimizer, LBFGS) and decision.total.weight:
            # Its line search branches on the loss, and all ranks must take the same branch.
            return torch.tensor(decision.loss, dtype=torch.float64, device="cpu")
        return loss

    result = evaluate()
    if transaction.sync_found_inf(optimizer).is_clean:
        keeper = transaction.keeper
        multiplier = transaction.take_multiplier(optimizer) if keeper.steps_on_masters else 1.0
        with _applying_multiplier(transaction, optimizer):
            is_final = transaction.scale.is_active or keeper.steps_on_masters
            if closure is None or is_final or _is_plain_fused(optimizer):
                returned = keeper.step(optimizer, run, multiplier)
                result = result if returned is None else returned
            else:
                result = _step_with_closure(transaction, optimizer, run, evaluate, result)
    transaction.finish_step(optimizer)
    return result


def _is_plain_fused(optimizer: Optimizer) -> bool:
    """Nothing but torch's fused kernel reads the gradients in its step."""
    return (
        type(optimizer) in (Adam, AdamW)
        and all(group["fused"] for group in optimizer.param_groups)
        and not (optimizer._optimizer_step_pre_hooks or _global_optimizer_pre_hooks)
    )


@contextlib.contextmanager
def _applying_multiplier(transaction: Transaction, optimizer: Optimizer) -> Iterator[None]:
    """A fused optimizer divides its gradients by `grad_scale` as it reads them, and stores that."""
    multiplier = transaction.take_multiplier(optimizer)
    parameters = gradients.parameters_of(optimizer) if multiplier != 1 else []
    if multiplier != 1 and 1e-30 < multiplier < 1e30 and _is_plain_fused(optimizer):
        divisor = torch.full((), 1 / multiplier, dtype=torch.float32, device=parameters[0].device)
        vars(optimizer)["grad_scale"] = divisor
        try:
            yield
        finally:
            del vars(optimizer)["grad_scale"]
    else:
        gradients.multiply(parameters, multiplier)
        yield


def _step_with_closure(
    transaction: Transaction,
    optimizer: Optimizer,
    run: Callable[..., Any],
    evaluate: Callable[[], Any],
    first_loss: Any,
) -> Any:
    """The optimizer's first call of its closure gets the evaluation that is already agreed."""
    parameters = gradients.parameters_of(optimizer)
    versions: list[int] | None = [parameter._version for parameter in parameters]
    can_fail = isinstance(optimizer, LBFGS) or optimizer in _evaluate_again
    saved = _save(optimizer, parameters) if can_fail else None

    def closure() -> Any:
        nonlocal versions
        before, versions = versions, None
        if before == [parameter._version for parameter in parameters]:
            return first_loss
        _evaluate_again.add(optimizer)
        transaction.reset(optimizer)
        loss = evaluate()
        # With no copy to go back to, the optimizer finishes on zero gradients.
        if not transaction.unscale(optimizer).is_clean and saved:
            raise _SkippedError
        return loss

    try:
        return run(closure=closure)
    except _SkippedError:
        assert saved
        with torch.no_grad():
            torch._foreach_copy_(parameters, saved[0])
        optimizer.state.clear()
        optimizer.state.update(saved[1])
        return first_loss


def _save(optimizer: Optimizer, parameters: list[Tensor]) -> tuple[list[Tensor], dict[Any, Any]]:
    state = {parameter: copy.deepcopy(own) for parameter, own in optimizer.state.items()}
    return [parameter.detach().clone() for parameter in parameters], state
