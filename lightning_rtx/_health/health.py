"""`Health`: what a run knows of its other ranks, also when the link between them is stuck."""

import contextlib
import logging
import multiprocessing.util
import os
import re
import sys
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_rtx._comm import Communicator, activity
from lightning_rtx._comm.communicator import explainers
from lightning_rtx._comm.store import Arrival
from lightning_rtx._compat import distributed as c10d
from lightning_rtx._errors import RingError, RTXError
from lightning_rtx._health.arrivals import Meeting, wait_for_ranks
from lightning_rtx._health.diagnosis import Status
from lightning_rtx._health.heartbeat import Heartbeat
from lightning_rtx._health.lending import Lender, Lending
from lightning_rtx._health.watchdog import Watchdog

LOAD_PATIENCE_SECONDS = 10.0
"""How long a load waits for ranks that see the same files, and so can load them by themselves."""
_LABELS = {
    Meeting.LOAD: "a load",
    Meeting.SAVE: "a save",
    Meeting.AVERAGE: "the averaging of the workers' weights",
    Meeting.GATHER: "the gathering of shards",
    Meeting.COLLECTIVE: "the gathering of shards",
}
_TRANSPORT_FAILURE = re.compile(
    r"gloo/transport|NCCL error|Connection (closed|reset|was likely closed)|pair closure"
)
_ASK_SECONDS = 0.5
_HAS_ENDED = (
    "Rank {} holds a part of this state, and has ended or has dropped its model. Save before that, "
    "or on rank 0, for which the other ranks wait."
)
_log = logging.getLogger("lightning_rtx")
_running: list["Health"] = []


class Arrivals(NamedTuple):
    """Whether all ranks have come to a call. All that have come get the same `have_all_come`."""

    have_all_come: bool
    absent: list[int]
    """The ranks that are known not to come."""


