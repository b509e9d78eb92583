"""Let a rank that saves by itself read the parts of the state that the other ranks hold.

They are waiting for it in some collective by then, or have ended their runs, so no collective can
carry those parts. The rank puts its request into its status, and their heartbeats answer through
the store. No rank can take a step in the meantime, since all must agree on one.
"""

import io
import json
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist

from lightning_rtx._comm.store import read
from lightning_rtx._errors import RTXError
from lightning_rtx._health.diagnosis import Status
from lightning_rtx._health.heartbeat import Heartbeat

_PIECE_BYTES = 4 << 20
"""torch's store takes values of up to 8 MiB."""
_POLL_SECONDS, _BUSY_SECONDS, _EXIT_POLL_SECONDS = 0.001, 1.0, 0.1


class NotYetError(Exception):
    """The lender has yet to finish the step after which its state is wanted."""


class Lender(Protocol):
    """Holds this rank's part of the state."""

    @property
    def is_needed(self) -> bool:
        """Whether a save would need this rank's part."""

    def lend(self, *request: Any) -> Any:
        """Return the answer, with its tensors in host memory. This runs on a helper thread."""


class Lending:
    """Asks the other ranks' lenders, and answers for this rank's."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._lender: Callable[[], Lender | None] = lambda: None
        self._held: Lender | None = None
        self._requests = 0
        self._answered: dict[int, int] = {}
        self._answered_at = -_BUSY_SECONDS
        heartbeat.after_answer = self._answer_requests

    def set_lender(self, lender: Lender) -> None:
        """Other ranks than rank 0 keep it alive, since their scripts may end during its save."""
        self._lender = weakref.ref(lender)
        self._held = lender if self._heartbeat.rank else None

    def release(self) -> None:
        """Let the lender go with the script's own objects."""
        self._held = None

    @property
    def is_needed(self) -> bool:
        lender = self._lender()
        return lender is not None and lender.is_needed and not self._heartbeat.has_signed_off

    @property
    def is_busy(self) -> bool:
        """Whether a rank has just asked, so that its next request is worth looking out for."""
        return time.monotonic() < self._answered_at + _BUSY_SECONDS

    def fetch(
        self, request: Sequence[Any], owners: Sequence[int], check: Callable[[int], None]
    ) -> list[Any]:
        """Return each owner's answer. `check` is called with an owner that is being waited for."""
        heartbeat, answers = self._heartbeat, []
        self._requests += 1
        heartbeat.set_status(wants=[self._requests, list(owners), list(request)])
        try:
            heartbeat.announce(lingers=False)
            for owner in owners:
                take = partial(self._take_answer, f"lent/{heartbeat.rank}/{owner}")
                while (content := heartbeat.client.run(take, heartbeat.comm.timeout)) is None:
                    check(owner)
                    time.sleep(_POLL_SECONDS)
                answer, failure = torch.load(content, weights_only=False)
                if failure:
                    raise RTXError(f"Rank {owner} cannot give its part of the state. {failure}")
                answers.append(answer)
        finally:
            heartbeat.set_status(wants=None)
        return answers

    def serve_rank_zero(self) -> None:
        """Return once rank 0 has ended, has failed, or waits in a collective that we will miss."""
        heartbeat, heard_at = self._heartbeat, time.monotonic()
        while self._held is not None and self.is_needed:
            first, mine = heartbeat.survey()[0].get(0), heartbeat.status()
            if first is not None:
                heard_at = time.monotonic()
                if first.has_ended or first.error or _is_ahead(first, mine):
                    return
            elif time.monotonic() > heard_at + heartbeat.comm.timeout:
                return
            time.sleep(_EXIT_POLL_SECONDS)

    # These run on the heartbeat's helper thread.

    def _take_answer(self, key: str, store: dist.Store) -> io.BytesIO | None:
        number, pieces = read(store, key) or (0, 0)
        if number != self._requests:
            return None
        content = io.BytesIO()
        for index in range(pieces):
            content.write(store.get(f"{key}/{index}"))
            store.delete_key(f"{key}/{index}")
        store.delete_key(key)
        content.seek(0)
        return content

    def _answer_requests(self, store: dist.Store) -> None:
        for rank, status in self._heartbeat.statuses.items():
            number, owners, request = status.wants or (0, (), ())
            if self._heartbeat.rank not in owners or self._answered.get(rank) == number:
                continue
            try:
                content = self._content_for(request)
            except NotYetError:
                continue
            key = f"lent/{rank}/{self._heartbeat.rank}"
            starts = range(0, len(content), _PIECE_BYTES)
            for index, start in enumerate(starts):
                store.set(f"{key}/{index}", bytes(content[start : start + _PIECE_BYTES]))  # type: ignore[arg-type]
            store.set(key, json.dumps([number, len(starts)]))
            self._answered[rank], self._answered_at = number, time.monotonic()

    def _content_for(self, request: Sequence[Any]) -> memoryview:
        lender, content = self._lender(), io.BytesIO()
        try:
            if lender is None:
                raise RTXError("Its script has deleted the model.")
            torch.save((lender.lend(*request), None), content)
        except NotYetError:
            raise
        except Exception as error:  # the rank that has asked raises it
            content = io.BytesIO()
            torch.save((None, str(error) or repr(error)), content)
        return content.getbuffer()


def _is_ahead(theirs: Status, mine: Status) -> bool:
    """Without a default group, this rank's count of torch's collectives is lost."""
    if not dist.is_initialized():
        return theirs.collectives > mine.collectives
    return theirs.progress > mine.progress
