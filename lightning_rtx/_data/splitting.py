"""Cut a collated batch into smaller ones, if its structure plainly shows where the samples are."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

_SCALARS = (str, bytes, int, float, type(None))


class CannotSplitError(Exception):
    """A part of the batch does not have one entry for each sample, or may not have."""


def samples_of(batch: object) -> int | None:
    """The length of the batch's first array."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return batch.shape[0] if batch.ndim else None
    return next(filter(None, map(samples_of, _fields(batch))), None)


def cut(batch: Any, samples: int, part: range, *, is_stacked: bool) -> Any:
    """A copy of some samples of a batch that has so many.

    With `is_stacked` the batch is taken to be as torch's default collate function makes it, where
    it could also be read in another way: with time first, or as a list of samples.
    """
    chosen = slice(part.start, part.stop)

    def take(value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            is_plain = isinstance(value, np.ndarray) or value.layout == torch.strided
            sides = tuple(value.shape[:2]) if is_plain else ()
            if sides[:1] != (samples,) or (sides[1:] == (samples,) and not is_stacked):
                raise CannotSplitError
            return value[chosen].clone() if torch.is_tensor(value) else value[chosen].copy()
        if value is None:
            return None
        if isinstance(value, MutableMapping):
            made = copy.copy(value)
            made.update({name: take(each) for name, each in value.items()})
            return made
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            twin = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(twin, field.name, take(getattr(value, field.name)))
            return twin
        if isinstance(value, tuple) and type(value) is not tuple:  # a named tuple
            return type(value)(*map(take, value))
        if type(value) in (list, tuple):
            return take_from_sequence(value)
        raise CannotSplitError

    def take_from_sequence(value: Any) -> Any:
        if len(value) == samples and all(isinstance(each, _SCALARS) for each in value):
            return value[chosen]
        fields = type(value)(map(take, value))
        if len(value) == samples and not is_stacked:
            raise CannotSplitError
        return fields

    return take(batch)


def _fields(whole: object) -> list[Any]:
    if isinstance(whole, Mapping):
        return list(whole.values())
    if dataclasses.is_dataclass(whole):
        return [getattr(whole, field.name) for field in dataclasses.fields(whole)]
    return list(whole) if isinstance(whole, list | tuple) else []
