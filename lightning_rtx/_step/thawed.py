"""Average the gradients that DDP leaves out: those of layers that were frozen when it was made."""

import warnings
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_rtx._comm.communicator import Communicator


class Unfrozen:
    def __init__(self) -> None:
        self._frozen: set[Tensor] = set()

    def watch(self, model: nn.Module) -> None:
        self._frozen.update(p for p in model.parameters() if not p.requires_grad)

    def among(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        return (
            [p for p in parameters if p in self._frozen and p.requires_grad] if self._frozen else []
        )


@torch.no_grad()
def average(parameters: Sequence[Tensor], comm: Communicator) -> None:
    """All ranks give the same parameters. Gradients that are averaged already stay so."""
    warnings.warn(
        "Some parameters were frozen when the model was wrapped, so DDP and the ring leave their "
        "gradients out. The backend's own all-reduce carries them, uncompressed and after "
        "backward. A run that starts or resumes with them thawed is faster.",
        stacklevel=1,
    )
    has_gradient = [parameter.grad is not None for parameter in parameters]
    counts = torch.tensor(has_gradient, dtype=torch.int32, device=parameters[0].device)
    dist.all_reduce(counts, group=comm.group)
    for parameter, count in zip(parameters, counts.tolist(), strict=True):
        if count:
            own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            mean = own.to_dense().contiguous() / comm.size
            dist.all_reduce(mean, group=comm.group)
            parameter.grad = mean.to_sparse(1) if own.is_sparse else own.copy_(mean)
