"""Which shard of each parameter a rank's optimizer steps, and how the shards come together."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, zip_longest
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._config import ShardingConfig

T = TypeVar("T")
Step = Callable[[Sequence[Tensor]], Any]
"""Runs the optimizer on this rank's shards of some parameters."""
_USUAL_BUCKET = 1 << 21
_ALIGNMENT = 16


class Partition:
    """Says what this rank owns of each parameter. In this base class, it owns everything."""

    degree = 1
    splits_tensors = False

    def admit(self, parameters: Sequence[Tensor]) -> None:
        """Take an optimizer's new parameters. All ranks give them in the same order."""

    def has_owner(self, parameter: Tensor) -> bool:
        """Whether one rank of the group holds all of the parameter's state, and the rest none."""
        return False

    def shard_of(self, parameter: Tensor, full: Tensor) -> Tensor | None:
        """This rank's shard of a full tensor of the parameter's shape, or None if it has none."""
        return full

    def local(self, parameter: Tensor, held: Tensor) -> Tensor | None:
        """This rank's shard of the parameter or of its gradient, given as the model holds it."""
        return self.shard_of(parameter, held)

    def step(self, parameters: Sequence[Tensor], run: Step) -> Any:
        return run(parameters)


def greedy_even(sizes: Sequence[int], loads: Sequence[int]) -> list[int]:
    """Choose owners: from the largest down, each size goes to the rank that is lightest so far."""
    owners, loads = [0] * len(sizes), list(loads)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += sizes[index]
    return owners


