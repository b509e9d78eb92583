"""Reduce in stages, each within subgroups of ranks, so that fewer bytes cross between machines."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_rtx._comm import tiling
from lightning_rtx._comm.codecs.feedback import Feedback
from lightning_rtx._comm.codecs.wire import EXACT
from lightning_rtx._comm.engine import RingEngine
from lightning_rtx._comm.plan import Plan
from lightning_rtx._comm.schedule import Part

Piece = tuple[tiling.Layout, int]
"""A dim-0 shard of a tensor, and the rank that owns it within a sharding group."""


class Hierarchy(NamedTuple):
    """Asks for a sum inside each machine first, of which each rank takes a part to the others.

    `machine_size` is the number of ranks on a machine, and `in_flight` that of buckets in a stage.
    """

    machine_size: int
    in_flight: int


def row_counts(rows: int, degree: int) -> list[int]:
    """Count the rows of each of `degree` shards, as `torch.chunk` splits them."""
    most = math.ceil(rows / degree)
    return [max(0, min(most, rows - owner * most)) for owner in range(degree)]


@dataclass(frozen=True)
class Stage:
    """One pass within subgroups of `size` ranks, whose numbers are `stride` apart."""

    stride: int
    size: int
    part: Part

    def index_of(self, rank: int) -> int:
        return rank // self.stride % self.size

    def subgroups(self, world_size: int) -> list[list[int]]:
        firsts = (rank for rank in range(world_size) if not self.index_of(rank))
        return [[first + step * self.stride for step in range(self.size)] for first in firsts]


def stages_to_owners(world_size: int, degree: int, machine_size: int) -> list[Stage]:
    """List the stages that leave each piece's mean at its owner in every group of `degree` ranks.

    Neighbours come first, so what crosses between machines has been summed inside them. Of
    `degree` and `machine_size`, one must divide the other.
    """
    bounds = sorted({1, degree, machine_size, world_size})
    return [
        Stage(low, high // low, Part.SCATTER if high <= degree else Part.BOTH)
        for low, high in pairwise(bounds)
    ]


def stages_to_all(world_size: int, machine_size: int) -> list[Stage]:
    """List the stages of an all-reduce, which ends with an all-gather inside each machine."""
    return [
        *stages_to_owners(world_size, machine_size, machine_size),
        Stage(1, machine_size, Part.GATHER),
    ]


def layout_on(
    stage: Stage, layout: tiling.Layout, owner: int, rank: int, degree: int
) -> tiling.Layout:
    """Say how `rank` handles, in this stage, a piece whose mean is to end at `owner`."""
    # Earlier stages have left each rank only the pieces of owners that equal it modulo this.
    scattered = min(stage.stride, degree)
    if owner % scattered != rank % scattered or not layout.numel:
        return replace(layout, is_sent=False)
    if stage.part is Part.BOTH:
        return layout
    if stage.part is Part.GATHER:
        layout = replace(layout, codec=EXACT)
    return tiling.ending_at(layout, stage.index_of(owner))


@dataclass
class _Job:
    """A buffer on its way through the stages."""

    plans: Sequence[Plan]
    data: Tensor
    on_done: Callable[[], None]
    feedback: Feedback | None
    stage: int = 0


class HierarchicalReduce:
    """Takes buffers through one ring for each stage, while backward goes on.

    All buffers move to their next stage together, at points that all ranks reach in one order.

    Args:
        degree: The number of shards into which a tensor's rows are split.
        in_flight: The most buffers that may be in one stage.
    """

    def __init__(
        self,
        engine: RingEngine,
        stages: Sequence[Stage],
        degree: int,
        device: torch.device,
        in_flight: int,
    ) -> None:
        self._stages, self._degree, self._in_flight = stages, degree, in_flight
        self._rank = engine.comm.rank
        self._routes = [
            engine.branch(stage.subgroups(engine.world_size)).route(device) for stage in stages
        ]
        self._jobs: list[_Job] = []

    def pieces(
        self, full: tiling.Layout, rows: int, counts: Sequence[int] | None = None
    ) -> list[Piece]:
        """Split a tensor of `rows` rows, evenly or by `counts`. Each keeps its width and codec."""
        width = full.numel // max(rows, 1)
        return [
            (tiling.Layout(count * width, full.width, full.codec), owner)
            for owner, count in enumerate(counts or row_counts(rows, self._degree))
        ]

    def plans(self, pieces: Sequence[Piece], dtype: torch.dtype) -> list[Plan]:
        """Make each stage's plan and its buffers, for pieces that lie end to end in one tensor."""
        plans = []
        for stage, route in zip(self._stages, self._routes, strict=True):
            layouts = [layout_on(stage, *piece, self._rank, self._degree) for piece in pieces]
            plans.append(route.planner.plan(layouts, dtype, stage.part))
            route.executor.reserve(plans[-1])
        return plans

    def submit(
        self,
        plans: Sequence[Plan],
        data: Tensor,
        on_done: Callable[[], None] = lambda: None,
        feedback: Feedback | None = None,
    ) -> None:
        """Start the first stage. A later `submit` or `drain` calls `on_done` after the last."""
        if sum(job.stage == 0 for job in self._jobs) >= self._in_flight:
            self._advance()
        self._start(_Job(plans, data, on_done, feedback))

    def _start(self, job: _Job) -> None:
        self._jobs.append(job)
        stage, plan, feedback = self._stages[job.stage], job.plans[job.stage], None
        if job.feedback and plan.is_lossy:
            # The data is by now a mean over `stride` ranks, whose error this rank alone makes up.
            residuals, read, write = job.feedback
            feedback = Feedback(residuals, read / stage.stride, write * stage.stride)
        self._routes[job.stage].executor.submit(plan, job.data, feedback)

    def drain(self) -> None:
        """Take every buffer through its remaining stages."""
        while self._jobs:
            self._advance()

    def _advance(self) -> None:
        jobs, self._jobs = self._jobs, []
        for stage in sorted({job.stage for job in jobs}):
            self._routes[stage].executor.join()
        for job in jobs:
            job.stage += 1
            if job.stage == len(self._stages):
                job.on_done()
            else:
                self._start(job)
