"""Carry a plan's hops between the ranks, over gloo or NCCL."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._comm.plan import Plan
from lightning_rtx._comm.schedule import Hop
from lightning_rtx._comm.timeouts import duration

_CPU = torch.device("cpu")
_Transfers = list[tuple[dist.Work, int]]
"""Sends or receives that have begun, each with its peer."""


class Arena:
    """Keeps numbered wire buffers between steps. Each grows to fit the largest plan."""

    def __init__(self, device: torch.device, *, pinned: bool = False) -> None:
        self._device, self._pinned = device, pinned
        self.buffers: dict[int, Tensor] = {}

    def get(self, slot: int, nbytes: int) -> Tensor:
        """Give a buffer of at least `nbytes`. If it has to grow, its contents are lost."""
        if slot not in self.buffers or self.buffers[slot].numel() < nbytes:
            self.buffers.pop(slot, None)  # first, so that the two are never held at once
            self.buffers[slot] = torch.empty(
                nbytes, dtype=torch.uint8, device=self._device, pin_memory=self._pinned
            )
        return self.buffers[slot]


class Link(Protocol):
    """Carries hops. They are posted, awaited and released in their order."""

    def reserve(self, plan: Plan, slot: int) -> None:
        """Allocate what the plan's hops need of a card's memory in that slot."""

    def open(self, plan: Plan, data: Tensor | None) -> None:
        """Begin an exchange. `data` is the gradients' bytes, if hops may arrive straight there."""

    def post(self, hop: Hop, slot: int, outgoing: Tensor) -> None:
        """Start a hop. No other hop of that `slot` is under way, and `outgoing` stays untouched."""

    def wait(self, hop: Hop) -> Tensor:
        """Complete a hop, and give the received bytes. They are valid until `release`."""

    def release(self, hop: Hop) -> None:
        """Let the link reuse the buffer in which the hop's message arrived."""

    def finish(self) -> None:
        """End the exchange, and let go of the gradients."""


