"""Join the ranks' times for each step, and keep their sums in bounded memory."""

import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

PARTS = ("compute", "data", "link", "straggler", "upload")
_WARM_UP = 1
_PAUSE = 4
"""A step is left out if a rank computes this many times as long as usual, as in a validation."""
_MOST_PERIODS, _MOST_INCOMPLETE = 200, 256


class Row(NamedTuple):
    """One step of one rank. Its times are in seconds, and add up to the step's."""

    number: float = 0
    """Steps count from 1, and 0 stands for no step."""
    compute: float = 0
    between: float = 0
    """The time before each forward, in a step that has used no `DataLoader`."""
    loader: float = 0
    waiting: float = 0
    upload: float = 0
    backward: float = 0
    """The part of `compute` that one backward pass has taken."""
    samples: float = 0
    memory: float = 0
    """The peak so far, in bytes."""


class Step(NamedTuple):
    """One step of all ranks. Its splits have the seconds of each of `PARTS`."""

    split: list[float]
    rank_splits: list[list[float]]
    slowest: int
    backward: float
    samples: float


def joined(rows: Sequence[Row]) -> Step:
    """Split a step by what has held it up.

    The rank that came last has waited for the link alone. One rank's loader holds up all of them.
    What is left over the fastest rank's compute is owed to a slower one.
    """
    _, compute, between, loader, waiting, upload, backward, samples, _ = zip(*rows, strict=True)
    link, data = min(waiting), max(loader) + min(between)
    splits = [[r.compute, r.loader + r.between, link, r.waiting - link, r.upload] for r in rows]
    seconds = sum(map(sum, splits)) / len(rows)
    straggler = max(seconds - min(compute) - data - link - max(upload), 0.0)
    split = [max(seconds - data - link - straggler - max(upload), 0.0), data, link, straggler]
    own = [row.compute + row.between for row in rows]
    return Step([*split, max(upload)], splits, own.index(max(own)), min(backward), sum(samples))


@dataclass
class Sums:
    """The sums of some steps."""

    steps: int = 0
    split: np.ndarray = field(default_factory=lambda: np.zeros(len(PARTS)))
    rank_splits: np.ndarray = field(default_factory=lambda: np.zeros(len(PARTS)))
    backward: float = 0
    samples: float = 0

    def add(self, other: "Step | Sums") -> None:
        self.steps += other.steps if isinstance(other, Sums) else 1
        self.split = self.split + other.split
        self.rank_splits = self.rank_splits + other.rank_splits
        self.backward += other.backward
        self.samples += other.samples


@dataclass
class Period:
    """Some steps in a row, and the state of the run after the last of them."""

    sums: Sums
    last_step: int = 0
    memory: Sequence[float] = ()
    loss_scale: float = 1.0
    skipped_steps: int = 0


class Timeline:
    """Takes rows as they come, since a card tells its times some steps late."""

    def __init__(self, ranks: int) -> None:
        self.usual, self.others = Sums(), Sums()
        """The steps that stand for the run, and those of its start and its pauses."""
        self.periods: list[Period] = []
        self.slowest = [0.0] * ranks
        """For each rank, the time for which the others have waited for it."""
        self.latest: Step | None = None
        self._incomplete: dict[float, dict[int, Row]] = {}
        self._recent: deque[float] = deque(maxlen=15)
        self._period_steps = 1

    def add(self, rank: int, row: Row, loss_scale: float, skipped_steps: int) -> None:
        rows = self._incomplete.setdefault(row.number, {})
        rows[rank] = row
        if len(rows) == len(self.slowest):
            del self._incomplete[row.number]
            period = self._add_step([rows[rank] for rank in range(len(rows))])
            period.loss_scale, period.skipped_steps = loss_scale, skipped_steps
        elif len(self._incomplete) > _MOST_INCOMPLETE:
            del self._incomplete[min(self._incomplete)]

    def _add_step(self, rows: Sequence[Row]) -> Period:
        step = self.latest = joined(rows)
        longest = max(row.compute + row.between for row in rows)
        self._recent.append(longest)
        if rows[0].number > _WARM_UP and longest <= _PAUSE * statistics.median_low(self._recent):
            self.usual.add(step)
            self.slowest[step.slowest] += step.split[PARTS.index("straggler")]
        else:
            self.others.add(step)
        period = self._open_period()
        period.sums.add(step)
        period.last_step, period.memory = int(rows[0].number), [row.memory for row in rows]
        return period

    def _open_period(self) -> Period:
        """Once there are too many periods, each two become one."""
        if self.periods and self.periods[-1].sums.steps < self._period_steps:
            return self.periods[-1]
        if len(self.periods) == _MOST_PERIODS:
            for earlier, later in zip(self.periods[::2], self.periods[1::2], strict=True):
                later.sums.add(earlier.sums)
            self.periods, self._period_steps = self.periods[1::2], 2 * self._period_steps
        self.periods.append(Period(Sums()))
        return self.periods[-1]
