"""`Health`: what a run knows of its other ranks, also when the link between them is stuck."""

import contextlib
import logging
import multiprocessing.util
import os
import re
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

from lightning_rtx._comm import Communicator, activity
from lightning_rtx._comm.communicator import explainers
from lightning_rtx._comm.store import Arrival, StoreClient, read
from lightning_rtx._errors import RingError, RTXError
from lightning_rtx._health.arrivals import Meeting, wait_for_ranks
from lightning_rtx._health.diagnosis import Status
from lightning_rtx._health.heartbeat import SURVEY_SECONDS, Heartbeat
from lightning_rtx._health.watchdog import Watchdog

LOAD_PATIENCE_SECONDS = 10.0
"""How long a load waits for ranks that see the same files, and so can load them by themselves."""
_LABELS = {
    Meeting.LOAD: "a load",
    Meeting.SAVE: "a save",
    Meeting.AVERAGE: "the averaging of the workers' weights",
    Meeting.GATHER: "the gathering of shards",
}
_TRANSPORT_FAILURE = re.compile(
    r"gloo/transport|NCCL error|Connection (closed|reset|was likely closed)|pair closure"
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

    Until `start` it knows no other rank, and has no thread.
    """

    def __init__(self) -> None:
        self.token: str | None = None
        """It is the same on all ranks, and different in each run."""
        self._heartbeat: Heartbeat | None = None
        self._watchdog: Watchdog | None = None
        self._outlives_run = False

    def start(self, comm: Communicator, device: torch.device) -> None:
        """Begin the heartbeat, unless that is done. All ranks of `comm` call this together."""
        if self._watchdog is not None or comm.size == 1:
            return
        heartbeat = self._heartbeat = Heartbeat(comm, device)
        heartbeat.keys += [meeting.name for meeting in Meeting]
        self.token, self._pid, self._outlives_run = heartbeat.token, os.getpid(), False
        explainers.append(heartbeat)
        _running.append(self)
        # Unlike `atexit`, this also runs in a rank that `multiprocessing` has started.
        self._at_exit = multiprocessing.util.Finalize(None, close_all, exitpriority=0)
        self._watchdog = Watchdog(heartbeat)

    def outlive_run(self) -> None:
        """Keep `arrivals` working after `close`, for tensors that stay sharded."""
        if self._heartbeat is None or self._outlives_run:
            return
        self._outlives_run, heartbeat = True, self._heartbeat
        heartbeat.keys = [key for key in heartbeat.keys if key not in Meeting.__members__]
        arguments = heartbeat.client, heartbeat.rank
        multiprocessing.util.Finalize(self, _say_ended, arguments, exitpriority=-1)

    def close(self, error: BaseException | None = None, *, lingers: bool = True) -> None:
        """Tell the other ranks. With `lingers`, give them a moment to hear it."""
        heartbeat, watchdog = self._heartbeat, self._watchdog
        if heartbeat is None or watchdog is None or os.getpid() != self._pid:
            return
        if self.annotate(error):
            _log.error("lightning-rtx: %s", error)
        self._watchdog = None
        self._heartbeat = heartbeat if self._outlives_run else None
        explainers.remove(heartbeat)
        _running.remove(self)
        self._at_exit.cancel()
        watchdog.stop(waits=lingers)
        has_failed = error is not None and not isinstance(error, SystemExit)
        heartbeat.close(f"{error!r:.500}" if has_failed else None, lingers=lingers)

    # Failures

    @property
    def has_lost_a_rank(self) -> bool:
        """Whether the ranks have found the cause of a failure."""
        return bool(self._heartbeat and self._heartbeat.cause)

    def first_failure(self, suspect: int | None = None) -> str | None:
        """After a wait has failed, ask all ranks and name the first cause, if one shows."""
        return self._heartbeat.explain(suspect) if self._heartbeat and self._watchdog else None

    def annotate(self, error: BaseException | None) -> bool:
        """If a collective that is not ours has failed, put the first cause into its error.

        Return whether the error is such a failure, and names its cause.
        """
        is_raw = isinstance(error, RuntimeError) and not isinstance(error, RTXError)
        if not (error and is_raw and _TRANSPORT_FAILURE.search(str(error))):
            return False
        if "lost contact with" not in str(error) and (cause := self.first_failure()):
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
                absent = self._meet(heartbeat, meeting, is_joint=is_joint)
        finally:
            heartbeat.set_status(meeting=0)
            if self._watchdog is None:
                heartbeat.client.helper.close()
        return Arrivals(not absent, absent)

    def _meet(self, heartbeat: Heartbeat, meeting: Meeting, *, is_joint: bool) -> list[int]:
        comm, question = heartbeat.comm, None
        if self._watchdog and heartbeat.statuses.get(0, Status()).is_closed:
            self._check_none_failed(heartbeat.statuses)
            return [0]  # whose store may have gone

        def ask() -> dict[int, Status]:
            nonlocal question
            if self._watchdog is None:
                return heartbeat.client.run(lambda store: _ended(store, comm), comm.timeout)
            latest = heartbeat.ask()
            question = question or latest
            statuses = heartbeat.answers(question)
            self._check_none_failed(statuses)
            return statuses

        is_impatient = meeting is Meeting.LOAD and heartbeat.is_one_folder
        limit = min(LOAD_PATIENCE_SECONDS, comm.timeout) if is_impatient else comm.timeout
        started = time.monotonic()
        try:
            place = Arrival(
                heartbeat.client, meeting.name, heartbeat.rank, comm.members, comm.timeout
            )
            absent = wait_for_ranks(place, heartbeat.status(), ask, limit=limit, is_joint=is_joint)
        except dist.DistError as error:  # rank 0 serves the store
            status = heartbeat.statuses.get(0, Status())
            if status.is_closed and not status.error and self._watchdog:
                return [0]
            raise self._error_naming(0) from error
        if not absent:
            activity.count_collective(comm.members)
        elif time.monotonic() - started > comm.timeout and self._watchdog:
            _, silent = heartbeat.survey()
            if silent or is_joint:
                raise self._error_naming((silent or absent)[0])
        elif time.monotonic() - started > limit:
            heartbeat.has_given_up_load_at = activity.progress(comm.members)
        return absent

    def _check_none_failed(self, statuses: dict[int, Status]) -> None:
        assert self._heartbeat is not None
        cause = self._heartbeat.cause
        failed = cause.ranks if cause else [rank for rank, each in statuses.items() if each.error]
        if failed:
            raise self._error_naming(failed[0])

    def _error_naming(self, rank: int) -> RingError:
        assert self._heartbeat is not None
        comm, label = self._heartbeat.comm, activity.wait_label
        limit = f"{comm.timeout_setting} ({comm.timeout:g} s)"
        cause = self.first_failure(rank) or (
            f"Rank {self._heartbeat.rank} lost contact with rank {rank} before this call. That "
            f"rank has ended, or has not come within {limit}."
        )
        return RingError(f"{cause} This rank was waiting in {label}.")


def _say_ended(client: StoreClient, rank: int) -> None:
    with contextlib.suppress(RuntimeError), contextlib.closing(client.helper):
        client.run(lambda store: store.set(f"ended/{rank}", "true"), SURVEY_SECONDS)


def _ended(store: dist.Store, comm: Communicator) -> dict[int, Status]:
    """After the run there is no heartbeat, and only the end of a rank's process shows."""
    return {rank: Status(is_closed=True) for rank in comm.members if read(store, f"ended/{rank}")}


def close_all() -> None:
    """Close all as the process ends, with the exception that ends it, if any."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    for health in _running[::-1]:
        health.close(error)
