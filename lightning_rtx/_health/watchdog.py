"""Report a long wait, and end one for a rank that has failed or has been silent for the timeout."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable

import torch.distributed as dist

from lightning_rtx._comm import Communicator, activity
from lightning_rtx._comm.activity import EXCHANGE, ring_groups
from lightning_rtx._comm.communicator import explainers
from lightning_rtx._compat import distributed as c10d
from lightning_rtx._health import diagnosis
from lightning_rtx._health.diagnosis import Cause, Status
from lightning_rtx._health.heartbeat import SURVEY_SECONDS, Heartbeat
from lightning_rtx._health.lending import Lending

NOTICE_SECONDS = 60.0
_BEAT_SECONDS, _BUSY_BEAT_SECONDS = 0.1, 0.001
_STUCK_SECONDS = 2.0
"""A rank that has not moved for so long asks the others what they do, and again as often."""
_log = logging.getLogger("lightning_rtx")


class Watchdog:
    """A thread that keeps the heartbeat going, and looks into it when the run stands still.

    After the run it only beats, and calls `end` once no save can need this rank any more.
    """

    def __init__(self, heartbeat: Heartbeat, lending: Lending, end: Callable[[], None]) -> None:
        self._heartbeat, self._comm = heartbeat, heartbeat.comm
        self._lending, self._end = lending, end
        self.ends_by_itself = False
        self._is_nccl = "nccl" in self._comm.backends.values()
        self._reported: dict[str, float] = {}
        """For each label, the longest wait of which the user has been told."""
        self._is_reported = False
        self._silent_since: dict[int, float] = {}
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rtx-health", daemon=True)
        heartbeat.beat()
        self._thread.start()

    def stop(self, *, waits: bool) -> None:
        self._over.set()
        if waits and self._thread is not threading.current_thread():
            self._thread.join(2 * SURVEY_SECONDS)

    def _run(self) -> None:
        last_seen, moved_at, next_look = None, 0.0, 0.0
        while not self._over.wait(_BUSY_BEAT_SECONDS if self._lending.is_busy else _BEAT_SECONDS):
            self._heartbeat.beat()
            if self._heartbeat.has_signed_off:
                self._lending.release()
            if self.ends_by_itself and not self._lending.is_needed:
                self._end()
                return
            now, seen = time.monotonic(), (activity.waits_begun, activity.wait_label)
            if seen != last_seen:
                last_seen, moved_at, next_look = seen, now, now + _STUCK_SECONDS
                self._silent_since, self._is_reported = {}, False
            elif now >= next_look and self._is_responsible():
                if not self._heartbeat.cause:
                    self._look_into_wait(now - moved_at)
                cause = self._heartbeat.cause
                if cause and not self._over.is_set():
                    self._end_wait(cause)
                next_look = time.monotonic() + _STUCK_SECONDS

    def _is_responsible(self) -> bool:
        """Only the latest run watches, so that nothing is said twice."""
        is_latest = explainers[-1:] == [self._heartbeat]
        return is_latest and not self._heartbeat.status().has_lost_contact

    def _look_into_wait(self, seconds: float) -> None:
        statuses, silent = self._heartbeat.survey()
        mine, now = statuses[self._heartbeat.rank], time.monotonic()
        has_failed = any(status.error for status in statuses.values())
        is_held = self._is_held_up(mine, statuses, is_any_lost=bool(silent) or has_failed)
        self._silent_since = {rank: self._silent_since.get(rank, now) for rank in silent if is_held}
        # A framework's own group may have a far longer timeout than ours.
        dead = [r for r, since in self._silent_since.items() if now - since > self._comm.timeout]
        if dead or (has_failed and self._is_held_by_nccl(mine)):
            if cause := diagnosis.first_cause(statuses, dead):
                self._heartbeat.propose(cause)
        elif is_held:
            self._log_wait(mine.wait or EXCHANGE, seconds, statuses, silent)

    def _is_held_up(self, mine: Status, statuses: dict[int, Status], *, is_any_lost: bool) -> bool:
        """Whether this rank waits for another. Over NCCL, it may do so outside all our calls."""
        if mine.is_waiting or any(s.exchanges < mine.exchanges for s in statuses.values()):
            return True
        if is_any_lost:
            return mine.is_in_step or activity.is_card_waiting()
        return mine.is_in_step and diagnosis.rank_out_of_the_loop(statuses) is not None

    def _log_wait(
        self, label: str, seconds: float, statuses: dict[int, Status], silent: list[int]
    ) -> None:
        """Tell of a wait once, and of another with this label only if that is twice as long."""
        least = max(min(NOTICE_SECONDS, self._comm.timeout / 2), 2 * self._reported.get(label, 0))
        if seconds < least or self._is_reported:
            return
        self._reported[label], self._is_reported = seconds, True
        rank = self._heartbeat.rank
        text = f"rank {rank} has waited {seconds:.0f} s in {label}"
        if awaited := diagnosis.awaited(rank, statuses, silent):
            text += f", for {' and for '.join(awaited)}"
        text += "."
        if diagnosis.rank_out_of_the_loop(statuses) is not None:
            text += f" {diagnosis.UNEQUAL}"
        _log.warning("lightning-rtx: %s", text)

    def _is_held_by_nccl(self, mine: Status) -> bool:
        """Whether this rank waits in a call of this run, where NCCL would not notice a lost peer.

        A peer that has handled its error may still come to a collective of the script's own.
        """
        if not self._is_nccl or mine.meeting:
            return False
        if mine.wait is None:
            return activity.is_card_waiting()
        return mine.is_in_step or activity.wait_label is not None

    def _end_wait(self, cause: Cause) -> None:
        mine = self._heartbeat.status()
        if mine.meeting:  # which reads the cause by itself, and raises
            return
        waits_for_dead = cause.is_dead and mine.wait is not None
        if waits_for_dead and not self._is_nccl:
            _abort_gloo_groups()
        elif waits_for_dead or self._is_held_by_nccl(mine):
            # An aborted NCCL transfer ends without an error, and the script would go on with wrong
            # values. So this ends the process, as NCCL's own watchdog does.
            _log.error("lightning-rtx: %s This process ends.", self._heartbeat.describe(cause))
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            os._exit(1)


def _abort_gloo_groups() -> None:
    for group in [*ring_groups, dist.group.WORLD]:
        if group is not None and c10d.is_alive(group):
            Communicator.of(group).abort()
