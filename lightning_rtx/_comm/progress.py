"""Count what this process has begun, so that ranks can tell which of them is ahead."""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from lightning_rtx._compat import distributed as c10d

ring_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()
"""The groups that carry rings, each with the number of rings that were made on it."""


class Activity:
    """The collectives and the exchanges of gradients so far."""

    def __init__(self) -> None:
        self.collectives: Counter[tuple[int, ...]] = Counter()
        """For each list of members, over all their groups."""
        self.exchanges: Counter[tuple[int, ...]] = Counter()
        """The backward passes in which those members have exchanged gradients."""
        self.before_batch = 0
        self.is_in_batch = False
        self.backward_thread: int | None = None
        """The thread that last ran our hooks. For a card, autograd has one of its own."""
        self.joined: Any = None
        """Over NCCL, the event that follows the latest exchange on the training stream."""

    def is_card_waiting(self) -> bool:
        """Whether the card has yet to finish an exchange that the host has queued and left."""
        return self.joined is not None and not self.joined.query()

    def on_default_group(self) -> int:
        # gloo also counts sends, of which a ring gives each rank a different number.
        world = dist.group.WORLD
        return 0 if world is None or world in ring_groups else c10d.sequence_number(world)

    def begin_forward(self, *, trains: bool) -> None:
        self.before_batch = self.on_default_group()
        self.is_in_batch |= trains

    def begin_exchange(self, members: Sequence[int]) -> None:
        self.before_batch, self.is_in_batch = self.on_default_group(), False
        self.exchanges[tuple(members)] += 1


activity = Activity()
