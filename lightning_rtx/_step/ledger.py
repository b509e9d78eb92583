"""Which backward passes an optimizer's gradients hold.

With one optimizer that is all passes since its last step. With several, each pass is traced to the
parameters that it reaches, and counts until they are stepped or zeroed: a generator's backward also
fills the discriminator's gradients, and the user throws those away.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_rtx._step import gradients
from lightning_rtx._step.counts import Counts


@dataclass(eq=False)
class BackwardRecord:
    counts: Counts
    loss: Tensor | None
    """The loss times its weight, on its own device."""
    reached: set[Tensor] | None
    """The parameters whose gradients hold this pass. None if it was not traced."""
    overflowed: bool = False
    """Its gradients were found to overflow, and zeroed, before the step."""
    stepped_by: set[int] = field(default_factory=set)


class Accumulation:
    def __init__(self) -> None:
        self._entries: list[BackwardRecord] = []

    def __bool__(self) -> bool:
        return bool(self._entries)

    @property
    def reached(self) -> set[Tensor]:
        return {holder for entry in self._entries for holder in entry.reached or ()}

    def add(self, entry: BackwardRecord) -> None:
        self._entries.append(entry)

    def counts_with(self, entry: BackwardRecord) -> Counts:
        """Of the passes that share gradients with this one."""
        return Counts.total(
            other.counts
            for other in self._entries
            if not (other.reached and entry.reached) or not other.reached.isdisjoint(entry.reached)
        )

    def held_by(self, optimizer: int, parameters: Iterable[Tensor]) -> list[BackwardRecord]:
        return [
            entry
            for entry in self._entries
            if (
                optimizer not in entry.stepped_by
                if entry.reached is None
                else not entry.reached.isdisjoint(parameters)
            )
        ]

    def release(self, optimizer: int, parameters: list[Tensor]) -> None:
        """The optimizer has used its gradients up."""
        for entry in self.held_by(optimizer, parameters):
            entry.stepped_by.add(optimizer)
            if entry.reached is not None:
                entry.reached.difference_update(parameters)

    def drop_zeroed(self, parameters: Iterable[Tensor] | None, by_value: bool) -> None:
        """Before a backward. `parameters` are all that are known, or None if none is.

        Finding gradients that were zeroed in place, `by_value`, makes the host wait for the card.
        """
        self._drop_used()
        real = [entry for entry in self._entries if entry.counts.weight]
        if not real:
            return
        if parameters is not None and all(p.grad is None for p in parameters):
            self._entries = [e for e in self._entries if e.reached is not None or e not in real]
        reached = list(self.reached)
        unset = {holder for holder in reached if holder.grad is None}
        zeros: set[Tensor] = set()
        if by_value and len(unset) < len(reached):
            sums = gradients.squares(reached, reached[0].device).tolist()
            zeros = {holder for holder, found in zip(reached, sums, strict=True) if found == 0}
        for entry in real:
            if entry.reached is not None:
                entry.reached -= unset
                # A gradient that is zero throughout may be a true one, and then has its weight.
                if not entry.overflowed and (entry.stepped_by or not entry.reached <= zeros):
                    entry.reached -= zeros
        self._drop_used()

    def tidy(self) -> None:
        """After a batch. Merging keeps the list short where some gradients are never used."""
        self._drop_used()
        merged: dict[object, BackwardRecord] = {}
        for entry in self._entries:
            key = entry.reached and frozenset(entry.reached)
            if (first := merged.setdefault(key, entry)) is not entry:
                first.counts = Counts.total([first.counts, entry.counts])
                first.loss = loss_of([first, entry])
                first.overflowed |= entry.overflowed
        self._entries = list(merged.values())

    def _drop_used(self) -> None:
        self._entries = [
            entry
            for entry in self._entries
            if (not entry.stepped_by if entry.reached is None else entry.reached)
        ]


def loss_of(entries: Iterable[BackwardRecord]) -> Tensor | None:
    losses = [entry.loss for entry in entries if entry.loss is not None]
    return torch.stack([loss.to(losses[0].device) for loss in losses]).sum() if losses else None
