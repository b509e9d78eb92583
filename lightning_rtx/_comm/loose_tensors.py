"""`Ring.all_reduce`: average loose tensors, which no bucket holds together."""

import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_rtx._comm import tiling
from lightning_rtx._comm.activity import ALL_REDUCE, activity
from lightning_rtx._comm.codecs import DTYPES, codec_for
from lightning_rtx._comm.engine import RingEngine
from lightning_rtx._comm.plan import Plan, PlanCache
from lightning_rtx._comm.tensors import as_real, describe
from lightning_rtx._errors import ConfigError

_PACK_ELEMENTS = 1 << 20
"""Smaller tensors are copied together, so that they share messages."""
_KEPT_CALLS = 16

_Pack = tuple[list[int], Plan]
"""The indices of the tensors that are packed into one buffer, and that buffer's plan."""


class TensorReducer:
    """Packs loose tensors into buffers for a ring, and keeps the plans of recent calls."""

    def __init__(self, engine: RingEngine) -> None:
        self.engine, self._has_warned = engine, False
        self._packs: PlanCache[list[_Pack]] = PlanCache(_KEPT_CALLS)

    @torch.no_grad()
    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor, in place, by its mean over the ranks."""
        with activity.waiting(ALL_REDUCE):
            self._all_reduce(self.engine, tensors)

    def _all_reduce(self, engine: RingEngine, tensors: Sequence[Tensor]) -> None:
        devices = [tensor.device for tensor in tensors if isinstance(tensor, Tensor)]
        device = devices[0] if devices else torch.device("cpu")
        # Compared at every call, and before any check of our own, so that all ranks raise or none.
        facts = {f"tensor {index}": describe(tensor) for index, tensor in enumerate(tensors)}
        engine.require_same({"the number of tensors to all_reduce": len(tensors), **facts}, device)
        for index, tensor in enumerate(tensors):
            _check(tensor, index, device)
        if engine.world_size == 1:
            return
        if engine.config.has_feedback and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "ring.error_feedback acts on attached models. all_reduce keeps no residuals.",
                stacklevel=1,
            )
        dense = []
        for tensor in tensors:
            if tensor.is_sparse or not engine.config.enable:
                mean = tensor.clone()
                engine.backend_mean(mean)
                tensor.copy_(mean)
            elif tensor.numel():
                dense.append(as_real(tensor.detach()))
        if dense:
            self._reduce_dense(engine, dense)

    def _reduce_dense(self, engine: RingEngine, tensors: list[Tensor]) -> None:
        route = engine.route(tensors[0].device)
        contents = (tensors[0].device, *((tensor.shape, tensor.dtype) for tensor in tensors))
        for indices, plan in self._packs.get(contents, lambda: _plan(engine, tensors)):
            members = [tensors[index] for index in indices]
            in_place = len(members) == 1 and members[0].is_contiguous() and not members[0].is_neg()
            flat = members[0].view(-1) if in_place else torch.cat([t.flatten() for t in members])
            route.executor.submit(plan, flat)
            route.executor.join()
            if in_place:  # autograd cannot see a kernel's writes
                torch.autograd.graph.increment_version(flat)
                continue
            for member, mean in zip(members, flat.split([t.numel() for t in members]), strict=True):
                member.copy_(mean.view(member.shape))


def _plan(engine: RingEngine, tensors: list[Tensor]) -> list[_Pack]:
    planner = engine.route(tensors[0].device).planner
    compression = engine.config.compression_for(sum(tensor.nbytes for tensor in tensors))
    each = (tiling.tensor_layout(t.shape, codec_for(compression, t.dtype)) for t in tensors)
    layouts = tiling.balance(each, engine.world_size)
    return [
        (indices, planner.plan([layouts[i] for i in indices], tensors[indices[0]].dtype))
        for indices in _pack(tensors)
    ]


def _pack(tensors: list[Tensor]) -> Iterator[list[int]]:
    """Group the tensors by size and dtype alone, since strides may differ between ranks."""
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.numel() >= _PACK_ELEMENTS:
            yield [index]
            continue
        indices, size = filling.pop(tensor.dtype, ([], 0))
        indices.append(index)
        size += tensor.numel()
        if size >= 4 * _PACK_ELEMENTS:
            yield indices
        else:
            filling[tensor.dtype] = indices, size
    for indices, _ in filling.values():
        yield indices


def _check(tensor: object, index: int, device: torch.device) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype.to_real() not in DTYPES:
        raise ConfigError(
            f"all_reduce cannot average item {index}, which is {describe(tensor)}. It takes "
            "tensors of float32, float16, bfloat16, float64 or a complex dtype."
        )
    if tensor.layout not in (torch.strided, torch.sparse_coo):
        raise ConfigError(
            f"all_reduce cannot average item {index}, whose layout is {tensor.layout}. It takes "
            "dense and sparse COO tensors."
        )
    if tensor.device != device:
        raise ConfigError(
            f"all_reduce got tensors on {device} and on {tensor.device}. Make one call for each."
        )
