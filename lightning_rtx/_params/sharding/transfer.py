"""An exact all-gather of lists of tensors, which may differ in length from rank to rank."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_rtx._comm.communicator import Communicator

_ALIGNMENT = 16


class AsyncAllGather:
    """It starts at once. `targets[r]` get rank r's `sources`, when `finish` is called."""

    def __init__(
        self,
        comm: Communicator,
        sources: Sequence[Tensor],
        targets: Sequence[Sequence[Tensor]],
        device: torch.device,
        segment_mb: float,
    ) -> None:
        self._comm, self._targets = comm, targets
        lengths = [sum(map(_room, theirs)) for theirs in targets]
        self._rows = torch.empty(comm.size, max(lengths), dtype=torch.uint8, device=device)
        mine = self._rows[comm.rank]
        for source, place in zip(sources, _places(mine, sources), strict=True):
            place.copy_(source.detach())
        self._waits: list[Callable[[], object]] = []
        most = max(_ALIGNMENT, int(segment_mb * 2**20))
        for start in range(0, max(lengths), most):
            if device.type == "cpu":
                ends = (min(start + most, length) for length in lengths)
                self._send_directly(
                    [row[start:end] for row, end in zip(self._rows, ends, strict=True)]
                )
            else:
                segments = list(self._rows[:, start : start + most])
                with comm.contact(comm.previous):
                    work = dist.all_gather(segments, segments[comm.rank].clone(), comm.group, True)
                self._waits.append(work.wait)

    def _send_directly(self, segments: list[Tensor]) -> None:
        """gloo's own all-gather takes half as long again on a slow link."""
        comm, mine = self._comm, segments[self._comm.rank]
        for rank, theirs in enumerate(segments):
            for post, segment in [(comm.receive, theirs), (comm.send, mine)]:
                if rank != comm.rank and len(segment):
                    self._waits.append(partial(comm.wait, post(segment, rank, 0), rank))

    def finish(self) -> None:
        while self._waits:
            self._waits.pop(0)()
        for row, theirs in zip(self._rows, self._targets, strict=True):
            for target, place in zip(theirs, _places(row, theirs), strict=True):
                target.detach().copy_(place)


def _room(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


def _places(row: Tensor, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    start = 0
    for tensor in tensors:
        yield row[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        start += _room(tensor)
