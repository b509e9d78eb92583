"""Cut tensors into tiles, and decide at which rank each tile's sum starts. This module is pure.

Floating-point sums depend on their order, and so does rounding to int8. A tile's bounds and its
first rank therefore follow from the list of tensors alone, never from buckets or message sizes.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from lightning_rtx._comm.codecs.wire import EXACT, SIDE, TILE_ELEMENTS, Codec, Message, Tile

_LEAST_COMPRESSED = 1024


@dataclass(frozen=True)
class Layout:
    """Describes one tensor to the ring, as `numel` elements in rows of `width`."""

    numel: int
    width: int
    codec: Codec
    first_rank: int = 0
    is_partitioned: bool = True
    """If false, all tiles start at `first_rank`, so that one rank ends up with the whole sum."""
    is_sent: bool = True
    """If false, the tensor only takes up room in the buffer."""


def tensor_layout(shape: Sequence[int], codec: Codec) -> Layout:
    """View a tensor as a matrix of its first dimension by the rest, or fold a vector into rows."""
    sides = [side for side in shape if side != 1]
    numel = math.prod(sides)
    is_matrix = len(sides) > 1 and numel > 0 and codec.is_lossy
    return Layout(numel, numel // sides[0] if is_matrix else SIDE, codec)


def parameter_layout(shape: Sequence[int], codec: Codec) -> Layout:
    """Lay out a gradient. Biases, gains and tiny matrices travel exact, as they cost little."""
    is_small = sum(side > 1 for side in shape) < 2 or math.prod(shape) < _LEAST_COMPRESSED
    return tensor_layout(shape, EXACT if is_small else codec)


def balance(layouts: Iterable[Layout], world_size: int) -> list[Layout]:
    """Start each tensor at the rank with the least work so far."""
    loads = [0] * world_size
    balanced = []
    for layout in layouts:
        first_rank = loads.index(min(loads))
        balanced.append(Layout(layout.numel, layout.width, layout.codec, first_rank))
        for rank, tile in _partition(balanced[-1], 0, world_size):
            loads[rank] += tile.elements
    return balanced


def ending_at(layout: Layout, rank: int) -> Layout:
    """Make a tensor's whole sum end at `rank`, by starting it at the next one."""
    return Layout(layout.numel, layout.width, layout.codec, rank + 1, is_partitioned=False)


def chunks(layouts: Iterable[Layout], world_size: int, itemsize: int) -> list[list[Tile]]:
    """Cut tensors that lie end to end in a buffer into tiles, listed by their first rank."""
    found: list[list[Tile]] = [[] for _ in range(world_size)]
    offset = 0
    for layout in layouts:
        if layout.is_sent:
            for rank, tile in _partition(layout, offset, world_size):
                # On a sliver the scales would cost more than compression saves.
                pays = tile.nbytes(itemsize) < tile.elements * itemsize
                found[rank].append(tile if pays else tile._replace(codec=EXACT))
        offset += layout.numel
    return found


def cut_messages(chunk: Sequence[Tile], limit: int, itemsize: int) -> list[Message]:
    """Fill messages of at most `limit` elements, which must hold any compressed tile."""
    groups: list[list[Tile]] = []
    room = 0
    for tile in chunk:
        for piece in _pieces(tile, limit):
            if piece.elements > room:
                groups.append([])
                room = limit
            groups[-1].append(piece)
            room -= piece.elements
    return [Message.of(group, itemsize) for group in groups]


def cut_evenly(chunk: Sequence[Tile], count: int, itemsize: int) -> list[Message]:
    """Cut a chunk into `count` messages of about one size, or fewer if it has too few tiles."""
    groups: list[list[Tile]] = [[] for _ in range(count)]
    total, done = sum(tile.elements for tile in chunk), 0
    for tile in chunk:
        groups[done * count // total].append(tile)
        done += tile.elements
    return [Message.of(group, itemsize) for group in groups if group]


def whole_tiles(elements: int) -> int:
    """Round a number of elements up to a multiple of a full tile."""
    return math.ceil(elements / TILE_ELEMENTS) * TILE_ELEMENTS


def _partition(layout: Layout, offset: int, world_size: int) -> Iterator[tuple[int, Tile]]:
    """Give each rank a run of neighbouring tiles, which its kernels read in memory order."""
    done = 0
    for tile in _tiles(layout, offset):
        yield (layout.first_rank + done * world_size // layout.numel) % world_size, tile
        if layout.is_partitioned:
            done += tile.elements


def _tiles(layout: Layout, offset: int) -> Iterator[Tile]:
    width, codec = layout.width, layout.codec
    height, rest = divmod(layout.numel, width)
    for row in range(0, height, SIDE):
        for col in range(0, width, SIDE):
            rows, cols = min(SIDE, height - row), min(SIDE, width - col)
            yield Tile(offset + row * width + col, width, rows, cols, codec)
    if rest:  # the end of a folded vector
        yield Tile(offset + height * width, width, 1, rest, codec)


def _pieces(tile: Tile, limit: int) -> Iterator[Tile]:
    """Split a tile that exceeds `limit`. Only an exact one can, and it has no shared scales."""
    if tile.elements <= limit:
        yield tile
        return
    rows, cols = max(1, limit // tile.cols), min(limit, tile.cols)
    for row in range(0, tile.rows, rows):
        for col in range(0, tile.cols, cols):
            yield tile._replace(
                offset=tile.offset + row * tile.stride + col,
                rows=min(rows, tile.rows - row),
                cols=min(cols, tile.cols - col),
            )
