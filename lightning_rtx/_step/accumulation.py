"""Which backward passes an optimizer's gradients hold.

With one optimizer, that is every pass since its last step. With several, each pass is traced to the
parameters that it reaches, and counts until they are stepped or zeroed: a generator's backward also
fills the discriminator's gradients, and the user throws those away.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lightning_rtx._step.counts import Counts


@dataclass(eq=False)
class BackwardRecord:
    """One backward pass whose gradients have not been stepped or zeroed yet."""

    counts: Counts
    loss: Tensor | None = None
    """The loss times its weight, on its own device."""
    reached: set[Tensor] | None = None
    """The parameters whose gradients hold this pass. It is None if the pass was not traced."""
    index: tuple[int | None, int] | None = None
    """Passes with one index are terms of one micro-batch's loss, whose samples count once."""
    is_synced: bool = False
    """Whether the ranks averaged their gradients in this pass."""
    overflowed: frozenset[Tensor] = frozenset()
    """The parameters whose gradients an agreement has zeroed, since some were not finite."""
    stepped_by: set[int] = field(default_factory=set)

    def copy(self) -> "BackwardRecord":
        return replace(self, reached=self.reached and set(self.reached), stepped_by=set())


class Accumulation:
    """The records of the passes that are being summed. Optimizers are known by their numbers."""

    def __init__(self) -> None:
        self.records: list[BackwardRecord] = []

    @property
    def reached(self) -> set[Tensor]:
        return {parameter for record in self.records for parameter in record.reached or ()}

    def add_pass(self, record: BackwardRecord) -> None:
        """Enter a pass. An empty one that an optimizer has stepped on is taken to be its alone.

        A loss of None reaches every parameter, so it would otherwise count for the next optimizer.
        """
        self.records = [r for r in self.records if r.counts.weight or not r.stepped_by] + [record]

    def sharing(self, record: BackwardRecord) -> list[BackwardRecord]:
        """The passes that are summed into the same gradients as this one."""
        mine = record.reached
        return [r for r in self.records if not (mine and r.reached and mine.isdisjoint(r.reached))]

    def held_by(
        self, optimizer: int, list_parameters: Callable[[], Collection[Tensor]]
    ) -> list[BackwardRecord]:
        parameters = list_parameters() if any(record.reached for record in self.records) else ()
        return [
            record
            for record in self.records
            if (
                optimizer not in record.stepped_by
                if record.reached is None
                else not record.reached.isdisjoint(parameters)
            )
        ]

    def mark_stepped(self, optimizer: int, parameters: Collection[Tensor]) -> None:
        """Note that the optimizer has used up the gradients of its parameters."""
        for record in self.held_by(optimizer, lambda: parameters):
            record.stepped_by.add(optimizer)
            if record.overflowed:
                record.overflowed = record.overflowed.difference(parameters)
            if record.reached is not None:
                record.reached.difference_update(parameters)

    def discard(self, zeroed: set[Tensor], *, is_all: bool, is_seen: bool = False) -> None:
        """Forget the passes whose gradients have all been zeroed.

        An empty pass that was not synced left no gradient by which to infer that. So it still
        counts, unless the call of `zero_grad` `is_seen`.
        """
        for record in self.records:
            if (is_seen or record.counts.weight or record.is_synced) and (record.reached or is_all):
                record.reached = (record.reached or set()) - zeroed
                record.overflowed -= zeroed
        self.drop_used()

    def drop_used(self) -> None:
        self.records = [
            record
            for record in self.records
            if (not record.stepped_by if record.reached is None else record.reached)
        ]

    def merge(self) -> None:
        """Shorten the list after a batch, since some gradients may never be stepped or zeroed."""
        self.drop_used()
        alike: dict[object, list[BackwardRecord]] = {}
        for record in self.records:
            alike.setdefault(record.reached and frozenset(record.reached), []).append(record)
        for first, *rest in alike.values():
            first.counts, first.loss = counts_of([first, *rest]), loss_of([first, *rest])
            first.overflowed = first.overflowed.union(*(record.overflowed for record in rest))
            first.index = None
        self.records = [first for first, *_ in alike.values()]


def counts_of(records: Iterable[BackwardRecord]) -> Counts:
    by_weight = sorted(records, key=lambda record: record.counts.weight)
    distinct = {record if record.index is None else record.index: record for record in by_weight}
    return Counts.total(record.counts for record in distinct.values())


def loss_of(records: Iterable[BackwardRecord]) -> Tensor | None:
    losses = [record.loss for record in records if record.loss is not None]
    return torch.stack([loss.to(losses[0].device) for loss in losses]).sum() if losses else None
