"""The wire format, as plain data. docs/ring.md describes it for readers.

A message is its tiles, one after another, with no header and no padding. An exact tile is its
values, row by row, in the gradient's own dtype. An int8 tile of r rows and c columns is:

    r * c bytes   the values q, row by row, in -127..127
    c bytes       column scales, each the exponent field of an fp32; 255 stands for NaN
    r bytes       the low bytes of the bf16 row scales
    r bytes       their high bytes (two planes, so that nothing needs alignment)

A value decodes to (q * row scale) * column scale, clamped to the dtype's finite range. The first
product has 15 significant bits and the second moves the exponent, so all decoders agree.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

SIDE = 128
TILE_ELEMENTS = SIDE * SIDE
LEVELS = 127

MAX_EXPONENT = 253  # the largest column scale whose reciprocal is a normal number
NAN_EXPONENT = 255
MIN_ROW_SCALE = 0x0080  # the least normal bf16: its reciprocal is finite
NAN_ROW_SCALE = 0x7FC0

ALIGNMENT = 16


class Kind(IntEnum):
    """How a tile's values are written."""

    EXACT = 0
    INT8 = 1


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
        return self.elements + self.cols + 2 * self.rows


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


class Mix(NamedTuple):
    """The sum of a hop: (received * wire + data * local) / divisor."""

    wire: float = 1.0
    local: float = 1.0
    divisor: float = 1.0
