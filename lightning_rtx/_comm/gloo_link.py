"""Hops over gloo. `wait` blocks, so these links run on a thread."""

from collections import deque

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_rtx._comm.codecs.format import Message
from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._comm.pipeline import Arena
from lightning_rtx._comm.plan import Plan
from lightning_rtx._comm.schedule import Hop


class GlooLink:
    """Host memory to host memory.

    gloo sends nothing until it hears that the receive is posted, and that notice queues behind
    data going the other way. So receives are posted a full turn of the streams ahead.
    """

    def __init__(self, comm: Communicator, *, pinned: bool = False) -> None:
        self._comm = comm
        self._arena = Arena(torch.device("cpu"), pinned=pinned)
        self._tag = 0
        self._outgoing: tuple[Tensor, ...] = ()
        self._expected: deque[Message] = deque()
        self._receives: deque[tuple[dist.Work, Tensor]] = deque()
        self._sends: deque[dist.Work] = deque()

    def open(self, plan: Plan) -> tuple[Tensor, ...]:
        self._tag = plan.tag
        self._expected = deque(hop.receive for hop in plan.hops if hop.receive is not None)
        incoming = min(2 * plan.streams, len(self._expected))
        slots = self._arena.slots(plan.streams + incoming, plan.slot_bytes)
        self._outgoing = slots[: plan.streams]
        for slot in slots[plan.streams :]:
            self._expect(slot)
        return self._outgoing

    def post(self, hop: Hop) -> None:
        if hop.send is not None:
            message = self._outgoing[hop.stream][: hop.send.nbytes]
            self._sends.append(self._comm.send(message, self._comm.next, self._tag))

    def wait(self, hop: Hop) -> Tensor | None:
        received = None
        if hop.receive is not None:
            work, received = self._receives[0]
            self._comm.wait(work, self._comm.previous)
        if hop.send is not None:
            self._comm.wait(self._sends.popleft(), self._comm.next)
        return received

    def release(self, hop: Hop) -> None:
        if hop.receive is not None:
            _, slot = self._receives.popleft()
            if self._expected:
                self._expect(slot)

    def _expect(self, slot: Tensor) -> None:
        message = slot[: self._expected.popleft().nbytes]
        self._receives.append((self._comm.receive(message, self._comm.previous, self._tag), slot))
