"""Stages 2 and 3: take whole gradients through the ring, and keep this rank's rows of the mean."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_rtx._comm import tiling
from lightning_rtx._comm.engine import RingEngine
from lightning_rtx._comm.hierarchy import HierarchicalReduce
from lightning_rtx._comm.plan import Plan
from lightning_rtx._params.sharding.rows import Dim0Shards, Sharded
from lightning_rtx._step.gradients import own_part

_KEPT_PLANS = 1024


class Reducer:
    def __init__(
        self, engine: RingEngine, staged_reduce: HierarchicalReduce, rows: Dim0Shards
    ) -> None:
        self.waiting: dict[Sharded, Tensor] = {}
        """This rank's own gradients, until the ranks have agreed to reduce them."""
        self.drain = staged_reduce.drain
        self._engine, self._staged_reduce, self._rows = engine, staged_reduce, rows
        self._plans = functools.lru_cache(_KEPT_PLANS)(self._make_plans)

    def reduce(self, chosen: Sequence[Sharded]) -> None:
        """All ranks give the same parameters. One that has no gradient here counts as zero."""
        for dtype in dict.fromkeys(each.parameter.dtype for each in chosen):
            members = tuple(each for each in chosen if each.parameter.dtype == dtype)
            flat = torch.cat([self._take(each) for each in members])
            self._staged_reduce.submit(
                self._plans(members), flat, functools.partial(self._keep, members, flat)
            )
        if not self._engine.config.overlap:
            self.drain()

    def _take(self, each: Sharded) -> Tensor:
        if each in self.waiting:
            return self.waiting.pop(each).detach().to_dense().reshape(-1)
        return own_part(each.parameter).new_zeros(each.shape.numel())

    def _make_plans(self, members: tuple[Sharded, ...]) -> list[Plan]:
        dtype = members[0].parameter.dtype
        kind = self._engine.kind_for(dtype)
        layouts = ((tiling.parameter_layout(each.shape, kind), each.rows) for each in members)
        return self._staged_reduce.plans(
            [p for each in layouts for p in self._staged_reduce.pieces(*each)], dtype
        )

    def _keep(self, members: Sequence[Sharded], flat: Tensor) -> None:
        means = flat.split([each.shape.numel() for each in members])
        for each, mean in zip(members, means, strict=True):
            parameter, whole = each.parameter, mean.view(each.shape)
            if parameter.grad is None:
                parameter.grad = self._rows.spread(whole)
            elif (own := self._rows.own(parameter, parameter.grad)) is not None:
                own += self._rows.cut(parameter, whole)  # type: ignore[arg-type]
