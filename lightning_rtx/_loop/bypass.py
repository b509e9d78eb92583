"""Notice gradients that nothing has averaged."""

import warnings
import weakref

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_rtx._step.gradients import parameters_of


class BypassCheck:
    def __init__(self) -> None:
        self._checked: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._called: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()

    def watch(self, model: DistributedDataParallel) -> None:
        def note(called: DistributedDataParallel, _: object) -> None:
            if torch.is_grad_enabled():
                self._called.add(called)
                handle.remove()

        handle = model.register_forward_pre_hook(note)

    def at_step(self, optimizer: Optimizer) -> None:
        """Warn at an optimizer's first step."""
        if optimizer in self._checked:
            return
        self._checked.add(optimizer)
        averaged: set[Tensor] = {p for model in self._called for p in model.parameters()}
        count = sum(p.grad is not None and p not in averaged for p in parameters_of(optimizer))
        if count:
            warnings.warn(
                f"The gradients of {count} parameter(s) were not averaged over the ranks, so the "
                "replicas will drift apart. DDP averages only what a call of the prepared model "
                "itself has used. Call that model, and not its parts; or, before each step, pass "
                "the gradients to ring.all_reduce.",
                stacklevel=1,
            )
