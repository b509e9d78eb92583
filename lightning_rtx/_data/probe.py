"""Look at a loader's first batches, to see that an item is as many samples as the plan counts."""

import copy
import dataclasses
import itertools
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_rtx._data import loaders
from lightning_rtx._data.random_states import seeded
from lightning_rtx._errors import ElasticityConfigError

_ADVICE = (
    "If each item of the dataset is a ready-made batch, set elasticity.samples_per_item to its "
    "size: the loader's own batch size is then kept."
)
_MAX_DEPTH, _MAX_BATCHES = 6, 20_000


@dataclasses.dataclass
class Look:
    """What can be seen of a batch, whatever its structure."""

    shapes: list[tuple[int, ...]] = dataclasses.field(default_factory=list)
    """The shapes of its arrays, and the lengths of its lists of like things."""
    values: int = 0
    digest: int = 0
    reads: bool = True

    @classmethod
    def of_batch(cls, batch: object, *, reads: bool = True) -> "Look":
        """Unless it `reads` the values, the digest says nothing."""
        look = cls(reads=reads)
        look._visit(batch, 0)
        return look

    def holds(self, samples: int) -> bool:
        """Samples may come second, after time. A batch of which nothing can be seen passes."""
        if samples == 1:  # a second side of 1 is common, so all must have it
            is_second = all(shape[1:2] == (1,) for shape in self.shapes)
            return is_second or any(shape[0] == 1 for shape in self.shapes)
        return not self.shapes or any(samples in shape[:2] for shape in self.shapes)

    def _visit(self, part: Any, depth: int) -> None:
        if isinstance(part, torch.Tensor) and (part.is_nested or part.layout != torch.strided):
            self._note(part.numel(), None)
        elif isinstance(part, torch.Tensor | np.ndarray):
            if part.ndim:
                self.shapes.append(tuple(part.shape))
            flat = part.reshape(-1)[: None if self.reads else 0]
            self._note(len(flat), flat[:: len(flat) // 4096 + 1].tolist())
        elif isinstance(part, str | bytes | int | float):
            self._note(1, part)
        elif depth < _MAX_DEPTH:
            inner = _parts(part)
            kinds = {(type(item), getattr(item, "ndim", None)) for item in inner}
            # At the top, a few arrays are a batch's fields, and not its samples.
            is_fields = depth == 0 and all(ndim is not None for _, ndim in kinds)
            if isinstance(part, list | tuple) and len(kinds) == 1 and not is_fields:
                self.shapes.append((len(part),))
            for item in inner:
                self._visit(item, depth + 1)

    def _note(self, values: int, content: object) -> None:
        self.values += values
        self.digest = zlib.crc32(repr(content).encode(), self.digest)


def _parts(whole: object) -> list[Any]:
    if isinstance(whole, Mapping):
        return list(whole.values())
    if isinstance(whole, list | tuple):
        return list(whole)
    return list(getattr(whole, "__dict__", {}).values())


def check_collation(
    loader: DataLoader[Any], micro_items: int, samples_per_item: int
) -> tuple[int, int]:
    """Raise if batches of `micro_items` would not be whole. Gives digests of an item and a batch.

    The collate function gets more items than its owner gave it only once it has used them all.
    """
    length = len(loader.dataset)  # type: ignore[arg-type]
    own = min(loaders.items_per_batch(loader) or 1, length)
    looks = _collate(loader, sorted({1, own}))
    one, usual = looks[0], looks[-1]
    if (own == 1 or samples_per_item > 1) and not one.holds(samples_per_item):
        raise ElasticityConfigError(
            f"One item of the dataset should collate to {samples_per_item} sample(s), but the "
            f"batch's shapes are {one.shapes[:4]}. {_ADVICE}"
        )
    if own > 1 and usual.values and usual == one:
        raise _drops(own)
    more = min(micro_items, length)
    if more > own:
        try:
            fewer, full = _collate(loader, [more - 1, more])
        except Exception as error:  # the user's own code, which may raise anything
            raise _drops(more) from error
        if full.values and full.values <= fewer.values:
            raise _drops(more)
    return one.digest, usual.digest


def batch_sizes(loader: Any) -> set[int]:
    """The sizes that a batch sampler of the user's own gives, other than that of its last batch."""
    if not loaders.has_own_batch_sampler(loader):
        return set()
    try:  # a pass may move the sampler's state
        sampler = copy.deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset})
        with seeded(0):
            sizes = list(map(len, itertools.islice(sampler, _MAX_BATCHES)))
    except Exception:  # the user's own code; its batches are still checked as they come
        return set()
    return {*sizes[:-1], max(sizes)} if sizes else set()


def _drops(items: int) -> ElasticityConfigError:
    return ElasticityConfigError(
        f"The loader's collate function drops items, or fails, when it is given {items}. {_ADVICE} "
        "Otherwise allow only micro batches that it can take."
    )


def _collate(loader: DataLoader[Any], sizes: list[int]) -> list[Look]:
    with seeded(0):
        return list(map(Look.of_batch, loaders.read(loader, [list(range(size)) for size in sizes])))
