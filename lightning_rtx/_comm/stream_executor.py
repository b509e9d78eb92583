"""Queue plans on a side stream, for transports whose waits only order that stream."""

from torch import Tensor
from torch.futures import Future

from lightning_rtx._comm.pipeline import Link, exchange
from lightning_rtx._comm.plan import Plan
from lightning_rtx._comm.side_stream import SideStream, new_future
from lightning_rtx._comm.stats import Meter
from lightning_rtx._errors import RingError


class StreamExecutor:
    """Uses no thread, and never waits for the card.

    The caller keeps `data` and the plan alive until `join`. Their memory belongs to its stream, and
    from then on that stream is behind ours.
    """

    def __init__(self, link: Link, stream: SideStream) -> None:
        self.meter = Meter()
        self.is_idle = True
        self._link, self._stream = link, stream

    def submit(self, plan: Plan, data: Tensor, residue: Tensor | None = None) -> Future[Tensor]:
        if not self.is_idle:
            raise RingError(
                "An earlier exchange stopped halfway on this rank, so the ranks are out of step. "
                "Start the run again from its last checkpoint."
            )
        self.is_idle = False
        future = new_future(data.device)
        with self._stream.after(self._stream.mark()):
            exchange(plan, data, self._link, self.meter, residue)
            future.set_result(data)
        self.is_idle = True
        return future

    def join(self) -> None:
        self._stream.rejoin(self.meter)

    def close(self) -> None:
        if self.is_idle:
            self._stream.read_stalls()
