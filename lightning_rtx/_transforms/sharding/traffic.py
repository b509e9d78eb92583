"""Stages 2 and 3: the ranks vote on every transfer, so that none can wait for one in vain.

A rank that needs parameters, or has gradients, asks for a round. In a round every rank says what it
needs, and all serve all of it. A rank that is done, or has left out its batch or a layer, goes on
serving until all are done. FSDP would hang there, or pair the wrong transfers.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from lightning_rtx._ring.peers import Peers
from lightning_rtx._step.gradients import own_part
from lightning_rtx._transforms.scopes import is_in_backward
from lightning_rtx._transforms.sharding.reducer import Reducer
from lightning_rtx._transforms.sharding.rows import Sharded
from lightning_rtx._transforms.sharding.wholes import Wholes

_CPU = torch.device("cpu")


class Traffic:
    def __init__(self, voters: Peers, wholes: Wholes, reducer: Reducer, *, frees: bool) -> None:
        self.wholes, self.frees = wholes, frees
        self.least_reduced = 1
        self._voters, self._reducer = voters, reducer
        self._numbers: dict[Sharded, int] = {}
        self._bundle_of: dict[Sharded, int] = {}
        self._will_end = self._is_weightless = False

    def add_bundle(self, members: Sequence[Sharded], *, lasting: bool) -> None:
        wholes, number = self.wholes, len(self.wholes.bundles)
        wholes.bundles.append(members)
        wholes.lasting.update([number] * lasting)
        for each in members:
            self._numbers[each], self._bundle_of[each] = len(self._numbers), number

    def fetch(self, members: Sequence[Sharded], *, is_call: bool = False) -> list[Tensor]:
        """The whole values of some parameters of one bundle.

        A call always has a round, since the script may have edited rows that only one rank holds.
        """
        bundle = self._bundle_of[members[0]]
        with _plain():
            outdated = [bundle] * (is_call and self.wholes.is_outdated(bundle, members))
        missing = outdated + self.wholes.missing(bundle, -1 if is_in_backward() else 1)
        if missing or is_call:
            self._round(missing)
        while not self.wholes.has(bundle):  # serving another rank has crowded it out
            self._round([bundle])
        with _plain():
            held = self.wholes.take(bundle)
        return [held[each] for each in members]

    def keep_edits(self, wholes: Mapping[Sharded, Tensor]) -> None:
        """A forward may have changed its weights, such as by clamping them."""
        with _plain():
            for each, whole in wholes.items():
                own_part(each.parameter).data.copy_(self.wholes.own_rows(whole))

    def add_gradients(self, members: Sequence[Sharded], gradients: Sequence[Tensor | None]) -> None:
        if not self._will_end:  # the user has run this backward, without the front end
            self._will_end = True
            torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)
        if self._is_weightless:
            return
        found = {m: g for m, g in zip(members, gradients, strict=True) if g is not None}
        waiting = self._reducer.waiting
        if not waiting.keys().isdisjoint(found):  # adding them here would make buckets change bits
            self._round(reduces=True)
        waiting.update(found)
        if sum(each.shape.numel() for each in waiting) >= self.least_reduced:
            self._round(reduces=True)

    @contextlib.contextmanager
    def backward(self, *, is_weightless: bool) -> Iterator[None]:
        self._reducer.waiting.clear()  # left by a backward that raised
        self._will_end, self._is_weightless = True, is_weightless
        try:
            yield
            self._end_backward()
        finally:
            self._will_end = self._is_weightless = False

    def _end_backward(self) -> None:
        self._will_end = False
        self.meet()
        with _plain():
            self._reducer.drain()
            if self.frees:
                self.wholes.clear()

    def meet(self) -> None:
        while not self._round(reduces=True, is_done=True):
            pass

    def _round(
        self, wanted: Sequence[int] = (), *, reduces: bool = False, is_done: bool = False
    ) -> bool:
        """Gives whether all ranks are done."""
        bundles, count = len(self.wholes.bundles), len(self._numbers)
        offered = self._reducer.waiting if reduces else ()
        # A bit for each bundle, one for each parameter, and one for a rank that is not done.
        bits = [*wanted, *(bundles + self._numbers[each] for each in offered)]
        mine = sum(1 << bit for bit in bits) | (not is_done) << bundles + count
        votes = 0
        with _plain():
            for vote in self._voters.gather(mine.to_bytes((bundles + count) // 8 + 1), _CPU):
                votes |= int.from_bytes(vote)
            self.wholes.gather([b for b in range(bundles) if votes >> b & 1], wanted)
            if chosen := [each for each, n in self._numbers.items() if votes >> bundles + n & 1]:
                self._reducer.reduce(chosen)
        return not votes >> bundles + count


@contextlib.contextmanager
def _plain() -> Iterator[None]:
    """These are not the model's ops, so neither autograd nor amp's lists may see them."""
    with torch.no_grad(), torch._C.DisableTorchFunction():
        yield
