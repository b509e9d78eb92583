"""Wait for the other ranks at a call that some of them may never make.

A collective there would hang, or pair up with whatever collective the others have gone on to. A
rank counts as absent once its status shows that it has gone past the call, however long that takes.
"""

import time
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Protocol

from lightning_rtx._health.diagnosis import Status

_POLL_SECONDS, _ASK_SECONDS = 0.01, 0.1
_DOUBT_SECONDS = 1.0
"""gloo counts a script's own sends as collectives, so that count must stay ahead for this long."""


class Meeting(IntEnum):
    """The calls at which ranks wait. If they wait at two at once, those at the earlier go on."""

    LOAD = 1
    SAVE = 2
    AVERAGE = 3
    """Under local steps, the workers average their weights."""
    GATHER = 4
    """Shards are put together. A rank that comes alone then asks the others for theirs."""
    COLLECTIVE = 5
    """An operation on shards that cannot be done without all ranks."""

    @property
    def is_served_alone(self) -> bool:
        """Whether a rank that comes alone reads the others' state, which must stand still."""
        return self in (Meeting.AVERAGE, Meeting.GATHER)


class Place(Protocol):
    """This rank's place among those that have come. See `_comm.store.Arrival`."""

    @property
    def absent(self) -> list[int]: ...

    def have_all_come(self) -> bool: ...

    def withdraw(self) -> None: ...


class Clock(Protocol):
    """What is needed of the module `time`."""

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


def wait_for_ranks(
    place: Place,
    mine: Status,
    ask: Callable[[], Mapping[int, Status]],
    *,
    limit: float,
    is_joint: bool = False,
    clock: Clock = time,
) -> list[int]:
    """Return no ranks if all have come. Otherwise leave, and return those that will not come.

    Args:
        ask: Returns the statuses that the ranks have given since this one came.
        limit: The seconds after which all ranks that have not come are returned.
        is_joint: Whether all ranks are known to make the call, so that none can have gone past it.
    """
    started = asked_at = clock.monotonic()
    ahead_since: dict[int, float] = {}
    while not place.have_all_come():
        now, gone = clock.monotonic(), list[int]()
        if now - asked_at >= _ASK_SECONDS:
            asked_at, statuses = now, ask()
            absent = {rank: statuses[rank] for rank in place.absent if rank in statuses}
            ahead_since = {
                rank: ahead_since.get(rank, now)
                for rank, theirs in absent.items()
                if theirs.progress > mine.progress
            }
            gone = [rank for rank, theirs in absent.items() if _has_gone_past(theirs, mine)]
            gone += [rank for rank, since in ahead_since.items() if now - since >= _DOUBT_SECONDS]
        is_settled = not Meeting(mine.meeting).is_served_alone or {*place.absent} <= {*gone}
        if (gone and is_settled and not is_joint) or now - started > limit:
            place.withdraw()
            return [rank for rank in place.absent if rank in gone] or place.absent
        clock.sleep(min((now - started) / 4, _POLL_SECONDS))
    return []


def _has_gone_past(theirs: Status, mine: Status) -> bool:
    has_closed_first = theirs.is_closed and not mine.is_closed
    if theirs.has_ended or has_closed_first or theirs.collectives > mine.collectives:
        return True
    if theirs.collectives < mine.collectives:
        return False
    is_alone = theirs.left_meeting == mine.meeting and not theirs.meeting
    return theirs.meeting > mine.meeting or is_alone
