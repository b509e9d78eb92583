"""Draw a run's figures, its estimate for DDP and its verdict from its timeline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_rtx._config import RTXConfig
from lightning_rtx._report.link import DDP_BUCKET, FIRST_BYTES, sent_by_ddp
from lightning_rtx._report.timeline import PARTS, Period, Timeline

_NOTABLE_SHARE = 0.2
_DDP_FIRST_BUCKET = 1 << 20


@dataclass(frozen=True)
class Setup:
    """What a run is, as far as its report needs to know."""

    config: RTXConfig
    rank: int
    ranks: int
    device: str
    model: str
    gradient_bytes: int
    link_rate: float | None
    """The bytes that a rank sends in a second of the backend's all-reduce."""
    precision: str | None = None
    """None stands for a loop that we cannot see, where only the ring's settings act."""
    workers: int = 0

    @property
    def link_gigabits(self) -> float | None:
        """The link's speed, unless the gradients are too small to have shown it."""
        if self.link_rate is None or self.gradient_bytes < FIRST_BYTES:
            return None
        return 8 * self.link_rate / 1e9


class Counters(NamedTuple):
    """A run's totals so far. `ddp_bytes` is what a rank would have sent under DDP."""

    bytes_sent: float = 0
    ddp_bytes: float = 0
    loss_scale: float = 1.0
    skipped_steps: int | None = None
    """None where nothing of ours guards the steps."""


@dataclass
class Summary:
    """All that a report shows. Times are those of a usual step, in seconds."""

    setup: Setup
    steps: int
    counters: Counters
    timed_steps: int = 0
    other_steps: int = 0
    other_seconds: float = 0
    split: dict[str, float] = field(default_factory=dict)
    samples: float = 0
    ddp_seconds: float | None = None
    slowest_rank: int | None = None
    """The rank for which the others wait, if it is nearly always the same."""
    periods: Sequence[Period] = ()

    @property
    def seconds(self) -> float:
        return sum(self.split.values())

    @property
    def memory(self) -> Sequence[float]:
        return self.periods[-1].memory if self.periods else ()

    @property
    def gain(self) -> float | None:
        return self.ddp_seconds and self.ddp_seconds / self.seconds

    @property
    def verdict(self) -> str | None:
        """The longest wait if that is a notable part of the step, and else compute."""
        if not self.split:
            return None
        longest = max(PARTS[1:], key=self.split.__getitem__)
        return longest if self.split[longest] > _NOTABLE_SHARE * self.seconds else "compute"


def summarise(setup: Setup, timeline: Timeline, steps: int, counters: Counters) -> Summary:
    found = Summary(setup, steps, counters, periods=timeline.periods)
    sums = timeline.usual if timeline.usual.steps else timeline.others
    if not sums.split.any():
        return found
    found.timed_steps = sums.steps
    found.samples = sums.samples / sums.steps * setup.ranks / len(timeline.slowest)
    found.split = dict(zip(PARTS, (sums.split / sums.steps).tolist(), strict=True))
    if sums is timeline.usual:
        found.other_steps, found.other_seconds = timeline.others.steps, sum(timeline.others.split)
    if len(timeline.slowest) > 1 and max(timeline.slowest) > 0.8 * sum(timeline.slowest):
        found.slowest_rank = timeline.slowest.index(max(timeline.slowest))
    if setup.link_rate and counters.ddp_bytes and setup.config.ring.enable:
        nbytes = counters.ddp_bytes / steps / sent_by_ddp(1, setup.ranks)
        sending = counters.ddp_bytes / steps / setup.link_rate
        waiting = _ddp_wait(nbytes, sending, sums.backward / sums.steps)
        found.ddp_seconds = found.seconds - found.split["link"] + waiting
    return found


def _ddp_wait(nbytes: float, sending: float, backward: float) -> float:
    """How long DDP's all-reduce would go on after backward, which fills its buckets evenly."""
    sizes = [min(_DDP_FIRST_BUCKET, nbytes)]
    count = math.ceil((nbytes - sizes[0]) / DDP_BUCKET)
    sizes += [min(DDP_BUCKET, nbytes - sizes[0] - index * DDP_BUCKET) for index in range(count)]
    filled = sent = 0.0
    for size in sizes:
        filled += backward * size / nbytes
        sent = max(sent, filled) + sending * size / nbytes
    return sent - backward
