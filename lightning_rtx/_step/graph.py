"""What a backward pass would reach, and a loss of zero that reaches the same.

Multiplying a loss by zero would keep a NaN, and would give unused parameters a gradient to decay
by. The loss of an empty micro-batch gives undefined gradients, which DDP counts as ready and as
unused, so its backward takes part in every collective and adds nothing.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from lightning_rtx._compat import autograd
from lightning_rtx._compat.modules import without_subclass_dispatch


@dataclass(frozen=True)
class Reach:
    """The part of autograd's graph that lies behind some tensors."""

    leaves: set[Tensor]
    has_custom: bool
    """It runs a function written in Python, which may hold a collective."""
    has_hidden: bool
    """A reentrant checkpoint in it runs a backward of its own, to leaves that cannot be seen."""
    has_batch_norm: bool


def reach_of(roots: Iterable[Tensor]) -> Reach:
    pending: list[Node] = [get_gradient_edge(root).node for root in roots if root.requires_grad]
    seen = set(pending)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
    custom = [node.name() for node in seen if isinstance(node, BackwardCFunction)]
    leaves = {node.variable for node in seen if type(node).__name__ == "AccumulateGrad"}  # type: ignore[attr-defined]
    has_batch_norm = any("BatchNorm" in kind.__name__ for kind in set(map(type, seen)))
    return Reach(leaves, bool(custom), any("Checkpoint" in name for name in custom), has_batch_norm)


def may_reach(root: Tensor, is_wanted: Callable[[Tensor], bool]) -> bool:
    """Whether a backward from `root` may reach such a leaf. The walk ends at the first."""
    pending = deque([get_gradient_edge(root).node] if root.requires_grad else [])
    seen = set(pending)
    while pending:
        node: Any = pending.popleft()
        is_hidden = "Checkpoint" in type(node).__name__  # it runs a backward of its own
        if is_hidden or (type(node).__name__ == "AccumulateGrad" and is_wanted(node.variable)):
            return True
        earlier = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= earlier
        pending += earlier
    return False


class _Touch(torch.autograd.Function):
    """A zero that depends on its inputs, and gives them undefined gradients."""

    @staticmethod
    def forward(
        ctx: Any, begin: Callable[[], None], sparse: set[Tensor], *inputs: Tensor
    ) -> Tensor:
        ctx.begin = begin
        ctx.gradients = [empty_sparse(tensor) if tensor in sparse else None for tensor in inputs]
        return torch.zeros((), dtype=torch.float32, device=inputs[0].device)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        ctx.begin()
        return None, None, *ctx.gradients


def empty_sparse(like: Tensor) -> Tensor:
    """DDP insists on a gradient for a sparse embedding."""
    indices = like.new_zeros((1, 0), dtype=torch.int64)
    values = like.new_zeros((0, *like.shape[1:]))
    return torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=False)


def sparse_weights(modules: Iterable[nn.Module]) -> set[Tensor]:
    return {m.weight for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}


def in_backward(work: Callable[[], None]) -> None:
    """Call `work` inside a run of autograd of its own, whose final callbacks then run."""
    with torch.enable_grad():
        _Touch.apply(work, set(), torch.zeros((), device="cpu", requires_grad=True)).backward()


class EmptyLosses:
    """Makes the losses of empty micro-batches, and removes the hooks that they need."""

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []
        self.drops_gradients = False
        """Whether the latest loss throws away all gradients of the backward that it is part of."""

    def make(
        self,
        roots: list[Tensor],
        models: Iterable[nn.Module],
        called: Iterable[nn.Module],
        *,
        touch_all: bool,
    ) -> Tensor:
        """A loss in the place of `roots`. Inside DDP's forward it must `touch_all` parameters.

        `called` are the models in the order in which the forward calls them.
        """
        modules = [module for model in models for module in model.modules()]
        held = (p for module in modules for p in module.parameters(recurse=False))
        known = {p for p in held if p.requires_grad and p.is_leaf}
        sparse = sparse_weights(modules)
        roots = [root for root in roots if root.requires_grad]
        reach = reach_of(roots)
        inputs = reach.leaves
        # A parameter that a hidden backward also reaches would be ready twice.
        if not reach.has_hidden and (touch_all or inputs.isdisjoint(known)):
            inputs = inputs | known
        self.drops_gradients = reach.has_custom
        if reach.has_custom:
            # The graph must run, since other ranks may wait in it. What it gives is dropped.
            dropped = inputs | known
            return _Touch.apply(lambda: self._drop(dropped), sparse, *inputs, *roots)
        if not inputs:
            return torch.zeros((), dtype=torch.float32, requires_grad=True)
        # The other ranks send one model's buckets after another's, from the last called backwards.
        earlier: list[Tensor] = []
        for model in called:
            if own := inputs.intersection(model.parameters()):
                earlier, inputs = [_Touch.apply(lambda: None, sparse, *earlier, *own)], inputs - own
        return _Touch.apply(lambda: None, sparse, *earlier, *inputs)

    def _drop(self, leaves: set[Tensor]) -> None:
        def drop(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None]:
            (found,) = gradients
            return (empty_sparse(found) if found is not None and found.is_sparse else None,)

        # A leaf's node, and its hooks, live only as long as something holds it.
        with without_subclass_dispatch():  # or a sharded one would be gathered
            nodes = [get_gradient_edge(leaf).node for leaf in leaves]
        self._handles += [node.register_prehook(drop) for node in nodes]
        autograd.at_end_of_backward(lambda: self.remove_hooks(nodes))

    def remove_hooks(self, _held: object = None) -> None:
        """Call this before each backward too, since one that raised has left its hooks behind."""
        while self._handles:
            self._handles.pop().remove()
