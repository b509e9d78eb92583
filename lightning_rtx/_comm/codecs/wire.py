"""The structure of a message, as plain data that is the same for every codec.

A message is its tiles, one after another, with no header. An exact tile is its values, row by row,
in the gradient's own dtype. `formats` defines the bytes of the other tiles.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar, NamedTuple

SIDE = 128
TILE_ELEMENTS = SIDE * SIDE
ALIGNMENT = 16


@dataclass(frozen=True)
class Codec:
    """A format in which a tile's values travel. The base class sends them unchanged."""

    name: str
    """The value of `ring.compression` that selects it."""
    number: int
    """Identifies it to the compiled kernels."""
    bits: int
    """The size of a value without its scales. Zero stands for the size of the gradient's dtype."""
    tolerance: float = 0.02
    """The relative error that the self-check allows, for each root of the world size."""
    decay: float = 1.0
    """The part of a residual that error feedback adds to the next gradient."""
    is_lossy: ClassVar[bool] = False

    def nbytes(self, rows: int, cols: int, itemsize: int) -> int:
        """The size on the wire of a tile whose gradient takes `itemsize` bytes for each value."""
        return rows * cols * itemsize


EXACT = Codec("none", number=0, bits=0, tolerance=1e-4)


class Tile(NamedTuple):
    """A block of at most 128 x 128 elements of a flat buffer, which is encoded as a unit."""

    offset: int
    stride: int
    rows: int
    cols: int
    codec: Codec

    @property
    def elements(self) -> int:
        return self.rows * self.cols

    def nbytes(self, itemsize: int) -> int:
        return self.codec.nbytes(self.rows, self.cols, itemsize)


@dataclass(frozen=True, eq=False)
class Message:
    """A group of tiles that travel in one send. `positions` are their byte offsets on the wire."""

    tiles: tuple[Tile, ...]
    positions: tuple[int, ...]
    nbytes: int
    raw_nbytes: int
    """What the same elements take in their own dtype."""
    padding: int = 0
    """The part of `nbytes` that lies between joined messages, and holds nothing."""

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

    @classmethod
    def joined(cls, messages: Sequence["Message"], sizes: Sequence[int]) -> "Message":
        """Lay messages end to end, each in a room of its size, so that one launch serves all."""
        tiles: list[Tile] = []
        positions: list[int] = []
        start = 0
        for message, size in zip(messages, sizes, strict=True):
            tiles += message.tiles
            positions += [start + position for position in message.positions]
            start += size
        raw_nbytes = sum(message.raw_nbytes for message in messages)
        padding = start - sum(message.nbytes for message in messages)
        return cls(tuple(tiles), tuple(positions), start, raw_nbytes, padding)

    def plain_range(self, itemsize: int) -> slice | None:
        """If the message is a plain copy of a run of the buffer, give that run in bytes."""
        start = self.tiles[0].offset * itemsize
        for tile, position in zip(self.tiles, self.positions, strict=True):
            is_run = tile.rows == 1 or tile.cols == tile.stride
            if tile.codec.is_lossy or not is_run or tile.offset * itemsize != start + position:
                return None
        return None if self.padding else slice(start, start + self.nbytes)

    @property
    def codec(self) -> Codec:
        """The codec of its lossy tiles, which all have the same one, or else `EXACT`."""
        return next((tile.codec for tile in self.tiles if tile.codec.is_lossy), EXACT)

    def table(self) -> list[tuple[int, ...]]:
        """Describe each tile to the compiled kernels by its fields and then its position."""
        places = zip(self.tiles, self.positions, strict=True)
        return [(*tile[:4], tile.codec.number, position) for tile, position in places]


class Op(IntEnum):
    """Says what one pass over a message does. `data` is the gradient, and the rest wire bytes."""

    ENCODE = 0
    """target = encode(data)"""
    ACCUMULATE = 1
    """target = encode(mix(decode(source), data))"""
    FINISH = 2
    """As ACCUMULATE, and then data = decode(target)."""
    DECODE = 3
    """data = decode(source)"""
    SUM = 4
    """data = mix(decode(source), data)"""


class Mix(NamedTuple):
    """Says how a pass adds: (each received * wire + data * local) / divisor, in fp32."""

    wire: float = 1.0
    local: float = 1.0
    divisor: float = 1.0
    peers: int = 1
    """`source` holds one version of the message from each peer, and `target` gets a copy for each.

    DECODE and ACCUMULATE take one peer only.
    """
    place: int = 1
    """The terms are added in order, and `data` comes after this many of the peers'."""
    pitch: int = 0
    """The distance between two versions or copies, in bytes. It is a multiple of `ALIGNMENT`."""
