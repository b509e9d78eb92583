"""The wire format, as plain data. docs/ring.md describes it for readers.

A message is its tiles, one after another, with no header. An exact tile is its values, row by row,
in the gradient's own dtype, and a bf16 tile the same in bf16. A scaled tile of r rows and c columns
is:

    r rows        the values q: int8 in -127..127, fp16, or int4 in -7..7, two to a byte and the
                  first in the low bits
    c bytes       column scales, each the exponent field of an fp32; 255 stands for NaN
    r bytes       the low bytes of the bf16 row scales
    r bytes       their high bytes (two planes, so that nothing needs alignment)

A value decodes to (q * row scale) * column scale, clamped to the dtype's finite range. The first
product has at most 15 significant bits and the second moves the exponent, so all decoders agree.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

SIDE = 128
TILE_ELEMENTS = SIDE * SIDE

MAX_EXPONENT = 253  # the largest column scale whose reciprocal is a normal number
NAN_EXPONENT = 255
MIN_ROW_SCALE = 0x0080  # the least normal bf16: its reciprocal is finite
NAN_ROW_SCALE = 0x7FC0

ALIGNMENT = 16


class Kind(IntEnum):
    """How a tile's values are written."""

    EXACT = 0
    INT8 = 1
    INT4 = 2
    FP16 = 3
    BF16 = 4

    def row_bytes(self, cols: int) -> int:
        return cols if self is Kind.INT8 else (cols + 1) // 2 if self is Kind.INT4 else 2 * cols


LEVELS = {Kind.INT8: 127, Kind.INT4: 7, Kind.FP16: 2**15}
"""The scaled kinds, and the most that a value reaches. fp16's row scale is a power of two, so that
a value that fp16 can hold is not rounded."""
BF16_MAX = (2 - 2**-7) * 2.0**127


class Tile(NamedTuple):
    """At most 128 x 128 elements of a flat buffer."""

    offset: int
    stride: int
    rows: int
    cols: int
    kind: Kind

    @property
    def elements(self) -> int:
        return self.rows * self.cols

    def nbytes(self, itemsize: int) -> int:
        if self.kind is Kind.EXACT:
            return self.elements * itemsize
        scales = self.cols + 2 * self.rows if self.kind in LEVELS else 0
        padding = self.cols % 2 * (self.kind is Kind.FP16)  # keeps the next tile's values aligned
        return self.rows * self.kind.row_bytes(self.cols) + scales + padding


@dataclass(frozen=True, eq=False)
class Message:
    """Tiles that travel together. `positions` are their byte offsets on the wire."""

    tiles: tuple[Tile, ...]
    positions: tuple[int, ...]
    nbytes: int
    raw_nbytes: int
    """What the same elements take in their own dtype."""

    @classmethod
    def of(cls, tiles: Iterable[Tile], itemsize: int) -> "Message":
        # Sizes with more factors of two go first. Each tile then starts at a multiple of the
        # power of two in its own size, which aligns exact values and whole tiles without padding.
        def alignment(tile: Tile) -> int:
            size = tile.nbytes(itemsize)
            return min(size & -size, ALIGNMENT)

        ordered = tuple(sorted(tiles, key=alignment, reverse=True))
        positions, end = [], 0
        for tile in ordered:
            positions.append(end)
            end += tile.nbytes(itemsize)
        raw_nbytes = itemsize * sum(tile.elements for tile in ordered)
        return cls(ordered, tuple(positions), end, raw_nbytes)

    @property
    def kind(self) -> Kind:
        """The one kind among its tiles beside the exact one, if there is any."""
        return max(tile.kind for tile in self.tiles)

    def table(self) -> list[tuple[int, ...]]:
        """A row for each tile, for compiled kernels: the tile's fields, then its position."""
        return [(*tile, at) for tile, at in zip(self.tiles, self.positions, strict=True)]


class Op(IntEnum):
    """What one pass over a message does. `data` is the flat buffer; the others are wire bytes."""

    ENCODE = 0
    """target = encode(data)"""
    ACCUMULATE = 1
    """target = encode(mix(decode(source), data))"""
    FINISH = 2
    """As ACCUMULATE, and then data = decode(target)."""
    DECODE = 3
    """data = decode(source)"""
    RESIDUE = 4
    """data += decode(source) * mix.wire - decode(target) * mix.local. Exact tiles become zero."""


class Mix(NamedTuple):
    """The sum of a hop: (received * wire + data * local) / divisor."""

    wire: float = 1.0
    local: float = 1.0
    divisor: float = 1.0
