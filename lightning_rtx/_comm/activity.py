"""Record what this process has begun with the other ranks, and what it is waiting in."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from lightning_rtx._comm.laps import Lap, laps
from lightning_rtx._compat import distributed as c10d

# The labels of waits. They appear in messages, after the word "in".
AGREEMENT = "the agreement on a step"
ALL_REDUCE = "the ring's all-reduce"
EXCHANGE = "the exchange of gradients"
MESSAGE = "a message between ranks"
BARRIER, COLLECTIVE = "a barrier", "a collective"
"""These two are the frameworks' own."""
FORWARD, BACKWARD = "DDP's forward", "backward"
"""In these two, a rank computes or waits in a collective of DDP, and we cannot tell which."""

ring_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()
"""The groups that carry rings, each with the number of rings that were made on it."""


class Activity:
    """Counts collectives for each list of ranks, over all groups of those ranks."""

    def __init__(self) -> None:
        self.collectives: Counter[tuple[int, ...]] = Counter()
        """Our own, including the exchanges. The count grows alike on all of the ranks."""
        self.exchanges: Counter[tuple[int, ...]] = Counter()
        """The backward passes in which the ranks have exchanged gradients."""
        self.section: str | None = None
        """`FORWARD` or `BACKWARD`, while the process is there."""
        self.waits_begun = 0
        self.joined: Any = None
        """Over NCCL, the event that follows the latest exchange on the training stream."""
        self.on_training: Callable[[], None] = lambda: None
        """It is called at each step. `lightning-rtx run` learns from it that we were used."""
        self._labels: list[str] = []
        self._torchs_before: dict[tuple[int, ...], int] = {}

    def count_collective(self, members: Sequence[int]) -> None:
        key = tuple(members)
        self._torchs_before[key] = self.on_default_group()
        self.collectives[key] += 1

    def count_exchange(self, members: Sequence[int]) -> None:
        self.count_collective(members)
        self.exchanges[tuple(members)] += 1

    def progress(self, members: Sequence[int]) -> tuple[int, int]:
        """Return the number of our own collectives, and that of torch's since the last of ours."""
        key = tuple(members)
        return self.collectives[key], self.on_default_group() - self._torchs_before.get(key, 0)

    def on_default_group(self) -> int:
        """Return torch's count of collectives on the default group. gloo counts sends too."""
        world = dist.group.WORLD
        return 0 if world is None or world in ring_groups else c10d.sequence_number(world)

    @contextlib.contextmanager
    def waiting(self, label: str) -> Iterator[None]:
        """Mark a block in which this process waits for other ranks."""
        self.waits_begun += 1
        self._labels.append(label)
        try:
            with laps.during(Lap.RANKS, label):
                yield
        finally:
            self._labels.remove(label)

    @property
    def wait_label(self) -> str | None:
        """The label of the outermost wait, or else the section."""
        return next(iter(self._labels[:1]), self.section)

    @property
    def is_in_wait(self) -> bool:
        """Whether a collective that begins now is ours, or one that a front end has announced."""
        return bool(self._labels)

    def is_card_waiting(self) -> bool:
        """Whether the card has yet to finish an exchange that the host has queued and left."""
        return self.joined is not None and not self.joined.query()


activity = Activity()
