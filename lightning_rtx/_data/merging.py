"""Join what the parts of a batch have returned into what the whole would have."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def detached(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach()
    if type(value) is dict:
        return {name: detached(each) for name, each in value.items()}
    return type(value)(map(detached, value)) if type(value) in (list, tuple) else value


def weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """Average numbers or tensors. What weighs nothing is left out, also a NaN."""
    pairs = [(value, weight) for value, weight in zip(values, weights, strict=True) if weight]
    if len(pairs) < 2:
        return pairs[0][0] if pairs else values[-1]
    total = sum(weights)
    return sum(value * (weight / total) for value, weight in pairs)


def merge(values: Sequence[Any], weights: Sequence[float], sizes: Sequence[int]) -> Any:
    """Floats are averaged, counts added up, and values for each sample put end to end.

    Of anything else, the last is given.
    """
    last, kinds = values[-1], set(map(type, values))
    if len(values) == 1:
        return last
    if len(kinds) > 1:  # a part without a loss has returned None
        kept = [each for each in zip(values, weights, sizes, strict=True) if each[0] is not None]
        return merge(*zip(*kept, strict=True)) if len(kept) < len(values) else last
    if isinstance(last, Mapping) and all(each.keys() == last.keys() for each in values):
        columns = {name: [each[name] for each in values] for name in last}
        return {
            name: sum(column) if name == "num_items" else merge(column, weights, sizes)
            for name, column in columns.items()
        }
    if isinstance(last, float | int) or (isinstance(last, Tensor) and not last.dim()):
        if isinstance(last, float) or (isinstance(last, Tensor) and last.is_floating_point()):
            return weighted_mean(values, weights)
        is_constant = all(each == last for each in values) and list(values) != list(sizes)
        return last if is_constant and not isinstance(last, Tensor) else sum(values)
    if isinstance(last, Tensor | list) and list(map(len, values)) == list(sizes):
        if isinstance(last, list):
            return [item for each in values for item in each]
        return torch.cat(list(values)) if len({each.shape[1:] for each in values}) == 1 else last
    if type(last) in (list, tuple) and len(set(map(len, values))) == 1:
        return type(last)(merge(column, weights, sizes) for column in zip(*values, strict=True))
    return last
