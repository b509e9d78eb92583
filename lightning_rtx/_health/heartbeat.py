"""Tell the other ranks this one's status through the store, and hear theirs.

A rank asks by raising the store's counter `asked`. Each rank looks at that counter several times a
second, and answers a new question with its status. So a run that moves writes nothing.
"""

import contextlib
import json
import os
import socket
import threading
import time
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from lightning_rtx._comm import Communicator, activity
from lightning_rtx._comm.store import StoreClient, private_store, read
from lightning_rtx._compat.distributed import store_of
from lightning_rtx._health import diagnosis
from lightning_rtx._health.diagnosis import Cause, Status
from lightning_rtx._health.torch_waits import label_of_main_thread

SURVEY_SECONDS = 1.5
"""A rank that has not answered after so long is silent."""
_LAST_SECONDS = 0.4
"""The same after a failed transfer, if all other ranks have answered."""
_POLL_SECONDS = 0.01
_TOKEN_BYTES, _FOLDER_BYTES, _HOST_BYTES = 8, 4, 64


class Heartbeat:
    """All ranks of `comm` construct it together. Ranks go by their number in the default group."""

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        self.comm, self.rank = comm, comm.members[comm.rank]
        # It connects before the gather, while rank 0 is known to wait for this rank.
        store = private_store(comm.group)
        self._shared_store = store_of(comm.group)
        """On rank 0 it keeps the store's server alive, also after the group has been destroyed."""
        found = comm.gather(_introduction(), device)
        self._hosts = {
            rank: row[_TOKEN_BYTES + _FOLDER_BYTES :].decode(errors="replace").strip()
            for rank, row in zip(comm.members, found, strict=True)
        }
        self.token = found[0][:_TOKEN_BYTES].hex()
        """It is different in each run. No count would be, since a store may outlive a restart."""
        self.is_one_folder = len({row[_TOKEN_BYTES:] for row in found}) == 1
        """Whether all ranks have one host and one working directory."""
        self.client = StoreClient(store, self.token)
        self.keys = ["asked", "cause", "closed", *(f"status/{rank}" for rank in comm.members)]
        """The first rank deletes these from the store, if it is the last to close."""
        self.cause: Cause | None = None
        """The first verdict of any rank."""
        self.statuses: dict[int, Status] = {}
        """The latest that were read, which may be old."""
        self.after_answer: Callable[[dist.Store], None] = lambda _: None
        """It is called on the helper thread, each time that this rank has looked for questions."""
        self._left: tuple[int, tuple[int, int] | None] = 0, None
        self._mine = Status()
        self._proposal: Cause | None = None
        key = tuple(comm.members)
        self._start = activity.collectives[key], activity.exchanges[key]
        self.has_signed_off = False
        """Whether it has stopped using the store, as it does once rank 0 has ended."""
        self._updating, self._explaining = threading.Lock(), threading.Lock()

    def status(self) -> Status:
        """Return this rank's own."""
        ours, torchs = activity.progress(self.comm.members)
        return self._mine._replace(
            collectives=ours - self._start[0],
            torch_collectives=torchs,
            exchanges=activity.exchanges[tuple(self.comm.members)] - self._start[1],
            wait=activity.wait_label or label_of_main_thread(),
            left_meeting=self.left_meeting,
        )

    @property
    def is_closed(self) -> bool:
        return self._mine.is_closed

    @property
    def left_meeting(self) -> int:
        meeting, progress = self._left
        return meeting if progress == activity.progress(self.comm.members) else 0

    def leave_meeting(self, meeting: int) -> None:
        """Note that this rank goes on alone, until its next collective."""
        self._left = meeting, activity.progress(self.comm.members)

    def set_status(self, **changes: Any) -> None:
        with self._updating:
            self._mine = self._mine._replace(**changes)

    def beat(self) -> None:
        """Answer a new question, if there is one. This does not wait for the store."""
        if self.client.helper.is_idle and not self.has_signed_off:
            self.client.submit(self._answer)

    def ask(self) -> int | None:
        """Ask all ranks for their statuses. Return the question's number, or None without a store.

        A status answers the question if its `asked` is at least that number.
        """
        with contextlib.suppress(RuntimeError):
            return self.client.run(self._ask, SURVEY_SECONDS)
        return None

    def survey(self, last_seconds: float = SURVEY_SECONDS) -> tuple[dict[int, Status], list[int]]:
        """Ask all ranks. Return the statuses of those that answer or have ended, and the rest."""
        started, question = time.monotonic(), self.ask()
        while question is not None and not self.has_signed_off:
            left = self._alive - self.answers(question).keys()
            patience = last_seconds if len(left) == 1 else SURVEY_SECONDS
            if not left or time.monotonic() > started + patience:
                break
            time.sleep(_POLL_SECONDS)
            try:
                self.client.run(partial(self._answer, reads_all=True), SURVEY_SECONDS)
            except RuntimeError:
                return self._without_store(question)
        if question is None or self.has_signed_off:
            return self._without_store(question)
        found = self.answers(question)
        return found, [rank for rank in self.comm.members if rank not in found]

    def answers(self, question: int | None) -> dict[int, Status]:
        """Return this rank's status, and those of the ranks that have answered or ended."""
        return {
            rank: status
            for rank, status in self.statuses.items()
            if status.has_ended or status.error or (question and status.asked >= question)
        } | {self.rank: self.status()}

    def _without_store(self, question: int | None) -> tuple[dict[int, Status], list[int]]:
        """Rank 0 serves the store, so the silence of any other rank says nothing."""
        found = self.answers(question)
        return found, [0] if 0 in self.comm.members and 0 not in found else []

    @property
    def _alive(self) -> set[int]:
        dead = self.cause.ranks if self.cause and self.cause.is_dead else []
        return set(self.comm.members).difference(dead)

    # Failures

    def propose(self, cause: Cause) -> None:
        """Return when all ranks have heard the verdict that stands, since the store may be ours."""
        self._proposal = self._proposal or cause
        self.survey()
        self.cause = self.cause or cause

    def explain(self, suspect: int | None) -> str | None:
        """Name the first cause of a failed transfer, which may have been with `suspect`."""
        self.set_status(has_lost_contact=True)
        with self._explaining:  # several threads may fail at once
            if not self._proposal:
                statuses, silent = self.survey(_LAST_SECONDS)
                if suspect is not None and suspect in silent:
                    silent = [suspect]
                if cause := self.cause or diagnosis.first_cause(statuses, silent):
                    self.propose(cause)
        return self.cause and self.describe(self.cause)

    def describe(self, cause: Cause) -> str:
        if cause.ranks == [self.rank]:
            return f"The other ranks have lost contact with rank {self.rank}. {cause.reason}"
        peers = " and ".join(f"rank {rank} on {self._hosts[rank]}" for rank in cause.ranks)
        return f"Rank {self.rank} lost contact with {peers}. {cause.reason}"

    def announce(self, *, lingers: bool) -> None:
        """Tell the other ranks this one's status. With `lingers`, wait until they have heard it."""
        if lingers:
            self.survey()
        else:
            self.client.submit(self._ask)

    def end(self, *, lingers: bool) -> None:
        """Answer no more. With `lingers`, let the others hear that, since the store may be ours."""
        self.set_status(is_closed=True, has_ended=True)
        self.announce(lingers=lingers)
        if lingers:
            with contextlib.suppress(RuntimeError):
                self.client.run(self._sign_off, 2 * SURVEY_SECONDS)
        else:
            self.client.submit(self._sign_off)
        self.client.helper.close()

    # These run on the client's helper thread.

    def _ask(self, store: dist.Store) -> int | None:
        if self.has_signed_off:
            return None
        if self._proposal:  # the first one stands
            store.compare_set("cause", "", json.dumps(self._proposal))
        self._write_status(store)
        question = store.add("asked", 1)
        self._answer(store)
        return question

    def _answer(self, store: dist.Store, *, reads_all: bool = False) -> None:
        if self.has_signed_off:
            return
        try:
            asked = read(store, "asked") or 0
        except RuntimeError:  # the process that served the store has ended
            self.has_signed_off = True
            raise
        is_new = asked != self._mine.asked
        if is_new or reads_all:
            self.statuses = {
                rank: Status(*read(store, f"status/{rank}") or ()) for rank in self.comm.members
            }
            if not self.cause and (cause := read(store, "cause")):
                self.cause = Cause(*cause)
        if is_new:
            self.set_status(asked=asked)
            self._write_status(store)
        if self.rank != 0 and self.statuses.get(0, Status()).has_ended:
            self._sign_off(store)  # since its store may go at any moment
        else:
            self.after_answer(store)

    def _write_status(self, store: dist.Store) -> None:
        store.set(f"status/{self.rank}", json.dumps(self.status()))

    def _sign_off(self, store: dist.Store) -> None:
        """Stop using the store. It must outlive the other ranks' last calls."""
        if self.has_signed_off:
            return
        self.has_signed_off = True
        if store.add("closed", 1) < self.comm.size and self.rank != 0:
            return
        deadline = time.monotonic() + SURVEY_SECONDS
        # Without the key, the first rank has seen all close, and has deleted it.
        while (closed := read(store, "closed")) and closed < len(self._alive):
            if time.monotonic() > deadline:
                return
            time.sleep(_POLL_SECONDS)
        if self.rank == self.comm.members[0]:
            for key in self.keys:
                store.delete_key(key)


def _introduction() -> bytes:
    """Return random bytes, a checksum of the working directory, and the host's name."""
    folder = zlib.crc32(str(os.stat(os.curdir).st_ino).encode()).to_bytes(_FOLDER_BYTES, "big")
    host = socket.gethostname().encode()[:_HOST_BYTES].ljust(_HOST_BYTES)
    return os.urandom(_TOKEN_BYTES) + folder + host
