"""Which part of each parameter a rank's optimizer answers for."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
Step = Callable[[Sequence[Tensor]], Any]
"""Runs the optimizer on this rank's parts of some parameters."""


class Partition:
    """Without sharding: all of every one."""

    degree = 1
    splits_tensors = False

    def admit(self, parameters: Sequence[Tensor]) -> None:
        """All ranks name an optimizer's parameters, in the same order, before any other call."""

    def cut(self, parameter: Tensor, whole: Tensor) -> Tensor | None:
        """This rank's part of a tensor of the parameter's shape, or None if it has none."""
        return whole

    def own(self, parameter: Tensor, held: Tensor) -> Tensor | None:
        """The same, of the parameter itself or its gradient, as the model holds them."""
        return self.cut(parameter, held)

    def step(self, parameters: Sequence[Tensor], run: Step) -> Any:
        return run(parameters)


def fused(items: Iterable[T], size_of: Callable[[T], int], least: int) -> Iterator[list[T]]:
    """Runs of neighbours. Each but the last has a size of at least `least`."""
    run, size = [], 0
    for item in items:
        run.append(item)
        size += size_of(item)
        if size >= least:
            yield run
            run, size = [], 0
    if run:
        yield run


def split_dim(shape: Sequence[int]) -> int:
    """The first that is longer than 1, so that each part is contiguous."""
    return next((dim for dim, side in enumerate(shape) if side != 1), 0)


def join(mine: dict[Any, Any] | None, shape: Sequence[int], degree: int) -> dict[Any, Any]:
    """Put the ranks' parts of one parameter's tensors together, on the CPU. All ranks call this.

    It uses the default group, which outlives the run.
    """
    mine = {
        k: v.detach().to("cpu", copy=True) if isinstance(v, Tensor) else v
        for k, v in (mine or {}).items()
    }
    if degree == 1:
        return mine
    parts = []
    for rank in range(degree):
        box = [mine if rank == dist.get_rank() else None]
        dist.broadcast_object_list(box, rank)
        parts += [box[0]] if box[0] else []
    if len(parts) < 2:
        return parts[0] if parts else {}
    return {
        key: torch.cat([part[key] for part in parts], split_dim(shape))
        if isinstance(value, Tensor) and value.dim() == len(shape) and value.shape != shape
        else value
        for key, value in parts[0].items()
    }
