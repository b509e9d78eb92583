"""Meet the other ranks through the c10d store, at a point that some of them may never reach.

A collective there would hang, or pair up with whatever collective the others have gone on to.
"""

import _thread
import contextlib
import json
import os
import queue
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch.distributed as dist

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._comm.diagnosis import Status
from lightning_rtx._comm.monitor import POLL_SECONDS, Monitor, read, read_status
from lightning_rtx._compat.distributed import store_of
from lightning_rtx._errors import RingError

PATIENCE_SECONDS = 10.0
"""How long rank 0 waits for a rank that has neither come to a save nor gone past it."""
_GONE_SECONDS = 1.0
"""Once one rank seems to have gone on, the others have this long to show what they do."""
_DOUBT_SECONDS = 2.0
_UNMONITORED_SECONDS = 30.0


@dataclass
class Meeting:
    """The ranks that have come to one call in time, and those that are known not to."""

    number: int
    present: list[int]
    missing: list[int] = field(default_factory=list)
    lost: list[int] = field(default_factory=list)
    """Those of the missing that have failed or fallen silent."""


class _BoundedStore:
    """A store whose calls fail after a timeout. Its own never return if its server has frozen."""

    def __init__(self, store: dist.Store, timeout: float) -> None:
        self._store, self._timeout, self._is_stuck = store, timeout, False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self._call, name)

    def _call(self, name: str, *args: Any) -> Any:
        outcome: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def run() -> None:
            try:
                outcome.put(getattr(self._store, name)(*args))
            except RuntimeError as error:
                outcome.put(error)

        with contextlib.suppress(queue.Empty):
            if not self._is_stuck:
                _thread.start_new_thread(run, ())
                if isinstance(result := outcome.get(timeout=self._timeout), RuntimeError):
                    raise result
                return result
        self._is_stuck = True
        raise dist.DistStoreError(f"The store has not answered within {self._timeout:g} s.")


