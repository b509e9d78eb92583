"""An exact all-gather of lists of tensors, which may differ in length from rank to rank."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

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
        lengths = [sum(map(_room, theirs)) for theirs in targets]
        self._rows = torch.empty(peers.size, max(lengths), dtype=torch.uint8, device=device)
        mine = self._rows[peers.rank]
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
                with peers.contact(peers.previous):
                    work = dist.all_gather(
                        segments, segments[peers.rank].clone(), peers.group, True
                    )
                self._waits.append(work.wait)

    def _send_directly(self, segments: list[Tensor]) -> None:
        """gloo's own all-gather takes half as long again on a slow link."""
        peers, mine = self._peers, segments[self._peers.rank]
        for rank, theirs in enumerate(segments):
            for post, segment in [(peers.receive, theirs), (peers.send, mine)]:
                if rank != peers.rank and len(segment):
                    self._waits.append(partial(peers.wait, post(segment, rank, 0), rank))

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
