"""What a backward pass from some tensors would reach."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge


@dataclass(frozen=True)
class Reach:
    leaves: set[Tensor]
    has_custom: bool
    """It runs a function written in Python, which may hold a collective."""
    has_hidden: bool
    """A reentrant checkpoint runs a backward of its own, to leaves that cannot be seen."""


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
    return Reach(leaves, bool(custom), any("Checkpoint" in name for name in custom))
