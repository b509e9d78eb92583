"""Clip and step an optimizer inside the transaction."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_rtx._step import gradients
from lightning_rtx._step.agreement import Verdict
from lightning_rtx._step.refusals import refuse_lbfgs
from lightning_rtx._step.transaction import Transaction

_evaluate_again: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


class _SkippedError(Exception):
    """Leaves an optimizer's step from inside its closure."""


def clip_by_agreed_norm(optimizer: Optimizer, verdict: Verdict, max_norm: float) -> None:
    """torch's clipping without its pass for the norm. For gradients as `settle` left them."""
    if verdict.is_clean:
        factor = min(max_norm / (verdict.norm + 1e-6), 1.0)
        gradients.multiply(gradients.parameters_of(optimizer), factor)


def step(
    transaction: Transaction,
    optimizer: Optimizer,
    closure: Callable[[], Any] | None = None,
    on_settled: Callable[[], None] = lambda: None,
    run: Callable[..., Any] | None = None,
) -> Any:
    """Run the closure, agree, call `on_settled`, and step through `run` or skip."""
    run = run or optimizer.step
    refuse_lbfgs(optimizer, is_scaled=transaction.scale.is_active)

    def evaluate() -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        verdict = transaction.settle(optimizer)
        with torch.enable_grad():
            on_settled()
        if isinstance(optimizer, LBFGS) and verdict.total.weight:
            # Its line search branches on the loss, and all ranks must take the same branch.
            return torch.tensor(verdict.loss, dtype=torch.float64, device="cpu")
        return loss

    result = evaluate()
    if transaction.settle(optimizer).is_clean:
        if closure is None or transaction.scale.is_active:
            returned = run()
            result = result if returned is None else returned
        else:
            result = _step_with_closure(transaction, optimizer, run, evaluate, result)
    transaction.conclude(optimizer)
    return result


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
        transaction.reopen(optimizer)
        loss = evaluate()
        # With no copy to go back to, the optimizer finishes on zero gradients.
        if saved and not transaction.settle(optimizer).is_clean:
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
