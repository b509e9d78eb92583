"""The DDP communication hook, which sends each bucket of gradients through the ring.

DDP inspects the hook's annotations, so this file must not postpone them.
"""

import gc
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from lightning_rtx._comm import tiling
from lightning_rtx._comm.activity import EXCHANGE, activity
from lightning_rtx._comm.bucket_views import BucketViews
from lightning_rtx._comm.codecs import codec_for
from lightning_rtx._comm.codecs.feedback import Feedback
from lightning_rtx._comm.engine import RingEngine
from lightning_rtx._comm.hierarchy import HierarchicalReduce, Hierarchy, stages_to_all
from lightning_rtx._comm.laps import Lap, laps, named_range
from lightning_rtx._comm.plan import Plan, PlanCache
from lightning_rtx._comm.tensors import as_real, describe, gradient_bytes
from lightning_rtx._compat import distributed as c10d
from lightning_rtx._compat.autograd import is_in_backward, optimizers_in_backward
from lightning_rtx._errors import ConfigError, RingError

Hook = Callable[[dist.GradBucket], "Future[Tensor]"]
_Start = Callable[[], None]
"""Starts a bucket's exchange, and allocates nothing on a card."""

_reducers: "weakref.WeakKeyDictionary[DistributedDataParallel, weakref.ref[BucketReducer]]"
_reducers = weakref.WeakKeyDictionary()


class _Planned(NamedTuple):
    """A bucket's plan for each stage. With error feedback, `names` are those of its residuals."""

    plans: list[Plan]
    names: list[str]


class RingOutOfMemoryError(RingError, torch.OutOfMemoryError):
    """A card has no room for the ring's buffers, although backward has freed its activations."""


def attach_ring(
    engine: RingEngine,
    model: DistributedDataParallel,
    hierarchy: Hierarchy | None = None,
    number: int | None = None,
    within: RingEngine | None = None,
    *,
    is_provisional: bool = False,
) -> "BucketReducer | None":
    """Send a model's gradients through a ring, unless the ring is off.

    Args:
        number: The prefix of its residuals' names. By default it counts the ring's models so far.
        within: The ring of some of the ranks, if the gradients are averaged only over those.
        is_provisional: Whether the script has not asked for the hook, which then gives way to a
            later one.
    """
    if not isinstance(model, DistributedDataParallel):
        raise ConfigError(
            f"attach got a {type(model).__name__}. It takes a model that is wrapped in "
            "torch.nn.parallel.DistributedDataParallel."
        )
    settings = {  # those that decide the buckets
        "DDP's bucket size": (model.bucket_bytes_cap, model.bucket_bytes_cap_default),
        "DDP's find_unused_parameters": model.find_unused_parameters,
        "DDP's static_graph": model.static_graph,
    }
    engine.require_same({**settings, **parameter_facts(model.module)}, model.device)
    if not engine.config.enable:
        return None
    _check_no_bypass(engine, model)
    if not is_provisional:
        engine.open_host_group()
    number = engine.model_count if number is None else number
    reducer = BucketReducer(
        engine, within or engine, model, number, hierarchy, is_provisional=is_provisional
    )
    if not hand_over(model, reducer.reduce):
        c10d.register_unlisted_comm_hook(model, reducer, ring_hook)
    _reducers[model] = weakref.ref(reducer)
    engine.add_model(reducer.views)
    return reducer


def _reducer_of(model: DistributedDataParallel) -> "BucketReducer | None":
    return _reducers[model]() if model in _reducers else None


def hand_over(model: DistributedDataParallel, hook: Hook) -> bool:
    """If the ring has a model's buckets, give them to another hook, and return true.

    DDP takes one hook in its life, so ours stays registered and passes them on.
    """
    reducer = _reducer_of(model)
    if reducer is None or reducer.successor is not None:
        return False
    reducer.successor = hook
    return True


def parameter_facts(module: nn.Module) -> dict[str, Any]:
    """Describe a model's parameters by all that the ranks must agree on."""
    facts, ignored = {}, c10d.names_ignored_by_ddp(module)
    for name, parameter in module.named_parameters():
        if name not in ignored and not nn.parameter.is_lazy(parameter):
            text = describe(parameter).rpartition(" on ")[0]
            facts[f"parameter {name}"] = text if parameter.requires_grad else f"{text}, frozen"
    return facts


