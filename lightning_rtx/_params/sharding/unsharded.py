"""Stages 2 and 3: the whole parameters that a rank has in hand, gathered in bundles."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._config import ShardingConfig
from lightning_rtx._params.sharding.rows import Dim0Shards, Sharded
from lightning_rtx._params.sharding.transfer import AsyncAllGather
from lightning_rtx._step.gradients import own_part


class UnshardedParameters:
    """Stage 2 keeps all until the next step. Stage 3 keeps the latest few, and the `no_reshard`."""

    def __init__(self, rows: Dim0Shards, comm: Communicator, config: ShardingConfig) -> None:
        self.buckets: list[Sequence[Sharded]] = []
        self.no_reshard: set[int] = set()
        self.lookahead = config.param_comm_stream_num * config.enable_overlap
        self._rows, self._comm, self._config = rows, comm, config
        self._held: OrderedDict[int, dict[Sharded, Tensor]] = OrderedDict()
        self._in_flight: dict[int, AsyncAllGather] = {}

    def missing(self, bucket: int, direction: int) -> list[int]:
        """Of this bundle, and of those that are likely to follow it."""
        ahead = (bucket + direction * step for step in range(1 + self.lookahead))
        wanted = [each for each in ahead if 0 <= each < len(self.buckets)]
        for each in wanted:
            if each in self._held:
                self._held.move_to_end(each)
        return [each for each in wanted if each not in self._held]

    def gather(self, buckets: Iterable[int], wanted: Sequence[int]) -> None:
        """All ranks give the same `buckets`. Those that are not `wanted` here serve the others."""
        for bucket in buckets:
            is_kept = bucket in wanted or bucket in self._held or self._config.stage == 2
            self._drop(bucket)
            if is_kept and self._config.stage == 3 and bucket not in self.no_reshard:
                passing = [each for each in self._held if each not in self.no_reshard]
                for each in passing[: max(0, len(passing) - self.lookahead)]:
                    self._drop(each)
            self._start(bucket)
            if not is_kept:
                self._drop(bucket)

    def _start(self, bucket: int) -> None:
        rows, members = self._rows, self.buckets[bucket]
        with torch.inference_mode(False):  # what validation has gathered, training may use
            unsharded = {
                each: torch.empty(each.shape, dtype=each.parameter.dtype, device=rows.device)
                for each in members
            }
        sources = [own_part(each.parameter) for each in members]
        targets = list(zip(*map(rows.runs, unsharded.values()), strict=True))
        segment = self._config.segment_broadcast_MB
        self._held[bucket] = unsharded
        self._in_flight[bucket] = AsyncAllGather(self._comm, sources, targets, rows.device, segment)

    def own_rows(self, whole: Tensor) -> Tensor:
        return self._rows.runs(whole)[self._comm.rank]

    def has(self, bucket: int) -> bool:
        return bucket in self._held

    def take(self, bucket: int) -> dict[Sharded, Tensor]:
        if bucket in self._in_flight:
            self._in_flight.pop(bucket).finish()
        return self._held[bucket]

    def _drop(self, bucket: int) -> None:
        if bucket in self._held:
            self.take(bucket)
            del self._held[bucket]

    def clear(self) -> None:
        for bucket in list(self._held):
            self._drop(bucket)

    def is_outdated(self, bucket: int, members: Sequence[Sharded]) -> bool:
        """Whether this rank's rows have changed since they were gathered.

        By value, since an edit through `data` leaves no other trace.
        """
        if bucket not in self._held:
            return False
        held = self.take(bucket)
        same = [(self.own_rows(held[each]) == own_part(each.parameter)).all() for each in members]
        return not torch.stack(same).all()