class Health:
    """Labels waits, tells which ranks have come to a call, and finds a failure's first cause.

    Until `start` it knows no other rank, and has no thread. Where each rank holds a part of the
    state, it goes on answering after `close`, for as long as a save may need that part.
    """

    def __init__(self) -> None:
        self.token: str | None = None
        """It is the same on all ranks, and different in each run."""
        self._heartbeat: Heartbeat | None = None
        self._lending: Lending | None = None
        self._watchdog: Watchdog | None = None
        self._ending = threading.Lock()

    def start(self, comm: Communicator, device: torch.device) -> None:
        """Begin the heartbeat, unless that is done. All ranks of `comm` call this together."""
        if self._is_open or comm.size == 1:
            return
        self.end()
        heartbeat = self._heartbeat = Heartbeat(comm, device)
        for earlier in list(_running):  # rank 0 has come here, so it is in none of their saves
            earlier.release_lender()
        heartbeat.keys += [meeting.name for meeting in Meeting]
        self.token, self._pid, self._lending = heartbeat.token, os.getpid(), Lending(heartbeat)
        explainers.append(heartbeat)
        _running.append(self)
        # Unlike `atexit`, this also runs in a rank that `multiprocessing` has started.
        self._at_exit = multiprocessing.util.Finalize(None, close_all, exitpriority=0)
        self._watchdog = Watchdog(heartbeat, self._lending, partial(self.end, lingers=False))

    @property
    def _is_open(self) -> bool:
        return self._heartbeat is not None and not self._heartbeat.is_closed

    def close(self, error: BaseException | None = None, *, lingers: bool = True) -> None:
        """Tell the other ranks that the run is over. With `lingers`, give them a moment."""
        heartbeat, lending, watchdog = self._heartbeat, self._lending, self._watchdog
        if not (heartbeat and lending and watchdog and self._is_open) or os.getpid() != self._pid:
            return
        if self.annotate(error):
            _log.error("lightning-rtx: %s", error)
        explainers.remove(heartbeat)
        has_failed = error is not None and not isinstance(error, SystemExit)
        heartbeat.set_status(is_closed=True, error=f"{error!r:.500}" if has_failed else None)
        if has_failed:
            lending.release()
        if lending.is_needed:
            heartbeat.announce(lingers=lingers)
            watchdog.ends_by_itself = True
        else:
            self.end(lingers=lingers)

    def end(self, *, lingers: bool = True) -> None:
        """After `close`, stop answering the other ranks."""
        with self._ending:
            heartbeat, watchdog, self._heartbeat = self._heartbeat, self._watchdog, None
        if heartbeat is None or watchdog is None:
            return
        _running.remove(self)
        self._at_exit.cancel()
        watchdog.stop(waits=lingers)
        heartbeat.end(lingers=lingers)
        heartbeat.comm.end_helper()
        self._lending = self._watchdog = None

    def end_with_process(self, error: BaseException | None) -> None:
        """After `close`, answer rank 0 until it has ended too, since it may be saving."""
        if os.getpid() == self._pid:
            if (lending := self._lending) and (error is None or isinstance(error, SystemExit)):
                lending.serve_rank_zero()
            self.end()

    # Failures

    @property
    def has_lost_a_rank(self) -> bool:
        """Whether the ranks have found the cause of a failure."""
        return bool(self._heartbeat and self._heartbeat.cause)

    def _first_failure(self) -> str | None:
        """After a wait has failed, ask all ranks and name the first cause, if one shows."""
        return self._heartbeat.explain(None) if self._heartbeat and self._is_open else None

    def annotate(self, error: BaseException | None) -> bool:
        """If a collective that is not ours has failed, put the first cause into its error.

        Return whether the error is such a failure, and names its cause.
        """
        is_raw = isinstance(error, RuntimeError) and not isinstance(error, RTXError)
        if not (error and is_raw and _TRANSPORT_FAILURE.search(str(error))):
            return False
        if "lost contact with" not in str(error) and (cause := self._first_failure()):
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

    @contextlib.contextmanager
    def waiting(self, label: str) -> Iterator[None]:
        """As `explaining`, for a block that does nothing but wait for the other ranks."""
        with activity.waiting(label), self.explaining():
            yield

    # Calls that some ranks may never make

    def arrivals(self, meeting: Meeting, *, is_joint: bool = False) -> Arrivals:
        """Wait until all ranks have come to this call, or one of them has gone past it.

        It raises a `RingError` if a rank is lost. With `is_joint`, all ranks are known to come, and
        are waited for. This one then only stands in for a rank that does not know that.
        """
        heartbeat = self._heartbeat
        if heartbeat is None:
            return Arrivals(is_joint, [])
        heartbeat.set_status(meeting=meeting)
        try:
            with activity.waiting(_LABELS[meeting]):
                absent = _meet(heartbeat, meeting, is_joint=is_joint)
        finally:
            heartbeat.set_status(meeting=0)
        return Arrivals(not absent, absent)

    def has_left(self, meeting: Meeting) -> bool:
        """Return whether this rank has gone on alone from there, and begun no collective since."""
        return self._heartbeat is not None and self._heartbeat.left_meeting == meeting

    def is_joint_gather(self, subject: str) -> bool:
        """Return whether all ranks have come to gather the same thing. If not, this one `fetch`es.

        It then stays alone until its next collective, since the others wait for that.
        """
        heartbeat = self._heartbeat
        if heartbeat is None:
            return self.token is None
        if self.has_left(Meeting.GATHER) or not c10d.is_alive(heartbeat.comm.group):
            return False
        if not self.arrivals(Meeting.GATHER).have_all_come:
            return False
        comm, digest = heartbeat.comm, zlib.crc32(subject.encode()).to_bytes(4, "big")
        comm.keeps_helper = True  # since a script may come here at every step
        if len(set(comm.gather(digest, comm.comm_device()))) == 1:
            return True
        heartbeat.leave_meeting(Meeting.GATHER)
        return False

    # The parts of the state that the ranks hold

    def set_lender(self, lender: Lender) -> None:
        if self._lending is not None:
            self._lending.set_lender(lender)

    def release_lender(self) -> None:
        """Do not keep this rank's part for rank 0 once the script has dropped it."""
        if lending := self._lending:
            lending.release()

    def fetch(self, request: Sequence[Any], owners: Sequence[int]) -> list[Any]:
        """Return what the lenders of these other ranks answer, without any call of theirs."""
        heartbeat, lending = self._heartbeat, self._lending
        started = asked_at = time.monotonic()

        def check(owner: int) -> None:
            nonlocal asked_at
            assert heartbeat is not None
            if heartbeat.statuses.get(owner, Status()).has_ended:
                _check_none_failed(heartbeat, heartbeat.statuses)
                raise RTXError(_HAS_ENDED.format(owner))
            if time.monotonic() > started + heartbeat.comm.timeout:
                raise _error_naming(heartbeat, owner)
            if time.monotonic() > asked_at + _ASK_SECONDS:
                asked_at = time.monotonic()
                heartbeat.ask()

        if heartbeat is None or lending is None or heartbeat.has_signed_off:
            raise RTXError(_HAS_ENDED.format(owners[0]))
        try:
            with activity.waiting(_LABELS[Meeting.GATHER]):
                return lending.fetch(request, owners, check)
        except dist.DistError as error:  # rank 0 serves the store
            raise _error_naming(heartbeat, 0) from error


