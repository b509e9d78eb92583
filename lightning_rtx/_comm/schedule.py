"""List one rank's sends and receives for the ring all-reduce of one buffer. This module is pure.

Chunk k holds the messages whose sum starts at rank k. A round takes one message from each chunk
through n - 1 hops of reduce-scatter and n - 1 of all-gather. `streams` rounds are under way at
once and take turns, so that one is on the link while another is in the codec.

Every rank lists its hops in the same order, and a hop's send is what the next rank's same hop
receives. So the schedule needs no tags, and cannot deadlock where a send waits for its receive.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import zip_longest

from lightning_rtx._comm.codecs.wire import Message, Mix, Op


@dataclass(frozen=True)
class Hop:
    """One send to the next rank and one receive from the previous. Either may be None."""

    stream: int
    """Hops of one stream share an outgoing buffer, and run one after another."""
    send: Message | None
    opens: bool
    """The message starts here, so it must be encoded first. Otherwise the last hop left it."""
    receive: Message | None
    op: Op
    """What to do with the received message."""
    mix: Mix
    forwards: bool
    """The received bytes are sent on unchanged in the stream's next hop."""


class Part(Enum):
    """Says whether a plan runs the whole all-reduce or one half of it."""

    BOTH = "all-reduce"
    SCATTER = "reduce-scatter"
    GATHER = "all-gather"
    """Only exact tiles may use this half alone, since the owner does not decode what it sends."""


def schedule(
    chunks: Sequence[Sequence[Message]], rank: int, streams: int, part: Part = Part.BOTH
) -> list[Hop]:
    """List the hops of `rank` in order. `chunks[k]` holds the messages that start at rank k."""
    size = len(chunks)
    steps = range((size - 1) * (part is Part.GATHER), (size - 1) * (2 - (part is Part.SCATTER)))
    rounds = list(zip_longest(*chunks))
    hops = []
    for first in range(0, len(rounds), streams):
        for step in steps:
            op = Op.ACCUMULATE if step < size - 2 else Op.FINISH if step == size - 2 else Op.DECODE
            for stream, messages in enumerate(rounds[first : first + streams]):
                hop = Hop(
                    stream,
                    send=messages[(rank - step) % size],
                    opens=step == steps[0],
                    receive=messages[(rank - step - 1) % size],
                    op=op,
                    mix=Mix() if op is Op.DECODE else _mix(step + 2, size),
                    forwards=op is Op.DECODE and step < 2 * size - 3,
                )
                hops.append(hop)
    return hops


def _mix(terms: int, size: int) -> Mix:
    """Add term number `terms` to a partial sum.

    A sum travels divided by the power of two at or above its number of terms. That rounds nothing,
    and keeps it within the range of its terms, so fp16 does not overflow on the way to a mean.
    """
    before, after = _power_of_two(terms - 1), _power_of_two(terms)
    return Mix(before / after, 1 / after, size / after if terms == size else 1.0)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
