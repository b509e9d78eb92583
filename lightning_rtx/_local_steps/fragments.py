"""Deal the rows of parameters out to fragments of about one size. This module is pure."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lightning_rtx._comm.codecs.wire import SIDE

MOST_ELEMENTS = 1 << 21
"""About the most that pass through the card at once."""


class Piece(NamedTuple):
    """Some rows of the parameter that has this number."""

    number: int
    start: int
    stop: int
    numel: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)


def deal(fragments: Sequence[list[Piece]], shapes: Mapping[int, Sequence[int]]) -> None:
    """Add parameters of these shapes, piece by piece, to whichever fragment has least so far."""
    loads = [sum(piece.numel for piece in fragment) for fragment in fragments]
    total = sum(loads) + sum(map(math.prod, shapes.values()))
    most = min(total // (4 * len(fragments)), MOST_ELEMENTS)
    pieces = [piece for number, shape in shapes.items() for piece in _cut(number, shape, most)]
    for piece in sorted(pieces, key=lambda piece: -piece.numel):
        lightest = loads.index(min(loads))
        fragments[lightest].append(piece)
        loads[lightest] += piece.numel


def _cut(number: int, shape: Sequence[int], most: int) -> list[Piece]:
    """Cut between tiles, since a lower tile spends more of its bytes on scales."""
    rows, width = shape[0] if shape else 1, math.prod(shape[1:])
    if not rows * width:
        return []
    step = max(most // width // SIDE, 1) * SIDE
    bounds = [(start, min(start + step, rows)) for start in range(0, rows, step)]
    return [Piece(number, start, stop, (stop - start) * width) for start, stop in bounds]
