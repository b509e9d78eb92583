"""Take buffers through several rings, one after another, while backward goes on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_rtx._comm import subgroups, tiling
from lightning_rtx._comm.engine import RingEngine
from lightning_rtx._comm.plan import Plan

Piece = tuple[tiling.Layout, int]
"""Some rows of a tensor, and the rank that owns them within a group."""


def row_counts(rows: int, degree: int) -> list[int]:
    """Each owner's rows, as `torch.chunk` deals them."""
    most = math.ceil(rows / degree)
    return [max(0, min(most, rows - owner * most)) for owner in range(degree)]


@dataclass
class _Job:
    plans: Sequence[Plan]
    data: Tensor
    on_done: Callable[[], None]
    stage: int = 0


class HierarchicalReduce:
    """Jobs move on together, at points that all ranks reach in the same order.

    Args:
        degree: How many owners a tensor's rows are dealt to.
        in_flight: How many buffers may be on one leg.
    """

    def __init__(
        self,
        engine: RingEngine,
        stages: Sequence[subgroups.Stage],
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

    def pieces(self, whole: tiling.Layout, rows: int) -> list[Piece]:
        """Each is tiled as the rows of the whole that it is."""
        width = whole.numel // max(rows, 1)
        return [
            (tiling.Layout(count * width, whole.width, whole.kind), owner)
            for owner, count in enumerate(row_counts(rows, self._degree))
        ]

    def plans(self, pieces: Sequence[Piece], dtype: torch.dtype) -> list[Plan]:
        """For pieces that lie end to end in one buffer."""
        return [
            route.planner.plan(
                [subgroups.layout_on(stage, *piece, self._rank, self._degree) for piece in pieces],
                dtype,
                stage.part,
            )
            for stage, route in zip(self._stages, self._routes, strict=True)
        ]

    def submit(self, plans: Sequence[Plan], data: Tensor, on_done: Callable[[], None]) -> None:
        if sum(job.stage == 0 for job in self._jobs) >= self._in_flight:
            self._advance()
        self._jobs.append(_Job(plans, data, on_done))
        self._routes[0].executor.submit(plans[0], data)

    def drain(self) -> None:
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
                self._jobs.append(job)
                self._routes[job.stage].executor.submit(job.plans[job.stage], job.data)
