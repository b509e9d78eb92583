"""The DDP communication hook.

DDP inspects the hook's annotations, so this file must not postpone them.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from lightning_rtx._comm import subgroups, tiling
from lightning_rtx._comm.engine import RingEngine
from lightning_rtx._comm.hierarchy import HierarchicalReduce
from lightning_rtx._comm.plan import Plan
from lightning_rtx._comm.side_stream import new_future
from lightning_rtx._comm.tensors import as_real, describe
from lightning_rtx._errors import ConfigError

_Job = tuple[Plan, Tensor, Tensor | None]


class Hierarchy(NamedTuple):
    """Reduce inside each machine first."""

    machine_size: int
    in_flight: int


def attach(
    engine: RingEngine,
    model: DistributedDataParallel,
    number: int,
    hierarchy: Hierarchy | None = None,
) -> None:
    """`number` tells the ring's models apart."""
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
    if engine.config.enable:
        _refuse_bypasses(engine, model)
        hook = (
            _HierarchicalHook(engine, model, hierarchy)
            if hierarchy
            else _Hook(engine, model, number)
        )
        model.register_comm_hook(hook, ring_hook)


def parameter_facts(module: nn.Module) -> dict[str, Any]:
    """All that ranks must agree on about a model."""
    return {
        f"parameter {name}": describe(parameter).rpartition(" on ")[0]
        + ", frozen" * (not parameter.requires_grad)
        for name, parameter in module.named_parameters()
        if name not in getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        and not nn.parameter.is_lazy(parameter)
    }


def _refuse_bypasses(engine: RingEngine, model: DistributedDataParallel) -> None:
    members = dist.get_process_group_ranks(model.process_group)
    if sorted(members) != sorted(engine.comm.members):
        raise ConfigError(
            f"The model averages over ranks {members}, but the ring joins {engine.comm.members}. "
            "Give Ring a group of the model's ranks."
        )
    conflicts = {
        "delay_all_reduce_named_params": model._delay_all_reduce_params,
        "skip_all_reduce_unused_params": getattr(model, "skip_all_reduce_unused_params", False),
        "mixed_precision": model.mixed_precision,
        "the Python reducer": model._use_python_reducer,
        "a module on several devices": model.is_multi_device_module,
        "an optimizer in backward": any(
            hasattr(parameter, "_in_backward_optimizers") for parameter in model.parameters()
        ),
        "a communication hook already": getattr(model, "_comm_hooks", ()),
    }
    for name, is_set in conflicts.items():
        if is_set:
            raise ConfigError(
                f"The ring cannot be attached to a DDP model with {name}: some gradients would "
                "bypass it. Remove that, or set ring.enable to false."
            )


def _layout(engine: RingEngine, parameter: Tensor) -> tiling.Layout:
    # A bucket holds a gradient in the memory order of its parameter, such as channels last.
    real = as_real(parameter.detach())
    by_stride = sorted(zip(real.stride(), real.shape, strict=True), reverse=True)
    shape = [side for _, side in by_stride]
    is_dense = real.as_strided(shape, [stride for stride, _ in by_stride]).is_contiguous()
    return tiling.parameter_layout(shape if is_dense else real.shape, engine.kind_for(real.dtype))


