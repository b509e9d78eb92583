"""Passes over many gradients. None of them makes the host wait for a card."""

import functools
import itertools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rtx._comm import Communicator, as_real, gradients_of
from lightning_rtx._compat.autograd import foreach, local_shard, sparse_values

T = TypeVar("T")
_SMALL_NUMEL = 2048
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return distinct(itertools.chain(*(group["params"] for group in optimizer.param_groups)))


def distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    """It goes by ids, since a tensor's own hash is a function in Python."""
    found = list(tensors)
    if len(set(map(id, found))) == len(found):
        return found
    return list(dict(zip(map(id, found), found, strict=True)).values())


Reference = Callable[[], Tensor | None]


def weakly(parameter: Tensor) -> Reference:
    """A weak reference to a parameter, or a strong one if `Module.to` would swap its contents.

    torch refuses to swap a tensor that has a weak reference.
    """
    is_plain = type(parameter) in (Tensor, torch.nn.Parameter)
    if is_plain and not torch.__future__.get_swap_module_params_on_conversion():
        return weakref.ref(parameter)
    return lambda: parameter


def alive(references: Iterable[Callable[[], T | None]]) -> list[T]:
    found = list(map(operator.methodcaller("__call__"), references))
    return list(itertools.compress(found, map(operator.is_not, found, itertools.repeat(None))))


def full_tensor(tensor: Any) -> Tensor:
    """A copy on the CPU. For a sharded tensor, all ranks call this together."""
    full = tensor if local_shard(tensor) is tensor else tensor.full_tensor()
    return full.detach().to("cpu", copy=True)


def checksum(tensor: Tensor) -> Tensor:
    """The sum of the values' bits, which wraps round. It copies nothing, and any one bit shows."""
    bits = bits_of(tensor)
    return bits.sum(dtype=bits.dtype)


def have_same_bits(first: Tensor, second: Tensor) -> bool:
    """Compare tensors on the CPU, where `torch.equal` takes two to five times as long."""
    return np.array_equal(bits_of(first).numpy(), bits_of(second).numpy())


def bits_of(tensor: Tensor) -> Tensor:
    """Return a view of the values as integers of their own width."""
    values = as_real(tensor.detach())
    return values.view(_INTEGERS[values.itemsize])


def _groups(parameters: Iterable[Tensor]) -> list[dict[int, Tensor]]:
    """Each gradient's real values under its parameter's index, grouped for the foreach kernels."""
    parameters = list(parameters)
    gradients = gradients_of(parameters)
    have_one = list(map(operator.is_not, gradients, itertools.repeat(None)))
    if _are_alike(list(itertools.compress(gradients, have_one))):
        return [dict(itertools.compress(enumerate(gradients), have_one))]
    groups: dict[object, dict[int, Tensor]] = defaultdict(dict)
    for index, parameter in enumerate(parameters):
        if (values := parameter.grad) is None:
            continue
        if type(values) is not Tensor:
            values = local_shard(values)
        dtype = values.dtype
        if values.is_sparse:
            parameter.grad = values.coalesce()
            values = sparse_values(parameter.grad)
        if dtype.is_complex:
            values, dtype = torch.view_as_real(values), dtype.to_real()
        if values.numel():
            groups[values.get_device(), dtype][index] = values
    return list(groups.values())


def _are_alike(found: list[Any]) -> bool:
    """Whether all are plain, dense and real, with one dtype and device, as they usually are."""
    if set(map(type, found)) != {Tensor} or not all(map(Tensor.numel, found)):
        return False
    kinds = set(map(operator.attrgetter("dtype", "device", "layout"), found))
    return len(kinds) == 1 and found[0].layout is torch.strided and not found[0].is_complex()


@torch.no_grad()
def multiply(parameters: Iterable[Tensor], factor: float) -> None:
    if factor != 1:
        for group in _groups(parameters):
            _multiply(list(group.values()), factor)


def _multiply(tensors: list[Tensor], factor: float) -> None:
    if tensors[0].is_cuda or tensors[0].itemsize > 2:
        foreach("mul_", tensors, factor)
    else:  # where foreach would first round the factor to a half type
        for tensor in tensors:
            tensor.mul_(factor)


@torch.no_grad()
def zero(parameters: Iterable[Tensor]) -> None:
    for group in _groups(parameters):
        foreach("zero_", list(group.values()))


