"""Hops over NCCL. Its waits order the current stream and do not block the host."""

from collections import deque

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._comm.pipeline import Arena
from lightning_rtx._comm.plan import Plan
from lightning_rtx._comm.schedule import Hop


class NcclLink:
    """NCCL matches transfers by their order alone, and a send waits for its receive.

    A transfer starts after all that the current stream holds when it is posted. So a stream's one
    incoming buffer is free again by its next hop, with no event of ours.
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
        """The order of the stream protects the buffer."""
