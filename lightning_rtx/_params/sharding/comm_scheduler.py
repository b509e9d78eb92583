"""Stages 2 and 3: the ranks vote on every transfer, so that none can wait for one in vain.

A rank that needs parameters, or has gradients, asks for a round. In a round every rank says what it
needs, and all serve all of it. A rank that is done, or has left out its batch or a layer, goes on
serving until all are done. FSDP would hang there, or pair the wrong transfers.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._params.sharding.reducer import Reducer
from lightning_rtx._params.sharding.rows import Sharded
from lightning_rtx._params.sharding.unsharded import UnshardedParameters
from lightning_rtx._step.gradients import own_part
from lightning_rtx._transforms.scopes import is_in_backward

_CPU = torch.device("cpu")


class CommScheduler:
    def __init__(
        self, voters: Communicator, unsharded: UnshardedParameters, reducer: Reducer, *, frees: bool
    ) -> None:
        self.unsharded, self.frees = unsharded, frees
        self.least_reduced = 1
        self._voters, self._reducer = voters, reducer
        self._numbers: dict[Sharded, int] = {}
        self._bucket_of: dict[Sharded, int] = {}
        self._will_end = self._is_empty = False

    def add_bucket(self, members: Sequence[Sharded], *, no_reshard: bool) -> None:
        unsharded, number = self.unsharded, len(self.unsharded.buckets)
        unsharded.buckets.append(members)
        unsharded.no_reshard.update([number] * no_reshard)
        for each in members:
            self._numbers[each], self._bucket_of[each] = len(self._numbers), number

    def fetch(self, members: Sequence[Sharded], *, is_call: bool = False) -> list[Tensor]:
        """The whole values of some parameters of one bundle.

        A call always has a round, since the script may have edited rows that only one rank holds.
        """
        bucket = self._bucket_of[members[0]]
        with _plain():
            outdated = [bucket] * (is_call and self.unsharded.is_outdated(bucket, members))
        missing = outdated + self.unsharded.missing(bucket, -1 if is_in_backward() else 1)
        if missing or is_call:
            self._round(missing)
        while not self.unsharded.has(bucket):  # serving another rank has crowded it out
            self._round([bucket])
        with _plain():
            held = self.unsharded.take(bucket)
        return [held[each] for each in members]

    def keep_edits(self, unsharded: Mapping[Sharded, Tensor]) -> None:
        """A forward may have changed its weights, such as by clamping them."""
        with _plain():
            for each, whole in unsharded.items():
                own_part(each.parameter).data.copy_(self.unsharded.own_rows(whole))

    def add_gradients(self, members: Sequence[Sharded], gradients: Sequence[Tensor | None]) -> None:
        if not self._will_end:  # the user has run this backward, without the front end
            self._will_end = True
            torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)
        if self._is_empty:
            return
        found = {m: g for m, g in zip(members, gradients, strict=True) if g is not None}
        waiting = self._reducer.waiting
        if not waiting.keys().isdisjoint(found):  # adding them here would make buckets change bits
            self._round(reduces=True)
        waiting.update(found)
        if sum(each.shape.numel() for each in waiting) >= self.least_reduced:
            self._round(reduces=True)

    @contextlib.contextmanager
    def backward(self, *, is_empty: bool) -> Iterator[None]:
        self._reducer.waiting.clear()  # left by a backward that raised
        self._will_end, self._is_empty = True, is_empty
        try:
            yield
            self._end_backward()
        finally:
            self._will_end = self._is_empty = False

    def _end_backward(self) -> None:
        self._will_end = False
        self.barrier()
        with _plain():
            self._reducer.drain()
            if self.frees:
                self.unsharded.clear()

    def barrier(self) -> None:
        while not self._round(reduces=True, is_done=True):
            pass

    def _round(
        self, wanted: Sequence[int] = (), *, reduces: bool = False, is_done: bool = False
    ) -> bool:
        """Gives whether all ranks are done."""
        buckets, count = len(self.unsharded.buckets), len(self._numbers)
        offered = self._reducer.waiting if reduces else ()
        # A bit for each bundle, one for each parameter, and one for a rank that is not done.
        bits = [*wanted, *(buckets + self._numbers[each] for each in offered)]
        mine = sum(1 << bit for bit in bits) | (not is_done) << buckets + count
        votes = 0
        with _plain():
            for vote in self._voters.gather(mine.to_bytes((buckets + count) // 8 + 1), _CPU):
                votes |= int.from_bytes(vote)
            self.unsharded.gather([b for b in range(buckets) if votes >> b & 1], wanted)
            if chosen := [each for each, n in self._numbers.items() if votes >> buckets + n & 1]:
                self._reducer.reduce(chosen)
        return not votes >> buckets + count


@contextlib.contextmanager
def _plain() -> Iterator[None]:
    """These are not the model's ops, so neither autograd nor amp's lists may see them."""
    with torch.no_grad(), torch._C.DisableTorchFunction():
        yield
