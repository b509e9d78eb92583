"""Stages 2 and 3: the ranks vote on every transfer, so that none can wait for one in vain.

A rank that needs parameters, or has gradients, asks for a round. In a round every rank says what it
needs, and all serve all of it. A rank that is done, or has left out its batch or a layer, goes on
serving until all are done. FSDP would hang there, or pair the wrong transfers.
"""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lightning_rtx._comm import tiling
from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._comm.engine import RingEngine
from lightning_rtx._comm.hierarchy import HierarchicalReduce
from lightning_rtx._comm.plan import Plan, PlanCache
from lightning_rtx._compat.autograd import at_end_of_backward, is_in_backward, local_shard
from lightning_rtx._config import ShardingConfig
from lightning_rtx._modules import untracked
from lightning_rtx._params.partition import AsyncAllGather
from lightning_rtx._params.shards import Dim0Shards, ShardedParam

_CPU = torch.device("cpu")
_KEPT_PLANS = 1024


class UnshardedParameters:
    """The buckets of full parameters that this rank has gathered, or is gathering.

    Stage 2 keeps all until the next step. Stage 3 keeps the latest few, and those in `no_reshard`.
    """

    def __init__(self, shards: Dim0Shards, comm: Communicator, config: ShardingConfig) -> None:
        self.buckets: list[Sequence[ShardedParam]] = []
        self.no_reshard: set[int] = set()
        self.lookahead = config.param_comm_stream_num * config.enable_overlap
        self._shards, self._comm, self._config = shards, comm, config
        self._held: OrderedDict[int, dict[ShardedParam, Tensor]] = OrderedDict()
        self._in_flight: dict[int, AsyncAllGather] = {}

    def missing(self, bucket: int, direction: int) -> list[int]:
        """The buckets that are not held, among this one and those that are likely to follow it."""
        ahead = (bucket + direction * step for step in range(1 + self.lookahead))
        wanted = [each for each in ahead if 0 <= each < len(self.buckets)]
        for each in wanted:
            if each in self._held:
                self._held.move_to_end(each)
        return [each for each in wanted if each not in self._held]

    def gather(self, buckets: Iterable[int], wanted: Sequence[int]) -> None:
        """All ranks give the same `buckets`. Those not `wanted` here are sent, and not kept."""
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
        shards, members = self._shards, self.buckets[bucket]
        with torch.inference_mode(False):  # what validation has gathered, training may use
            unsharded = {
                each: torch.empty(each.shape, dtype=each.parameter.dtype, device=shards.device)
                for each in members
            }
        sources = [local_shard(each.parameter) for each in members]
        targets = list(zip(*map(shards.split, unsharded.values()), strict=True))
        segment = self._config.segment_broadcast_MB
        self._held[bucket] = unsharded
        self._in_flight[bucket] = AsyncAllGather(
            self._comm, sources, targets, shards.device, segment
        )

    def has(self, bucket: int) -> bool:
        return bucket in self._held

    def wait(self, bucket: int) -> dict[ShardedParam, Tensor]:
        if bucket in self._in_flight:
            self._in_flight.pop(bucket).wait()
        return self._held[bucket]

    def _drop(self, bucket: int) -> None:
        if bucket in self._held:
            self.wait(bucket)
            del self._held[bucket]

    def clear(self) -> None:
        for bucket in list(self._held):
            self._drop(bucket)

    def end_backward(self) -> None:
        if self._config.stage == 3:
            self.clear()

    def is_outdated(self, bucket: int, members: Sequence[ShardedParam]) -> bool:
        """Whether this rank's shards have changed since they were gathered.

        It compares values, since an edit through `data` leaves no other trace.
        """
        if bucket not in self._held:
            return False
        held = self.wait(bucket)
        same = [
            (self._shards.view_of(held[each]) == local_shard(each.parameter)).all()
            for each in members
        ]
        return not torch.stack(same).all()


class ShardReducer:
    """Takes full gradients through the ring, and adds this rank's shard of the mean to `grad`."""

    def __init__(self, engine: RingEngine, reduce: HierarchicalReduce, shards: Dim0Shards) -> None:
        self.pending: dict[ShardedParam, Tensor] = {}
        """This rank's own gradients, until the ranks have agreed to reduce them."""
        self.drain = reduce.drain
        self._engine, self._reduce, self._shards = engine, reduce, shards
        self._plans: PlanCache[list[Plan]] = PlanCache(_KEPT_PLANS)

    def reduce(self, chosen: Sequence[ShardedParam]) -> None:
        """All ranks give the same parameters. One that has no gradient here counts as zero."""
        for dtype in dict.fromkeys(each.parameter.dtype for each in chosen):
            members = tuple(each for each in chosen if each.parameter.dtype == dtype)
            flat = torch.cat([self._take(each) for each in members])
            plans = self._plans.get(members, functools.partial(self._make_plans, members))
            self._reduce.submit(plans, flat, functools.partial(self._keep, members, flat))
        if not self._engine.config.overlap:
            self.drain()

    def _take(self, each: ShardedParam) -> Tensor:
        if each in self.pending:
            return self.pending.pop(each).detach().to_dense().reshape(-1)
        return local_shard(each.parameter).new_zeros(each.shape.numel())

    def _make_plans(self, members: tuple[ShardedParam, ...]) -> list[Plan]:
        dtype = members[0].parameter.dtype
        codec = self._engine.codec_for(dtype)
        layouts = ((tiling.parameter_layout(each.shape, codec), each.row_count) for each in members)
        return self._reduce.plans(
            [p for each in layouts for p in self._reduce.pieces(*each)], dtype
        )

    def _keep(self, members: Sequence[ShardedParam], flat: Tensor) -> None:
        means = flat.split([each.shape.numel() for each in members])
        for each, mean in zip(members, means, strict=True):
            parameter, full = each.parameter, mean.view(each.shape)
            if parameter.grad is None:
                parameter.grad = self._shards.to_dtensor(full)
            elif (local := self._shards.local(parameter, parameter.grad)) is not None:
                local += self._shards.shard_of(parameter, full)  # type: ignore[arg-type]


