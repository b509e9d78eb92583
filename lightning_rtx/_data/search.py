"""Choose the batch that fits the most world sizes. Pure."""

import functools
import math
from collections.abc import Sequence

import numpy as np

# The highly composite numbers at which DeepSpeed's search stops.
_COMPOSITES = (
    *(1, 2, 4, 6, 12, 24, 36, 48, 60, 120, 180, 240, 360, 720, 840, 1260, 1680, 2520, 5040, 7560),
    *(10080, 15120, 20160, 25200, 27720, 45360, 50400, 55440, 83160, 110880, 166320, 221760),
    *(277200, 332640, 498960, 554400, 665280, 720720),
)


def fitting_sizes(batch: int, micros: Sequence[int], sizes: range) -> list[int]:
    """The world sizes whose share of the batch is a whole number of some micro batch."""
    smalls = [n for n in range(1, min(math.isqrt(batch) + 1, sizes.stop)) if batch % n == 0]
    divisors = {size for small in smalls for size in (small, batch // small) if size in sizes}
    return [n for n in sorted(divisors) if any(batch // n % micro == 0 for micro in micros)]


@functools.lru_cache(maxsize=8)
def exhaustive(cap: int, micros: tuple[int, ...], sizes: range, prefer_larger: bool) -> int:
    """Count, for every batch up to the cap, the ways to write it as world size times share."""
    is_share = np.zeros(cap // max(sizes.start, 1) + 1, np.uint16)
    for micro in micros:
        is_share[micro::micro] = 1
    counts = np.zeros(cap + 1, np.uint16)
    # One of the two factors is at most the root, so two short loops cover all products.
    few = range(sizes.start, min(sizes.stop, math.isqrt(cap) + 1), sizes.step)
    for size in few:
        counts[size::size] += is_share[1 : cap // size + 1]
    if many := range(sizes.start + len(few) * sizes.step, min(sizes.stop, cap + 1), sizes.step):
        for share in np.flatnonzero(is_share[: cap // many.start + 1]).tolist():
            counts[share * many.start : share * many.stop : share * many.step] += 1
    best = np.flatnonzero(counts[1:] == counts.max()) + 1
    return int(best[-1 if prefer_larger else 0])


def deepspeed(cap: int, micros: Sequence[int], sizes: range, prefer_larger: bool) -> int:
    """Try each micro batch, and their least common multiple, times a highly composite number."""
    candidates = [
        base * max((number for number in _COMPOSITES if base * number <= cap), default=1)
        for base in (*micros, math.lcm(*micros))
    ]
    sign = 1 if prefer_larger else -1
    return max(
        candidates, key=lambda batch: (len(fitting_sizes(batch, micros, sizes)), sign * batch)
    )
