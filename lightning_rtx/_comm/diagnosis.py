"""Work out from all ranks' states why some of them wait, or which one has failed first."""

from collections.abc import Mapping
from typing import NamedTuple

from lightning_rtx._comm.waits import BARRIER, COLLECTIVE, FORWARD, MESSAGE

STUCK_SECONDS = 2.0
UNEQUAL = (
    "The likely cause is that the ranks have unequal numbers of training batches, or that only "
    "some of them have made a call that all must make."
)


class Status(NamedTuple):
    """What a rank tells the others about itself."""

    asked: int = 0
    """The number of the last question that it has seen."""
    progress: tuple[int, int] = (0, 0)
    """Its backward passes, and the collectives begun since the last. Later compares greater."""
    exchanges: int = 0
    """The backward passes in which it has begun to exchange gradients."""
    collectives: int = 0
    """Those that it has begun on the default group."""
    collectives_before: int = 0
    """The same count when its latest forward or exchange began."""
    is_in_batch: bool = False
    """It has begun a training forward since its last exchange."""
    wait: str | None = None
    is_in_step: bool = False
    seconds: float = 0.0
    """How long it has been in the call that it is in."""
    place: str = ""
    has_lost_contact: bool = False
    is_closed: bool = False
    error: str | None = None
    """The exception with which it has closed."""


class Cause(NamedTuple):
    """The ranks to blame, and whole sentences that say why."""

    ranks: list[int]
    reason: str
    is_dead: bool = False
    """The ranks to blame do not answer."""


def suspected_deadlock(statuses: Mapping[int, Status]) -> Cause | None:
    """Find a rank in a collective that another will not join before it has had its gradients.

    This is a guess, and only feeds messages.
    """
    stuck = {rank: each for rank, each in statuses.items() if each.seconds >= STUCK_SECONDS}
    for behind, theirs in stuck.items():
        for ahead, mine in stuck.items() if theirs.wait in (BARRIER, COLLECTIVE) else ():
            if theirs.collectives > mine.collectives_before and _is_in_next_batch(mine, theirs):
                return _unequal(ahead, behind, theirs)
    return None


def _is_in_next_batch(mine: Status, theirs: Status) -> bool:
    if mine.exchanges != theirs.exchanges:
        return mine.exchanges > theirs.exchanges and mine.is_in_step
    if mine.wait == FORWARD:
        return theirs.collectives <= mine.collectives
    # With sharding, a forward waits for the other ranks' parameters.
    is_alone = mine.is_in_batch and not theirs.is_in_batch and mine.wait == MESSAGE
    return is_alone and theirs.collectives > mine.collectives


def first_cause(statuses: Mapping[int, Status], silent: list[int]) -> Cause | None:
    """Say why a transfer has failed. `statuses` are those of the ranks that are not `silent`."""
    for rank, status in statuses.items():
        if status.error and not status.has_lost_contact:
            return Cause([rank], f"That rank has failed with {status.error.rstrip('.')}.")
    if silent:
        return Cause(
            silent, "That rank has died or frozen, or its machine is cut off.", is_dead=True
        )
    ahead = max(statuses, key=lambda rank: statuses[rank].exchanges)
    others = {rank: each for rank, each in statuses.items() if not each.has_lost_contact}
    for rank, status in others.items():
        is_behind = status.exchanges < statuses[ahead].exchanges
        if status.wait in (BARRIER, COLLECTIVE) or (status.is_closed and is_behind):
            return _unequal(ahead if is_behind else min(statuses.keys() - {rank}), rank, status)
    for rank, status in others.items():
        if not status.wait:
            return Cause([rank], f"That rank {_doing(status)}.")
    return None


def awaited(rank: int, statuses: Mapping[int, Status], silent: list[int]) -> list[str]:
    """Describe the ranks that keep this one waiting."""
    others = {each: status for each, status in statuses.items() if status.wait is None}
    if not (others or silent):
        others = {each: s for each, s in statuses.items() if s.wait != statuses[rank].wait}
    found = [f"rank {each}, which does not answer" for each in silent]
    return found + [f"rank {each}, which {_doing(s)}" for each, s in others.items() if each != rank]


def _doing(status: Status) -> str:
    if status.is_closed:
        return "has ended its run"
    return f"is in {status.wait} at {status.place}" if status.wait else f"is at {status.place}"


def _unequal(ahead: int, behind: int, theirs: Status) -> Cause:
    return Cause(
        [behind],
        f"That rank {_doing(theirs)} after {theirs.exchanges} exchange(s) of gradients, while rank "
        f"{ahead} has gone on. {UNEQUAL}",
    )
