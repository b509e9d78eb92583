"""Stages 2 and 3, in place of DDP: follow backward, and reduce each gradient to its owners."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from lightning_rtx._comm import RingEngine, activity, gradient_bytes
from lightning_rtx._comm.hierarchy import HierarchicalReduce, stages_to_owners
from lightning_rtx._compat.autograd import at_end_of_backward, has_post_accumulate_hooks
from lightning_rtx._compat.distributed import names_ignored_by_ddp
from lightning_rtx._config import ShardingConfig
from lightning_rtx._errors import ConfigError, RingError
from lightning_rtx._params.all_gather import AllGather
from lightning_rtx._params.comm_scheduler import CommScheduler
from lightning_rtx._params.layout import ShardingLayout
from lightning_rtx._params.modules import untracked
from lightning_rtx._params.shard import ShardGroup
from lightning_rtx._params.shard_reducer import ShardReducer
from lightning_rtx._params.sharded_tensor import ShardedTensor
from lightning_rtx._params.unsharding import Unsharder

_HOOK_SEES_PART = (
    "A hook from register_post_accumulate_grad_hook sees only the latest micro-batch's gradient "
    "under sharding.stage 2 and 3, since the earlier ones have gone to their owners."
)


class ShardedModels:
    """Joins a run's models to the other ranks. The parameters stay the user's own objects."""

    def __init__(
        self,
        config: ShardingConfig,
        layout: ShardingLayout,
        engine: RingEngine,
        gather: AllGather,
        group: ShardGroup,
    ) -> None:
        world, self._device = group.world, gather.device
        stages = stages_to_owners(world.size, group.degree, layout.local_size)
        in_flight = config.grad_comm_stream_num
        reduce = HierarchicalReduce(engine, stages, group.degree, self._device, in_flight)
        self._reducer, self._world = ShardReducer(engine, reduce, group), world
        engine.open_host_group()
        self._scheduler = CommScheduler(
            self,
            partial(engine.host_comm.gather, device=self._device),
            config.param_comm_stream_num if config.enable_overlap else 0,
        )
        self.unsharder = (
            Unsharder(config, self._scheduler, gather, group) if layout.stage == 3 else None
        )
        self.adopt_gradients = self._reducer.adopt_gradients
        self.follow_partition = self._reducer.follow_partition
        self._nodes: list[tuple[Any, torch.dtype, torch.device]] = []
        """Each parameter's node of autograd, which lives only as long as something holds it."""
        self._limits, self._flushed = [1], 0
        """The elements at which each bucket is full, and the buckets of this backward so far."""
        self._ready: list[int] = []
        self._ready_numel = 0
        self._used: set[int] = set()
        self._earlier: dict[int, Tensor | None] = {}
        self._will_end = self._is_empty = False
        self._sharing_buffers: list[nn.Module] = []
        self._hooks = ExitStack()

    def add_model(
        self,
        model: nn.Module,
        number: int,
        buckets_mb: Sequence[float],
        words: Mapping[Tensor, list[Tensor]],
        *,
        whole: Collection[Tensor],
        shares_buffers: bool,
    ) -> list[Tensor]:
        """Give all ranks the first one's values, on the device. Returns the parameters to shard.

        `buckets_mb` are the sizes of a backward's buckets. The last holds for any further ones.
        Stage 3 leaves the `whole` parameters as stage 2 does. See `Unsharder` for `words`.
        """
        ignored = ignored_by_ddp(model)
        named = {p: name for name, p in model.named_parameters(str(number)) if p not in ignored}
        _check(model, named, is_cut=self.unsharder is not None)
        if self.unsharder:
            self.unsharder.add_model(model, [p for p in named if p not in whole], words)
        model.to(self._device)
        for parameter in named:
            if self.unsharder is None or parameter in whole:
                self._world.take_first(parameter)
        chosen: list[Tensor] = [p for p in named if p.is_floating_point()]
        followed = set(self._reducer.parameters)
        trained, unfrozen = gradient_bytes(chosen), sum(p.numel() * p.itemsize for p in chosen)
        for each, name in named.items():
            if each.is_floating_point() and each not in followed:
                self._reducer.add_parameter(each, name, trained if each.requires_grad else unfrozen)
                self._register_hooks(each)
        if chosen:
            itemsize = max(chosen, key=Tensor.numel).itemsize
            self._limits = [int(size * 2**20 / itemsize) for size in buckets_mb]
        self._share_buffers([model])
        if shares_buffers:
            self._sharing_buffers.append(model)
        return chosen

    def _register_hooks(self, parameter: Tensor) -> None:
        """Hook the latest parameter behind the user's own hooks, even if it is frozen for now."""
        number, was_trained = len(self._reducer.parameters) - 1, parameter.requires_grad
        self._scheduler.parameters += 1
        with untracked(), torch.enable_grad():
            node = get_gradient_edge(parameter.requires_grad_()).node
            parameter.requires_grad_(was_trained)
        self._nodes.append((node, parameter.dtype, parameter.device))
        self._hooks.enter_context(node.register_prehook(partial(self._before_gradient, number)))
        self._hooks.enter_context(node.register_hook(partial(self._after_gradient, number)))

    def _before_gradient(self, number: int, _: object) -> None:
        """Autograd is about to add to `grad`, which it cannot do to rows."""
        parameter = self._reducer.parameters[number]
        with untracked():
            self._earlier[number], parameter.grad = parameter.grad, None
            is_later = number in self._used or self._earlier[number] is not None
            if is_later and has_post_accumulate_hooks(parameter):
                warnings.warn(_HOOK_SEES_PART, stacklevel=1)

    def _after_gradient(self, number: int, *_: object) -> None:
        parameter = self._reducer.parameters[number]
        if not self._will_end:  # the user has run this backward, without the front end
            self._will_end = True
            at_end_of_backward(self._end_backward)
        with untracked():
            gradient, parameter.grad = parameter.grad, self._earlier.pop(number)
            if gradient is None or self._is_empty:
                return
            if number in self._ready:  # adding the two here would let buckets change the bits
                self._flush()
            self._reducer.pending[number] = gradient
            self._used.add(number)
            self._ready.append(number)
            self._ready_numel += gradient.numel()
            if self._ready_numel >= self._limits[min(self._flushed, len(self._limits) - 1)]:
                self._flush()

    def _flush(self) -> None:
        ready, self._ready, self._ready_numel = self._ready, [], 0
        if ready:
            self._flushed += 1
            self._scheduler.reduce(ready)

    @contextlib.contextmanager
    def backward(self, *, is_empty: bool) -> Iterator[None]:
        """The context of a backward. That of an empty micro-batch only serves the other ranks."""
        self._check_same_placement()
        self._reducer.pending.clear()  # left by a backward that raised
        self._ready, self._ready_numel, self._flushed = [], 0, 0
        self._will_end, self._is_empty = True, is_empty
        try:
            yield
            self._end_backward()
        finally:
            self._will_end = self._is_empty = False

    def _check_same_placement(self) -> None:
        reducer = self._reducer
        if len(self._nodes) < len(reducer.parameters):
            raise RingError("The run has ended, so this backward cannot reach the other ranks.")
        with untracked():
            for parameter, name, (_, *place) in zip(
                reducer.parameters, reducer.names, self._nodes, strict=True
            ):
                if parameter.requires_grad and [parameter.dtype, parameter.device] != place:
                    raise ConfigError(
                        f"The parameter '{name.partition('.')[2]}' has changed its dtype or device "
                        "since setup, so its gradient would not be averaged. Convert it earlier."
                    )

    def _end_backward(self) -> None:
        self._will_end = False
        with untracked():
            self._flush()
            self._end_pass()

    def _end_pass(self) -> None:
        used, self._used, self._flushed = self._used, set(), 0
        if self.unsharder:
            self.unsharder.end_pass()
        self._reducer.wait_for_all(self._scheduler.end_pass(used, is_empty=self._is_empty))

    def calling(self, module: nn.Module) -> AbstractContextManager[None]:
        """The context of a method of the module other than its `forward`."""
        return self.unsharder.calling(module) if self.unsharder else nullcontext()

    def end_forward(self) -> None:
        """Afterwards no rank waits for another's rows, so a collective may follow."""
        if self.unsharder:
            with untracked():
                self._scheduler.serve()

    def end_evaluation(self, *, only_if_begun: bool) -> None:
        """Serve the ranks that have more batches to evaluate than this one."""
        if self.unsharder and (self.unsharder.has_evaluated or not only_if_begun):
            with untracked():
                self._end_pass()

    def end_step(self) -> None:
        """Take the first rank's buffers, as DDP does."""
        self._share_buffers(self._sharing_buffers)

    def _share_buffers(self, models: Sequence[nn.Module]) -> None:
        buffers = [
            buffer.data
            for model in models
            for name, buffer in model.named_buffers()
            if name not in names_ignored_by_ddp(model)
        ]
        self._world.broadcast_coalesced(buffers)

    def stop_following_backward(self) -> None:
        """The nodes hold their parameters from C++, where the collector could never free them."""
        self._hooks.close()
        self._nodes = []

    def close(self, *, orderly: bool) -> None:
        self.stop_following_backward()
        for parameter in self._reducer.parameters:
            if isinstance(parameter.grad, ShardedTensor):
                parameter.grad = None
        if self.unsharder:
            self.unsharder.close(orderly=orderly)

    # What the scheduler calls

    @property
    def pending(self) -> Collection[int]:
        return self._reducer.pending

    def gather(self, bucket: int) -> Callable[[], Any]:
        assert self.unsharder is not None
        activity.count_collective(self._world.members)
        return self.unsharder.start_gather(bucket)

    def reduce(self, parameters: Sequence[int]) -> None:
        activity.count_collective(self._world.members)
        self._reducer.reduce(parameters)


