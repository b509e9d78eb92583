"""A schedule bound to kernels: all that can be prepared before a buffer is exchanged."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lightning_rtx._comm import tiling
from lightning_rtx._comm.codecs.format import Kind, Message
from lightning_rtx._comm.codecs.interface import Codec, Kernel
from lightning_rtx._comm.schedule import Hop, Part, schedule

# Elements in a message when the user does not choose. Below the least, the fixed cost of a hop
# dominates. Above the most, the first encode and the last decode keep the link idle for too long.
# A card encodes a million elements in a fiftieth of the time that its host needs for one hop.
_LEAST_ELEMENTS = {"cpu": 1 << 16, "cuda": 1 << 23}
_MOST_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 24}
_SLOT_ALIGNMENT = 256


@dataclass(frozen=True)
class Plan:
    hops: Sequence[Hop]
    kernels: dict[Message, Kernel]
    numel: int
    is_lossy: bool
    streams: int
    slot_bytes: int
    """Room for the largest message."""
    tag: int
    """The same on ranks that exchange the same tensors. Where a transport has tags, ranks that are
    out of step therefore time out, and never read each other's bytes as their own."""


@dataclass(frozen=True)
class ExchangePlanner:
    codec: Codec
    device: torch.device
    rank: int
    world_size: int
    streams: int
    buffer_size: int | None
    serial: int
    """Tells apart the rings that share a group."""

    def plan(
        self, layouts: Sequence[tiling.Layout], dtype: torch.dtype, part: Part = Part.BOTH
    ) -> Plan:
        """The exchange of tensors that lie end to end in one buffer."""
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
            kernels={m: self.codec.bind(m, dtype, self.device) for m in messages},
            numel=numel,
            is_lossy=any(message.kind is not Kind.EXACT for message in messages),
            streams=min(self.streams, max(map(len, chunks))),
            slot_bytes=-(-largest // _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT,
            tag=zlib.crc32(repr((self.serial, tuple(layouts), dtype)).encode()) >> 2 | 1 << 30,
        )

    def _message_limit(self, layouts: Sequence[tiling.Layout], dtype: torch.dtype) -> int:
        kind = max((layout.kind for layout in layouts), default=Kind.EXACT)
        compresses = kind is not Kind.EXACT
        if self.buffer_size is not None:
            return tiling.whole_tiles(self.buffer_size) if compresses else self.buffer_size
        # Each stream gets work, and its three buffers stay smaller than its share of the gradients.
        shrinks = min(4, 2 * dtype.itemsize // kind.row_bytes(2)) if compresses else 1
        parts = self.streams * max(self.world_size, 4 // shrinks)
        least, most = _LEAST_ELEMENTS[self.device.type], _MOST_ELEMENTS[self.device.type]
        numel = sum(layout.numel for layout in layouts)
        return tiling.whole_tiles(min(max(numel // parts + 1, least), most))
