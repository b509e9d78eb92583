"""Stages 2 and 3: a module has its whole parameters for as long as it is being called."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rtx._params.partition import fused
from lightning_rtx._params.sharding import saved
from lightning_rtx._params.sharding.comm_scheduler import CommScheduler
from lightning_rtx._params.sharding.rows import Sharded
from lightning_rtx._transforms import names, scopes

_Unit = tuple[Sharded, ...]
"""A block's parameters, or all that lie outside the blocks or in several."""
_BUCKETS, _MOST_FUSED = 8, 1 << 20


class _Unshard(torch.autograd.Function):
    """Its backward runs right after the unit's own, and hands the gradients to the ring."""

    @staticmethod
    def forward(
        ctx: Any, comm_scheduler: CommScheduler, unit: _Unit, *shards: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.comm_scheduler, ctx.unit = comm_scheduler, unit
        ctx.set_materialize_grads(False)
        unsharded = tuple(whole.detach() for whole in comm_scheduler.fetch(unit, is_call=True))
        pairs = zip(unsharded, shards, strict=True)
        ctx.mark_non_differentiable(*(whole for whole, shard in pairs if not shard.requires_grad))
        return unsharded

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        ctx.comm_scheduler.add_gradients(ctx.unit, gradients)
        return (None,) * (2 + len(gradients))


class ForwardHooks:
    def __init__(self, comm_scheduler: CommScheduler, least_gathered: int) -> None:
        self._comm_scheduler, self._least = comm_scheduler, least_gathered
        self._needs: dict[nn.Module, list[_Unit]] = {}
        self._roots: list[_Unit] = []
        self._open: set[int] = set()

    def add(self, model: nn.Module, sharded: Sequence[Sharded]) -> ExitStack:
        """Gives what undoes it."""
        by_parameter = {each.parameter: each for each in sharded}
        blocks = names.repeated_blocks(model, layers=True)
        inside = {module for block in blocks for module in block.modules()}
        units: list[_Unit] = []
        unit_of: dict[Sharded, _Unit] = {}
        for block in blocks:
            places = {id(module._parameters) for module in block.modules()}
            members = (by_parameter[parameter] for parameter in block.parameters())
            unit = tuple(
                m
                for m in members
                if m not in unit_of and all(id(owner) in places for owner, _ in m.slots)
            )
            units += [unit] if unit else []
            unit_of |= dict.fromkeys(unit, unit)
        if root := tuple(each for each in sharded if each not in unit_of):
            unit_of |= dict.fromkeys(root, root)
            self._roots.append(root)
            self._comm_scheduler.add_bucket(root, no_reshard=True)
        self._make_buckets(units)
        undo = ExitStack()
        for module in model.modules():
            found = (unit_of[by_parameter[parameter]] for parameter in module.parameters())
            needs = {id(unit): unit for unit in found if module in inside or unit is root}
            if needs:
                self._needs[module] = list(needs.values())
                undo.enter_context(scopes.around(module, self.calling))
        return undo

    def _make_buckets(self, units: Sequence[_Unit]) -> None:
        def numel(unit: _Unit) -> int:
            return sum(each.shape.numel() for each in unit)

        total = sum(map(numel, units))
        least = self._least if self._least > 1 else min(total // _BUCKETS, _MOST_FUSED)
        for run in fused(units, numel, least):
            self._comm_scheduler.add_bucket(
                [each for unit in run for each in unit], no_reshard=False
            )

    @contextlib.contextmanager
    def calling(self, module: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for unit in self._needs.get(module, ()):
                if id(unit) not in self._open:
                    self._open_unit(unit, stack)
            yield

    def _open_unit(self, unit: _Unit, stack: ExitStack) -> None:
        comm_scheduler = self._comm_scheduler
        for each in unit:
            each.refuse_rebinding()
        outputs = _Unshard.apply(comm_scheduler, unit, *(each.parameter for each in unit))
        unsharded = dict(zip(unit, outputs, strict=True))
        slots = [slot for each in unit for slot in each.slots]
        stack.enter_context(
            scopes.holding(slots, [unsharded[each] for each in unit for _ in each.slots])
        )
        self._open.add(id(unit))
        stack.callback(self._open.remove, id(unit))
        stack.callback(comm_scheduler.keep_edits, unsharded)
        if (
            comm_scheduler.frees
            and torch.is_grad_enabled()
            and not any(unit is r for r in self._roots)
        ):
            stack.enter_context(
                saved.forgetting(unsharded, lambda each: comm_scheduler.fetch([each])[0])
            )