def _check_no_bypass(engine: RingEngine, model: DistributedDataParallel) -> None:
    members = dist.get_process_group_ranks(model.process_group)
    if sorted(members) != sorted(engine.comm.members):
        raise ConfigError(
            f"The model averages over ranks {members}, but the ring joins {engine.comm.members}. "
            "Give Ring a group of the model's ranks."
        )
    if conflict := bypass_in(model):
        raise ConfigError(
            f"The ring cannot be attached to a DDP model with {conflict}: some gradients would "
            "bypass it. Remove that, or set ring.enable to false."
        )


def bypass_in(model: DistributedDataParallel) -> str | None:
    """Name a feature of the model by which gradients would go round the hook, if it has one."""
    earlier = _reducer_of(model)
    has_hook = earlier is not None and (not earlier.is_provisional or earlier.successor)
    conflicts = {
        "delay_all_reduce_named_params": c10d.delays_all_reduce(model),
        "skip_all_reduce_unused_params": getattr(model, "skip_all_reduce_unused_params", False),
        "mixed_precision": model.mixed_precision,
        "the Python reducer": c10d.has_python_reducer(model),
        "a module on several devices": model.is_multi_device_module,
        "an optimizer in backward": any(map(optimizers_in_backward, model.parameters())),
        "a communication hook already": has_hook or c10d.has_comm_hook(model),
    }
    return next((name for name, is_set in conflicts.items() if is_set), None)


def _layout(compression: str, parameter: Tensor) -> tiling.Layout:
    # A bucket holds a gradient in the memory order of its parameter, such as channels last.
    real = as_real(parameter.detach())
    by_stride = sorted(zip(real.stride(), real.shape, strict=True), reverse=True)
    shape = [side for _, side in by_stride]
    is_dense = real.as_strided(shape, [stride for stride, _ in by_stride]).is_contiguous()
    return tiling.parameter_layout(
        shape if is_dense else real.shape, codec_for(compression, real.dtype)
    )


