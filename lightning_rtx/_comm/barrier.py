"""Meet the other ranks through the c10d store, at a point that some of them may never reach.

A collective there would hang, or pair up with whatever collective the others have gone on to.
"""

import atexit
import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from lightning_rtx._comm.communicator import Communicator, collectives_begun
from lightning_rtx._comm.engine import carries_ring
from lightning_rtx._compat import distributed as c10d
from lightning_rtx._errors import RingError

_POLL_SECONDS = 0.02
_ANSWER_SECONDS = 0.25
_GONE_SECONDS = 1.0
"""Once one rank seems to have gone on, the others have this long to show what they do."""
_SILENT_SECONDS = 10.0
"""Long, since a rank that holds the GIL or is swapping does not answer either."""
_ENTRY_SECONDS = 5.0
_UNSET = "null"
_CLOSED = "closed"

_Progress = list[int]
"""The calls of `advance`, and the collectives begun since the last. Later compares greater."""


class StoreBarrier:
    """Tells whether all ranks have come to a call, and lets the others wait for rank 0.

    All ranks construct it together, which takes one collective. No method uses any.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._store: dist.Store | None = None
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()
        self._mark = 0, 0
        """The calls of `advance`, and the count of collectives at the last of them."""
        self._round = 0
        """The number of the last outcome that `missing_ranks` has returned."""
        self._block: list[int] = []
        """The progress at the last `following_rank_zero`, and the calls before it at that point."""
        if comm.size > 1:
            # A store may outlive a restart of its ranks, so no count of ours would be unique.
            token = comm.gather(os.urandom(8), torch.device("cpu"))[0].hex()
            self._store = dist.PrefixStore(f"rtx/{token}", c10d.store_of(comm.group))
            self._mark = 0, self._collectives()

    def advance(self) -> None:
        """Note a point that all ranks pass in lockstep, such as a backward. It is local."""
        if self._store is not None:
            self._mark = self._mark[0] + 1, self._collectives()

    def watch(self) -> None:
        """Start the thread that answers `missing_ranks` on other ranks. All ranks call this."""
        if self._store is not None and self._thread is None:
            # A client serves one request at a time, so use another where torch can make one.
            store = self._store.clone() if hasattr(self._store, "clone") else self._store
            self._thread = threading.Thread(
                target=self._answer, args=(store,), name="rtx-barrier", daemon=True
            )
            self._thread.start()
            atexit.register(self.close)

    def missing_ranks(self, patience: float | None = None) -> list[int]:
        """Wait for all ranks to call this, and return those that will not. All get the same list.

        A rank is missing if it has gone on past this point, has closed its barrier or has fallen
        silent, or if it has not come after `patience` seconds. The default is the timeout.
        """
        if self._store is None:
            return []
        self.watch()
        limit = self._comm.timeout if patience is None else patience
        try:
            outcome = self._meet(self._store, limit)
        except dist.DistError:  # rank 0 serves the store, and has ended
            if self._comm.rank == 0:
                raise
            return self._comm.members[:1]
        self._round = outcome["round"]
        return [self._comm.members[rank] for rank in outcome["missing"]]

    @contextlib.contextmanager
    def following_rank_zero(self) -> Iterator[None]:
        """Leave the block only after rank 0 has, unless it does not enter within a few seconds.

        Rank 0 waits for nobody, so it may run the block alone.
        """
        store = self._store
        if store is None:
            yield
            return
        previous, progress = self._block, self._progress()
        repeats = previous[-1] + 1 if previous[:-1] == progress else 0
        self._block = block = [*progress, repeats]
        if self._comm.rank != 0:
            yield
            with contextlib.suppress(dist.DistError):  # rank 0 served the store, and has ended
                self._wait_for_rank_zero(store, block)
            return
        store.set("zero", json.dumps({"left": previous, "is_inside": True}))
        try:
            yield
        finally:
            store.set("zero", json.dumps({"left": block, "is_inside": False}))

    def close(self) -> None:
        """Stop the thread. From now on this rank is missing for the others."""
        store, self._store = self._store, None
        if store is None or self._thread is None:
            return
        atexit.unregister(self.close)
        self._stop.set()
        self._thread.join(_SILENT_SECONDS)
        size = self._comm.size
        with contextlib.suppress(dist.DistError):
            store.set(f"answer/{self._comm.rank}", json.dumps(_CLOSED))
            if store.add("closed", 1) == size:
                by_rank = (f"{name}/{rank}" for name in ("answer", "round") for rank in range(size))
                for key in ("closed", "asked", "outcome", "zero", *by_rank):
                    store.delete_key(key)

    def _collectives(self) -> int:
        """A count that grows alike on all ranks, as long as they run the same code."""
        count, world = collectives_begun[tuple(self._comm.members)], dist.group.WORLD
        # gloo also counts sends, of which a ring gives each rank a different number.
        if world is not None and not carries_ring(world):
            count += c10d.sequence_number(world)
        return count

    def _progress(self) -> _Progress:
        advances, collectives = self._mark
        return [advances, self._collectives() - collectives]

    def _answer(self, store: dist.Store) -> None:
        """Publish this rank's progress, but only while some rank is waiting for it."""
        answered = None
        with contextlib.suppress(dist.DistError):
            while not self._stop.wait(_ANSWER_SECONDS):
                if (asked := _read(store, "asked")) != answered:
                    answer = {"to": asked, "progress": self._progress()}
                    store.set(f"answer/{self._comm.rank}", json.dumps(answer))
                    answered = asked

    def _meet(self, store: dist.Store, limit: float) -> dict[str, Any]:
        """Join the next round of `missing_ranks`, and give its outcome."""
        progress, last = self._progress(), _read(store, "outcome")
        if last and last["round"] > self._round and progress <= last["progress"]:
            return last  # decided while this rank was on its way here
        number = last["round"] + 1 if last else 1
        store.set(f"round/{self._comm.rank}", str(number))
        started = all_on_course = time.monotonic()
        heard: dict[int, tuple[Any, float]] = {}
        while (outcome := _read(store, "outcome")) == last:
            store.add("asked", 1)
            now, gone = time.monotonic(), []
            absent = [r for r in range(self._comm.size) if _read(store, f"round/{r}") != number]
            for rank in absent:
                answer = _read(store, f"answer/{rank}")
                if rank not in heard or heard[rank][0] != answer:
                    heard[rank] = answer, now
                is_past = answer == _CLOSED or (answer and answer["progress"] > progress)
                if is_past or now - heard[rank][1] > _SILENT_SECONDS:
                    gone.append(rank)
            all_on_course = all_on_course if gone else now
            is_over = not absent or now - started > limit
            if is_over or now - all_on_course > _GONE_SECONDS:
                ours = {
                    "round": number,
                    "progress": progress,
                    "missing": absent if is_over else gone,
                }
                # The first proposal of a round stands, and the loop then reads it.
                store.compare_set("outcome", json.dumps(last) if last else "", json.dumps(ours))
            else:
                time.sleep(_POLL_SECONDS)
        return outcome

    def _wait_for_rank_zero(self, store: dist.Store, block: list[int]) -> None:
        started = last_inside = time.monotonic()
        while (zero := _read(store, "zero") or {"left": [], "is_inside": False})["left"] < block:
            now = time.monotonic()
            if zero["is_inside"]:
                last_inside = now
            if now - last_inside > _ENTRY_SECONDS:
                return
            if zero["is_inside"] and now - started > self._comm.timeout:
                raise RingError(
                    f"Rank {self._comm.members[self._comm.rank]} waited for rank "
                    f"{self._comm.members[0]} to finish saving, which it did not within "
                    f"{self._comm.timeout_setting} ({self._comm.timeout:g} s)."
                )
            time.sleep(_POLL_SECONDS)


def _read(store: dist.Store, key: str) -> Any:
    """A key's JSON value, or None. `get` would block until the key exists."""
    return json.loads(store.compare_set(key, _UNSET, _UNSET))
