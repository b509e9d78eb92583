"""Stages 2 and 3, in place of DDP: a module has its full parameters while it is being called."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._comm.engine import RingEngine
from lightning_rtx._comm.hierarchy import HierarchicalReduce, stages_to_owners
from lightning_rtx._compat.autograd import local_shard, version_of
from lightning_rtx._compat.modules import base_of, parameter_dict
from lightning_rtx._config import ShardingConfig
from lightning_rtx._modules import add_scope, repeated_blocks, swapped_in, untracked
from lightning_rtx._params.comm_scheduler import CommScheduler, ShardReducer, UnshardedParameters
from lightning_rtx._params.layout import ShardingLayout
from lightning_rtx._params.partition import buckets_of
from lightning_rtx._params.shards import Dim0Shards, ShardedParam

_Unit = tuple[ShardedParam, ...]
"""A block's parameters, or all that lie outside the blocks or in several."""
_BUCKETS, _MOST_FUSED = 8, 1 << 20
_BUFFER_BUCKET_BYTES = 1 << 25


class ShardedParameters:
    """Shards a run's models over `group`, and gathers each block's parameters for its calls."""

    def __init__(
        self,
        config: ShardingConfig,
        layout: ShardingLayout,
        engine: RingEngine,
        world: Communicator,
        group: Communicator,
        device: torch.device,
    ) -> None:
        stages = stages_to_owners(world.size, group.size, layout.local_size)
        reduce = HierarchicalReduce(engine, stages, group.size, device, config.grad_comm_stream_num)
        # Over gloo, so that a vote never makes the host wait for the card.
        voters = engine.branch([range(world.size)], "votes", "gloo").comm
        self.shards = Dim0Shards(world, group, device)
        self._config, self._world = config, world
        self._unsharded = UnshardedParameters(self.shards, group, config)
        reducer = ShardReducer(engine, reduce, self.shards)
        self._scheduler = CommScheduler(voters, self._unsharded, reducer)
        self._needs: dict[nn.Module, list[_Unit]] = {}
        self._roots: list[_Unit] = []
        self._open: set[int] = set()
        self._sharing_buffers: list[nn.Module] = []
        self._hooks = ExitStack()

    def add(
        self, model: nn.Module, bucket_mb: float, *, shares_buffers: bool
    ) -> list[ShardedParam]:
        """Shard a model, and move it to the device. All ranks call this together."""
        sharded = self.shards.shard(model)
        model.to(self.shards.device)
        self._add_units(model, sharded)
        itemsize = max(sharded, key=lambda each: each.shape.numel()).parameter.itemsize
        self._scheduler.least_reduced = int(bucket_mb * 2**20 / itemsize)
        self._sharing_buffers += [model] * shares_buffers
        self.end_step()
        return sharded

    def _add_units(self, model: nn.Module, sharded: Sequence[ShardedParam]) -> None:
        """Group the parameters into units, and hook each module that needs some of them."""
        by_parameter = {each.parameter: each for each in sharded}
        blocks = repeated_blocks(model, layers=True)
        inside = {module for block in blocks for module in block.modules()}
        units: list[_Unit] = []
        unit_of: dict[ShardedParam, _Unit] = {}
        for block in blocks:
            places = {id(parameter_dict(module)) for module in block.modules()}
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
            self._scheduler.add_bucket(root, no_reshard=True)
        self._make_buckets(units)
        for module in model.modules():
            found = (unit_of[by_parameter[parameter]] for parameter in module.parameters())
            needs = {id(unit): unit for unit in found if module in inside or unit is root}
            if needs:
                self._needs[module] = list(needs.values())
                self._hooks.enter_context(add_scope(module, self.calling))

    def _make_buckets(self, units: Sequence[_Unit]) -> None:
        def numel(unit: _Unit) -> int:
            return sum(each.shape.numel() for each in unit)

        total, given = sum(map(numel, units)), self._config.param_bucket_size_numel
        least = given if given > 1 else min(total // _BUCKETS, _MOST_FUSED)
        for run in buckets_of(units, numel, least):
            self._scheduler.add_bucket([each for unit in run for each in unit], no_reshard=False)

    @contextlib.contextmanager
    def calling(self, module: nn.Module) -> Iterator[None]:
        """Give a module its full parameters, as for a method that is not its `forward`."""
        with ExitStack() as stack:
            for unit in self._needs.get(module, ()):
                if id(unit) not in self._open:
                    self._open_unit(unit, stack)
            yield

    def _open_unit(self, unit: _Unit, stack: ExitStack) -> None:
        for each in unit:
            each.check_not_rebound()
        outputs = _Unshard.apply(self._scheduler, unit, *(each.parameter for each in unit))
        unsharded = dict(zip(unit, outputs, strict=True))
        slots = [slot for each in unit for slot in each.slots]
        stack.enter_context(
            swapped_in(slots, [unsharded[each] for each in unit for _ in each.slots])
        )
        self._open.add(id(unit))
        stack.callback(self._open.remove, id(unit))
        stack.callback(self._keep_edits, unsharded)
        is_resharded = self._config.stage == 3 and not any(unit is root for root in self._roots)
        if is_resharded and torch.is_grad_enabled():
            fetch = self._scheduler.fetch
            stack.enter_context(_regathered_in_backward(unsharded, lambda each: fetch([each])[0]))

    def _keep_edits(self, unsharded: Mapping[ShardedParam, Tensor]) -> None:
        """Copy back to the shards, since a forward may have edited its weights, as by clamping."""
        with untracked():
            for each, full in unsharded.items():
                local_shard(each.parameter).data.copy_(self.shards.view_of(full))

    def barrier(self) -> None:
        """Call this between forward and backward. Afterwards no rank waits for another's shards."""
        self._scheduler.barrier()

    def backward(self, *, is_empty: bool) -> AbstractContextManager[None]:
        """The context of a backward. That of an empty micro-batch only serves the other ranks."""
        return self._scheduler.backward(is_empty=is_empty)

    def end_step(self) -> None:
        """Drop the gathered weights, which are outdated, and take rank 0's buffers, as DDP does."""
        self._unsharded.clear()
        for each in self.shards.params.values():
            each.check_not_rebound()
        buffers = [b.data for model in self._sharing_buffers for b in model.buffers()]
        self._world.broadcast_coalesced(buffers, _BUFFER_BUCKET_BYTES)

    def close(self, *, orderly: bool) -> None:
        if orderly:
            self._unsharded.clear()
            self.shards.unshard()
        self._hooks.close()


class _Unshard(torch.autograd.Function):
    """Gathers a unit. Its backward follows the unit's own, and hands the gradients to the ring."""

    @staticmethod
    def forward(
        ctx: Any, scheduler: CommScheduler, unit: _Unit, *shards: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.scheduler, ctx.unit = scheduler, unit
        ctx.set_materialize_grads(False)
        unsharded = tuple(full.detach() for full in scheduler.fetch(unit, is_call=True))
        pairs = zip(unsharded, shards, strict=True)
        ctx.mark_non_differentiable(*(full for full, shard in pairs if not shard.requires_grad))
        return unsharded

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        ctx.scheduler.add_gradients(ctx.unit, gradients)
        return (None,) * (2 + len(gradients))


class _SavedView(NamedTuple):
    """What autograd saves in place of a view of a full parameter."""

    source: ShardedParam
    dtype: torch.dtype
    view: tuple[Any, ...]


def _has_saved_tensors_hooks() -> bool:
    """torch's one public sign of active hooks is that it refuses to disable them."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):
            return False
    except RuntimeError:
        return True


def _regathered_in_backward(
    unsharded: Mapping[ShardedParam, Tensor], fetch: Callable[[ShardedParam], Tensor]
) -> AbstractContextManager[Any]:
    """Keep autograd from saving these full tensors, so that they are freed after the forward."""
    if _has_saved_tensors_hooks():
        return contextlib.nullcontext()  # a checkpoint's, which saves nothing, or the user's own
    # Addresses and ids, since autograd keeps these hooks, and they must not keep the weights.
    by_address = {full.data_ptr(): each for each, full in unsharded.items() if full.numel()}
    by_edge = {(id(w.grad_fn), w.output_nr): each for each, w in unsharded.items() if w.grad_fn}

    def source_of(tensor: Tensor) -> ShardedParam | None:
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
            return None
        base = base_of(tensor)
        if (node := base.grad_fn) is not None and node.name() == "ToCopyBackward0":  # by autocast
            parent, number = node.next_functions[0]
            found = by_edge.get((id(parent), number))
            is_cast = found and base.is_contiguous() and base.device == found.parameter.device
            return found if is_cast else None
        found = by_address.get(tensor.untyped_storage().data_ptr())
        return found if found and tensor.dtype == found.parameter.dtype else None

    def pack(tensor: Tensor) -> Any:
        if source := source_of(tensor):
            return _SavedView(
                source, tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
            )
        return tensor.detach(), version_of(tensor)

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, _SavedView):
            return fetch(packed.source).to(packed.dtype).as_strided(*packed.view)
        tensor, version = packed
        if version_of(tensor) != version:  # under any hook, autograd leaves this check out
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {list(tensor.shape)}."
            )
        return tensor

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
