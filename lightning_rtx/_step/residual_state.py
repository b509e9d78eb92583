"""The residuals of error feedback as they are stored: a list with an item for each rank."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from lightning_rtx._step.transaction import Transaction

_KEY = "residuals"


def own(transaction: Transaction) -> dict[str, Any]:
    """This rank's alone. It needs no other rank."""
    if not transaction.residuals.kept:
        return {}
    mine, (rank, size) = _copy(transaction), _place()
    return {_KEY: [mine if index == rank else None for index in range(size)]}


def gathered(transaction: Transaction) -> dict[str, Any]:
    """All ranks' on rank 0, and its own on any other. All ranks call this together."""
    if not transaction.residuals.kept:  # on all ranks or on none
        return {}
    (rank, size), mine = _place(), _copy(transaction)
    ranks: list[Any] = [mine] * size
    if size > 1:
        dist.gather_object(mine, ranks if rank == 0 else None)
    return {_KEY: ranks} if rank == 0 else own(transaction)


def load(transaction: Transaction, state: Mapping[str, Any]) -> None:
    if _KEY not in state:
        return
    (rank, size), ranks = _place(), state[_KEY]
    is_missing = ranks[rank] is None if len(ranks) == size else None in ranks
    if is_missing:
        warnings.warn(
            "The scaler's state lacks some ranks' residuals, so one step's rounding error is not "
            "fed back. To keep it, let each rank save and load its own state.",
            stacklevel=1,
        )
    transaction.residuals.load(ranks, rank, size)


def _copy(transaction: Transaction) -> dict[str, Any]:
    return {name: kept.to("cpu", copy=True) for name, kept in transaction.residuals.kept.items()}


def _place() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
