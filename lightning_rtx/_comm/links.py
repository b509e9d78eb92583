"""Carry a plan's hops between neighbouring ranks, over gloo or NCCL."""

from collections import deque
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_rtx._comm.codecs.wire import Message
from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._comm.plan import Plan
from lightning_rtx._comm.schedule import Hop


class Arena:
    """Keeps wire buffers between steps. Its memory grows to fit the largest plan."""

    def __init__(self, device: torch.device, *, pinned: bool = False) -> None:
        self._device, self._pinned = device, pinned
        self._memory = torch.empty(0, dtype=torch.uint8)

    def slots(self, count: int, nbytes: int) -> tuple[Tensor, ...]:
        total = count * nbytes
        if total > len(self._memory):
            self._memory = torch.empty(
                total, dtype=torch.uint8, device=self._device, pin_memory=self._pinned
            )
        return self._memory[:total].split(nbytes)


class Link(Protocol):
    """Carries hops between neighbours. Hops are posted, awaited and released in their order."""

    def open(self, plan: Plan) -> tuple[Tensor, ...]:
        """Begin an exchange, and give each stream's outgoing buffer."""

    def post(self, hop: Hop) -> None:
        """Start a hop. Its outgoing buffer must then stay untouched until `wait`."""

    def wait(self, hop: Hop) -> Tensor | None:
        """Complete a hop, and give the received bytes, if any. They are valid until `release`."""

    def release(self, hop: Hop) -> None:
        """Let the link reuse the buffer in which the hop's message arrived."""


class GlooLink:
    """Sends host memory over gloo. Its `wait` blocks, so it runs on a thread.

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


class NcclLink:
    """Sends a card's memory over NCCL. Its `wait` orders the current stream, and does not block.

    NCCL matches transfers by their order alone, and a send waits for its receive. A transfer starts
    after all that the current stream holds when it is posted. So a stream's one incoming buffer is
    free again by its next hop, with no event of ours.
    """

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        self._comm = comm
        self._arena = Arena(device)
        self._outgoing: tuple[Tensor, ...] = ()
        self._incoming: tuple[Tensor, ...] = ()
        self._posted: deque[list[dist.Work]] = deque()

    def open(self, plan: Plan) -> tuple[Tensor, ...]:
        slots = self._arena.slots(2 * plan.streams, plan.slot_bytes)
        self._outgoing, self._incoming = slots[: plan.streams], slots[plan.streams :]
        return self._outgoing

    def post(self, hop: Hop) -> None:
        comm = self._comm
        # One batch, or every rank would wait in its send and none would reach its receive.
        batch = [
            dist.P2POp(op, slots[hop.stream][: message.nbytes], comm.members[rank], comm.group)
            for op, message, slots, rank in [
                (dist.isend, hop.send, self._outgoing, comm.next),
                (dist.irecv, hop.receive, self._incoming, comm.previous),
            ]
            if message is not None
        ]
        with comm.contact(comm.previous):
            self._posted.append(dist.batch_isend_irecv(batch) if batch else [])

    def wait(self, hop: Hop) -> Tensor | None:
        with self._comm.contact(self._comm.previous):
            for work in self._posted.popleft():
                work.wait()  # given a timeout, this would block the host
        return None if hop.receive is None else self._incoming[hop.stream]

    def release(self, hop: Hop) -> None:
        """Do nothing, since the order of the CUDA stream protects the buffer."""


class StagedLink:
    """Sends a card's encoded bytes through host memory, for a transport that takes nothing else.

    Each copy blocks the ring's thread until it is done, so a host buffer is never in use by the
    card and the transport at once.
    """

    def __init__(self, host: Link, device: torch.device) -> None:
        self._host = host
        self._arena = Arena(device)
        self._staged: tuple[Tensor, ...] = ()
        self._slots: tuple[Tensor, ...] = ()

    def open(self, plan: Plan) -> tuple[Tensor, ...]:
        self._staged = self._host.open(plan)
        # One last slot receives all messages, since each is read before the next is copied in.
        self._slots = self._arena.slots(plan.streams + 1, plan.slot_bytes)
        return self._slots[:-1]

    def post(self, hop: Hop) -> None:
        if hop.send is not None:
            nbytes = hop.send.nbytes
            self._staged[hop.stream][:nbytes].copy_(self._slots[hop.stream][:nbytes])
        self._host.post(hop)

    def wait(self, hop: Hop) -> Tensor | None:
        received = self._host.wait(hop)
        if received is None or hop.receive is None:
            return None
        self._slots[-1][: hop.receive.nbytes].copy_(received[: hop.receive.nbytes])
        return self._slots[-1]

    def release(self, hop: Hop) -> None:
        self._host.release(hop)
