"""The arithmetic of weighted micro-batches. Pure.

A loss of weight w is multiplied by w / R before backward. The reference R is the same on all ranks
and close to the weights, so the gradients keep their usual size. Once the ranks have agreed on the
total weight, one factor turns what was summed into the mean. If all weights equal R, it is 1.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lightning_rtx._errors import ConfigError

# In fp16, w / R may shift the gradients' range by this much.
_LEAST_RATIO, _MOST_RATIO = 1 / 16, 2.0


class Counts(NamedTuple):
    """Some backward passes, summed up."""

    passes: float = 0
    weight: float = 0
    stated: float = 0
    """How many passes had a positive `num_items`."""
    out_of_range: float = 0
    """How many had a ratio w / R that could by itself make fp16 overflow."""
    heaviest: float = 0
    lightest: float = math.inf
    """Of the positive weights."""

    @classmethod
    def of(cls, weight: float, *, stated: bool = False, out_of_range: bool = False) -> "Counts":
        return cls(1, weight, stated and weight > 0, out_of_range, weight, weight or math.inf)

    @classmethod
    def total(cls, tallies: Iterable["Counts"]) -> "Counts":
        *sums, heaviest, lightest = zip(cls(), *tallies, strict=True)
        passes, weight, stated, out_of_range = map(math.fsum, sums)
        return cls(passes, weight, stated, out_of_range, max(heaviest), min(lightest))

    @property
    def normaliser(self) -> float:
        """The R that would have suited these passes."""
        if self.heaviest == self.lightest:
            return self.heaviest
        return 2.0 ** math.ceil(math.log2(self.heaviest))


@dataclass(frozen=True)
class Reduction:
    """How a front end combines the backward passes of one step."""

    kind: Literal["mean", "sum", "stock", "shares"] = "stock"
    """A sum counts a weightless pass as an average one. Stock is the sum, as in torch, unless a
    `num_items` says that the losses are plain means. Shares of one loss are just added up."""
    divisor: int = 1
    """What the front end has already divided each loss by."""
    micro_batches: int = 1
    """What a stock sum is to be divided by."""

    def multiple(self, total: Counts, world_size: int) -> float:
        """How many times the weighted mean the step's gradient is."""
        if self.kind == "mean" or (self.kind == "stock" and total.stated):
            return 1.0
        if self.kind == "shares":
            return total.weight / world_size
        return total.passes / world_size / (self.micro_batches if self.kind == "stock" else 1)

    def factor(self, total: Counts, world_size: int, normaliser: float) -> float:
        """From the ranks' mean of their summed gradients, unscaled, to the step's gradient."""
        if not total.weight:
            return 1.0
        factor = self.multiple(total, world_size) * world_size * normaliser * self.divisor
        return 1.0 if math.isclose(factor, total.weight, rel_tol=1e-12) else factor / total.weight


def is_fp16_safe(ratio: float) -> bool:
    return _LEAST_RATIO <= ratio <= _MOST_RATIO


def as_weight(num_items: object) -> float:
    try:
        weight = math.nan if isinstance(num_items, str | bytes) else float(num_items)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise ConfigError(
            f"num_items={num_items!r} is not allowed: give one finite number of at least 0, the "
            "count of items over which the loss is a mean."
        )
    return weight