class CommScheduler:
    """Runs each all-gather and each reduction that any rank asks for, in one order on all ranks."""

    def __init__(
        self, voters: Communicator, unsharded: UnshardedParameters, reducer: ShardReducer
    ) -> None:
        self.least_reduced = 1
        """How many elements of gradients a rank collects before it asks for a reduction."""
        self._unsharded = unsharded
        self._voters, self._reducer = voters, reducer
        self._numbers: dict[ShardedParam, int] = {}
        self._bucket_of: dict[ShardedParam, int] = {}
        self._will_end = self._is_empty = False

    def add_bucket(self, members: Sequence[ShardedParam], *, no_reshard: bool) -> None:
        unsharded, number = self._unsharded, len(self._unsharded.buckets)
        unsharded.buckets.append(members)
        unsharded.no_reshard.update([number] * no_reshard)
        for each in members:
            self._numbers[each], self._bucket_of[each] = len(self._numbers), number

    def fetch(self, members: Sequence[ShardedParam], *, is_call: bool = False) -> list[Tensor]:
        """Give the full tensors of some parameters of one bucket.

        A module's call always takes a round, since the script may have edited another rank's shard.
        """
        bucket = self._bucket_of[members[0]]
        with untracked():
            outdated = [bucket] * (is_call and self._unsharded.is_outdated(bucket, members))
        missing = outdated + self._unsharded.missing(bucket, -1 if is_in_backward() else 1)
        if missing or is_call:
            self._round(missing)
        while not self._unsharded.has(bucket):  # serving another rank has crowded it out
            self._round([bucket])
        with untracked():
            held = self._unsharded.wait(bucket)
        return [held[each] for each in members]

    def add_gradients(
        self, members: Sequence[ShardedParam], gradients: Sequence[Tensor | None]
    ) -> None:
        if not self._will_end:  # the user has run this backward, without the front end
            self._will_end = True
            at_end_of_backward(self._end_backward)
        if self._is_empty:
            return
        found = {m: g for m, g in zip(members, gradients, strict=True) if g is not None}
        pending = self._reducer.pending
        if not pending.keys().isdisjoint(found):  # adding them here would make buckets change bits
            self._round(reduces=True)
        pending.update(found)
        if sum(each.shape.numel() for each in pending) >= self.least_reduced:
            self._round(reduces=True)

    @contextlib.contextmanager
    def backward(self, *, is_empty: bool) -> Iterator[None]:
        self._reducer.pending.clear()  # left by a backward that raised
        self._will_end, self._is_empty = True, is_empty
        try:
            yield
            self._end_backward()
        finally:
            self._will_end = self._is_empty = False

    def _end_backward(self) -> None:
        self._will_end = False
        self.barrier()
        with untracked():
            self._reducer.drain()
            self._unsharded.end_backward()

    def barrier(self) -> None:
        """Serve the other ranks until all have arrived here."""
        while not self._round(reduces=True, is_done=True):
            pass

    def _round(
        self, wanted: Sequence[int] = (), *, reduces: bool = False, is_done: bool = False
    ) -> bool:
        """Vote, and serve every rank's requests. Gives whether all ranks are done."""
        buckets, count = len(self._unsharded.buckets), len(self._numbers)
        offered = self._reducer.pending if reduces else ()
        # A bit for each bucket, one for each parameter, and one for a rank that is not done.
        bits = [*wanted, *(buckets + self._numbers[each] for each in offered)]
        mine = sum(1 << bit for bit in bits) | (not is_done) << buckets + count
        votes = 0
        with untracked():
            for vote in self._voters.gather(mine.to_bytes((buckets + count) // 8 + 1, "big"), _CPU):
                votes |= int.from_bytes(vote, "big")
            self._unsharded.gather([b for b in range(buckets) if votes >> b & 1], wanted)
            if chosen := [each for each, n in self._numbers.items() if votes >> buckets + n & 1]:
                self._reducer.reduce(chosen)
        return not votes >> buckets + count
