"""Run a plan over a link. Every device and transport runs this same loop."""

from collections import deque
from typing import Protocol

import torch
from torch import Tensor

from lightning_rtx._comm.codecs.format import Mix, Op
from lightning_rtx._comm.plan import Plan
from lightning_rtx._comm.schedule import Hop
from lightning_rtx._comm.stats import Meter


class Arena:
    """Wire buffers that are kept between steps. They grow to the largest plan, and then stay."""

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
        """Begin an exchange. Gives each stream's outgoing buffer."""

    def post(self, hop: Hop) -> None:
        """Start a hop. Its outgoing buffer must then stay untouched until `wait`."""

    def wait(self, hop: Hop) -> Tensor | None:
        """Complete a hop. Gives the received bytes, if any, which last until `release`."""

    def release(self, hop: Hop) -> None: ...


@torch.inference_mode()  # the one mode in which any caller's tensor may be written
def exchange(plan: Plan, data: Tensor, link: Link, meter: Meter, residue: Tensor | None) -> None:
    """Replace `data`, which is flat and contiguous, by its mean over the ranks.

    A rank encodes each element once. `residue`, if given, gets what was lost there: had the rank
    held that much less, nothing would have been.
    """
    # The kernels work on raw addresses, and rely on this.
    assert data.shape == (plan.numel,)
    assert data.is_contiguous()
    if not plan.hops:
        return
    if residue is not None:
        residue.copy_(data)
    outgoing = link.open(plan)
    in_flight: deque[Hop] = deque()
    busy: set[int] = set()

    def wait_for_oldest() -> None:
        hop = in_flight.popleft()
        busy.remove(hop.stream)
        received = link.wait(hop)
        if hop.send is not None:
            meter.bytes_sent += hop.send.nbytes
            meter.bytes_uncompressed += hop.send.raw_nbytes
        if hop.receive is not None:
            assert received is not None
            kernel, mix = plan.kernels[hop.receive], hop.mix
            kernel(hop.op, mix, data, received, outgoing[hop.stream])
            if residue is not None and hop.op is not Op.DECODE:
                undo = Mix(mix.wire / mix.local, mix.divisor / mix.local)
                kernel(Op.RESIDUE, undo, residue, received, outgoing[hop.stream])
            if hop.forwards:
                # Every rank decodes the owner's very bytes, so replicas stay bit-identical.
                outgoing[hop.stream][: hop.receive.nbytes] = received[: hop.receive.nbytes]
        link.release(hop)

    for hop in plan.hops:
        while hop.stream in busy:
            wait_for_oldest()
        if hop.opens and hop.send is not None:
            buffer = outgoing[hop.stream]
            plan.kernels[hop.send](Op.ENCODE, Mix(), data, buffer, buffer)
            if residue is not None:
                plan.kernels[hop.send](Op.RESIDUE, Mix(wire=0.0), residue, buffer, buffer)
        link.post(hop)
        in_flight.append(hop)
        busy.add(hop.stream)
    while in_flight:
        wait_for_oldest()
