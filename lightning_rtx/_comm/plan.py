"""Plan the exchange of a buffer once, by binding its schedule to kernels, and cache the plan."""

import math
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from lightning_rtx._comm import tiling
from lightning_rtx._comm.codecs.protocols import Kernel, Kernels
from lightning_rtx._comm.codecs.wire import EXACT, SIDE, Codec, Message, Op
from lightning_rtx._comm.schedule import Hop, Part, direct_schedule, ring_schedule

# Elements in a ring's message when the user does not choose. Below the least, the fixed cost of a
# hop dominates. Above the most, the first encode and the last decode keep the link idle for too
# long. A card encodes a million elements in a fiftieth of the time that its host needs for one hop.
_LEAST_ELEMENTS = {"cpu": 1 << 16, "cuda": 1 << 23}
_MOST_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 24}
_MOST_IN_PLACE = 1 << 21
"""The most on a CPU for messages that travel in place, which are neither encoded nor decoded."""
_CUDA_ROUND_BITS = 8 << 25
"""On a card, a direct round takes a whole bucket, or else about 32 MiB of its encoded bytes."""
_LAST_ROUNDS = 4

T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    """One rank's hops and kernels for the exchange of one buffer. It is reused at each step."""

    hops: Sequence[Hop]
    kernels: dict[Message, Kernel]
    numel: int
    is_lossy: bool
    is_direct: bool
    streams: int
    outgoing_bytes: int
    """The size of a stream's buffer for what it sends."""
    incoming_bytes: int
    tag: int
    """Ranks that exchange the same tensors have the same tag. Where gloo sends point to point,
    ranks that are out of step therefore time out, and never take another buffer's bytes."""


@dataclass(frozen=True)
class ExchangePlanner:
    """Makes the plans of one rank of one ring, for buffers on one device."""

    kernels: Callable[[torch.dtype], Kernels]
    device: torch.device
    rank: int
    world_size: int
    is_direct: bool
    streams: int
    buffer_size: int | None
    serial: int
    """The number of this ring among those that share its group."""

    def plan(
        self,
        layouts: Sequence[tiling.Layout],
        dtype: torch.dtype,
        part: Part = Part.BOTH,
        *,
        is_last: bool = False,
    ) -> Plan:
        """Plan the exchange of tensors that lie end to end in one buffer.

        `is_last` says that no backward is left to overlap it.
        """
        tag = zlib.crc32(repr((self.serial, tuple(layouts), dtype)).encode()) >> 2 | 1 << 30
        numel = sum(layout.numel for layout in layouts)
        sent = [layout for layout in layouts if layout.is_sent]
        codec = next((layout.codec for layout in sent if layout.codec.is_lossy), EXACT)
        is_direct = self.is_direct
        is_plain = part is Part.BOTH and not codec.is_lossy and len(sent) == len(layouts)
        if is_plain and (is_direct or self.world_size == 2):
            # An exact sum in rank order is the same at any owner, and so is a sum of two terms. So
            # each rank may own one run of the buffer, which on two ranks then travels in place.
            is_direct, layouts = True, [tiling.Layout(numel, SIDE, EXACT)]
        chunks = self._messages_by_chunk(layouts, codec, dtype, is_direct, is_last)
        is_lossy = any(message.codec.is_lossy for chunk in chunks for message in chunk)
        if is_direct:
            itemsize = None if is_lossy else dtype.itemsize
            hops = direct_schedule(chunks, self.rank, self.streams, part, itemsize)
        else:
            hops = ring_schedule(chunks, self.rank, self.streams, part)
        passed = {hop.send for hop in hops if hop.opens} | {
            hop.receive for hop in hops if hop.op is not None
        }
        kept = [hop for hop in hops if hop.op in (Op.ACCUMULATE, Op.FINISH) or hop.forwards]
        sizes = [hop.send_bytes for hop in hops if not hop.send_from]
        kernels = self.kernels(dtype)
        return Plan(
            hops=hops,
            kernels={m: kernels.bind(m, dtype, self.device) for m in passed if m is not None},
            numel=numel,
            is_lossy=is_lossy,
            is_direct=is_direct,
            streams=min(self.streams, max(map(len, chunks))),
            outgoing_bytes=max(sizes + [hop.receive_bytes for hop in kept], default=0),
            incoming_bytes=max((h.receive_bytes for h in hops if not h.receive_into), default=0),
            tag=tag,
        )

    def _messages_by_chunk(
        self,
        layouts: Sequence[tiling.Layout],
        codec: Codec,
        dtype: torch.dtype,
        is_direct: bool,
        is_last: bool,
    ) -> list[list[Message]]:
        """Give each chunk's messages."""
        chunks = tiling.chunks(layouts, self.world_size, dtype.itemsize)
        if (limit := self.buffer_size) is not None:
            limit = tiling.whole_tiles(limit) if codec.is_lossy else limit
            return [tiling.cut_messages(chunk, limit, dtype.itemsize) for chunk in chunks]
        numel = sum(layout.numel for layout in layouts if layout.is_sent)
        bits = codec.bits or 8 * dtype.itemsize
        if is_direct and self.device.type == "cuda":
            rounds = max(1, round(numel * bits / _CUDA_ROUND_BITS))
            if is_last:  # so that at least its kernels overlap its transfers
                rounds = max(rounds, min(numel // _LEAST_ELEMENTS["cuda"], _LAST_ROUNDS))
        else:
            # A direct round is as large on any number of ranks, and so there are as many calls.
            ranks = 2 if is_direct else self.world_size
            # Each stream gets work, and its buffers stay smaller than its share of the gradients.
            parts = self.streams * max(ranks, 4 // min(4, 8 * dtype.itemsize // bits))
            least, most = _LEAST_ELEMENTS[self.device.type], _MOST_ELEMENTS[self.device.type]
            if is_direct and self.world_size == 2 and not codec.is_lossy:
                parts, most = self.streams * ranks, max(most, _MOST_IN_PLACE)
            rounds = math.ceil(numel / ranks / min(max(numel // parts + 1, least), most))
        return [tiling.cut_evenly(chunk, rounds, dtype.itemsize) for chunk in chunks]


class PlanCache(Generic[T]):
    """Keeps the plans of the `size` most recently used buckets, since planning is slow."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: OrderedDict[Hashable, tuple[Hashable, T]] = OrderedDict()

    def get(self, contents: Hashable, make: Callable[[], T], slot: int | None = None) -> T:
        """Give the plans of a bucket with these contents, from `make` if they are new.

        New contents in a `slot` replace its old ones, whose plans are then freed at once.
        """
        key = contents if slot is None else slot
        entry = self._entries.get(key)
        if entry is None or entry[0] != contents:
            entry = self._entries[key] = contents, make()
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
        self._entries.move_to_end(key)
        return entry[1]
