"""Take buffers through several rings, one after another, while backward goes on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_rtx._ring import teams, tiling
from lightning_rtx._ring.engine import Engine
from lightning_rtx._ring.plan import Plan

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
    leg: int = 0


class Relay:
    """Jobs move on together, at points that all ranks reach in the same order.

    Args:
        degree: How many owners a tensor's rows are dealt to.
        in_flight: How many buffers may be on one leg.
    """

    def __init__(
        self,
        engine: Engine,
        legs: Sequence[teams.Leg],
        degree: int,
        device: torch.device,
        in_flight: int,
    ) -> None:
        self._legs, self._degree, self._in_flight = legs, degree, in_flight
        self._rank = engine.peers.rank
        self._routes = [engine.branch(leg.teams(engine.world_size)).route(device) for leg in legs]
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
                [teams.layout_on(leg, *piece, self._rank, self._degree) for piece in pieces],
                dtype,
                leg.part,
            )
            for leg, route in zip(self._legs, self._routes, strict=True)
        ]

    def submit(self, plans: Sequence[Plan], data: Tensor, on_done: Callable[[], None]) -> None:
        if sum(job.leg == 0 for job in self._jobs) >= self._in_flight:
            self._advance()
        self._jobs.append(_Job(plans, data, on_done))
        self._routes[0].executor.submit(plans[0], data)

    def drain(self) -> None:
        while self._jobs:
            self._advance()

    def _advance(self) -> None:
        jobs, self._jobs = self._jobs, []
        for leg in sorted({job.leg for job in jobs}):
            self._routes[leg].executor.join()
        for job in jobs:
            job.leg += 1
            if job.leg == len(self._legs):
                job.on_done()
            else:
                self._jobs.append(job)
                self._routes[job.leg].executor.submit(job.plans[job.leg], job.data)
