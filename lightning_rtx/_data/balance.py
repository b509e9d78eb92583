"""Estimate the ranks' speeds from noisy times, and say when other shares would be faster. Pure."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from lightning_rtx._data.shares import Shares

NOTABLE_GAIN = 1.15
"""The speed-up from other shares that is worth telling the user of."""
_WARM_UP_STEPS = 2
"""The first steps compile, allocate and reorder DDP's buckets."""
_WINDOWS = (6, 16, 64, 256)
"""A large difference shows in a few steps. A small one needs many, to stand out from the noise."""
_STANDARD_ERRORS = 5.0
_LEAST_GAIN, _MOST_NEEDED_GAIN = 0.03, 0.24
_MEDIAN_STEP_TO_SIGMA, _SPREAD_TO_SIGMA = 1.4826 / math.sqrt(2), 0.5


def gain_of_shares(speeds: Sequence[float]) -> float:
    """How many times as fast ranks of these speeds are with the best shares as with even ones."""
    return statistics.fmean(speeds) / min(speeds)


class Estimate(NamedTuple):
    speeds: list[float]
    """Each rank's items in a second."""
    margin: float
    """By how much noise may have moved the logarithm of one."""


class Speeds:
    """The speeds that the ranks have reported for their latest steps."""

    def __init__(self) -> None:
        self.steps = -_WARM_UP_STEPS
        self._logarithms: deque[list[float]] = deque(maxlen=_WINDOWS[-1])

    def add_step(self, speeds: Sequence[float]) -> None:
        self.steps += 1
        if self.steps > 0:
            self._logarithms.append(list(map(math.log, speeds)))

    def over(self, steps: int) -> Estimate:
        """Estimate from so many of the latest steps. Rare slow steps do not count."""
        ranks = list(zip(*self._logarithms, strict=True))
        # Differences between successive steps measure the noise, also where a speed has changed.
        jumps = ([abs(a - b) for a, b in itertools.pairwise(rank[-64:])] for rank in ranks)
        sigma = max(map(statistics.median, jumps)) * _MEDIAN_STEP_TO_SIGMA
        middles = [sorted(rank[-steps:])[steps // 4 : steps - steps // 4] for rank in ranks]
        # Their spread is wide if many steps were slow, or if a speed has changed among them.
        sigma = max(sigma, *((middle[-1] - middle[0]) * _SPREAD_TO_SIGMA for middle in middles))
        speeds = [math.exp(statistics.fmean(middle)) for middle in middles]
        return Estimate(speeds, _STANDARD_ERRORS * sigma / math.sqrt(steps))


class Balancer:
    """Moves the shares only for a gain that noise does not explain."""

    def __init__(self, even: Shares) -> None:
        self.speeds = Speeds()
        self._even = self._before = even
        self._changed_at, self._needed_gain = 0, _LEAST_GAIN

    def better(self, now: Shares, fastest: Callable[[list[float]], Shares]) -> Shares | None:
        """Call this after each step. `fastest` gives the best shares for some speeds."""
        for speeds, margin in self._estimates():
            best = fastest(speeds)
            gain = math.log(now.seconds(speeds) / best.seconds(speeds))
            even = self._even.seconds(speeds)
            is_even_enough = even < best.seconds(speeds) * (1 + _LEAST_GAIN)
            if is_even_enough and math.log(now.seconds(speeds) / even) > margin / 2:
                return self._moved(now, self._even)
            if not is_even_enough and gain > max(self._needed_gain, margin):
                return self._moved(now, best)
        return None

    def _estimates(self) -> Iterator[Estimate]:
        """Those that are due, from the steps since the last change. The newest come first."""
        steps = self.speeds.steps - self._changed_at
        if steps == _WINDOWS[-1]:
            self._needed_gain = _LEAST_GAIN
        for window in _WINDOWS:
            if steps >= window and steps % (window // 3) == 0:
                yield self.speeds.over(window)

    def _moved(self, now: Shares, new: Shares) -> Shares:
        # One more item may cost a whole micro-batch, and the shares would then swing for ever.
        moves = zip(self._before.items, now.items, new.items, strict=True)
        if sum((b - a) * (c - b) for a, b, c in moves) < 0:
            self._needed_gain = min(2 * self._needed_gain, _MOST_NEEDED_GAIN)
        self._before, self._changed_at = now, self.speeds.steps
        return new
