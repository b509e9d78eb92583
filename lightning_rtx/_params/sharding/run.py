"""Stages 2 and 3, put together. They run in place of DDP."""

from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import nn

from lightning_rtx._comm import subgroups
from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._comm.engine import RingEngine
from lightning_rtx._comm.hierarchy import HierarchicalReduce
from lightning_rtx._config import RTXConfig
from lightning_rtx._params.sharding.calls import ForwardHooks
from lightning_rtx._params.sharding.comm_scheduler import CommScheduler
from lightning_rtx._params.sharding.reducer import Reducer
from lightning_rtx._params.sharding.rows import Dim0Shards, Sharded
from lightning_rtx._params.sharding.unsharded import UnshardedParameters

_BUFFER_BUCKET_BYTES = 1 << 25


class ShardedParameters:
    """`group` share one copy, and `local_size` as many as reduce together first."""

    def __init__(
        self,
        config: RTXConfig,
        engine: RingEngine,
        group: Communicator,
        local_size: int,
        device: torch.device,
    ) -> None:
        sharding, size = config.sharding, engine.world_size
        stages = subgroups.stages_to_owners(size, group.size, local_size)
        staged_reduce = HierarchicalReduce(
            engine, stages, group.size, device, sharding.grad_comm_stream_num
        )
        # Over gloo, so that a vote never makes the host wait for the card.
        voters = engine.branch([range(size)], "votes", "gloo").comm
        self.rows = Dim0Shards(group, device)
        unsharded, reducer = (
            UnshardedParameters(self.rows, group, sharding),
            Reducer(engine, staged_reduce, self.rows),
        )
        self.comm_scheduler = CommScheduler(voters, unsharded, reducer, frees=sharding.stage == 3)
        self.calls = ForwardHooks(self.comm_scheduler, sharding.param_bucket_size_numel)
        self._sharing_buffers: list[nn.Module] = []

    def add(
        self, model: nn.Module, bucket_mb: float, undo: ExitStack, *, shares_buffers: bool
    ) -> list[Sharded]:
        sharded = self.rows.shard(model)
        model.to(self.rows.device)
        undo.enter_context(self.calls.add(model, sharded))
        itemsize = max(sharded, key=lambda each: each.shape.numel()).parameter.itemsize
        self.comm_scheduler.least_reduced = int(bucket_mb * 2**20 / itemsize)
        self._sharing_buffers += [model] * shares_buffers
        self.end_step()
        return sharded

    def end_step(self) -> None:
        """The gathered weights are outdated, and buffers become rank 0's, as under DDP."""
        self.comm_scheduler.unsharded.clear()
        for each in self.rows.sharded.values():
            each.refuse_rebinding()
        if buffers := [b.data for model in self._sharing_buffers for b in model.buffers()]:
            dist._broadcast_coalesced(dist.group.WORLD, buffers, _BUFFER_BUCKET_BYTES, 0)  # type: ignore[arg-type]