@torch.no_grad()
def squares(parameters: Sequence[Tensor], device: torch.device, factor: float = 1.0) -> Tensor:
    """Multiply the gradients by `factor`, and return each one's sum of squares in float64."""
    parts = [part for group in _groups(parameters) for part in _squares_in(group, factor)]
    if device.type == "cpu":
        table = torch.zeros(len(parameters), dtype=torch.float32, device=device)
        for indices, found in parts:
            table.numpy()[indices] = found.to(table).numpy()
        return table.double()
    if len(parts) == 1 and parts[0][0] == list(range(len(parameters))):
        return parts[0][1].to(device, torch.float32).double()
    # Indices would have to be copied to the card, for which the host waits.
    sums: dict[int, Tensor] = {}
    for indices, found in parts:
        sums.update(zip(indices, found.to(device, torch.float32).unbind(), strict=True))
    zeros = itertools.repeat(torch.zeros((), dtype=torch.float32, device=device))
    return torch.stack(list(map(sums.get, range(len(parameters)), zeros))).double()


def _squares_in(group: dict[int, Tensor], factor: float) -> list[tuple[list[int], Tensor]]:
    """Give the sums in parts, each with its indices."""
    indices, tensors = list(group), list(group.values())
    with torch.autocast(tensors[0].device.type, enabled=False):
        if not tensors[0].is_cpu:
            return [(indices, _squares(tensors, factor))]
        # A CPU has no foreach kernel, and for a small tensor a call costs more than the sum.
        small, large = _by_shape(tuple(map(operator.attrgetter("shape"), tensors)))
        parts = [(each, _small_squares(picked(tensors, each), factor)) for each in small]
        parts += [(large, _squares(picked(tensors, large), factor))] if large else []
    return [(picked(indices, places), found) for places, found in parts]


@functools.lru_cache(maxsize=8)
def _by_shape(shapes: tuple[torch.Size, ...]) -> tuple[list[list[int]], list[int]]:
    """Give the places of the small tensors of each shape, and those of all large ones."""
    small, large = defaultdict[torch.Size, list[int]](list), list[int]()
    for place, shape in enumerate(shapes):
        (small[shape] if shape.numel() <= _SMALL_NUMEL else large).append(place)
    return list(small.values()), large


def picked(items: Sequence[T], places: Iterable[int]) -> list[T]:
    return list(map(items.__getitem__, places))


def stacked(tensors: list[Tensor]) -> Tensor:
    """As `torch.stack`, which is several times slower for small tensors."""
    if not tensors[0].dim():
        return torch.stack(tensors)
    return torch.cat(tensors).unflatten(0, (len(tensors), len(tensors[0])))


def _small_squares(tensors: list[Tensor], factor: float) -> Tensor:
    if factor != 1:
        _multiply(tensors, factor)
    values = stacked(tensors).to(torch.promote_types(tensors[0].dtype, torch.float32))
    with np.errstate(all="ignore"):
        return torch.from_numpy(values.reshape(len(tensors), -1).square().numpy().sum(1))


def _squares(tensors: list[Tensor], factor: float) -> Tensor:
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    if factor != 1 and not tensors[0].is_cuda:
        # One at a time, so that the sum finds the values in the cache.
        flats = (tensor.mul_(factor).reshape(-1).to(wide) for tensor in tensors)
        return torch.stack([flat.dot(flat) for flat in flats])
    if factor != 1:
        _multiply(tensors, factor)
    return torch.stack(foreach("norm", tensors, 2, dtype=wide)).square()


@torch.no_grad()
def norm(parameters: Sequence[Tensor], order: float, comm: Communicator, shards: int) -> Tensor:
    """The norm of all their gradients. If `shards` ranks hold those, all ranks call this."""
    device = parameters[0].device if parameters else torch.device("cpu")
    norms = [torch.zeros(1, dtype=torch.float32, device=device)]
    for group in _groups(parameters):
        tensors = list(group.values())
        wide = torch.promote_types(tensors[0].dtype, torch.float32)
        norms.append(torch.stack(foreach("norm", tensors, order, dtype=wide)).to(device))
    found = torch.linalg.vector_norm(torch.cat(norms), order)
    if shards == 1:
        return found
    ranks = found.new_zeros(comm.size)
    ranks[comm.rank] = found
    comm.all_reduce(ranks)
    return torch.linalg.vector_norm(ranks[:shards], order)


@torch.no_grad()
def clip_by_norm(parameters: Sequence[Tensor], max_norm: float, found: Tensor) -> None:
    """Clip gradients whose norm is `found`. torch's own function fails on sparse ones.

    A norm that has overflowed leaves them all NaN, so that the step is skipped.
    """
    factor = (max_norm / (found + 1e-6)).clamp(max=1.0).float().where(found.isfinite(), torch.nan)
    for group in _groups(parameters):
        tensors = list(group.values())
        foreach("mul_", tensors, factor.to(tensors[0].device))


@torch.no_grad()
def clip_by_value(parameters: Iterable[Tensor], limit: float) -> None:
    for group in _groups(parameters):
        tensors = list(group.values())
        foreach("clamp_min_", tensors, -limit)
        foreach("clamp_max_", tensors, limit)