class BucketReducer:
    """Averages one DDP model's buckets, in one ring or in the stages of a hierarchy.

    `owner` is the ring of all the model's ranks, and `engine` that of those which average.
    """

    def __init__(
        self,
        owner: RingEngine,
        engine: RingEngine,
        model: DistributedDataParallel,
        number: int,
        hierarchy: Hierarchy | None,
        *,
        is_provisional: bool,
    ) -> None:
        self._engine, self._device, self._model = engine, model.device, weakref.ref(model)
        self._owner, self.is_provisional, self._members = owner, is_provisional, owner.comm.members
        self.successor: Hook | None = None
        self.after_exchange: Callable[[], None] | None = None
        """All ranks call it together, once the last bucket of a backward has been exchanged."""
        self._factor = 1.0
        """What turns the mean over all ranks into that over those which have not joined."""
        self.on_first_use: Callable[[], None] | None = activity.on_training
        parameters = c10d.reduced_parameters(model)
        self._compression = engine.config.compression_for(gradient_bytes(parameters))
        layouts = [_layout(self._compression, parameter) for parameter in parameters]
        layouts = tiling.balance(layouts, engine.world_size)
        # The model's reducer keeps these parameters alive for as long as it calls the hook.
        self._layouts = dict(zip(map(id, parameters), layouts, strict=True))
        self._names = {id(p): f"{number}.{name}" for name, p in model.module.named_parameters()}
        self._plans: PlanCache[_Planned] = PlanCache(len(parameters))
        self._held: deque[Callable[[], _Start]] = deque()
        """These prepare the exchanges that have not begun, for want of overlap or of memory."""
        self._stages: HierarchicalReduce | None = None
        if hierarchy:
            size, in_flight = hierarchy
            stages = stages_to_all(engine.world_size, size)
            self._stages = HierarchicalReduce(engine, stages, size, self._device, in_flight)
        elif engine.world_size > 1:
            planner = engine.route(self._device).planner
            for dtype in dict.fromkeys(parameter.dtype.to_real() for parameter in parameters):
                planner.kernels(dtype)  # compile now, and not in the first step
        has_views = model.gradient_as_bucket_view and not is_provisional and c10d.can_count_uses()
        self.views = BucketViews(model) if has_views else None

    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        """Start to average a bucket. At the last bucket of a backward, wait for all of them."""
        started, engine, buffer = time.perf_counter(), self._engine, bucket.buffer()
        if bucket.is_last():
            self._owner.on_last_bucket()
        if self.views:
            self.views.on_bucket(bucket)
        if self.successor:
            return self.successor(bucket)
        if bucket.index() == 0:
            self._begin_backward()
        # DDP reads no result before the last bucket's hook has returned, so none needs its own.
        future: Future[Tensor] = Future()
        future.set_result(buffer)
        if engine.world_size == 1:
            return future
        if self._factor != 1:
            buffer.mul_(self._factor)
        if buffer.is_sparse:
            self._held.append(lambda: partial(engine.backend_mean, buffer))
        else:
            contents = bucket.index(), bucket.parameters(), buffer, bucket.is_last()
            self._held.append(partial(self._allocate, *contents))
        self._owner.meter.host_seconds += time.perf_counter() - started
        if bucket.is_last():
            self._finish_exchange()
            if self.after_exchange:
                self.after_exchange()
        elif engine.config.overlap:
            self._start_held()
        return future

    def _finish_exchange(self) -> None:
        with activity.waiting(EXCHANGE):
            self._start_the_rest()
            if self._stages:
                self._stages.drain()
            else:
                self._engine.route(self._device).executor.join()

    def _start_held(self) -> torch.OutOfMemoryError | None:
        """Start exchanges in their order, until the card has no room for one. Give that error.

        The ring's buffers grow in the first steps, while activations fill the card. Backward frees
        those as it goes, so a bucket that has to wait costs only some overlap.
        """
        while self._held:
            started = time.perf_counter()
            try:
                start = self._held[0]()
            except torch.OutOfMemoryError as error:
                return error.with_traceback(None)
            self._owner.meter.host_seconds += time.perf_counter() - started
            self._held.popleft()
            start()
        return None

    def _start_the_rest(self) -> None:
        if self._start_held():
            gc.collect()
        if error := self._start_held():
            raise RingOutOfMemoryError(
                "The card has no room for the ring's buffers, even at the end of backward, so a "
                "smaller batch would not help. Lower ring.buffer_size or ring.streams, turn "
                f"ring.error_feedback off, or turn on sharding or offload. torch said: {error}"
            )

    def _begin_backward(self) -> None:
        laps.switch(Lap.BACKWARD)
        self._held.clear()  # left by a backward that raised
        activity.count_exchange(self._members)
        if self.on_first_use:
            self.on_first_use()
            self.on_first_use = None
        self._factor = 1.0
        if c10d.divides_by_active_ranks(self._model()):
            # A rank that has joined sends zeros, and calls the hook outside any backward.
            comm = self._engine.comm
            rows = comm.all_gather_known([is_in_backward()], self._device)
            self._factor = comm.size / max(sum(is_active for (is_active,) in rows), 1)

    def _allocate(
        self, index: int, parameters: list[Tensor], buffer: Tensor, is_last: bool
    ) -> _Start:
        """Allocate all that a dense bucket's exchange needs. If that fails, it may be repeated."""
        flat = as_real(buffer).view(-1)
        # DDP rebuilds its buckets, so an index says nothing about the contents.
        contents = tuple(map(id, parameters))
        plans, names = self._plans.get(
            contents, partial(self._plan, contents, flat, is_last=is_last), index
        )
        feedback = self._feedback(names, parameters, flat) if names else None
        if self._stages:
            return partial(self._stages.submit, plans, flat, feedback=feedback)
        return partial(self._engine.route(self._device).executor.submit, plans[0], flat, feedback)

    def _plan(self, contents: tuple[int, ...], flat: Tensor, *, is_last: bool) -> _Planned:
        layouts = [self._layouts[key] for key in contents]
        if self._stages:
            pieces = []
            for layout in layouts:
                rows = layout.numel // (1 if layout.numel % layout.width else layout.width)
                pieces += self._stages.pieces(layout, rows)
            plans = self._stages.plans(pieces, flat.dtype)
        else:
            route = self._engine.route(self._device)
            plans = [route.planner.plan(layouts, flat.dtype, is_last=is_last)]
            route.executor.reserve(plans[0])
        has_feedback = plans[0].is_lossy and self._engine.config.has_feedback
        return _Planned(plans, [self._names[key] for key in contents] if has_feedback else [])

    def _feedback(self, names: list[str], parameters: list[Tensor], flat: Tensor) -> Feedback:
        if self._owner.residuals is None:
            raise ConfigError(
                f"Error feedback with {self._compression} needs to know which steps are taken. "
                "Step through LossScaler(ring=ring), with enable=False outside fp16. Or set "
                "ring.error_feedback to false."
            )
        decay = codec_for(self._compression, flat.dtype).decay
        return self._owner.residuals.for_exchange(names, parameters, flat, decay)


def ring_hook(state: BucketReducer, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    with named_range("a bucket"):
        return state.reduce(bucket)
