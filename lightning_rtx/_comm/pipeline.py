"""The loop that runs a plan's passes and transfers. Every device and transport uses it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_rtx._comm.codecs.feedback import Feedback
from lightning_rtx._comm.codecs.wire import Mix, Op
from lightning_rtx._comm.links import Arena, Link
from lightning_rtx._comm.plan import Plan
from lightning_rtx._comm.schedule import Hop


@dataclass
class Meter:
    """Counts the bytes that one executor has sent, and the time that it has cost its caller."""

    bytes_sent: int = 0
    bytes_uncompressed: int = 0
    wait_seconds: float = 0.0
    host_seconds: float = 0.0
    """Time in which the caller's thread was starting exchanges, and not running backward."""


@dataclass(eq=False)
class Job:
    """A flat and contiguous buffer, which is to be replaced by its mean over the ranks.

    Each element of a rank enters the sum in one pass, which also renews its residual in `feedback`.
    """

    plan: Plan
    data: Tensor
    feedback: Feedback | None = None
    ready: Any = None
    """On a card, the events after which `data` may be read."""
    is_begun: bool = False
    """Its first message was encoded while the job before was travelling."""

    def __post_init__(self) -> None:
        # The kernels work on raw addresses, and rely on this.
        assert self.data.shape == (self.plan.numel,)
        assert self.data.is_contiguous()
        assert self.feedback is None or self.feedback.residuals.shape == self.data.shape


class Pipeline:
    """Runs jobs one after another. Their rounds take `streams` sets of buffers in turn.

    Args:
        enter: It is called with a slot and a job's `ready` before any work in that slot. On a card
            each slot has a stream, so a bucket is encoded while the one before travels.
    """

    def __init__(
        self,
        link: Link,
        device: torch.device,
        streams: int,
        enter: Callable[[int, Any], None] | None = None,
    ) -> None:
        self.meter = Meter()
        self._link, self._streams, self._enter = link, streams, enter
        self._outgoing = Arena(device)
        self._first_slot = 0

    def reserve(self, plan: Plan) -> None:
        """Grow the buffers to fit a plan, each on its slot's stream. No job may be running."""
        for slot in range(self._streams):
            if self._enter:
                self._enter(slot, [])
            self._outgoing.get(slot, plan.outgoing_bytes)
            self._link.reserve(plan, slot)

    @torch.inference_mode()  # the one mode in which any caller's tensor may be written
    def run(self, job: Job, upcoming: Callable[[], Job | None] | None = None) -> None:
        """Exchange a buffer. If the link's waits block, `upcoming` gives the next job, if any."""
        plan, link, first = job.plan, self._link, self._first_slot
        if not plan.hops:
            return
        self._first_slot = (first + plan.hops[-1].stream + 1) % self._streams
        in_place = job.data.view(torch.uint8)
        link.open(plan, in_place)
        in_flight: dict[int, Hop] = {}
        order: deque[int] = deque()

        def complete_oldest() -> None:
            slot = order.popleft()
            self._complete(job, in_flight.pop(slot), slot)

        for hop in plan.hops:
            slot = (first + hop.stream) % self._streams
            while slot in in_flight:
                complete_oldest()
            if self._enter:
                self._enter(slot, job.ready)
            if not (job.is_begun and hop is plan.hops[0]):
                self._encode(job, hop, slot)
            if hop.send_from:
                link.post(hop, slot, in_place[hop.send_from])
            else:
                outgoing = self._outgoing.get(slot, plan.outgoing_bytes)
                link.post(hop, slot, outgoing[: hop.send_bytes])
            in_flight[slot] = hop
            order.append(slot)
        while order:
            if upcoming and self._first_slot not in in_flight and (following := upcoming()):
                self._encode_ahead(following)
            complete_oldest()
        link.finish()

    def _encode_ahead(self, job: Job) -> None:
        """Encode a job's first message early. Sending it early would depend on a timing."""
        if job.plan.hops and not job.is_begun:
            job.is_begun = True
            if self._enter:
                self._enter(self._first_slot, job.ready)
            self._encode(job, job.plan.hops[0], self._first_slot)

    def _encode(self, job: Job, hop: Hop, slot: int) -> None:
        if hop.opens and hop.send:
            kernel = job.plan.kernels[hop.send]
            outgoing = self._outgoing.get(slot, job.plan.outgoing_bytes)
            kernel(Op.ENCODE, hop.opens, job.data, outgoing, outgoing, job.feedback)
            if hop.adopts:
                kernel(Op.DECODE, Mix(), job.data, outgoing, outgoing)

    def _complete(self, job: Job, hop: Hop, slot: int) -> None:
        if self._enter:
            self._enter(slot, job.ready)
        received = self._link.wait(hop)
        if hop.send:
            self.meter.bytes_sent += hop.copies * (hop.send.nbytes - hop.send.padding)
            self.meter.bytes_uncompressed += hop.copies * hop.send.raw_nbytes
        if hop.receive and hop.op is not None:
            outgoing = self._outgoing.get(slot, job.plan.outgoing_bytes)
            feedback = None if hop.op is Op.DECODE else job.feedback
            job.plan.kernels[hop.receive](hop.op, hop.mix, job.data, received, outgoing, feedback)
            if hop.forwards:
                # Every rank decodes the owner's very bytes, so replicas stay bit-identical.
                outgoing[: hop.receive_bytes] = received
        self._link.release(hop)
