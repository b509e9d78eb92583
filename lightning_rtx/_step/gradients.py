"""Passes over many gradients. None makes the host wait for a card."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    found = {id(p): p for group in optimizer.param_groups for p in group["params"]}
    return list(found.values())


def _groups(parameters: Iterable[Tensor]) -> list[dict[int, Tensor]]:
    """Each gradient's real values under its parameter's index, grouped for the foreach kernels."""
    groups: dict[object, dict[int, Tensor]] = defaultdict(dict)
    for index, parameter in enumerate(parameters):
        if (values := parameter.grad) is None:
            continue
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


def clip_by_norm(parameters: Sequence[Tensor], max_norm: float) -> None:
    """As torch's, which fails on sparse gradients and rounds the norm of half ones."""
    norm = squares(parameters, parameters[0].device).sum().sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0).float()
    with torch.no_grad():
        for group in _groups(parameters):
            tensors = list(group.values())
            torch._foreach_mul_(tensors, factor.to(tensors[0].device))
