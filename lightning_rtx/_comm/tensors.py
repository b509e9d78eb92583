"""`Ring.all_reduce`: average loose tensors, which no bucket holds together."""

import warnings
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_rtx._comm import tiling
from lightning_rtx._comm.codecs.interface import DTYPES
from lightning_rtx._comm.engine import RingEngine, Route
from lightning_rtx._comm.plan import Plan
from lightning_rtx._errors import ConfigError

_PACK_ELEMENTS = 1 << 20
"""Smaller tensors are copied together, so that they share messages."""
_KEPT_CALLS = 16

_Pack = tuple[list[int], Plan]
"""Which of a call's tensors lie end to end in one buffer, and that buffer's plan."""


def describe(tensor: object) -> str:
    """All that ranks must agree on about a tensor."""
    if not isinstance(tensor, Tensor):
        return type(tensor).__name__
    sparse = "sparse " * (tensor.layout != torch.strided)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"{sparse}{dtype} of shape {tuple(tensor.shape)} on {tensor.device.type}"


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class TensorReducer:
    def __init__(self, engine: RingEngine) -> None:
        self.calls = 0
        self._engine = engine
        self._packs: OrderedDict[object, list[_Pack]] = OrderedDict()

    @torch.no_grad()
    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        engine = self._engine
        self.calls += 1
        devices = [tensor.device for tensor in tensors if isinstance(tensor, Tensor)]
        device = devices[0] if devices else torch.device("cpu")
        # Compared at every call, and before any check of our own, so that all ranks raise or none.
        facts = {f"tensor {index}": describe(tensor) for index, tensor in enumerate(tensors)}
        engine.require_same({"the number of tensors to all_reduce": len(tensors), **facts}, device)
        for index, tensor in enumerate(tensors):
            _check(tensor, index, device)
        if engine.world_size == 1:
            return
        if engine.config.error_feedback and self.calls == 1:
            warnings.warn(
                "ring.error_feedback acts on attached models. all_reduce keeps no residuals.",
                stacklevel=1,
            )
        dense = []
        for tensor in tensors:
            if tensor.is_sparse or not engine.config.enable:
                tensor.copy_(engine.backend_mean(tensor.clone()).wait())
            elif tensor.numel():
                dense.append(as_real(tensor.detach()))
        if dense:
            self._exchange(dense, engine.route(device))

    def _exchange(self, tensors: list[Tensor], route: Route) -> None:
        for indices, plan in self._plan(tensors, route):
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

    def _plan(self, tensors: list[Tensor], route: Route) -> list[_Pack]:
        key = (tensors[0].device, *((tensor.shape, tensor.dtype) for tensor in tensors))
        if key not in self._packs:
            layouts = tiling.balance(
                (tiling.tensor_layout(t.shape, self._engine.kind_for(t.dtype)) for t in tensors),
                self._engine.world_size,
            )
            self._packs[key] = [
                (
                    indices,
                    route.planner.plan([layouts[i] for i in indices], tensors[indices[0]].dtype),
                )
                for indices in _pack(tensors)
            ]
            if len(self._packs) > _KEPT_CALLS:
                self._packs.popitem(last=False)
        self._packs.move_to_end(key)
        return self._packs[key]


def _pack(tensors: list[Tensor]) -> Iterator[list[int]]:
    """Group by size and dtype alone, since strides may differ between ranks."""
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