class StoreBarrier:
    """Tells which ranks have come to a call.

    No method uses a collective. Without a monitor, this rank takes itself for the only one.
    """

    def __init__(self, monitor: Monitor | None = None) -> None:
        self._monitor = monitor
        self.rank = monitor.rank if monitor else 0
        self.token = monitor.token if monitor else None
        """It is the same on all ranks, and different in each run."""
        self._round = 0
        """The number of the last outcome that `meet` has returned."""
        if monitor:
            self._store: Any = _BoundedStore(monitor.store, monitor.comm.timeout)
            monitor.keys += ["outcome", *(f"round/{rank}" for rank in monitor.comm.members)]

    @property
    def patience(self) -> float | None:
        """For `meet`, at a call that scripts often make on the main process alone."""
        return None if self.rank else PATIENCE_SECONDS

    def have_all_come(self, purpose: str, patience: float | None) -> bool:
        """For a call that this rank can also make by itself, so that no other's absence raises."""
        try:
            meeting = self.meet(purpose, patience)
        except RingError:
            return False
        return self._monitor is not None and len(meeting.present) == self._monitor.comm.size

    def meet(self, purpose: str, patience: float | None = None) -> Meeting:
        """Wait for all ranks to call this with the same purpose. All get the same answer.

        A rank is missing if it has gone on past this point, has closed its monitor, or has not come
        after `patience` seconds. The default is the timeout, for which a silent rank is waited for.
        """
        if (monitor := self._monitor) is None or monitor.is_closed:
            self._round += 1
            return Meeting(self._round, [self.rank])
        limit = monitor.comm.timeout if patience is None else patience
        try:
            while (outcome := self._decide(monitor, purpose, limit))["purpose"] != purpose:
                self._round = outcome["round"]
        except dist.DistError:  # rank 0 serves the store, and has ended
            if self.rank == 0:
                raise
            self._check_alive(0, monitor.statuses.get(0))
            return Meeting(self._round, [self.rank], [0])
        self._round = outcome["round"]
        if (
            0 in outcome["missing"]
            and self.rank
            and (outcome["has_timed_out"] or 0 in outcome["lost"])
        ):
            self._check_alive(0, None)
        return Meeting(self._round, outcome["present"], outcome["missing"], outcome["lost"])

    def check_none_lost(self, meeting: Meeting) -> None:
        for rank in meeting.lost:
            self._check_alive(rank, None)

    @property
    def has_lost_a_rank(self) -> bool:
        return bool(self._monitor and self._monitor.cause)

    def _decide(self, monitor: Monitor, purpose: str, limit: float) -> dict[str, Any]:
        """Join the next round, and give its outcome. Of two purposes, the lower rank's is first."""
        store, progress, silence = self._store, monitor.progress(), monitor.comm.timeout
        last = read(store, "outcome")
        if last and last["round"] > self._round and list(progress) <= last["progress"]:
            return last  # decided while this rank was on its way here
        mine = [last["round"] + 1 if last else 1, purpose]
        store.set(f"round/{self.rank}", json.dumps(mine))
        started = all_on_course = time.monotonic()
        heard: dict[int, tuple[Status, float]] = {}
        while (outcome := read(store, "outcome")) in (last, None):
            if self.rank and monitor.statuses.get(0, Status()).is_closed:
                raise dist.DistStoreError("Rank 0 has closed, and deletes the keys.")
            store.add("asked", 1)
            now, gone, lost, is_in_doubt = time.monotonic(), [], [], False
            rounds = {rank: read(store, f"round/{rank}") or [0] for rank in monitor.comm.members}
            absent = [rank for rank, theirs in rounds.items() if theirs != mine]
            elsewhere = [rank for rank in absent if rounds[rank][0] == mine[0]]
            for rank in absent:
                status = read_status(store, rank)
                if rank not in heard or heard[rank][0] != status:
                    heard[rank] = status, now
                quiet = 0.0 if status.is_closed else now - heard[rank][1]
                lost += [rank] * bool(status.error or (rank != 0 and quiet > silence))
                is_past = status.is_closed or status.progress > progress
                if is_past or rank in (*lost, *elsewhere):
                    gone.append(rank)
                is_in_doubt |= rank != 0 and _DOUBT_SECONDS < quiet <= silence
            # Others leave it to rank 0, which writes, to go on without a rank.
            all_on_course = all_on_course if gone and (0 in gone or 0 not in absent) else now
            has_timed_out = now - started > limit and not is_in_doubt
            is_over = not absent or has_timed_out or now - all_on_course > _GONE_SECONDS
            if is_over and (has_timed_out or self.rank < min(elsewhere, default=self.rank + 1)):
                ours = {
                    "round": mine[0],
                    "purpose": purpose,
                    "progress": progress,
                    "present": [rank for rank in rounds if rank not in absent],
                    "missing": absent if has_timed_out else gone,
                    "lost": lost,
                    "has_timed_out": has_timed_out,
                }
                # The first proposal of a round stands, and the loop then reads it.
                store.compare_set("outcome", json.dumps(last) if last else "", json.dumps(ours))
            else:
                time.sleep(POLL_SECONDS * 2)
        return outcome

    def _check_alive(self, rank: int, status: Status | None) -> None:
        """Raise unless the rank has ended its run in order."""
        assert self._monitor is not None
        comm = self._monitor.comm
        if self._monitor.cause or not status or status.error or not status.is_closed:
            reason = self._monitor.explain(rank) or (
                f"It did not come within {comm.timeout_setting} ({comm.timeout:g} s)."
            )
            raise RingError(f"Rank {self.rank} waited for rank {rank} to save or load. {reason}")


class Turnstile:
    """Tells within a millisecond that all ranks have come to a call, and soon that one will not."""

    def __init__(self, comm: Communicator) -> None:
        self.monitor: Monitor | None = None
        """Without an open one, a rank counts as missing once it has kept the others waiting."""
        self._comm, self._passed = comm, 0
        token = comm.broadcast_object(os.urandom(8).hex(), 0)
        self._store = dist.PrefixStore(f"rtx/{token}", store_of(comm.group))

    def have_all_come(self) -> bool:
        """Raises a `RingError` if rank 0, which serves the store, has died or frozen."""
        monitor = self.monitor if self.monitor and not self.monitor.is_closed else None
        try:
            return self._wait(monitor, monitor.comm.timeout if monitor else _UNMONITORED_SECONDS)
        except dist.DistError as error:
            raise (monitor.comm if monitor else self._comm).lost(0, error) from None

    def _wait(self, monitor: Monitor | None, limit: float) -> bool:
        store, full = _BoundedStore(self._store, limit), (self._passed + 1) * self._comm.size
        count, started = store.add("come", 1), time.monotonic()
        while count < full:
            waited = time.monotonic() - started
            is_over = waited > limit
            if monitor and waited > _GONE_SECONDS:
                _BoundedStore(monitor.store, limit).add("asked", 1)
                is_over |= any(
                    status.is_closed or status.error or status.progress > monitor.progress()
                    for rank, status in monitor.statuses.items()
                    if rank != monitor.rank
                )
            time.sleep(min(waited / 4, POLL_SECONDS))
            count = store.add("come", 0)
            # This rank leaves, unless the last has just come.
            leaves, fewer = is_over and count < full, str(count - 1)
            if leaves and store.compare_set("come", str(count), fewer) == fewer.encode():
                return False
        self._passed += 1
        return True
