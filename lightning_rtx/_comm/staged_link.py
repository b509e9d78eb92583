"""Hops between cards over a transport that takes only host memory."""

import torch
from torch import Tensor

from lightning_rtx._comm.pipeline import Arena, Link
from lightning_rtx._comm.plan import Plan
from lightning_rtx._comm.schedule import Hop


class StagedLink:
    """The codec runs on the card, and only its bytes cross to the host.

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
        # The last receives. One is enough, since a message is read before the next is copied in.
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
