"""Describe tensors, view them as real numbers, and average sparse ones."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_rtx._comm.communicator import Communicator


def describe(tensor: object) -> str:
    """Describe a tensor by all that the ranks must agree on."""
    if not isinstance(tensor, Tensor):
        return type(tensor).__name__
    sparse = "" if tensor.layout == torch.strided else "sparse "
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"{sparse}{dtype} of shape {tuple(tensor.shape)} on {tensor.device.type}"


def as_real(tensor: Tensor) -> Tensor:
    """View a complex tensor as pairs of real numbers. Any other is returned as it is."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


@torch.no_grad()
def sparse_mean(comm: Communicator, tensor: Tensor) -> int:
    """Average a sparse tensor in place, and give the bytes sent. NCCL has no all-reduce for it."""
    own = tensor.coalesce()
    indices, values = own.indices().t(), own.values() / comm.size
    counts = [
        int.from_bytes(each, "big")
        for each in comm.gather(len(values).to_bytes(8, "big"), own.device)
    ]

    def of_all_ranks(rows: Tensor) -> Tensor:
        padded = rows.new_zeros(max(*counts, 1), *rows.shape[1:])
        padded[: len(rows)] = rows
        return torch.cat(
            [part[:n] for part, n in zip(comm.all_gather(padded), counts, strict=True)]
        )

    terms = of_all_ranks(indices).t(), of_all_ranks(values)
    tensor.copy_(torch.sparse_coo_tensor(*terms, own.shape, check_invariants=False).coalesce())
    return (indices.nbytes + values.nbytes) * (comm.size - 1)


def gradient_bytes(parameters: Iterable[Tensor]) -> int:
    """What the gradients of the trained ones among these parameters take together."""
    trained = (p for p in parameters if p.requires_grad and not torch.nn.parameter.is_lazy(p))
    return sum(parameter.numel() * parameter.itemsize for parameter in trained)


def gradients_of(parameters: Iterable[Tensor]) -> list[Any]:
    """Give each one's `grad`. A model may have thousands, so a step loops over them only in C."""
    return list(map(operator.attrgetter("grad"), parameters))


def lack_gradients(parameters: Iterable[Tensor]) -> Iterator[bool]:
    return map(operator.is_, gradients_of(parameters), itertools.repeat(None))
