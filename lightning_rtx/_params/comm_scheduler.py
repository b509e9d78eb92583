"""Stages 2 and 3: put every rank's transfers into one order, even if the ranks run other layers.

A pass lasts until the end of a backward. All ranks begin it with the same list of the transfers
that they expect, and run that list without asking each other. A rank that needs one of them runs
those before it too. One that needs anything else runs the whole list, and then asks for a vote, in
which every rank says what it needs and all serve all of it. So no rank waits for a transfer in
vain, where FSDP would hang or pair the wrong ones. A pass that goes as expected has one vote, at
its end.

This module knows no tensors.
"""

import hashlib
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Transfer = int | tuple[int, ...]
"""The all-gather of a bucket, or the reduction of the gradients of some parameters."""
Pass = tuple[Transfer, ...]
_KEPT_PASSES, _LONGEST_PASS, _MOST_MISSES, _DIGEST_BYTES = 16, 1 << 14, 2, 8


class Transfers(Protocol):
    """What a rank does for each transfer. Buckets and parameters go by their numbers."""

    @property
    def pending(self) -> Collection[int]:
        """The parameters for which this rank has a gradient to send."""

    def gather(self, bucket: int) -> Callable[[], Any]:
        """Start an all-gather. The result waits for it, and gives the weights."""

    def reduce(self, parameters: Sequence[int]) -> None:
        """Start a reduction. A gradient that is not pending counts as zero."""


class Predictor:
    """Expects the pass that followed the last one before, so that passes may alternate."""

    def __init__(self) -> None:
        self._successors: OrderedDict[Pass, tuple[Pass, Pass]] = OrderedDict()
        """For each pass, the one that is expected to follow it, and the latest that did."""
        self._last: Pass | None = None
        self._guess: Pass | None = None
        self._misses = 0

    def predict_next(self, seen: Pass | None) -> Pass:
        """Take the pass that all ranks have run, or None if they differed, and give the next."""
        last, self._last = self._last, seen
        self._misses = 0 if self._guess in (seen, None) and seen is not None else self._misses + 1
        if last is not None and seen is not None:
            # One pass that is out of the ordinary, such as a validation, changes nothing.
            usual, latest = self._successors.pop(last, (seen, seen))
            self._successors[last] = seen if seen == latest else usual, seen
            if len(self._successors) > _KEPT_PASSES:
                self._successors.popitem(last=False)
        if seen is not None and seen in self._successors:
            self._guess = self._successors[seen][0]
        elif self._guess is None:
            self._guess = seen
        return self._guess if self._guess and self._misses < _MOST_MISSES else ()


@dataclass
class _Prefetched:
    """An all-gather that has begun ahead of its use."""

    bucket: int
    wait: Callable[[], Any]
    is_outdated: bool = False


class CommScheduler:
    """Runs each all-gather and each reduction that any rank needs, in one order on all ranks.

    Args:
        vote: All-gathers some bytes.
        lookahead: How many all-gathers begin before they are needed.
    """

    def __init__(
        self, transfers: Transfers, vote: Callable[[bytes], list[bytes]], lookahead: int
    ) -> None:
        self.buckets = self.parameters = 0
        """How many there are of each."""
        self._transfers, self._vote, self._lookahead = transfers, vote, lookahead
        self._predictor = Predictor()
        self._begin_pass(())

    def _begin_pass(self, expected: Pass) -> None:
        self._expected, self._left = expected, deque(expected)
        self._unstarted = deque(each for each in expected if isinstance(each, int))
        self._prefetched: deque[_Prefetched] = deque()
        self._seen: list[Transfer] = []

    @property
    def is_begun(self) -> bool:
        """Whether this rank has needed a transfer in the present pass."""
        return bool(self._seen)

    def gather(self, bucket: int) -> Callable[[], Any]:
        """Get a bucket on its way. The result waits for it, and gives the weights."""
        self._seen.append(bucket)
        while self._left:
            if (found := self._run_next()) and found.bucket == bucket and not found.is_outdated:
                return found.wait
            if found:
                found.wait()
        return self._round(bucket)[0]

    def outdate(self, bucket: int) -> None:
        for each in self._prefetched:
            each.is_outdated |= each.bucket == bucket

    def reduce(self, parameters: Sequence[int]) -> None:
        """Get the gradients of these parameters, and any others that are pending, on their way."""
        self._seen.append(tuple(sorted(parameters)))
        self._run_expected(until=lambda: not self._transfers.pending)
        if self._transfers.pending:
            self._round(None)

    def serve(self, used: Collection[int] = ()) -> tuple[set[int], bool]:
        """Serve the other ranks until all have come here.

        Gives the parameters that any rank has `used`, and whether all have run the same pass.
        """
        self._run_expected(until=lambda: False)
        digest = hashlib.blake2b(repr(self._seen).encode(), digest_size=_DIGEST_BYTES).digest()
        while True:
            _, is_over, used_anywhere, digests = self._round(None, used, digest)
            if is_over:
                return used_anywhere, len(digests) == 1

    def end_pass(self, used: Collection[int] = (), *, is_empty: bool = False) -> set[int]:
        """As `serve`. A rank whose micro-batch `is_empty` has no say in what is expected next."""
        if is_empty:
            self._seen = list(self._expected)
        used_anywhere, is_same = self.serve(used)
        is_usable = is_same and len(self._seen) <= _LONGEST_PASS
        self._begin_pass(self._predictor.predict_next(tuple(self._seen) if is_usable else None))
        return used_anywhere

    def _run_expected(self, until: Callable[[], bool]) -> None:
        while self._left and not until():
            found = self._run_next()
            if found:
                found.wait()

    def _run_next(self) -> _Prefetched | None:
        """Run the next expected transfer. What it starts depends on the list alone."""
        transfer = self._left.popleft()
        if not isinstance(transfer, int):
            self._transfers.reduce(transfer)
            return None
        while self._unstarted and len(self._prefetched) <= self._lookahead:
            bucket = self._unstarted.popleft()
            self._prefetched.append(_Prefetched(bucket, self._transfers.gather(bucket)))
        return self._prefetched.popleft()

    def _round(
        self, bucket: int | None, used: Collection[int] = (), digest: bytes = b""
    ) -> tuple[Any, bool, set[int], set[bytes]]:
        """Vote, and serve all requests. A rank gives its `digest` once it needs nothing more."""
        # There is a bit for each bucket, two for each parameter, and one for a rank that goes on.
        first_pending, first_used = self.buckets, self.buckets + self.parameters
        last = first_used + self.parameters
        pending = self._transfers.pending if bucket is None else ()
        bits = [*(first_pending + n for n in pending), *(first_used + n for n in used)]
        if bucket is not None:
            bits.append(bucket)
        mine = sum(1 << bit for bit in set(bits)) | (not digest) << last
        found = self._vote(digest.ljust(_DIGEST_BYTES) + mine.to_bytes(last // 8 + 1, "big"))
        votes, wanted = 0, None
        for each in found:
            votes |= int.from_bytes(each[_DIGEST_BYTES:], "big")
        for number in (number for number in range(self.buckets) if votes >> number & 1):
            if number == bucket:
                wanted = self._transfers.gather(number)
            else:
                self._transfers.gather(number)()
        numbers = range(self.parameters)
        if chosen := [number for number in numbers if votes >> first_pending + number & 1]:
            self._transfers.reduce(chosen)
        used_anywhere = {number for number in numbers if votes >> first_used + number & 1}
        return wanted, not votes >> last, used_anywhere, {each[:_DIGEST_BYTES] for each in found}
