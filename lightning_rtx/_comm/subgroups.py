"""Who exchanges with whom when a mean is taken in several legs. Pure."""

from dataclasses import dataclass, replace
from itertools import pairwise

from lightning_rtx._comm import tiling
from lightning_rtx._comm.codecs.format import Kind
from lightning_rtx._comm.schedule import Part


@dataclass(frozen=True)
class Stage:
    """One pass among teams of `size` ranks, whose numbers are `stride` apart."""

    stride: int
    size: int
    part: Part

    def place(self, rank: int) -> int:
        return rank // self.stride % self.size

    def subgroups(self, world_size: int) -> list[list[int]]:
        firsts = (rank for rank in range(world_size) if not self.place(rank))
        return [[first + step * self.stride for step in range(self.size)] for first in firsts]


def stages_to_owners(world_size: int, degree: int, machine_size: int) -> list[Stage]:
    """Each piece's mean ends at its owner in every group of `degree` ranks.

    Neighbours come first, so what crosses between machines has been summed inside them. Of
    `degree` and `machine_size`, one must divide the other.
    """
    bounds = sorted({1, degree, machine_size, world_size})
    return [
        Stage(low, high // low, Part.SCATTER if high <= degree else Part.BOTH)
        for low, high in pairwise(bounds)
    ]


def stages_to_all(world_size: int, machine_size: int) -> list[Stage]:
    """The owners are a machine's ranks, and they hand their means round at the end."""
    return [
        *stages_to_owners(world_size, machine_size, machine_size),
        Stage(1, machine_size, Part.GATHER),
    ]


def layout_on(
    stage: Stage, layout: tiling.Layout, owner: int, rank: int, degree: int
) -> tiling.Layout:
    """How `rank` handles, on this leg, a piece that `owner` is to have."""
    settled = min(
        stage.stride, degree
    )  # earlier legs have left each rank only these owners' pieces
    if owner % settled != rank % settled or not layout.numel:
        return replace(layout, is_sent=False)
    if stage.part is Part.BOTH:
        return layout
    if stage.part is Part.GATHER:
        layout = replace(layout, kind=Kind.EXACT)
    return tiling.ending_at(layout, stage.place(owner))
