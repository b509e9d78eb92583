"""A loss of zero whose backward takes part in every collective, and adds to no gradient.

Multiplying by zero would keep a NaN, and would give unused parameters a gradient to decay by. Here
the parameters get undefined gradients, which DDP counts as ready and as unused.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from lightning_rtx._step.graph import reach_of


class _Touch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, begin: Callable[[], None], sparse: set[Tensor], *inputs: Tensor
    ) -> Tensor:
        ctx.begin = begin
        ctx.gradients = [_empty(tensor) if tensor in sparse else None for tensor in inputs]
        return torch.zeros((), dtype=torch.float32, device=inputs[0].device)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        ctx.begin()
        return None, None, *ctx.gradients


def _empty(like: Tensor) -> Tensor:
    """DDP insists on a gradient for a sparse embedding."""
    indices = like.new_zeros((1, 0), dtype=torch.int64)
    values = like.new_zeros((0, *like.shape[1:]))
    return torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=False)


class EmptyMicroBatch:
    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []
        self.runs_a_graph = False
        """The latest loss throws away all gradients of the backward that it is part of."""

    def loss(
        self, roots: list[Tensor], models: Iterable[nn.Module], *, touch_all: bool = False
    ) -> Tensor:
        """Stand in for `roots`. Inside DDP's forward, `touch_all` parameters of the `models`."""
        modules = [module for model in models for module in model.modules()]
        held = (p for module in modules for p in module.parameters(recurse=False))
        known = {p for p in held if p.requires_grad and p.is_leaf}
        sparse: set[Tensor] = {
            m.weight for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse
        }
        reach = reach_of(roots)
        inputs = reach.leaves
        # A parameter that a hidden backward also reaches would be ready twice.
        if not reach.has_hidden and (touch_all or inputs.isdisjoint(known)):
            inputs = inputs | known
        self.runs_a_graph = reach.has_custom
        if reach.has_custom:
            # The graph must run, since other ranks may wait in it. What it gives is dropped.
            dropped, inputs = inputs | known, inputs | set(roots)
            return _Touch.apply(lambda: self._drop(dropped), sparse, *inputs)
        if not inputs:
            return torch.zeros((), dtype=torch.float32, requires_grad=True)
        return _Touch.apply(lambda: None, sparse, *inputs)

    def _drop(self, leaves: set[Tensor]) -> None:
        def drop(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None]:
            (gradient,) = gradients
            return (_empty(gradient) if gradient is not None and gradient.is_sparse else None,)

        # A leaf's node, and its hooks, live only as long as something holds it.
        nodes = [get_gradient_edge(leaf).node for leaf in leaves]
        self._handles += [node.register_prehook(drop) for node in nodes]
        torch.autograd.Variable._execution_engine.queue_callback(lambda: self.reset(nodes))

    def reset(self, _held: object = None) -> None:
        """Also before each backward, since one that raised has left its hooks behind."""
        while self._handles:
            self._handles.pop().remove()
