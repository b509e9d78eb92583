"""Plan the all-gather of some parameters through the ring, each row from the rank that owns it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_rtx._comm import PlanCache, RingEngine, as_real, codec_for, tiling
from lightning_rtx._comm.codecs.wire import EXACT, SIDE, Mix, Op
from lightning_rtx._comm.executors import Task
from lightning_rtx._comm.plan import Plan
from lightning_rtx._comm.schedule import Part
from lightning_rtx._params.partition import Partition

_ALIGNMENT, _KEPT_PLANS = 64, 4096


@dataclass(frozen=True)
class Packing:
    """The places of parameters in one flat buffer, and the plan that fills it."""

    parameters: Sequence[Tensor]
    offsets: Sequence[int]
    dtype: torch.dtype
    plan: Plan

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(self.plan.numel, dtype=self.dtype, device=device)

    def views(self, flat: Tensor) -> dict[Tensor, Tensor]:
        found = {}
        for parameter, offset in zip(self.parameters, self.offsets, strict=True):
            rest = (
                torch.view_as_complex(flat[offset:].view(-1, 2))
                if parameter.is_complex()
                else flat[offset:]
            )
            found[parameter] = rest[: parameter.numel()].view(parameter.shape)
        return found

    def round_own_rows(self, flat: Tensor) -> None:
        """Do to this rank's rows what sending them would, without sending anything."""
        wire = torch.empty(self.plan.outgoing_bytes, dtype=torch.uint8, device=flat.device)
        for hop in self.plan.hops:
            if hop.adopts and hop.send:
                for op in (Op.ENCODE, Op.DECODE):
                    self.plan.kernels[hop.send](op, Mix(), flat, wire, wire)


class AllGather:
    """A sharding group's ring. Unless it is `exact`, its codec is `param_compression`."""

    def __init__(
        self, engine: RingEngine, partition: Partition, device: torch.device, *, exact: bool = False
    ) -> None:
        self.device, self.is_lossy = device, engine.config.compression != "none" and not exact
        self._engine, self._partition, self._route = engine, partition, engine.route(device)
        self._packings: PlanCache[list[Packing]] = PlanCache(_KEPT_PLANS)

    def start(self, task: Task) -> Callable[[], None]:
        return self._route.executor.start(task)

    def packings(self, parameters: Sequence[Tensor], *, in_fp32: bool = False) -> list[Packing]:
        """Give one for each dtype. With `in_fp32`, half types travel in an fp32 buffer."""

        def make() -> list[Packing]:
            groups: dict[torch.dtype, list[Tensor]] = {}
            for parameter in parameters:
                dtype = parameter.dtype.to_real()
                wide = torch.promote_types(dtype, torch.float32) if in_fp32 else dtype
                groups.setdefault(wide, []).append(parameter)
            return [self._pack(members, dtype) for dtype, members in groups.items()]

        return self._packings.get(tuple(map(id, parameters)), make)

    def _pack(self, parameters: Sequence[Tensor], dtype: torch.dtype) -> Packing:
        layouts, offsets, end = [], [], 0
        for parameter in parameters:
            shape = as_real(
                torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
            ).shape
            codec = codec_for(self._engine.config.compression, dtype) if self.is_lossy else EXACT
            whole = tiling.parameter_layout(shape, codec)
            counts = self._partition.row_counts(parameter)
            for owner, count in enumerate(counts):
                if count and whole.numel:
                    rows = tiling.Layout(
                        whole.numel * count // sum(counts), whole.width, whole.codec
                    )
                    layouts.append(tiling.ending_at(rows, owner))
            # A card's kernels are faster on weights that are aligned.
            if padding := -whole.numel % _ALIGNMENT:
                layouts.append(tiling.Layout(padding, SIDE, EXACT, is_sent=False))
            offsets.append(end)
            end += whole.numel + padding
        plan = self._route.planner.plan(layouts, dtype, Part.GATHER)
        return Packing(parameters, offsets, dtype, plan)
