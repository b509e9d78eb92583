"""Plan the exchange of a buffer once, by binding its schedule to kernels, and cache the plan."""

import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from lightning_rtx._comm import tiling
from lightning_rtx._comm.codecs import Kernel, Kernels
from lightning_rtx._comm.codecs.wire import EXACT, Message
from lightning_rtx._comm.schedule import Hop, Part, schedule

# Elements in a message when the user does not choose. Below the least, the fixed cost of a hop
# dominates. Above the most, the first encode and the last decode keep the link idle for too long.
# A card encodes a million elements in a fiftieth of the time that its host needs for one hop.
_LEAST_ELEMENTS = {"cpu": 1 << 16, "cuda": 1 << 23}
_MOST_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 24}
_SLOT_ALIGNMENT = 256

T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    """One rank's hops and kernels for the exchange of one buffer. It is reused at each step."""

    hops: Sequence[Hop]
    kernels: dict[Message, Kernel]
    numel: int
    is_lossy: bool
    streams: int
    slot_bytes: int
    """The size of a wire buffer, which holds the largest message."""
    tag: int
    """Ranks that exchange the same tensors have the same tag. Over gloo, ranks that are out of step
    therefore time out, and never take another buffer's bytes for this one's."""


@dataclass(frozen=True)
class ExchangePlanner:
    """Makes the plans of one rank of one ring, for buffers on one device."""

    kernels: Kernels
    device: torch.device
    rank: int
    world_size: int
    streams: int
    buffer_size: int | None
    serial: int
    """The number of this ring among those that share its group."""

    def plan(
        self, layouts: Sequence[tiling.Layout], dtype: torch.dtype, part: Part = Part.BOTH
    ) -> Plan:
        """Plan the exchange of tensors that lie end to end in one buffer."""
        numel = sum(layout.numel for layout in layouts)
        limit = self._message_limit([layout for layout in layouts if layout.is_sent], dtype)
        chunks = [
            tiling.cut_messages(chunk, limit, dtype.itemsize)
            for chunk in tiling.chunks(layouts, self.world_size, dtype.itemsize)
        ]
        messages = [message for chunk in chunks for message in chunk]
        largest = max((message.nbytes for message in messages), default=0)
        return Plan(
            hops=schedule(chunks, self.rank, self.streams, part),
            kernels={m: self.kernels.bind(m, dtype, self.device) for m in messages},
            numel=numel,
            is_lossy=any(message.codec.is_lossy for message in messages),
            streams=min(self.streams, max(map(len, chunks))),
            slot_bytes=-(-largest // _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT,
            tag=zlib.crc32(repr((self.serial, tuple(layouts), dtype)).encode()) >> 2 | 1 << 30,
        )

    def _message_limit(self, layouts: Sequence[tiling.Layout], dtype: torch.dtype) -> int:
        codec = next((layout.codec for layout in layouts if layout.codec.is_lossy), EXACT)
        if self.buffer_size is not None:
            return tiling.whole_tiles(self.buffer_size) if codec.is_lossy else self.buffer_size
        # Each stream gets work, and its three buffers stay smaller than its share of the gradients.
        shrinks = min(4, 8 * dtype.itemsize // codec.bits) if codec.is_lossy else 1
        parts = self.streams * max(self.world_size, 4 // shrinks)
        least, most = _LEAST_ELEMENTS[self.device.type], _MOST_ELEMENTS[self.device.type]
        numel = sum(layout.numel for layout in layouts)
        return tiling.whole_tiles(min(max(numel // parts + 1, least), most))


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