def _meet(heartbeat: Heartbeat, meeting: Meeting, *, is_joint: bool) -> list[int]:
    comm, question = heartbeat.comm, None
    if heartbeat.statuses.get(0, Status()).has_ended:
        _check_none_failed(heartbeat, heartbeat.statuses)
        return [0]  # whose store may have gone

    def ask() -> dict[int, Status]:
        nonlocal question
        latest = heartbeat.ask()
        question = question or latest
        statuses = heartbeat.answers(question)
        _check_none_failed(heartbeat, statuses)
        return statuses

    is_impatient = meeting is Meeting.LOAD and heartbeat.is_one_folder
    limit = min(LOAD_PATIENCE_SECONDS, comm.timeout) if is_impatient else comm.timeout
    started = time.monotonic()
    try:
        place = Arrival(heartbeat.client, meeting.name, heartbeat.rank, comm.members, comm.timeout)
        absent = wait_for_ranks(place, heartbeat.status(), ask, limit=limit, is_joint=is_joint)
    except dist.DistError as error:  # rank 0 serves the store
        status = heartbeat.statuses.get(0, Status())
        if status.has_ended and not status.error:
            return [0]
        raise _error_naming(heartbeat, 0) from error
    waited = time.monotonic() - started
    if not absent:
        activity.count_collective(comm.members)
        return absent
    if waited > comm.timeout:
        _, silent = heartbeat.survey()
        if silent or is_joint:
            raise _error_naming(heartbeat, (silent or absent)[0])
    if meeting.is_served_alone or waited > limit:
        heartbeat.leave_meeting(meeting)
    return absent


def _check_none_failed(heartbeat: Heartbeat, statuses: dict[int, Status]) -> None:
    """After the run, the ranks may have handled an error that they all raised."""
    cause = heartbeat.cause
    failed = cause.ranks if cause else [rank for rank, each in statuses.items() if each.error]
    if failed and not heartbeat.is_closed:
        raise _error_naming(heartbeat, failed[0])


def _error_naming(heartbeat: Heartbeat, rank: int) -> RingError:
    comm, label = heartbeat.comm, activity.wait_label
    limit = f"{comm.timeout_setting} ({comm.timeout:g} s)"
    cause = None if heartbeat.is_closed else heartbeat.explain(rank)
    cause = cause or (
        f"Rank {heartbeat.rank} lost contact with rank {rank} before this call. That rank has "
        f"ended, or has not come within {limit}."
    )
    return RingError(f"{cause} This rank was waiting in {label or 'a save'}.")


def close_all() -> None:
    """Close all as the process ends, with the exception that ends it, if any."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    for health in _running[::-1]:
        health.close(error)
    for health in _running[::-1]:
        health.end_with_process(error)
