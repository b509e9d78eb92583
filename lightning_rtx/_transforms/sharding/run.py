"""Stages 2 and 3, put together. They run in place of DDP."""

from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import nn

from lightning_rtx._config import RTXConfig
from lightning_rtx._ring import teams
from lightning_rtx._ring.engine import Engine
from lightning_rtx._ring.peers import Peers
from lightning_rtx._ring.relay import Relay
from lightning_rtx._transforms.sharding.calls import Calls
from lightning_rtx._transforms.sharding.reducer import Reducer
from lightning_rtx._transforms.sharding.rows import Rows, Sharded
from lightning_rtx._transforms.sharding.traffic import Traffic
from lightning_rtx._transforms.sharding.wholes import Wholes

_BUFFER_BUCKET_BYTES = 1 << 25


class ShardedRun:
    """`group` is the ranks that share one copy, and `tier` as many as reduce together first."""

    def __init__(
        self, config: RTXConfig, engine: Engine, group: Peers, tier: int, device: torch.device
    ) -> None:
        sharding, size = config.sharding, engine.world_size
        legs = teams.legs_to_owners(size, group.size, tier)
        relay = Relay(engine, legs, group.size, device, sharding.grad_comm_stream_num)
        # Over gloo, so that a vote never makes the host wait for the card.
        voters = engine.branch([range(size)], "votes", "gloo").peers
        self.rows = Rows(group, device)
        wholes, reducer = Wholes(self.rows, group, sharding), Reducer(engine, relay, self.rows)
        self.traffic = Traffic(voters, wholes, reducer, frees=sharding.stage == 3)
        self.calls = Calls(self.traffic, sharding.param_bucket_size_numel)
        self._sharing_buffers: list[nn.Module] = []

    def add(
        self, model: nn.Module, bucket_mb: float, undo: ExitStack, *, shares_buffers: bool
    ) -> list[Sharded]:
        sharded = self.rows.shard(model)
        model.to(self.rows.device)
        undo.enter_context(self.calls.add(model, sharded))
        itemsize = max(sharded, key=lambda each: each.shape.numel()).parameter.itemsize
        self.traffic.least_reduced = int(bucket_mb * 2**20 / itemsize)
        self._sharing_buffers += [model] * shares_buffers
        self.end_step()
        return sharded

    def end_step(self) -> None:
        """The gathered weights are outdated, and buffers become rank 0's, as under DDP."""
        self.traffic.wholes.clear()
        for each in self.rows.sharded.values():
            each.refuse_rebinding()
        if buffers := [b.data for model in self._sharing_buffers for b in model.buffers()]:
            dist._broadcast_coalesced(dist.group.WORLD, buffers, _BUFFER_BUCKET_BYTES, 0)  # type: ignore[arg-type]
