"""Divide a step's items among ranks of unequal speed and memory. Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_ROOM = 3
"""Under `auto`, a slow rank's share can fall to this part of an even one, or lower."""


@dataclass(frozen=True)
class Shares:
    """For each rank, its items in one step, and the micro-batches in which it runs them."""

    items: tuple[int, ...]
    micro_batches: tuple[int, ...]

    def seconds(self, speeds: Sequence[float]) -> float:
        """How long the slowest rank takes. A micro-batch without an item runs a repeated one."""
        work = map(max, self.items, self.micro_batches)
        return max(count / speed for count, speed in zip(work, speeds, strict=True))

    @property
    def fractions(self) -> list[float]:
        return [count / sum(self.items) for count in self.items]


@dataclass(frozen=True)
class Limits:
    """What the ranks' memory and the training loop allow."""

    sizes: tuple[int, ...]
    """The most items in a micro-batch, for each rank."""
    can_grow: bool = False
    """Whether the loop follows a number of micro-batches that changes from step to step."""
    may_differ: bool = False
    """Whether one rank may run fewer micro-batches than another."""

    def fitted(self, items: Sequence[int], least: int = 1) -> Shares:
        """Put these items into the fewest micro-batches, but into no fewer than `least`."""
        needed = (math.ceil(count / size) for count, size in zip(items, self.sizes, strict=True))
        most = max(least, *needed)
        counts = (max(least, min(most, count)) if self.may_differ else most for count in items)
        return Shares(tuple(items), tuple(counts))

    def first(self, total: int, given: Sequence[float] | None) -> tuple[Shares, int]:
        """The shares to start from, and the accumulation that the framework is told of.

        Without `given` shares they are even, and the accumulation leaves room for them to move.
        """
        items = apportion(total, given or [1] * len(self.sizes), least=1)
        accumulation = min(self.fitted(items).micro_batches)
        if self.may_differ and not given:
            fewest = math.ceil(total / sum(self.sizes))
            accumulation = max(1, min(fewest, min(items) // _ROOM))
        return self.fitted(items, accumulation), accumulation

    def fastest(self, now: Shares, speeds: Sequence[float], least: int) -> Shares:
        """The shares with which ranks of these speeds finish soonest."""
        total = sum(now.items)
        ideal = self.fitted(apportion(total, speeds, least), least)
        if self.can_grow and all(map(int.__ge__, ideal.items, ideal.micro_batches)):
            return ideal
        rounds = [max(now.micro_batches)]
        if self.can_grow:
            fewest = max(least, math.ceil(total / sum(self.sizes)))
            rounds += range(fewest, min(max(ideal.micro_batches), total // len(speeds)) + 1)
        options = [self.within(total, speeds, count) for count in sorted(rounds)]
        return min(options, key=lambda shares: shares.seconds(speeds))

    def within(self, total: int, weights: Sequence[float], count: int) -> Shares:
        """Follow the weights as far as `count` micro-batches on each rank allow."""
        least = min(count, total // len(weights))
        items = apportion(total, weights, least, [count * size for size in self.sizes])
        return Shares(tuple(items), (count,) * len(weights))

    def shortened(self, usual: Shares, total: int, least: int) -> Shares:
        """The shares of an epoch's last step, which has only `total` items."""
        count = math.ceil(max(usual.micro_batches) * total / sum(usual.items))
        items = self.within(total, usual.items, count).items
        differs = len(set(usual.micro_batches)) > 1
        return Shares(items, tuple(max(least, min(count, n)) if differs else count for n in items))


def apportion(
    total: int, weights: Sequence[float], least: int = 0, most: Sequence[int] | None = None
) -> list[int]:
    """Divide a number so that the largest ratio of a part to its weight is as small as can be."""
    ranks, limits, whole = range(len(weights)), most or [total] * len(weights), sum(weights)
    parts = [min(max(int(total * (weights[r] / whole)), least), limits[r]) for r in ranks]
    for _ in range(total - sum(parts)):
        with_room = (r for r in ranks if parts[r] < limits[r])
        parts[min(with_room, key=lambda r: (parts[r] + 1) / weights[r])] += 1
    for _ in range(sum(parts) - total):
        parts[max((r for r in ranks if parts[r] > least), key=lambda r: parts[r] / weights[r])] -= 1
    return parts
