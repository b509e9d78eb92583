"""The arithmetic of weighted micro-batches. It uses no tensors.

A loss of weight w is multiplied by w / R before backward. The loss normaliser R is the same on all
ranks and close to the weights, so the gradients keep their usual size. Once the ranks know the
total weight, one factor turns what was summed into the mean.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from lightning_rtx._errors import ConfigError


class Counts(NamedTuple):
    """The number and the weights of some backward passes."""

    passes: float = 0
    weight: float = 0
    stated: float = 0
    """How many passes had a positive `num_items`."""
    out_of_range: float = 0
    """How many had a ratio w / R that could by itself make fp16 overflow."""
    heaviest: float = 0
    lightest: float = math.inf
    """The smallest positive weight."""

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> "Counts":
        *sums, heaviest, lightest = zip(cls(), *parts, strict=True)
        passes, weight, stated, out_of_range = map(math.fsum, sums)
        return cls(passes, weight, stated, out_of_range, max(heaviest), min(lightest))

    @property
    def normaliser(self) -> float:
        """The R that would have suited these passes."""
        if self.heaviest == self.lightest:
            return self.heaviest
        return 2.0 ** math.ceil(math.log2(self.heaviest))


class Part(NamedTuple):
    """One of several micro-batches that a front end counts as one batch. See `MicroBatch`."""

    index: int | None  # type: ignore[assignment]
    offset: int
    samples: int | None
    fraction: float
    closes_step: bool
    size: int
    """Its samples as they are seen in the batch, also where the sampler is the user's."""
    vote: Callable[[], bool] | None = None


@dataclass(frozen=True)
class MicroBatch:
    """What a front end knows of one backward pass. The defaults add losses up, as torch does."""

    index: int | None = None
    """The place in the epoch, if it is known. Several passes on one batch share it."""
    samples: int | None = None
    """How many samples the elastic sampler put in it. With 0, it only fills a gap."""
    num_items: float | None = None
    """The number of items over which the loss is a mean, if the user gave one."""
    accumulation: int = 1
    """How many micro-batches a full step has."""
    divided_by: int = 1
    """What the loss has been divided by already."""
    window: int = 1
    """How many micro-batches this step has, which is fewer at the end of an epoch."""
    reduction: Literal["mean", "sum", "shares"] = "mean"
    """How the window's losses combine. `shares` are parts of one loss, normalised already."""
    closes_step: bool = True
    """Whether this may be the step's last backward, after which the user can read `.grad`."""
    offset: int = 0
    """Where it starts in the loader's batch, if that was cut into smaller ones."""
    fraction: float = 1
    """How much it is of one of the `window`'s micro-batches."""
    vote: Callable[[], bool] | None = None
    """If the step can be run again, this is called at the end of a backward that exchanges.

    It returns false if any rank has run out of memory.
    """

    def with_num_items(self, given: Any) -> "MicroBatch":
        """Return a copy with the count that the user has given, once that is checked."""
        return replace(self, num_items=as_num_items(given))

    def narrowed(self, part: Part | None) -> "MicroBatch":
        """Return the micro-batch that is this `part` of the front end's batch."""
        if part is None:
            return self
        return replace(
            self,
            index=part.index,
            offset=part.offset,
            samples=part.samples,
            fraction=part.fraction,
            closes_step=self.closes_step and part.closes_step,
            vote=part.vote,
        )

    @property
    def counts(self) -> Counts:
        is_stated = self.num_items is not None and self.samples != 0
        given = self.num_items if is_stated else self.samples
        weight = self.fraction if given is None else given
        return Counts(
            self.fraction, weight, is_stated and weight > 0, 0, weight, weight or math.inf
        )

    @property
    def has_weight(self) -> bool:
        return bool(self.counts.weight)

    def factor(self, total: Counts, world_size: int) -> float:
        """What turns the ranks' mean of their weighted sums into the step's gradient.

        `total` counts the step's passes on all ranks. In a sum, an empty pass counts as an
        average one.
        """
        if self.reduction == "shares":
            return 1 / total.heaviest
        if self.reduction == "mean" and total.stated:
            return world_size / total.weight
        return total.passes / total.weight / (self.window if self.reduction == "mean" else 1)


def is_fp16_safe(ratio: float) -> bool:
    """Whether a loss may be multiplied by this ratio w / R without leaving the range of fp16."""
    return 1 / 16 <= ratio <= 2


def snapped(factor: float) -> float:
    """The factor, or exactly 1 if only rounding sets it apart, which saves a pass over `.grad`."""
    return 1.0 if math.isclose(factor, 1, rel_tol=1e-12) else factor


def as_num_items(given: Any) -> float | None:
    """Check the user's `num_items`. One that lies on a card makes the host wait for it."""
    if given is None:
        return None
    try:
        count = math.nan if isinstance(given, str | bytes) else float(given)
    except (TypeError, ValueError, RuntimeError):
        count = math.nan
    if not 0 <= count < math.inf:
        raise ConfigError(
            f"num_items={given!r} is not allowed: give one finite number of at least 0, the "
            "count of items over which the loss is a mean."
        )
    return count
