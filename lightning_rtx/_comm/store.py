"""Use the c10d store, which works when the link is stuck, and count who has come to a call."""

import concurrent.futures
import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed as dist

from lightning_rtx._comm.helper_thread import HelperThread
from lightning_rtx._compat.distributed import store_of

T = TypeVar("T")
_State = tuple[int, list[int]]


def private_store(group: dist.ProcessGroup) -> dist.Store:
    """Connect to the group's store anew where torch can, since a connection serves one request."""
    shared = store_of(group)
    return shared.clone() if hasattr(shared, "clone") else shared


class StoreClient:
    """Makes calls to a store on a helper thread. They never return if its server freezes."""

    def __init__(self, store: dist.Store, prefix: str) -> None:
        self._store = dist.PrefixStore(f"rtx/{prefix}", store)
        self.helper = HelperThread()

    def submit(self, calls: Callable[[dist.Store], T]) -> Future[T]:
        return self.helper.submit(lambda: calls(self._store))

    def run(self, calls: Callable[[dist.Store], T], timeout: float) -> T:
        """Return the result, or raise a `RuntimeError` if the store has gone or does not answer."""
        try:
            return self.submit(calls).result(timeout)
        except concurrent.futures.TimeoutError:
            raise dist.DistStoreError(f"The store has not answered within {timeout:g} s.") from None


class Arrival:
    """This rank's arrival at a call that all `members` should make.

    The store's `key` holds the number of calls that all have made, and the ranks that wait at the
    next. Either all learn that all have come, or each that has come leaves again.
    """

    def __init__(
        self, client: StoreClient, key: str, rank: int, members: Sequence[int], timeout: float
    ) -> None:
        self._client, self._key, self._timeout = client, key, timeout
        self._rank, self._members = rank, set(members)
        self._number: int | None = None
        self._latest = self._update_store(self._with_this_rank)

    @property
    def absent(self) -> list[int]:
        """The ranks that had not come when the store was last read."""
        number, present = self._latest
        if number != self._number:
            return []
        return sorted(self._members.difference(present, [self._rank]))

    def have_all_come(self) -> bool:
        if self.absent:
            self._latest = self._update_store(lambda state: state)
        return not self.absent

    def withdraw(self) -> None:
        """Take the arrival back, unless the last rank has come. `absent` then tells which."""
        self._latest = self._update_store(self._without_this_rank)

    def _with_this_rank(self, state: _State) -> _State:
        self._number, present = state
        present = sorted({*present, self._rank})
        return (self._number + 1, []) if self._members <= {*present} else (self._number, present)

    def _without_this_rank(self, state: _State) -> _State:
        number, present = state
        if number != self._number:
            return state
        return number, [rank for rank in present if rank != self._rank]

    def _update_store(self, change: Callable[[_State], _State]) -> _State:
        def compare_and_set(store: dist.Store) -> _State:
            found = read(store, self._key)
            while True:
                state = (found[0], found[1]) if found else (0, [])
                wanted = change(state)
                if wanted == state:
                    return state
                # No other rank would write this value, so to read it back is to have written it.
                before = json.dumps(found) if found else ""
                found = json.loads(store.compare_set(self._key, before, json.dumps(wanted)))
                if found == list(wanted):
                    return wanted

        return self._client.run(compare_and_set, self._timeout)


def read(store: dist.Store, key: str) -> Any:
    """Return a key's JSON value, or None. `get` would block until the key exists."""
    return json.loads(store.compare_set(key, "null", "null"))