class _Hook:
    def __init__(self, engine: RingEngine, model: DistributedDataParallel, number: int) -> None:
        self._engine = engine
        self._device = model.device
        parameters = [p for p in model._module_parameters if p.requires_grad]
        layouts = tiling.balance((_layout(engine, p) for p in parameters), engine.world_size)
        # The model's reducer keeps these parameters alive for as long as it calls the hook.
        self._layouts = dict(zip(map(id, parameters), layouts, strict=True))
        self._names = {id(p): f"{number}.{name}" for name, p in model.module.named_parameters()}
        self._plans: dict[int, tuple[list[int], Plan, Tensor | None]] = {}
        self._held: list[tuple[_Job, Future[Tensor]]] = []
        if engine.world_size > 1:
            engine.route(self._device)  # compile and self-check now, not in the first step

    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        engine, buffer = self._engine, bucket.buffer()
        if engine.world_size == 1:
            future = new_future(buffer.device)
            future.set_result(buffer)
            return future
        executor = engine.route(self._device).executor
        if bucket.index() == 0:
            self._held.clear()  # left by a backward that raised
        if buffer.is_sparse:
            future = engine.backend_mean(buffer)
        elif engine.config.overlap:
            future = executor.submit(*self._job(bucket, buffer))
        else:
            # DDP reads no result before the last bucket's hook has returned.
            future = new_future(buffer.device)
            self._held.append((self._job(bucket, buffer), future))
        if bucket.is_last():
            held, self._held = self._held, []
            for job, _ in held:
                executor.submit(*job)
            # DDP is about to wait anyway. Waiting here times that, and lets an error keep its type.
            executor.join()
            for (_, flat, _), promised in held:
                promised.set_result(flat)
        return future

    def _job(self, bucket: dist.GradBucket, buffer: Tensor) -> _Job:
        flat = as_real(buffer).view(-1)
        # DDP rebuilds its buckets, so an index says nothing about the contents.
        parameters = bucket.parameters()
        contents = list(map(id, parameters))
        known = self._plans.get(bucket.index())
        if known is None or known[0] != contents:
            planner = self._engine.route(self._device).planner
            plan = planner.plan([self._layouts[key] for key in contents], flat.dtype)
            has_residue = plan.is_lossy and self._engine.config.error_feedback
            residue = torch.empty_like(flat) if has_residue else None
            known = self._plans[bucket.index()] = contents, plan, residue
        _, plan, residue = known
        if residue is not None:
            if self._engine.residuals is None:
                raise ConfigError(
                    "ring.error_feedback=True needs to know which steps are taken. Step through "
                    "LossScaler(ring=ring), with enable=False outside fp16."
                )
            named = [(self._names[id(parameter)], parameter) for parameter in parameters]
            self._engine.residuals.feed(named, flat, residue)
        return plan, flat, residue


class _HierarchicalHook:
    """A machine's ranks share out its sum, and each takes only its part to the other machines."""

    def __init__(
        self, engine: RingEngine, model: DistributedDataParallel, hierarchy: Hierarchy
    ) -> None:
        stages = subgroups.stages_to_all(engine.world_size, hierarchy.machine_size)
        self._engine = engine
        self._staged_reduce = HierarchicalReduce(
            engine, stages, hierarchy.machine_size, model.device, hierarchy.in_flight
        )
        self._plans: dict[int, tuple[list[int], list[Plan]]] = {}
        self._held: list[tuple[list[Plan], Tensor, Any]] = []

    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        buffer = bucket.buffer()
        if bucket.index() == 0:
            self._held.clear()  # left by a backward that raised
        if buffer.is_sparse:
            future = self._engine.backend_mean(buffer)
        else:
            future, flat = new_future(buffer.device), as_real(buffer).view(-1)
            done = partial(future.set_result, buffer)
            self._held.append((self._plans_for(bucket, flat.dtype), flat, done))
        while self._held and (self._engine.config.overlap or bucket.is_last()):
            self._staged_reduce.submit(*self._held.pop(0))
        if bucket.is_last():
            self._staged_reduce.drain()
        return future

    def _plans_for(self, bucket: dist.GradBucket, dtype: torch.dtype) -> list[Plan]:
        contents = list(map(id, bucket.parameters()))
        known = self._plans.get(bucket.index())
        if known is None or known[0] != contents:
            pieces = []
            for parameter in bucket.parameters():
                whole = _layout(self._engine, parameter)
                rows = whole.numel // (1 if whole.numel % whole.width else whole.width)
                pieces += self._staged_reduce.pieces(whole, rows)
            known = self._plans[bucket.index()] = contents, self._staged_reduce.plans(pieces, dtype)
        return known[1]


def ring_hook(
    state: _Hook | _HierarchicalHook, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    return state.reduce(bucket)
