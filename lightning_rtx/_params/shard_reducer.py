"""Stages 2 and 3: send whole gradients, and keep this rank's rows of their mean."""

import functools
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from lightning_rtx._comm import PlanCache, RingEngine, codec_for, tiling
from lightning_rtx._comm.codecs.feedback import Feedback
from lightning_rtx._comm.hierarchy import HierarchicalReduce
from lightning_rtx._comm.plan import Plan
from lightning_rtx._params.partition import Partition, rows_in
from lightning_rtx._params.shard import Shard, ShardGroup
from lightning_rtx._params.sharded_tensor import ShardedTensor, shard_of

_KEPT_PLANS = 1024
_NO_ROWS = torch.empty(0, device="cpu")
_Copies = list[tuple[Tensor, Tensor]]
"""Tensors, each with its former values."""


class ShardReducer:
    """Adds this rank's rows of each mean to `grad`, which is a `ShardedTensor`."""

    def __init__(self, engine: RingEngine, reduce: HierarchicalReduce, group: ShardGroup) -> None:
        self.parameters: list[Tensor] = []
        self.names: list[str] = []
        """Those of the parameters' residuals."""
        self._compressions: list[str] = []
        self.pending: dict[int, Tensor] = {}
        """This rank's own gradients, until their reduction begins."""
        self._engine, self._reduce, self._group = engine, reduce, group
        self._plans: PlanCache[list[Plan]] = PlanCache(_KEPT_PLANS)
        self._served: dict[int, Tensor] = {}
        """Means to which this rank has added nothing, and perhaps no other either."""
        self._fed: set[int] = set()
        self._counts: dict[Tensor, Sequence[int]] = {}
        """The rows of each rank, for the parameters that are not cut evenly."""

    def add_parameter(self, parameter: Tensor, name: str, model_bytes: int) -> None:
        """`model_bytes` is the size of all gradients that its model has when it is trained."""
        self.parameters.append(parameter)
        self.names.append(name)
        self._compressions.append(self._engine.config.compression_for(model_bytes))

    def follow_partition(self, partition: Partition) -> None:
        """Send each gradient to its parameter's owners. All ranks call this together."""
        for parameter in filter(partition.is_sharded, self.parameters):
            counts, gradient = partition.row_counts(parameter), parameter.grad
            if counts != self._shard_for(parameter).row_counts:
                self._counts[parameter], self._plans = counts, PlanCache(_KEPT_PLANS)
                if isinstance(gradient, ShardedTensor):
                    whole = shard_of(gradient).gather(gradient.device)
                    parameter.grad = ShardedTensor.of(self._shard_for(parameter).cut(whole))

    def _shard_for(self, parameter: Tensor, rows: Tensor = _NO_ROWS) -> Shard:
        return Shard(rows, parameter.shape, self._group, counts=self._counts.get(parameter))

    def reduce(self, numbers: Sequence[int]) -> None:
        """All ranks give the same parameters. One that has no gradient here counts as zero."""
        for dtype in dict.fromkeys(self.parameters[number].dtype for number in numbers):
            members = tuple(n for n in numbers if self.parameters[n].dtype == dtype)
            own = {number for number in members if number in self.pending}
            flat = torch.cat([self._take(number) for number in members])
            plans = self._plans.get(members, functools.partial(self._make_plans, members))
            has_feedback = self._engine.config.has_feedback and plans[0].is_lossy
            feedback = self._feedback(members, own, flat) if has_feedback else None
            unused = self._set_aside(members, own, feedback.residuals) if feedback and own else []
            keep = functools.partial(self._keep, members, own, flat, unused)
            self._reduce.submit(plans, flat, keep, feedback)
        if not self._engine.config.overlap:
            self._reduce.drain()

    def wait_for_all(self, used: Collection[int]) -> None:
        """Wait for all reductions. `used` are the parameters for which any rank had a gradient."""
        self._reduce.drain()
        served, self._served, self._fed = self._served, {}, set()
        for number in served.keys() & used:
            self._accumulate_rows(self.parameters[number], served[number])

    def adopt_gradients(self) -> None:
        """Keep only this rank's rows of any whole gradient that the user has assigned."""
        for parameter in self.parameters:
            gradient = parameter.grad
            if not isinstance(gradient, ShardedTensor | None):
                parameter.grad = ShardedTensor.of(
                    self._shard_for(parameter).cut(gradient.to_dense())
                )

    def _take(self, number: int) -> Tensor:
        if number in self.pending:
            return self.pending.pop(number).detach().to_dense().reshape(-1)
        return self.parameters[number].new_zeros(self.parameters[number].numel())

    def _make_plans(self, members: Sequence[int]) -> list[Plan]:
        dtype, pieces = self.parameters[members[0]].dtype, []
        for number in members:
            parameter, codec = self.parameters[number], codec_for(self._compressions[number], dtype)
            layout = tiling.parameter_layout(parameter.shape, codec)
            rows, counts = rows_in(parameter.shape), self._counts.get(parameter)
            pieces += self._reduce.pieces(layout, rows, counts)
        return self._reduce.plans(pieces, dtype)

    def _views(self, members: Sequence[int], flat: Tensor) -> list[Tensor]:
        shapes = [self.parameters[number].shape for number in members]
        parts = flat.split([shape.numel() for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def _feedback(self, members: Sequence[int], own: set[int], flat: Tensor) -> Feedback:
        assert self._engine.residuals is not None
        if not own:  # as in an evaluation, which serves the reductions that were expected
            return self._engine.residuals.for_zeros(flat)
        if not self._fed.isdisjoint(members):  # whose residuals are still being written
            self._reduce.drain()
            self._fed = set()
        self._fed.update(members)
        names, parameters = [self.names[n] for n in members], [self.parameters[n] for n in members]
        decay = codec_for(self._compressions[members[0]], flat.dtype).decay
        return self._engine.residuals.for_exchange(names, parameters, flat, decay)

    @torch.inference_mode()
    def _set_aside(self, members: Sequence[int], own: set[int], residuals: Tensor) -> _Copies:
        """A parameter without a gradient sends zeros. Its residual waits for its next gradient."""
        if len(own) == len(members):
            return []
        parts = zip(members, self._views(members, residuals), strict=True)
        unused = [(part, part.clone()) for number, part in parts if number not in own]
        for part, _ in unused:
            part.zero_()
        return unused

    def _keep(self, members: Sequence[int], own: set[int], flat: Tensor, unused: _Copies) -> None:
        for residual, values in unused:
            with torch.inference_mode():
                residual.copy_(values)
        for number, mean in zip(members, self._views(members, flat), strict=True):
            rows_of = self._shard_for(self.parameters[number]).rows_of
            if number in own:
                self._accumulate_rows(self.parameters[number], rows_of(mean).clone())
            else:
                self._served[number] = rows_of(mean) + self._served.get(number, 0)

    def _accumulate_rows(self, parameter: Tensor, rows: Tensor) -> None:
        held = parameter.grad
        if isinstance(held, ShardedTensor):
            shard_of(held).rows.add_(rows)
            return
        if held is not None:
            rows += self._shard_for(parameter).rows_of(held)
        parameter.grad = ShardedTensor.of(self._shard_for(parameter, rows))
