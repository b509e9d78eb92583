"""Cut tensors into tiles, and decide at which rank each tile's sum starts. Pure.

Floating-point sums depend on their order, and so does rounding to int8. A tile's bounds and its
first rank therefore follow from the list of tensors alone, never from buckets or message sizes.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from lightning_rtx._comm.codecs.format import SIDE, TILE_ELEMENTS, Kind, Message, Tile

_LEAST_COMPRESSED = 1024


@dataclass(frozen=True)
class Layout:
    """One tensor as the ring sees it: `numel` elements in rows of `width`."""

    numel: int
    width: int
    kind: Kind
    first_rank: int = 0
    is_dealt: bool = True
    """False starts all its tiles at `first_rank`, so that one rank ends up with its whole sum."""
    is_sent: bool = True
    """False only takes up room in the buffer."""


def tensor_layout(shape: Sequence[int], kind: Kind) -> Layout:
    """A matrix of the first dimension by the rest. A vector is folded into rows."""
    sides = [side for side in shape if side != 1]
    numel = math.prod(sides)
    is_matrix = len(sides) > 1 and numel > 0 and kind is not Kind.EXACT
    return Layout(numel, numel // sides[0] if is_matrix else SIDE, kind)


def parameter_layout(shape: Sequence[int], kind: Kind) -> Layout:
    """As `tensor_layout`, but biases, gains and tiny matrices travel exact: they cost little."""
    is_small = sum(side > 1 for side in shape) < 2 or math.prod(shape) < _LEAST_COMPRESSED
    return tensor_layout(shape, Kind.EXACT if is_small else kind)


def balance(layouts: Iterable[Layout], world_size: int) -> list[Layout]:
    """Start each tensor at the rank with the least work so far."""
    loads = [0] * world_size
    dealt = []
    for layout in layouts:
        first_rank = loads.index(min(loads))
        dealt.append(Layout(layout.numel, layout.width, layout.kind, first_rank))
        for rank, tile in _deal(dealt[-1], 0, world_size):
            loads[rank] += tile.elements
    return dealt


def ending_at(layout: Layout, rank: int) -> Layout:
    """A sum ends at the rank before the one that starts it."""
    return Layout(layout.numel, layout.width, layout.kind, rank + 1, is_dealt=False)


def chunks(layouts: Iterable[Layout], world_size: int, itemsize: int) -> list[list[Tile]]:
    """The tiles of tensors that lie end to end in one buffer, by the rank that starts them."""
    found: list[list[Tile]] = [[] for _ in range(world_size)]
    offset = 0
    for layout in layouts:
        for rank, tile in _deal(layout, offset, world_size) if layout.is_sent else ():
            # On a sliver the scales would cost more than compression saves.
            pays = tile.nbytes(itemsize) < tile.elements * itemsize
            found[rank].append(tile if pays else tile._replace(kind=Kind.EXACT))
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


def whole_tiles(elements: int) -> int:
    return math.ceil(elements / TILE_ELEMENTS) * TILE_ELEMENTS


def _deal(layout: Layout, offset: int, world_size: int) -> Iterator[tuple[int, Tile]]:
    """Give each rank a run of neighbouring tiles, which its kernels read in memory order."""
    done = 0
    for tile in _tiles(layout, offset):
        yield (layout.first_rank + done * world_size // layout.numel) % world_size, tile
        done += tile.elements * layout.is_dealt


def _tiles(layout: Layout, offset: int) -> Iterator[Tile]:
    width, kind = layout.width, layout.kind
    height, rest = divmod(layout.numel, width)
    for row in range(0, height, SIDE):
        for col in range(0, width, SIDE):
            rows, cols = min(SIDE, height - row), min(SIDE, width - col)
            yield Tile(offset + row * width + col, width, rows, cols, kind)
    if rest:  # the end of a folded vector
        yield Tile(offset + height * width, width, 1, rest, kind)


def _pieces(tile: Tile, limit: int) -> Iterator[Tile]:
    """Only exact tiles get cut, and their elements do not depend on one another."""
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
