"""Run plans while backward goes on: on a worker thread for gloo, or a CUDA stream for NCCL."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.futures import Future

from lightning_rtx._comm.codecs.wire import Mix, Op
from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._comm.links import GlooLink, Link, NcclLink, StagedLink
from lightning_rtx._comm.plan import Plan
from lightning_rtx._comm.schedule import Hop
from lightning_rtx._errors import ConfigError, RingError

_STOP_SECONDS = 2.0
_Job = tuple[Plan, Tensor, Tensor | None, Future[Tensor], AbstractContextManager[None]]


@dataclass
class Meter:
    """Counts the bytes that one executor has sent, and the time that its caller has waited."""

    bytes_sent: int = 0
    bytes_uncompressed: int = 0
    wait_seconds: float = 0.0


class Executor(Protocol):
    """Runs exchanges in the order of their submission, which is the same on every rank."""

    meter: Meter

    @property
    def is_idle(self) -> bool:
        """Whether no exchange has failed, and none needs this rank's host any more."""

    def submit(self, plan: Plan, data: Tensor, residue: Tensor | None = None) -> Future[Tensor]:
        """Start to average `data` in place, and return at once."""

    def join(self) -> None:
        """Hold the caller's further work until all exchanges are done, and raise their error."""

    def close(self) -> None: ...


def executor_for(
    comm: Communicator, device: torch.device, on_failure: Callable[[], None]
) -> Executor:
    """Choose the executor and the link for a device and for the group's backend."""
    route = device.type, comm.backends.get(device.type)
    if route == ("cpu", "gloo"):
        return ThreadExecutor(GlooLink(comm), on_failure)
    if route == ("cuda", "nccl"):
        return StreamExecutor(NcclLink(comm, device), SideStream(device))
    if route == ("cuda", "gloo"):  # which aborts the process if it is asked to send a CUDA tensor
        link = StagedLink(GlooLink(comm, pinned=True), device)
        return ThreadExecutor(link, on_failure, SideStream(device))
    raise ConfigError(
        f"The ring cannot carry {device.type} tensors over a group with the backends "
        f"{comm.backends}. It carries CPU tensors over gloo, and CUDA tensors over NCCL or gloo."
    )


@torch.inference_mode()  # the one mode in which any caller's tensor may be written
def exchange(plan: Plan, data: Tensor, link: Link, meter: Meter, residue: Tensor | None) -> None:
    """Replace `data`, which is flat and contiguous, by its mean over the ranks.

    Every device and transport runs this same loop. A rank encodes each element once, and `residue`,
    if given, receives the rounding error of that encoding in the units of `data`.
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


def new_future(device: torch.device) -> Future[Tensor]:
    """Make a future. On a card, it orders its waiter after the stream that sets its result."""
    return Future(devices=[device] if device.type == "cuda" else None)


class SideStream:
    """A CUDA stream, ordered against the caller's by events. Nothing here blocks the host.

    `cuda` is `torch.cuda`, or a stand-in for it.
    """

    def __init__(self, device: torch.device, cuda: Any = torch.cuda) -> None:
        self._device, self._cuda = device, cuda
        # High priority, or our short kernels would queue behind backward's and idle the link.
        self._stream = cuda.Stream(device, priority=-1)
        self._unread: deque[tuple[Any, Any, Meter]] = deque()
        self._spare: list[Any] = []

    def mark(self) -> Any:
        """Record an event at the point that the caller's stream has reached."""
        return self._cuda.current_stream(self._device).record_event()

    @contextlib.contextmanager
    def after(self, mark: Any) -> Iterator[None]:
        """Queue the block's work on this stream, behind `mark`. Any thread may call this."""
        with self._cuda.device(self._device), self._cuda.stream(self._stream):
            self._stream.wait_event(mark)
            yield

    def rejoin(self, meter: Meter | None = None) -> None:
        """Order the caller's stream behind this one. A later call adds the stall to `meter`."""
        caller = self._cuda.current_stream(self._device)
        if meter is None:
            caller.wait_stream(self._stream)
            return
        self.read_stalls()
        start = caller.record_event(self._timer())
        caller.wait_stream(self._stream)
        self._unread.append((start, caller.record_event(self._timer()), meter))

    def read_stalls(self) -> None:
        """Add the stalls that the card has passed to their meters."""
        while self._unread and self._unread[0][1].query():
            start, end, meter = self._unread.popleft()
            meter.wait_seconds += start.elapsed_time(end) / 1000
            self._spare += start, end

    def _timer(self) -> Any:
        return self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)


class ThreadExecutor:
    """Runs plans on a worker thread, for a link whose waits block.

    With tensors on a card, the thread queues its kernels and copies on `stream`.
    """

    def __init__(
        self, link: Link, on_failure: Callable[[], None], stream: SideStream | None = None
    ) -> None:
        self.meter = Meter()
        self._link, self._stream = link, stream
        self._on_failure = on_failure
        self._failure: Exception | None = None
        self._jobs: queue.Queue[_Job | None] = queue.Queue()
        self._thread = threading.Thread(target=self._serve, name="rtx-ring", daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        return self._failure is None and not self._jobs.unfinished_tasks

    def submit(self, plan: Plan, data: Tensor, residue: Tensor | None = None) -> Future[Tensor]:
        future, stream = new_future(data.device), self._stream
        place = stream.after(stream.mark()) if stream else contextlib.nullcontext()
        self._jobs.put((plan, data, residue, future, place))
        return future

    def join(self) -> None:
        started = time.perf_counter()
        self._jobs.join()
        self.meter.wait_seconds += time.perf_counter() - started
        if self._failure is not None:
            raise self._failure
        if self._stream:
            self._stream.rejoin()

    def close(self) -> None:
        self._jobs.put(None)
        if self._thread is not threading.current_thread():  # a finaliser runs on any thread
            self._thread.join(_STOP_SECONDS)

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            self._run(*job)
            del job  # or an idle ring would keep the last buffer alive
            self._jobs.task_done()

    def _run(
        self,
        plan: Plan,
        data: Tensor,
        residue: Tensor | None,
        future: Future[Tensor],
        place: AbstractContextManager[None],
    ) -> None:
        # After a failure the ranks are out of step, so nothing more may be sent.
        if self._failure is None:
            try:
                with place:
                    exchange(plan, data, self._link, self.meter, residue)
                    future.set_result(data)
                return
            except Exception as error:  # raised again by `join`, on the caller's thread
                self._failure = error
                self._on_failure()
        future.set_exception(self._failure)  # type: ignore[arg-type]


class StreamExecutor:
    """Queues plans on a side stream. It uses no thread, and never waits for the card.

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
