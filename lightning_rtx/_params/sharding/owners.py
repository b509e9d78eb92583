"""Stage 1: each parameter has one owner in a group, who steps it and sends it to the others."""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate, zip_longest
from typing import Any

from torch import Tensor

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._config import ShardingConfig
from lightning_rtx._params.partition import Partition, Step, fused
from lightning_rtx._params.sharding.transfer import AsyncAllGather

_USUAL_BUCKET = 1 << 21


def greedy_even(sizes: Sequence[int], loads: Sequence[int]) -> list[int]:
    """From the largest down, each goes to the rank that is lightest so far."""
    owners, loads = [0] * len(sizes), list(loads)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += sizes[index]
    return owners


def use_order(sizes: Sequence[int], loads: Sequence[int]) -> list[int]:
    """Each goes to the rank in whose even share of the whole its middle lies."""
    total, ranks = 2 * sum(sizes) + 1, len(loads)
    ends = accumulate(sizes)
    return [(2 * end - size) * ranks // total for end, size in zip(ends, sizes, strict=True)]


class Zero1Partition(Partition):
    def __init__(self, comm: Communicator, config: ShardingConfig) -> None:
        self.degree = comm.size
        self._comm, self._config = comm, config
        self._owners: dict[Tensor, int] = {}
        self._loads = [0] * comm.size

    def admit(self, parameters: Sequence[Tensor]) -> None:
        partition = greedy_even if self._config.partition_algor == "greedy_even" else use_order
        for is_trained in (True, False):  # frozen ones have no state, until they are thawed
            chosen = [p for p in parameters if p.requires_grad is is_trained]
            owners = partition([p.numel() for p in chosen], self._loads)
            for parameter, owner in zip(chosen, owners, strict=True):
                self._owners[parameter] = owner
                self._loads[owner] += parameter.numel() * is_trained

    def cut(self, parameter: Tensor, whole: Tensor) -> Tensor | None:
        return whole if self._owners.get(parameter, self._comm.rank) == self._comm.rank else None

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
                in_flight.popleft().finish()
            device = parameters[0].device
            in_flight.append(
                AsyncAllGather(comm, mine, shares, device, config.segment_broadcast_MB)
            )
        while in_flight:
            in_flight.popleft().finish()
        return result

    def _rounds(self, parameters: Sequence[Tensor]) -> list[tuple[list[Tensor], ...]]:
        """In each, every rank sends a bucket. Like sizes meet, so that few bytes are padding."""
        least = self._config.param_bucket_size_numel
        least = _USUAL_BUCKET if least == 1 else least
        owned: list[list[Tensor]] = [[] for _ in range(self.degree)]
        for parameter in sorted(parameters, key=lambda p: -p.numel()):
            owned[self._owners[parameter]].append(parameter)
        buckets = (fused(theirs, Tensor.numel, least) for theirs in owned)
        return list(zip_longest(*buckets, fillvalue=[]))