def ignored_by_ddp(model: nn.Module) -> set[Tensor]:
    """The parameters that the user has told DDP to leave to each rank."""
    names = {name.lstrip(".") for name in names_ignored_by_ddp(model)}
    return {p for name, p in model.named_parameters(remove_duplicate=False) if name in names}


def _check(model: nn.Module, named: dict[Any, str], *, is_cut: bool) -> None:
    stage = 3 if is_cut else 2
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    for parameter, name in named.items():
        own = [table for table in tables if table.weight is parameter]
        is_plain = type(parameter) is nn.Parameter or isinstance(parameter, ShardedTensor)
        matters = is_cut or parameter.requires_grad
        faults = {
            "has sparse gradients": any(table.sparse for table in own),
            "is edited in forward, for its max_norm": any(table.max_norm for table in own),
            f"is of type {type(parameter).__name__}": (is_cut and not is_plain)
            or nn.parameter.is_lazy(parameter),
            f"is of {parameter.dtype}": not parameter.is_floating_point(),
            "has no values yet": parameter.is_meta,
        }
        fault = next((text for text, holds in faults.items() if holds), None)
        if matters and fault:
            raise ConfigError(
                f"sharding.stage {stage} cannot cut the parameter '{name.partition('.')[2]}', "
                f"which {fault}. Use stage 1, which keeps parameters whole."
            )
