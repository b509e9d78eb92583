"""Keep in touch with the other ranks through the c10d store, which works when the link is stuck."""

import contextlib
import json
import logging
import multiprocessing.util
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from lightning_rtx._comm import diagnosis, waits
from lightning_rtx._comm.communicator import Communicator, explainers
from lightning_rtx._comm.diagnosis import Cause, Status
from lightning_rtx._comm.progress import activity, ring_groups
from lightning_rtx._compat import distributed as c10d
from lightning_rtx._errors import RingError, RTXError

NOTICE_SECONDS = 60.0
POLL_SECONDS = 0.01
_ANSWER_SECONDS = 0.1
_SURVEY_SECONDS = 1.5
"""A rank that has not answered after so long is silent."""
_LAST_SECONDS = 0.4
"""The same after a failed transfer, if all other ranks have answered."""
_WATCH_SECONDS, _STILL_SECONDS = 0.25, 0.5
_UNSET, _HOST_BYTES = "null", 64
_TRANSPORT_FAILURE = re.compile(
    r"gloo/transport|NCCL error|Connection (closed|reset|was likely closed)|pair closure"
)
_log = logging.getLogger("lightning_rtx")


class Monitor:
    """Answers the other ranks' questions, reports a long wait, and finds a failure's first cause.

    All ranks of `comm` construct it together, on the thread that trains. Ranks are named by their
    number in the default group. One thread talks to the store. Another watches the training thread,
    since the first blocks if the process that serves the store freezes.
    """

    _open: ClassVar[list["Monitor"]] = []
    """Only the latest watches, so that nothing is said twice."""

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        self.comm, self.rank = comm, comm.members[comm.rank]
        mine = os.urandom(8) + socket.gethostname().encode()[:_HOST_BYTES].ljust(_HOST_BYTES)
        found = dict(zip(comm.members, comm.gather(mine, device), strict=True))
        self._hosts = {
            rank: row[8:].decode(errors="replace").strip() for rank, row in found.items()
        }
        # A store may outlive a restart of its ranks, so no count of ours would be unique.
        self.token = found[comm.members[0]][:8].hex()
        self.store = dist.PrefixStore(f"rtx/{self.token}", c10d.store_of(comm.group))
        self.cause: Cause | None = None
        """The first verdict of any rank."""
        self.statuses: dict[int, Status] = {}
        """The latest that were read, which may be old."""
        self.keys = ["asked", "cause", "closed", *(f"status/{rank}" for rank in comm.members)]
        """The first rank deletes these from the store, if it is the last to close."""
        self._mine = Status()
        self._proposal: Cause | None = None
        self._mark, self._start = (0, self._collectives()), self._exchanges()
        self._wanted = self._asked = self._question = 0
        """Questions wanted and asked by this rank, and the store's number of the last one."""
        self._surveys = 0
        """How many are under way. The store is then read without a pause."""
        self._said: set[str] = set()
        self._suspected: tuple[int, Cause] | None = None
        """The likely cause of a long wait, with the number of exchanges at which it was seen."""
        self._silent: dict[int, float] = {}
        """Since when each rank has not answered, during the wait that is under way."""
        self._wake, self._over, self._lock = threading.Event(), threading.Event(), threading.Lock()
        self._explaining = threading.Lock()
        self._pid, self._watched = os.getpid(), threading.get_ident()
        self._talker = threading.Thread(target=self._talk, name="rtx-store", daemon=True)
        self._watcher = threading.Thread(target=self._watch, name="rtx-watch", daemon=True)
        self._open.append(self)
        explainers[self] = None
        # Unlike `atexit`, this also runs in a rank that `multiprocessing` has started.
        self._at_exit = multiprocessing.util.Finalize(None, close_monitors, exitpriority=0)
        self._talker.start()
        self._watcher.start()

    def advance(self) -> None:
        """Note a point that all ranks pass in lockstep, such as a backward. It is local."""
        self._mark = self._mark[0] + 1, self._collectives()

    def progress(self) -> tuple[int, int]:
        return self._mark[0], self._collectives() - self._mark[1]

    def _collectives(self) -> int:
        """A count that grows alike on all ranks, as long as they run the same code."""
        return activity.collectives[tuple(self.comm.members)] + activity.on_default_group()

    def _exchanges(self) -> int:
        return activity.exchanges[tuple(self.comm.members)]

    def _status(self) -> Status:
        return self._mine._replace(
            progress=self.progress(),
            exchanges=self._exchanges() - self._start,
            collectives=activity.on_default_group(),
            collectives_before=activity.before_batch,
            is_in_batch=activity.is_in_batch,
        )

    def _update(self, **changes: Any) -> None:
        with self._lock:
            self._mine = self._mine._replace(**changes)

    # The thread that talks to the store

    def _talk(self) -> None:
        with contextlib.suppress(RuntimeError):  # the process that served the store has ended
            # A client serves one request at a time, so use another where torch can make one.
            store = self.store.clone() if hasattr(self.store, "clone") else self.store
            while not self._over.is_set() and self._exchange_news(store):
                self._wake.wait(POLL_SECONDS if self._surveys else _ANSWER_SECONDS)
                self._wake.clear()
            if store.add("closed", 1) < self.comm.size and self.rank != 0:
                return
            deadline = time.monotonic() + _SURVEY_SECONDS
            while read(store, "closed") < len(self._alive):  # the store must outlive their threads
                if time.monotonic() > deadline:
                    return
                time.sleep(POLL_SECONDS)
            for key in self.keys if self.rank == self.comm.members[0] else ():
                store.delete_key(key)

    @property
    def _alive(self) -> set[int]:
        dead = self.cause.ranks if self.cause and self.cause.is_dead else []
        return set(self.comm.members).difference(dead)

    def _exchange_news(self, store: dist.Store) -> bool:
        """Return false once rank 0 has closed, since its store may go at any moment."""
        if (wanted := self._wanted) > self._asked:
            if self._proposal:  # the first one stands
                store.compare_set("cause", "", json.dumps(self._proposal))
            self._publish(store)
            self._question, self._asked = store.add("asked", 1), wanted
        is_asked = (asked := read(store, "asked") or 0) != self._mine.asked
        if is_asked or self._surveys:
            self.statuses = {rank: read_status(store, rank) for rank in self.comm.members}
            if not self.cause and (cause := read(store, "cause")):
                self.cause = Cause(*cause)
        if is_asked:
            self._update(asked=asked)
            self._publish(store)
        return self.rank == 0 or not self.statuses.get(0, Status()).is_closed

    def _publish(self, store: dist.Store) -> None:
        store.set(f"status/{self.rank}", json.dumps(self._status()))

    def _survey(self, last_seconds: float = _SURVEY_SECONDS) -> tuple[dict[int, Status], list[int]]:
        """Ask all ranks. Give the statuses of those that answer or have closed, and the others."""
        self._wanted = wanted = self._wanted + 1
        started = time.monotonic()
        self._surveys += 1
        self._wake.set()
        while True:
            question = self._question if self._asked >= wanted else sys.maxsize
            found = {r: s for r, s in self.statuses.items() if s.is_closed or s.asked >= question}
            left = len(self._alive - found.keys()) if question < sys.maxsize else self.comm.size
            patience = last_seconds if left == 1 else _SURVEY_SECONDS
            if not left or time.monotonic() > started + patience or not self._talker.is_alive():
                break
            time.sleep(POLL_SECONDS)
        self._surveys -= 1
        found[self.rank] = self._status()
        silent = [rank for rank in self.comm.members if rank not in found]
        if question == sys.maxsize or not self._talker.is_alive():  # rank 0 serves the store
            silent = [rank for rank in silent if rank == 0]
        return found, silent

    def _propose(self, cause: Cause) -> None:
        """Return when all ranks have heard the verdict that stands, since the store may be ours."""
        self._proposal = self._proposal or cause
        self._survey()
        self.cause = self.cause or cause

    # The thread that watches

    def _watch(self) -> None:
        last, since, next_survey = None, 0.0, 0.0
        counts, moved_at = None, 0.0
        while not self._over.wait(_WATCH_SECONDS):
            if counts != (counts := (self._exchanges(), self._collectives())):
                moved_at = time.monotonic()
                self._update(wait=None, is_in_step=False, seconds=0.0)
            if time.monotonic() < moved_at + _STILL_SECONDS:  # a run that moves is not looked at
                continue
            if (seen := waits.sample(self._watched, activity.backward_thread)) is None:
                return
            now, key = time.monotonic(), (seen.key, counts)
            if key != last:
                last, since, next_survey = key, now, now + diagnosis.STUCK_SECONDS
                self._silent = {}
            self._update(
                wait=seen.wait, place=seen.place, is_in_step=seen.is_in_step, seconds=now - since
            )
            if now < next_survey or self._open[-1:] != [self] or self._mine.has_lost_contact:
                continue
            if not self.cause:
                self._look_into(seen, now - since)
            if self.cause:
                self._end_wait(self.cause)
            next_survey = time.monotonic() + diagnosis.STUCK_SECONDS

    def _look_into(self, seen: waits.Sample, seconds: float) -> None:
        statuses, silent = self._survey()
        now = time.monotonic()
        has_failed = any(status.error for status in statuses.values())
        # Over NCCL the host waits wherever it next needs a value from the card.
        is_ahead = any(s.exchanges < statuses[self.rank].exchanges for s in statuses.values())
        is_held = is_ahead or ((silent or has_failed) and activity.is_card_waiting())
        # DDP's search for unused parameters waits inside backward, in no frame of Python's.
        is_held = is_held or (bool(silent) and seen.is_in_step)
        wait = seen.wait or (waits.EXCHANGE if is_held else None)
        self._silent = {rank: self._silent.get(rank, now) for rank in silent if wait}
        # A framework's own group may have a far longer timeout.
        dead = [rank for rank, since in self._silent.items() if now - since > self.comm.timeout]
        if dead or (has_failed and self._is_held_by_nccl(seen)):
            if cause := diagnosis.first_cause(statuses, dead):
                self._propose(cause)
            return
        if suspected := diagnosis.suspected_deadlock(statuses):
            self._suspected = self._exchanges(), suspected
        is_long = seconds >= min(NOTICE_SECONDS, self.comm.timeout / 2)
        if wait and is_long and wait + seen.place not in self._said:
            self._said.add(wait + seen.place)
            awaited = " and for ".join(diagnosis.awaited(self.rank, statuses, silent))
            _log.warning(
                "lightning-rtx: rank %d has waited %.0f s in %s at %s%s.%s",
                *(self.rank, seconds, wait, seen.place, awaited and f", for {awaited}"),
                f" {diagnosis.UNEQUAL}" if suspected else "",
            )

    def _is_held_by_nccl(self, seen: waits.Sample) -> bool:
        """Whether this rank waits in a step, where NCCL would not notice that a peer has gone."""
        if "nccl" not in self.comm.backends.values():
            return False
        return seen.is_in_step if seen.wait else activity.is_card_waiting()

    def _end_wait(self, cause: Cause) -> None:
        """End a wait for a rank that has failed, or has been silent for the whole timeout."""
        seen = waits.sample(self._watched, activity.backward_thread)
        if seen is None or self._over.is_set():
            return
        is_nccl = "nccl" in self.comm.backends.values()
        if cause.is_dead and (seen.wait or seen.is_in_step) and not is_nccl:
            _abort_groups()  # since the framework's group may have a long timeout
        elif self._is_held_by_nccl(seen) or (cause.is_dead and seen.wait):
            # An aborted NCCL transfer ends without an error, and the script would go on with wrong
            # values. So this ends the process, as NCCL's own watchdog does.
            _log.error("lightning-rtx: %s This process ends.", self._describe(cause))
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            os._exit(1)

    # Failures

    def finds_failure(self) -> bool:
        """Whether a rank has failed, or gives no answer. It asks all of them."""
        statuses, silent = self._survey()
        return bool(self.cause or silent or any(status.error for status in statuses.values()))

    def explain(self, suspect: int | None) -> str | None:
        """Name the first cause of a failed transfer, which may have been with `suspect`."""
        self._update(has_lost_contact=True)
        with self._explaining:  # several threads may fail at once
            if not self._proposal:
                statuses, silent = self._survey(_LAST_SECONDS)
                silent = [suspect] if suspect in silent else silent
                seen_at, suspected = self._suspected or (None, None)
                suspected = suspected if seen_at == self._exchanges() else None
                if cause := self.cause or diagnosis.first_cause(statuses, silent) or suspected:
                    self._propose(cause)
        cause = self.cause or self._proposal
        return cause and self._describe(cause)

    def _describe(self, cause: Cause) -> str:
        if cause.ranks == [self.rank]:
            return f"The other ranks have lost contact with rank {self.rank}. {cause.reason}"
        peers = " and ".join(f"rank {rank} on {self._hosts[rank]}" for rank in cause.ranks)
        return f"Rank {self.rank} lost contact with {peers}. {cause.reason}"

    def annotate(self, error: BaseException | None) -> bool:
        """If a collective that is not ours has failed, put the first cause into its error.

        Return whether the error is such a failure, and names its cause.
        """
        is_raw = isinstance(error, RuntimeError) and not isinstance(error, RTXError)
        if not (error and is_raw and _TRANSPORT_FAILURE.search(str(error))):
            return False
        if "lost contact with" not in str(error) and (cause := self.explain(None)):
            error.args = (f"{cause} The transport said: {error}",)
        return "lost contact with" in str(error)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn the failure of a framework's collective into a `RingError` with its first cause."""
        try:
            yield
        except RuntimeError as error:
            if self.annotate(error):
                raise RingError(str(error)) from None
            raise

    def close(self, error: BaseException | None = None, *, lingers: bool = True) -> None:
        """Tell the other ranks, and give them a moment to hear it, since the store may be ours."""
        if self not in self._open or os.getpid() != self._pid:
            return
        if self.annotate(error):
            _log.error("lightning-rtx: %s", error)
        self._open.remove(self)
        explainers.pop(self)
        self._at_exit.cancel()
        has_failed = error is not None and not isinstance(error, SystemExit)
        self._update(is_closed=True, error=f"{error!r:.500}" if has_failed else None)
        if lingers:
            self._survey()
        self._over.set()
        self._wake.set()
        for thread in (self._talker, self._watcher) if lingers else ():
            thread.join(_SURVEY_SECONDS)

    @property
    def is_closed(self) -> bool:
        return self._mine.is_closed


def _abort_groups() -> None:
    """Fail whatever waits in a gloo group."""
    for group in [*ring_groups, dist.group.WORLD]:
        if group is not None and c10d.is_alive(group):
            Communicator.of(group).abort()


def close_monitors() -> None:
    """Close all as the process ends, with the exception that ends it, if any."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    for monitor in Monitor._open[::-1]:
        monitor.close(error)


def read_status(store: dist.Store, rank: int) -> Status:
    found = Status(*read(store, f"status/{rank}") or ())
    return found._replace(progress=(found.progress[0], found.progress[1]))


def read(store: dist.Store, key: str) -> Any:
    """A key's JSON value, or None. `get` would block until the key exists."""
    return json.loads(store.compare_set(key, _UNSET, _UNSET))