class CollectiveLink:
    """Makes one call for each hop, which every rank makes in the same order. It uses no tags.

    Over NCCL, `wait` orders the current stream and does not block. A transfer starts after all that
    the current stream holds when it is posted, so a slot's buffer is free again by its next hop.
    """

    def __init__(self, comm: Communicator, device: torch.device, *, pinned: bool = False) -> None:
        self._comm = comm
        self._is_nccl = comm.backends[device.type] == "nccl"
        self._arena = Arena(device, pinned=pinned)
        self._posted: deque[tuple[list[dist.Work], Tensor]] = deque()

    def reserve(self, plan: Plan, slot: int) -> None:
        self._arena.get(slot, plan.incoming_bytes)

    def open(self, plan: Plan, data: Tensor | None) -> None:
        self._is_direct, self._nbytes, self._data = plan.is_direct, plan.incoming_bytes, data

    def post(self, hop: Hop, slot: int, outgoing: Tensor) -> None:
        comm = self._comm
        if hop.receive_into and self._data is not None:
            incoming = self._data[hop.receive_into]
        else:
            incoming = self._arena.get(slot, max(self._nbytes, hop.receive_bytes))
            incoming = incoming[: hop.receive_bytes]
        with self._contact():
            if self._is_direct:
                sizes = hop.receives, hop.sends
                works = [dist.all_to_all_single(incoming, outgoing, *sizes, comm.group, True)]
            else:
                works = self._batch(hop, outgoing, incoming)
        self._posted.append((works, incoming))

    @contextlib.contextmanager
    def _contact(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not self._is_nccl:
                self._comm.abort()  # so that the ranks that wait for this one answer the roll call
            raise self._comm.lost(None, error) from error

    def _batch(self, hop: Hop, outgoing: Tensor, incoming: Tensor) -> list[dist.Work]:
        """Post in one batch, or every rank would wait in its send and none reach its receive."""
        batch = [
            dist.P2POp(op, tensor, self._comm.members[rank], self._comm.group)
            for op, tensor, spans in [
                (dist.isend, outgoing, hop.send_spans),
                (dist.irecv, incoming, hop.receive_spans),
            ]
            for rank, _ in spans
        ]
        return dist.batch_isend_irecv(batch) if batch else []

    def wait(self, hop: Hop) -> Tensor:
        works, incoming = self._posted.popleft()
        with self._contact():
            for work in works:
                # Given a timeout, NCCL would block the host.
                work.wait() if self._is_nccl else work.wait(duration(self._comm.timeout))
        return incoming

    def release(self, hop: Hop) -> None:
        """Do nothing, since a slot's next hop is posted after its last has been read."""

    def finish(self) -> None:
        self._data = None


class PointToPointLink:
    """Sends host memory over gloo, to each peer by itself. Its `wait` blocks.

    gloo sends nothing until it hears that the receive is posted, and that notice queues behind
    data going the other way. So receives are posted a full turn of the streams ahead.
    """

    def __init__(self, comm: Communicator, *, pinned: bool = False) -> None:
        self._comm = comm
        self._arena = Arena(_CPU, pinned=pinned)
        self._expected: deque[Hop] = deque()
        self._receives: deque[tuple[_Transfers, Tensor, int]] = deque()
        self._sends: deque[_Transfers] = deque()

    def reserve(self, plan: Plan, slot: int) -> None:
        """Do nothing, since its buffers are the host's."""

    def open(self, plan: Plan, data: Tensor | None) -> None:
        self._tag, self._nbytes, self._data = plan.tag, plan.incoming_bytes, data
        self._expected = deque(plan.hops)
        self._free = list(range(2 * plan.streams))[::-1]
        for _ in range(min(len(self._free), len(plan.hops))):
            self._expect()

    def post(self, hop: Hop, slot: int, outgoing: Tensor) -> None:
        send, tag = self._comm.send, self._tag
        self._sends.append([(send(outgoing[at], rank, tag), rank) for rank, at in hop.send_spans])

    def wait(self, hop: Hop) -> Tensor:
        receives, incoming, _ = self._receives[0]
        for work, rank in receives + self._sends.popleft():
            self._comm.wait(work, rank)
        return incoming

    def release(self, hop: Hop) -> None:
        _, _, slot = self._receives.popleft()
        if slot >= 0:
            self._free.append(slot)
        if self._expected:
            self._expect()

    def finish(self) -> None:
        self._data = None

    def _expect(self) -> None:
        hop, slot = self._expected.popleft(), -1
        if hop.receive_into and self._data is not None:
            # These bytes are yet to be sent, but their owner answers only once it has them all.
            incoming = self._data[hop.receive_into]
        else:
            slot = self._free.pop()
            incoming = self._arena.get(slot, max(self._nbytes, hop.receive_bytes))
            incoming = incoming[: hop.receive_bytes]
        receive, tag = self._comm.receive, self._tag
        works = [(receive(incoming[at], rank, tag), rank) for rank, at in hop.receive_spans]
        self._receives.append((works, incoming, slot))


class StagedLink:
    """Sends a card's encoded bytes through host memory, for a transport that takes nothing else.

    Each copy blocks the ring's thread until it is done, so a host buffer is never in use by the
    card and the transport at once.
    """

    def __init__(self, host: Link, device: torch.device) -> None:
        self._host = host
        self._staged, self._arena = Arena(_CPU, pinned=device.type == "cuda"), Arena(device)
        self._slots: deque[int] = deque()

    def reserve(self, plan: Plan, slot: int) -> None:
        self._arena.get(slot, plan.incoming_bytes)

    def open(self, plan: Plan, data: Tensor | None) -> None:
        self._host.open(plan, None)
        self._nbytes, self._data = plan.incoming_bytes, data

    def post(self, hop: Hop, slot: int, outgoing: Tensor) -> None:
        staged = self._staged.get(slot, hop.send_bytes)[: hop.send_bytes]
        self._host.post(hop, slot, staged.copy_(outgoing))
        self._slots.append(slot)

    def wait(self, hop: Hop) -> Tensor:
        received, slot = self._host.wait(hop), self._slots.popleft()
        if hop.receive_into and self._data is not None:
            return self._data[hop.receive_into].copy_(received)
        return self._arena.get(slot, self._nbytes)[: hop.receive_bytes].copy_(received)

    def release(self, hop: Hop) -> None:
        self._host.release(hop)

    def finish(self) -> None:
        self._data = None
