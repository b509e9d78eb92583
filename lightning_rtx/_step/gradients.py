"""Passes over many gradients. None makes the host wait for a card."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    found = {id(p): p for group in optimizer.param_groups for p in group["params"]}
    return list(found.values())


def own_part(tensor: Tensor) -> Tensor:
    """This rank's rows of a `DTensor`, whose module is slow to import. Any other is whole."""
    return getattr(tensor, "_local_tensor", tensor)


def whole(tensor: Any) -> Tensor:
    """A copy on the CPU. For a `DTensor`, all ranks call this together."""
    full = tensor if own_part(tensor) is tensor else tensor.full_tensor()
    return full.detach().to("cpu", copy=True)


def _groups(parameters: Iterable[Tensor]) -> list[dict[int, Tensor]]:
    """Each gradient's real values under its parameter's index, grouped for the foreach kernels."""
    groups: dict[object, dict[int, Tensor]] = defaultdict(dict)
    for index, parameter in enumerate(parameters):
        if (values := parameter.grad) is None:
            continue
        if type(values) is not Tensor:
            values = own_part(values)
        dtype = values.dtype
        if values.is_sparse:
            parameter.grad = values.coalesce()
            values = parameter.grad._values()
        if dtype.is_complex:
            values, dtype = torch.view_as_real(values), dtype.to_real()
        if values.numel():
            groups[values.get_device(), dtype][index] = values
    return list(groups.values())


@torch.no_grad()
def multiply(parameters: Iterable[Tensor], factor: float) -> None:
    if factor != 1:
        for group in _groups(parameters):
            _multiply(list(group.values()), factor)


def _multiply(tensors: list[Tensor], factor: float) -> None:
    if tensors[0].is_cuda:
        torch._foreach_mul_(tensors, factor)
    else:  # where foreach would first round the factor to a half type
        for tensor in tensors:
            tensor.mul_(factor)


@torch.no_grad()
def zero(parameters: Iterable[Tensor]) -> None:
    for group in _groups(parameters):
        torch._foreach_zero_(list(group.values()))


@torch.no_grad()
def squares(parameters: Sequence[Tensor], device: torch.device, factor: float = 1.0) -> Tensor:
    """Multiply the gradients by `factor`. Gives each one's sum of squares, in float64."""
    sums = [torch.zeros((), dtype=torch.float32, device=device)] * len(parameters)
    for group in _groups(parameters):
        tensors = list(group.values())
        with torch.autocast(tensors[0].device.type, enabled=False):
            found = _squares(tensors, factor).to(device, torch.float32)
        if len(group) == len(parameters):
            return found.double()
        for index, each in zip(group, found.unbind(), strict=True):
            sums[index] = each
    return torch.stack(sums).double()


def _squares(tensors: list[Tensor], factor: float) -> Tensor:
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    if factor != 1 and not tensors[0].is_cuda:
        # One at a time, so that the sum finds the values in the cache.
        flats = (tensor.mul_(factor).reshape(-1).to(wide) for tensor in tensors)
        return torch.stack([flat.dot(flat) for flat in flats])
    if factor != 1:
        _multiply(tensors, factor)
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=wide)).square()


@torch.no_grad()
def norm(parameters: Sequence[Tensor], order: float = 2, shards: int = 1) -> Tensor:
    """Of all their gradients. If those are in `shards`, all ranks call this together."""
    device = parameters[0].device if parameters else torch.device("cpu")
    norms = [torch.zeros((), dtype=torch.float32, device=device)]
    for group in _groups(parameters):
        tensors = list(group.values())
        wide = torch.promote_types(tensors[0].dtype, torch.float32)
        norms += [each.to(device) for each in torch._foreach_norm(tensors, order, dtype=wide)]
    found = torch.linalg.vector_norm(torch.stack(norms), order)
    if shards == 1:
        return found
    ranks = found.new_zeros(dist.get_world_size())
    ranks[dist.get_rank()] = found
    dist.all_reduce(ranks)
    return torch.linalg.vector_norm(ranks[:shards], order)


@torch.no_grad()
def clip_by_norm(
    parameters: Sequence[Tensor], max_norm: float, order: float = 2, shards: int = 1
) -> Tensor:
    """As torch's, which fails on sparse gradients and rounds the norm of half ones."""
    found = norm(parameters, order, shards)
    factor = (max_norm / (found + 1e-6)).clamp(max=1.0).float()
    for group in _groups(parameters):
        tensors = list(group.values())
        torch._foreach_mul_(tensors, factor.to(tensors[0].device))
    return found


@torch.no_grad()
def clip_by_value(parameters: Iterable[Tensor], limit: float) -> None:
    for group in _groups(parameters):
        torch._foreach_clamp_min_(tensors := list(group.values()), -limit)
        torch._foreach_clamp_max_(tensors, limit)
