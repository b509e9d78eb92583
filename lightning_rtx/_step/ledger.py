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
from lightning_rtx._step.weights import Tally


@dataclass(eq=False)
class Entry:
    tally: Tally
    loss: Tensor | None
    """The loss times its weight, on its own device."""
    holders: set[Tensor] | None
    """The parameters whose gradients hold this pass. None if it was not traced."""
    overflowed: bool = False
    """Its gradients were found to overflow, and zeroed, before the step."""
    stepped_by: set[int] = field(default_factory=set)


class Ledger:
    def __init__(self) -> None:
        self._entries: list[Entry] = []

    def __bool__(self) -> bool:
        return bool(self._entries)

    @property
    def holders(self) -> set[Tensor]:
        return {holder for entry in self._entries for holder in entry.holders or ()}

    def add(self, entry: Entry) -> None:
        self._entries.append(entry)

    def tally_with(self, entry: Entry) -> Tally:
        """Of the passes that share gradients with this one."""
        return Tally.total(
            other.tally
            for other in self._entries
            if not (other.holders and entry.holders) or not other.holders.isdisjoint(entry.holders)
        )

    def held_by(self, optimizer: int, parameters: Iterable[Tensor]) -> list[Entry]:
        return [
            entry
            for entry in self._entries
            if (
                optimizer not in entry.stepped_by
                if entry.holders is None
                else not entry.holders.isdisjoint(parameters)
            )
        ]

    def release(self, optimizer: int, parameters: list[Tensor]) -> None:
        """The optimizer has used its gradients up."""
        for entry in self.held_by(optimizer, parameters):
            entry.stepped_by.add(optimizer)
            if entry.holders is not None:
                entry.holders.difference_update(parameters)

    def drop_zeroed(self, parameters: Iterable[Tensor] | None, by_value: bool) -> None:
        """Before a backward. `parameters` are all that are known, or None if none is.

        Finding gradients that were zeroed in place, `by_value`, makes the host wait for the card.
        """
        self._drop_used()
        real = [entry for entry in self._entries if entry.tally.weight]
        if not real:
            return
        if parameters is not None and all(p.grad is None for p in parameters):
            self._entries = [e for e in self._entries if e.holders is not None or e not in real]
        holders = list(self.holders)
        unset = {holder for holder in holders if holder.grad is None}
        zeros: set[Tensor] = set()
        if by_value and len(unset) < len(holders):
            sums = gradients.squares(holders, holders[0].device).tolist()
            zeros = {holder for holder, found in zip(holders, sums, strict=True) if found == 0}
        for entry in real:
            if entry.holders is not None:
                entry.holders -= unset
                # A gradient that is zero throughout may be a true one, and then has its weight.
                if not entry.overflowed and (entry.stepped_by or not entry.holders <= zeros):
                    entry.holders -= zeros
        self._drop_used()

    def tidy(self) -> None:
        """After a batch. Merging keeps the list short where some gradients are never used."""
        self._drop_used()
        merged: dict[object, Entry] = {}
        for entry in self._entries:
            key = entry.holders and frozenset(entry.holders)
            if (first := merged.setdefault(key, entry)) is not entry:
                first.tally = Tally.total([first.tally, entry.tally])
                first.loss = loss_of([first, entry])
                first.overflowed |= entry.overflowed
        self._entries = list(merged.values())

    def _drop_used(self) -> None:
        self._entries = [
            entry
            for entry in self._entries
            if (not entry.stepped_by if entry.holders is None else entry.holders)
        ]


def loss_of(entries: Iterable[Entry]) -> Tensor | None:
    losses = [entry.loss for entry in entries if entry.loss is not None]
    return torch.stack([loss.to(losses[0].device) for loss in losses]).sum() if losses else None
