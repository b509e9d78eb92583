"""Put shards together outside the ring, exactly, and in bounded pieces.

All ranks of the default group, which outlives the run, call each `collect_` together. Its first
ranks hold one copy between them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_rtx._comm import Communicator
from lightning_rtx._params.partition import split_dim, split_rows

_CPU, _META = torch.device("cpu"), torch.device("meta")


class _Described(NamedTuple):
    """What a rank tells the others of a tensor that it holds."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device = _CPU) -> Tensor:
    """A tensor that takes no memory, and holds NaN if its type has that."""
    fill = torch.nan if dtype.is_floating_point else 0
    return torch.full((), fill, dtype=dtype, device=device).expand(tuple(shape))


@torch.no_grad()
def collect_rows(
    world: Communicator,
    mine: Tensor | None,
    counts: Sequence[int],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device | None = _CPU,
) -> Tensor:
    """Give the whole tensor on `device`. With None, only send, and give a placeholder."""
    whole = torch.empty(tuple(shape), dtype=dtype, device=device or _META)
    for owner, rows in enumerate(split_rows(whole, counts)):
        if owner == world.rank and rows.numel():
            assert mine is not None
            own = mine.to(dtype).contiguous().view(rows.shape)
            world.share(own, owner)
            rows.copy_(own)
        elif rows.numel():
            world.share(rows, owner, is_wanted=device is not None)
    return whole if device else placeholder(shape, dtype)


def collect_states(
    world: Communicator,
    mine: Mapping[int, Mapping[Any, Any]],
    shapes: Mapping[int, torch.Size],
    degree: int,
    *,
    is_wanted: bool,
) -> dict[int, dict[Any, Any]]:
    """Join the ranks' optimizer states, on the CPU. `shapes` are those of the parameters."""
    described = {key: _described(state) for key, state in mine.items()}
    ranks = world.all_gather_object(described if world.rank < degree else {})
    joined: dict[int, dict[Any, Any]] = {}
    for key, shape in shapes.items():
        states = [theirs.get(key, {}) for theirs in ranks[:degree]]
        for name, first in next(filter(None, states), {}).items():
            if isinstance(first, _Described):
                counts, whole = _counts([state.get(name) for state in states], shape)
                own, device = mine.get(key, {}).get(name), _CPU if is_wanted else None
                first = collect_rows(world, own, counts, whole, first.dtype, device)
            joined.setdefault(key, {})[name] = first
    return joined


def join_states(states: Sequence[Mapping[Any, Any]], shape: torch.Size) -> dict[Any, Any]:
    """Join the states that the ranks have for one parameter, all of which are at hand."""
    described, joined = list(map(_described, states)), {}
    for name, first in next(filter(None, described)).items():
        joined[name] = first
        if isinstance(first, _Described):
            counts, whole = _counts([each.get(name) for each in described], shape)
            parts = [state[name] for state, count in zip(states, counts, strict=True) if count]
            joined[name] = torch.cat(parts, split_dim(whole)) if len(parts) > 1 else parts[0]
    return joined


def _described(state: Mapping[Any, Any]) -> dict[Any, Any]:
    def describe(value: Any) -> Any:
        is_dense = type(value) is Tensor and value.layout == torch.strided
        return _Described(tuple(value.shape), value.dtype) if is_dense else value

    return {name: describe(value) for name, value in state.items()}


def _counts(parts: Sequence[Any], shape: torch.Size) -> tuple[list[int], Sequence[int]]:
    """Say which rows of what shape each rank sends: its part of `shape`, or else the first all."""
    dim, first = split_dim(shape), next(part for part in parts if part is not None)
    if shape and all(part is None or len(part.shape) == len(shape) for part in parts):
        counts = [part.shape[dim] if part else 0 for part in parts]
        if (*first.shape[:dim], sum(counts), *first.shape[dim + 1 :]) == shape:
            return counts, shape
    rows = first.shape[split_dim(first.shape)] if first.shape else 1
    sender = parts.index(first)
    return [rows if rank == sender else 0 for rank in range(len(parts))], first.shape
