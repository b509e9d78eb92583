"""List one rank's transfers for the all-reduce of one buffer. This module is pure.

Chunk k holds the messages whose sum ends at rank k - 1, their owner. A round takes one message from
each chunk through a reduce-scatter and an all-gather. The ring needs n - 1 hops for each half, and
the direct exchange one. `streams` rounds are under way at once and take turns, so that one is on
the link while another is in the codec.

Every rank lists its hops in the same order, and what a hop sends to a rank is what that rank's same
hop receives. So the schedule needs no tags, and cannot deadlock where a send waits for its receive.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from itertools import accumulate, zip_longest

from lightning_rtx._comm.codecs.wire import ALIGNMENT, Message, Mix, Op

_Round = Sequence[Message | None]


@dataclass(frozen=True)
class Hop:
    """One transfer, with the passes before and after it. Either message may be None."""

    stream: int
    """Hops of one stream share their buffers, and run one after another."""
    sends: list[int]
    """The bytes for each rank. They lie end to end, as `all_to_all_single` takes them."""
    receives: list[int]
    send: Message | None
    opens: Mix | None
    """The message starts here, and is encoded with this. With None, the last hop has left it."""
    receive: Message | None
    op: Op | None
    """What to do with the received message."""
    mix: Mix
    forwards: bool = False
    """The received bytes are sent on unchanged in the stream's next hop."""
    adopts: bool = False
    """The sender replaces its own values by what the others will decode."""
    copies: int = 1
    """The number of ranks that get the whole of `send`."""
    send_from: slice | None = None
    """The bytes of the gradients that are sent where they lie, with no pass."""
    receive_into: slice | None = None

    @cached_property
    def send_bytes(self) -> int:
        return sum(self.sends)

    @cached_property
    def receive_bytes(self) -> int:
        return sum(self.receives)

    @cached_property
    def send_spans(self) -> list[tuple[int, slice]]:
        """Each rank that gets anything, with the place of its bytes."""
        return _spans(self.sends)

    @cached_property
    def receive_spans(self) -> list[tuple[int, slice]]:
        return _spans(self.receives)


class Part(Enum):
    """Says whether a plan runs the whole all-reduce or one half of it."""

    BOTH = "all-reduce"
    SCATTER = "reduce-scatter"
    GATHER = "all-gather"


def ring_schedule(
    chunks: Sequence[Sequence[Message]], rank: int, streams: int, part: Part = Part.BOTH
) -> list[Hop]:
    """List the hops of `rank` round a ring. The sum of `chunks[k]` starts at rank k."""
    size = len(chunks)
    first = size - 1 if part is Part.GATHER else 0
    steps = range(first, size - 1 if part is Part.SCATTER else 2 * (size - 1))

    def hop(messages: _Round, step: int) -> Hop:
        op = Op.ACCUMULATE if step < size - 2 else Op.FINISH if step == size - 2 else Op.DECODE
        send, receive = messages[(rank - step) % size], messages[(rank - step - 1) % size]
        return Hop(
            stream=0,
            sends=[_nbytes(send) if r == (rank + 1) % size else 0 for r in range(size)],
            receives=[_nbytes(receive) if r == (rank - 1) % size else 0 for r in range(size)],
            send=send,
            opens=Mix() if step == steps[0] else None,
            receive=receive,
            op=op,
            mix=Mix() if op is Op.DECODE else _partial_sum(step + 2, size),
            forwards=op is Op.DECODE and step < 2 * size - 3,
            adopts=part is Part.GATHER and step == steps[0] and _is_lossy(send),
        )

    rounds = [[hop(messages, step) for step in steps] for messages in zip_longest(*chunks)]
    return _take_turns(rounds, streams)


def direct_schedule(
    chunks: Sequence[Sequence[Message]],
    rank: int,
    streams: int,
    part: Part = Part.BOTH,
    itemsize: int | None = None,
) -> list[Hop]:
    """List the hops of `rank` straight to the owners and back, each of which is an all-to-all.

    Given the gradients' `itemsize`, a message that is a plain run of them travels in place.
    """
    by_owner = zip_longest(*chunks[1:], chunks[0])
    return _take_turns([_direct_round(each, rank, part, itemsize) for each in by_owner], streams)


def _direct_round(by_owner: _Round, rank: int, part: Part, itemsize: int | None) -> list[Hop]:
    size, own = len(by_owner), by_owner[rank]
    peers = size - 1
    unit = ALIGNMENT if peers > 1 else 1  # each message in a buffer must start aligned
    rooms = [-(-_nbytes(message) // unit) * unit for message in by_owner]
    of_theirs = [0 if r == rank else room for r, room in enumerate(rooms)]
    of_own = [0 if r == rank else rooms[rank] for r in range(size)]
    others = [message for r, message in enumerate(by_owner) if message and r != rank]
    theirs = Message.joined(others, [room for room in of_theirs if room]) if others else None
    their_span = theirs.plain_range(itemsize) if itemsize and theirs else None
    own_span = own.plain_range(itemsize) if itemsize and own and peers == 1 else None
    scale = _power_of_two(size)
    mix = Mix(1 / scale, 1 / scale, size / scale, peers, rank, rooms[rank] if peers > 1 else 0)
    scatter = Hop(
        stream=0,
        sends=of_theirs,
        receives=of_own,
        send=theirs,
        opens=None if their_span else Mix(),
        receive=own,
        op=Op.SUM if own_span or part is Part.SCATTER else Op.FINISH,
        mix=mix,
        send_from=their_span,
    )
    gather = Hop(
        stream=0,
        sends=of_own,
        receives=of_theirs,
        send=own,
        opens=mix if part is Part.GATHER and not own_span else None,
        receive=theirs,
        op=None if their_span else Op.DECODE,
        mix=Mix(),
        adopts=part is Part.GATHER and _is_lossy(own),
        copies=peers,
        send_from=own_span,
        receive_into=their_span,
    )
    return {Part.BOTH: [scatter, gather], Part.SCATTER: [scatter], Part.GATHER: [gather]}[part]


def _take_turns(rounds: Sequence[Sequence[Hop]], streams: int) -> list[Hop]:
    """Interleave the hops of each `streams` rounds, and give each of those rounds a stream."""
    return [
        replace(hop, stream=stream)
        for first in range(0, len(rounds), streams)
        for turn in zip(*rounds[first : first + streams], strict=True)
        for stream, hop in enumerate(turn)
    ]


def _is_lossy(message: Message | None) -> bool:
    return message is not None and message.codec.is_lossy


def _nbytes(message: Message | None) -> int:
    return message.nbytes if message else 0


def _spans(sizes: Sequence[int]) -> list[tuple[int, slice]]:
    places = enumerate(zip(sizes, accumulate(sizes), strict=True))
    return [(rank, slice(end - size, end)) for rank, (size, end) in places if size]


def _partial_sum(terms: int, size: int) -> Mix:
    """Add term number `terms` to a partial sum.

    A sum travels divided by the power of two at or above its number of terms. That rounds nothing,
    and keeps it within the range of its terms, so fp16 does not overflow on the way to a mean.
    """
    before, after = _power_of_two(terms - 1), _power_of_two(terms)
    return Mix(before / after, 1 / after, size / after if terms == size else 1.0)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
