"""Which rows of each parameter a rank's optimizer steps."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, zip_longest
from typing import TypeVar

import torch
from torch import Tensor

from lightning_rtx._comm.hierarchy import row_counts
from lightning_rtx._compat.autograd import local_shard

T = TypeVar("T")
_Choose = Callable[[Sequence[int], Sequence[int]], list[int]]


class Partition:
    """Says what this rank owns of each parameter. In this base class, it owns everything."""

    splits_tensors = False

    def __init__(self, rank: int = 0, degree: int = 1) -> None:
        self.rank, self.degree = rank, degree
        self._counts: dict[Tensor, list[int]] = {}
        self._loads = [0] * degree

    def assign_owners(self, parameters: Sequence[Tensor], *, keeps_whole: bool = False) -> None:
        """Deal out new parameters. All ranks give them in the same order."""

    def _deal_whole(self, parameters: Sequence[Tensor], choose: _Choose) -> None:
        for is_trained in (True, False):  # frozen ones have no state, until they are unfrozen
            chosen = [p for p in parameters if p.requires_grad is is_trained]
            owners = choose([p.numel() for p in chosen], self._loads)
            for parameter, owner in zip(chosen, owners, strict=True):
                rows = rows_in(parameter.shape)
                self._counts[parameter] = [rows if r == owner else 0 for r in range(self.degree)]
                if is_trained:
                    self._loads[owner] += parameter.numel()

    def is_cut(self, parameter: Tensor) -> bool:
        """Return whether several ranks own some of its rows."""
        return sum(map(bool, self._counts.get(parameter, ()))) > 1

    def is_sharded(self, parameter: Tensor) -> bool:
        return parameter in self._counts

    def row_counts(self, parameter: Tensor) -> list[int]:
        """How many of a sharded parameter's rows each rank of the group owns."""
        return self._counts[parameter]

    def shard_of(self, parameter: Tensor, tensor: Tensor) -> Tensor | None:
        """This rank's rows of a tensor of the parameter's shape, as a view. It may have none."""
        if (counts := self._counts.get(parameter)) is None:
            return tensor
        if not counts[self.rank]:
            return None
        if (rows := local_shard(tensor)) is tensor:
            is_all = counts[self.rank] == sum(counts)
            return tensor if is_all else split_rows(tensor, counts)[self.rank]
        return rows if tensor.dim() else rows.view(())

    def buckets(self, parameters: Sequence[Tensor], least: int) -> list[list[Tensor]]:
        """Group sharded parameters, so that all ranks own about as much of each group."""
        return list(buckets_of(parameters, Tensor.numel, least))


class RowPartition(Partition):
    """Stages 2 and 3: each parameter is cut evenly, unless its optimizer needs it whole."""

    splits_tensors = True

    def assign_owners(self, parameters: Sequence[Tensor], *, keeps_whole: bool = False) -> None:
        if keeps_whole:
            self._deal_whole(parameters, greedy_even)
        else:
            self._counts.update({p: row_counts(rows_in(p.shape), self.degree) for p in parameters})


class OwnerPartition(Partition):
    """Stage 1: one rank of the group owns all of a parameter."""

    def __init__(self, rank: int, degree: int, algorithm: str) -> None:
        super().__init__(rank, degree)
        self._choose = greedy_even if algorithm == "greedy_even" else use_order

    def assign_owners(self, parameters: Sequence[Tensor], *, keeps_whole: bool = False) -> None:
        self._deal_whole(parameters, self._choose)

    def buckets(self, parameters: Sequence[Tensor], least: int) -> list[list[Tensor]]:
        owned = ([p for p in parameters if self._counts[p][rank]] for rank in range(self.degree))
        runs = [buckets_of(theirs, Tensor.numel, least // self.degree) for theirs in owned]
        return [[p for run in each for p in run] for each in zip_longest(*runs, fillvalue=[])]


def greedy_even(sizes: Sequence[int], loads: Sequence[int]) -> list[int]:
    """Choose owners: from the largest down, each size goes to the rank that is lightest so far."""
    owners, loads = [0] * len(sizes), list(loads)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += sizes[index]
    return owners


def use_order(sizes: Sequence[int], loads: Sequence[int]) -> list[int]:
    """Choose owners: each size goes to the rank in whose even share of the sum its middle lies."""
    total, ranks = 2 * sum(sizes) + 1, len(loads)
    ends = accumulate(sizes)
    return [(2 * end - size) * ranks // total for end, size in zip(ends, sizes, strict=True)]


def buckets_of(items: Iterable[T], size_of: Callable[[T], int], least: int) -> Iterator[list[T]]:
    """Group neighbours. Each group but the last has a size of at least `least`."""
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
    """The first dimension that is longer than 1, so that each shard is contiguous."""
    return next((dim for dim, side in enumerate(shape) if side != 1), 0)


def rows_in(shape: Sequence[int]) -> int:
    """A scalar counts as one row."""
    return shape[split_dim(shape)] if shape else 1


def split_rows(whole: Tensor, counts: Sequence[int]) -> tuple[Tensor, ...]:
    """Every rank's rows, as views that may be empty."""
    return torch.atleast_1d(whole).split(list(counts), split_dim(whole.shape))
