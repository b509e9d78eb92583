"""Work out from all ranks' statuses why some of them wait, or which one has failed first.

A `Cause` may end the other ranks' waits. The rest only feeds messages. This module is pure.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lightning_rtx._comm.activity import BACKWARD, BARRIER, COLLECTIVE, FORWARD

UNEQUAL = (
    "The likely cause is that the ranks have unequal numbers of training batches, or that only "
    "some of them have made a call that all must make."
)
_BUSY = "It is busy elsewhere, or the ranks have unequal numbers of training batches."
_MAY_COMPUTE = (None, FORWARD, BACKWARD)
_FRAMEWORKS = (BARRIER, COLLECTIVE)


class Status(NamedTuple):
    """What a rank tells the others about itself."""

    asked: int = 0
    """The number of the last question that it has seen."""
    collectives: int = 0
    """How many of our own collectives it has begun."""
    torch_collectives: int = 0
    """How many others it has begun on the default group since the last of ours."""
    exchanges: int = 0
    """The backward passes in which it has begun to exchange gradients."""
    wait: str | None = None
    """The label of its wait or its section, or of the collective of torch that it is in."""
    meeting: int = 0
    """The `Meeting` at which it waits, if any."""
    left_meeting: int = 0
    """The `Meeting` from which it has gone on alone, if it has begun no collective since."""
    wants: list[Any] | None = None
    """Its latest request for a part of the others' state. See `Lending`."""
    has_lost_contact: bool = False
    is_closed: bool = False
    """Whether its run is over. It may still answer, since it holds a part of the state."""
    has_ended: bool = False
    """Whether it answers no more."""
    error: str | None = None
    """The exception with which it has closed."""

    @property
    def progress(self) -> tuple[int, int]:
        return self.collectives, self.torch_collectives

    @property
    def is_waiting(self) -> bool:
        return self.wait not in _MAY_COMPUTE

    @property
    def is_in_step(self) -> bool:
        """Whether it is in a call that the other ranks' gradients or parameters can hold up."""
        return self.wait not in (None, *_FRAMEWORKS) and not self.meeting


class Cause(NamedTuple):
    """The ranks to blame, and whole sentences that say why."""

    ranks: list[int]
    reason: str
    is_dead: bool = False
    """Whether the ranks to blame do not answer."""


def first_cause(statuses: Mapping[int, Status], silent: Sequence[int]) -> Cause | None:
    """Say why a transfer has failed. `statuses` are those of the ranks that are not `silent`."""
    for rank, status in statuses.items():
        if status.error and not status.has_lost_contact:
            return Cause([rank], f"That rank has failed with {status.error.rstrip('.')}.")
    if silent:
        reason = "That rank has died or frozen, or its machine is cut off."
        return Cause(list(silent), reason, is_dead=True)
    early = rank_out_of_the_loop(statuses)
    if early is not None:
        return Cause([early], f"That rank {_doing(statuses[early])}. {UNEQUAL}")
    for rank, status in statuses.items():
        if not (status.has_lost_contact or status.is_waiting):
            return Cause([rank], f"That rank {_doing(status)}. {_BUSY}")
    return None


def rank_out_of_the_loop(statuses: Mapping[int, Status]) -> int | None:
    """Find a rank that has left the training loop, in which another one waits for it."""
    most = max(status.exchanges for status in statuses.values())
    is_any_in_step = any(
        status.is_in_step or (status.has_lost_contact and status.wait is None)
        for status in statuses.values()
    )
    for rank, status in statuses.items():
        has_ended_early = status.is_closed and not status.error and status.exchanges < most
        if has_ended_early or (status.wait in _FRAMEWORKS and is_any_in_step):
            return rank
    return None


def awaited(rank: int, statuses: Mapping[int, Status], silent: Sequence[int]) -> list[str]:
    """Describe the ranks that keep this one waiting."""
    others = {each: status for each, status in statuses.items() if each != rank}
    slow = {each: status for each, status in others.items() if not status.is_waiting}
    if not (slow or silent):
        slow = {each: s for each, s in others.items() if s.wait != statuses[rank].wait}
    described = [f"rank {each}, which does not answer" for each in silent]
    return described + [f"rank {each}, which {_doing(status)}" for each, status in slow.items()]


def _doing(status: Status) -> str:
    if status.is_closed:
        state = "has ended its run"
    elif status.wait:
        state = f"is in {status.wait}"
    else:
        state = "is in the script's own code"
    return f"{state} after {status.exchanges} exchange(s) of gradients"
