"""An exact all-gather of lists of tensors, which may differ in length from rank to rank."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_rtx._ring.peers import Peers

_ALIGNMENT = 16


class Transfer:
    """It starts at once. `targets[r]` get rank r's `sources`, when `finish` is called."""

    def __init__(
        self,
        peers: Peers,
        sources: Sequence[Tensor],
        targets: Sequence[Sequence[Tensor]],
        device: torch.device,
        segment_mb: float,
    ) -> None:
        self._peers, self._targets = peers, targets
        longest = max(sum(map(_room, theirs)) for theirs in targets)
        self._rows = torch.empty(peers.size, longest, dtype=torch.uint8, device=device)
        mine = torch.empty(longest, dtype=torch.uint8, device=device)
        for source, place in zip(sources, _places(mine, sources), strict=True):
            place.copy_(source.detach())
        most = max(_ALIGNMENT, int(segment_mb * 2**20))
        with peers.contact(peers.previous):
            self._works = [
                dist.all_gather(
                    list(self._rows[:, start : start + most]),
                    mine[start : start + most],
                    peers.group,
                    async_op=True,
                )
                for start in range(0, longest, most)
            ]

    def finish(self) -> None:
        with self._peers.contact(self._peers.previous):
            while self._works:
                self._works.pop(0).wait()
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