def use_order(sizes: Sequence[int], loads: Sequence[int]) -> list[int]:
    """Choose owners: each size goes to the rank in whose even share of the sum its middle lies."""
    total, ranks = 2 * sum(sizes) + 1, len(loads)
    ends = accumulate(sizes)
    return [(2 * end - size) * ranks // total for end, size in zip(ends, sizes, strict=True)]


class Zero1Partition(Partition):
    """Stage 1: each parameter has one owner in a group, which steps it and sends it to the rest."""

    def __init__(self, comm: Communicator, config: ShardingConfig) -> None:
        self.degree = comm.size
        self._comm, self._config = comm, config
        self._owners: dict[Tensor, int] = {}
        self._loads = [0] * comm.size

    def admit(self, parameters: Sequence[Tensor]) -> None:
        partition = greedy_even if self._config.partition_algor == "greedy_even" else use_order
        for is_trained in (True, False):  # frozen ones have no state, until they are unfrozen
            chosen = [p for p in parameters if p.requires_grad is is_trained]
            owners = partition([p.numel() for p in chosen], self._loads)
            for parameter, owner in zip(chosen, owners, strict=True):
                self._owners[parameter] = owner
                self._loads[owner] += parameter.numel() * is_trained

    def has_owner(self, parameter: Tensor) -> bool:
        return parameter in self._owners

    def shard_of(self, parameter: Tensor, full: Tensor) -> Tensor | None:
        return full if self._owners.get(parameter, self._comm.rank) == self._comm.rank else None

    def step(self, parameters: Sequence[Tensor], run: Step) -> Any:
        config, comm = self._config, self._comm
        shared = {
            p for p in parameters if p in self._owners and (p.requires_grad or p.grad is not None)
        }
        rounds = self._rounds([p for p in parameters if p in shared])
        first = [p for p in parameters if not (config.enable_overlap and p in shared)]
        result = run(first) if first else None
        in_flight: deque[AsyncAllGather] = deque()
        for shares in rounds:
            mine = shares[comm.rank]
            if config.enable_overlap:
                result = run(mine)
            if len(in_flight) == config.param_comm_stream_num:
                in_flight.popleft().wait()
            device = parameters[0].device
            in_flight.append(
                AsyncAllGather(comm, mine, shares, device, config.segment_broadcast_MB)
            )
        while in_flight:
            in_flight.popleft().wait()
        return result

    def _rounds(self, parameters: Sequence[Tensor]) -> list[tuple[list[Tensor], ...]]:
        """Plan all-gathers of one bucket from each rank, sorted by size to keep padding small."""
        least = self._config.param_bucket_size_numel
        least = _USUAL_BUCKET if least == 1 else least
        owned: list[list[Tensor]] = [[] for _ in range(self.degree)]
        for parameter in sorted(parameters, key=lambda p: -p.numel()):
            owned[self._owners[parameter]].append(parameter)
        buckets = (buckets_of(theirs, Tensor.numel, least) for theirs in owned)
        return list(zip_longest(*buckets, fillvalue=[]))


class AsyncAllGather:
    """An exact all-gather of lists of tensors, whose sizes may differ from rank to rank.

    It starts at once. After `wait`, `targets[r]` hold the `sources` of rank r.
    """

    def __init__(
        self,
        comm: Communicator,
        sources: Sequence[Tensor],
        targets: Sequence[Sequence[Tensor]],
        device: torch.device,
        segment_mb: float,
    ) -> None:
        self._comm, self._targets = comm, targets
        lengths = [sum(map(_padded_bytes, theirs)) for theirs in targets]
        self._buffer = torch.empty(comm.size, max(lengths), dtype=torch.uint8, device=device)
        mine = self._buffer[comm.rank]
        for source, view in zip(sources, _views(mine, sources), strict=True):
            view.copy_(source.detach())
        self._waits: list[Callable[[], object]] = []
        most = max(_ALIGNMENT, int(segment_mb * 2**20))
        for start in range(0, max(lengths), most):
            if device.type == "cpu":
                ends = (min(start + most, length) for length in lengths)
                self._send_directly(
                    [row[start:end] for row, end in zip(self._buffer, ends, strict=True)]
                )
            else:
                segments = list(self._buffer[:, start : start + most])
                self._waits.append(comm.start_all_gather(segments))

    def _send_directly(self, segments: list[Tensor]) -> None:
        """Send point to point, since gloo's all-gather takes half as long again on a slow link."""
        comm, mine = self._comm, segments[self._comm.rank]
        for rank, theirs in enumerate(segments):
            for post, segment in [(comm.receive, theirs), (comm.send, mine)]:
                if rank != comm.rank and len(segment):
                    self._waits.append(partial(comm.wait, post(segment, rank, 0), rank))

    def wait(self) -> None:
        while self._waits:
            self._waits.pop(0)()
        for row, theirs in zip(self._buffer, self._targets, strict=True):
            for target, view in zip(theirs, _views(row, theirs), strict=True):
                target.detach().copy_(view)


def _padded_bytes(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


def _views(row: Tensor, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    start = 0
    for tensor in tensors:
        yield row[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        start += _padded_bytes(tensor)


def buckets_of(items: Iterable[T], size_of: Callable[[T], int], least: int) -> Iterator[list[T]]:
    """Group neighbours. Each group but the last has a size of at least `least`."""
    run, size = [], 0
    for item in items:
        run.append(item)
        size += size_of(item)
        if size >= least:
            yield run
            run, size = [], 0
    if run:
        yield run


def split_dim(shape: Sequence[int]) -> int:
    """The first dimension that is longer than 1, so that each shard is contiguous."""
    return next((dim for dim, side in enumerate(shape) if side != 1), 0)


def gather_shards(
    world: Communicator, mine: dict[Any, Any] | None, shape: Sequence[int], degree: int
) -> dict[Any, Any]:
    """Join the ranks' shards of one parameter's tensors, on the CPU. All ranks call this together.

    `world` is the default group, which outlives the run.
    """
    mine = {
        k: v.detach().to("cpu", copy=True) if isinstance(v, Tensor) else v
        for k, v in (mine or {}).items()
    }
    if degree == 1:
        return mine
    sent = [world.broadcast_object(mine if r == world.rank else None, r) for r in range(degree)]
    parts = [part for part in sent if part]
    if len(parts) < 2:
        return parts[0] if parts else {}
    return {
        key: torch.cat([part[key] for part in parts], split_dim(shape))
        if isinstance(value, Tensor) and value.dim() == len(shape) and value.shape != shape
        else value
        for key, value in parts[0].items()
    }
