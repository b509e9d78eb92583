"""Run jobs while backward goes on: on a worker thread for gloo, or on CUDA streams for NCCL."""

import contextlib
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from lightning_rtx._comm.activity import EXCHANGE, MESSAGE, activity
from lightning_rtx._comm.codecs.feedback import Feedback
from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._comm.laps import Lap, laps
from lightning_rtx._comm.links import CollectiveLink, Link, PointToPointLink, StagedLink
from lightning_rtx._comm.pipeline import Job, Meter, Pipeline
from lightning_rtx._comm.plan import Plan
from lightning_rtx._errors import ConfigError, RingError

_STOP_SECONDS = 2.0
_CPU = torch.device("cpu")


class Exchange(Protocol):
    """Runs one exchange to its end. The arguments are those of a `Job`."""

    def __call__(self, plan: Plan, data: Tensor, feedback: Feedback | None = None, /) -> None: ...


Task = Callable[[Exchange], None]
"""Work before and after exchanges. It is given the function that runs one to its end."""


class Executor(Protocol):
    """Runs exchanges in the order of their submission, which is the same on every rank."""

    pipeline: Pipeline

    @property
    def is_idle(self) -> bool:
        """Whether no exchange has failed, and none needs this rank's host any more."""

    def reserve(self, plan: Plan) -> None:
        """Allocate a plan's buffers on a card, so that no exchange runs out of memory half way."""

    def submit(self, plan: Plan, data: Tensor, feedback: Feedback | None = None) -> None:
        """Start to average `data` in place, and return at once."""

    def start(self, task: Task) -> Callable[[], None]:
        """Start a task. The result holds the caller's further work until that one is done."""

    def join(self) -> None:
        """Hold the caller's further work until all exchanges are done, and raise their error."""

    def close(self) -> None: ...


def executor_for(
    comm: Communicator,
    device: torch.device,
    streams: int,
    on_failure: Callable[[], None],
    *,
    gloo_collectives: bool,
) -> Executor:
    """Choose the executor and the link for a device and for the group's backend.

    `gloo_collectives` allows the worker thread to begin collectives on the group.
    """
    backend, is_card = comm.backends.get(device.type), device.type == "cuda"
    if is_card and backend == "nccl":
        return StreamExecutor(CollectiveLink(comm, device), SideStreams(device, streams))
    if backend != "gloo" or device.type not in ("cpu", "cuda"):
        raise ConfigError(
            f"The ring cannot carry {device.type} tensors over a group with the backends "
            f"{comm.backends}. It carries CPU tensors over gloo, and CUDA tensors over NCCL or "
            "gloo."
        )
    link: Link = PointToPointLink(comm, pinned=is_card)
    if gloo_collectives:
        link = CollectiveLink(comm, _CPU, pinned=is_card)
    if is_card:  # gloo aborts the process if it is asked to send a CUDA tensor
        link = StagedLink(link, device)
    executor = ThreadExecutor(
        link, streams, on_failure, SideStreams(device, streams) if is_card else None
    )
    if gloo_collectives:
        comm.before_collective = executor.join
    return executor


class SideStreams:
    """CUDA streams that are ordered against the caller's by events, so the host never waits."""

    _latest: ClassVar[Callable[[], "SideStreams | None"]] = lambda: None

    def __init__(self, device: torch.device, count: int) -> None:
        self.device, self.count = device, count
        # High priority, or our short kernels would queue behind backward's and idle the link.
        self._streams = [torch.cuda.Stream(device, priority=-1) for _ in range(count)]
        self._awaited: list[Any] = [None] * count
        self._current: int | None = None
        self._unread: deque[tuple[Any, Any, Meter]] = deque()
        self._spare: list[Any] = []

    def mark(self, *, in_turn: bool = False) -> list[Any]:
        """Record an event at the point that the caller's stream has reached.

        With `in_turn`, also record the end of what another ring has queued last. NCCL may deadlock
        if the ranks run the transfers of two communicators in different orders.
        """
        streams = [torch.cuda.current_stream(self.device)]
        if in_turn and (latest := SideStreams._latest()) is not self:
            streams += latest._streams if latest else ()
            SideStreams._latest = weakref.ref(self)
        return [stream.record_event() for stream in streams]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Allow `switch` in the block, and then restore the thread's stream."""
        with torch.cuda.device(self.device), torch.cuda.stream(self._streams[0]):
            self._current = 0
            yield

    def switch(self, index: int, mark: list[Any]) -> None:
        """Queue the thread's further work on one of the streams, behind `mark`."""
        if index != self._current:
            torch.cuda.set_stream(self._streams[index])
            self._current = index
        if self._awaited[index] is not mark:
            self._awaited[index] = mark
            for event in mark:
                self._streams[index].wait_event(event)

    def rejoin(self, meter: Meter | None = None) -> None:
        """Order the caller's stream behind these. A later call adds the stall to `meter`."""
        caller = torch.cuda.current_stream(self.device)
        if meter:
            self.read_stalls()
            start = caller.record_event(self._timer())
        for stream in self._streams:
            caller.wait_stream(stream)
        if meter:
            activity.joined = caller.record_event(self._timer())
            self._unread.append((start, activity.joined, meter))

    def wait_for(self, mark: list[Any]) -> None:
        """Order the caller's stream behind `mark`."""
        with laps.during(Lap.RANKS, EXCHANGE):
            for event in mark:
                torch.cuda.current_stream(self.device).wait_event(event)

    def read_stalls(self) -> None:
        """Add the stalls that the card has passed to their meters."""
        while self._unread and self._unread[0][1].query():
            start, end, meter = self._unread.popleft()
            meter.wait_seconds += start.elapsed_time(end) / 1000
            self._spare += start, end

    def _timer(self) -> Any:
        return self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)


@dataclass
class _Started:
    """A task on its way through an executor."""

    task: Task
    mark: Any
    """On a card, the events after which it may begin, and later those at which it has ended."""
    is_done: threading.Event = field(default_factory=threading.Event)

    def run(self, pipeline: Pipeline, side: SideStreams | None) -> None:
        """On a card, all of the task's own work goes to the first side stream."""

        def exchange(plan: Plan, data: Tensor, feedback: Feedback | None = None) -> None:
            job = Job(plan, data, feedback)
            job.ready = side and side.mark()
            pipeline.run(job)
            if side:
                side.switch(0, self.mark)
                side.rejoin()

        if side:
            side.switch(0, self.mark)
        with torch.no_grad():
            self.task(exchange)
        self.mark = side and side.mark()
        del self.task  # which holds the buffers


class ThreadExecutor:
    """Runs jobs on a worker thread, for a link whose waits block.

    With tensors on a card, the thread queues its kernels and copies on `side`.
    """

    def __init__(
        self,
        link: Link,
        streams: int,
        on_failure: Callable[[], None],
        side: SideStreams | None = None,
    ) -> None:
        device, enter = (side.device, side.switch) if side else (_CPU, None)
        self.pipeline = Pipeline(link, device, streams, enter)
        self._side, self._on_failure = side, on_failure
        self._failure: Exception | None = None
        self._jobs: queue.Queue[Job | _Started | None] = queue.Queue()
        self._thread = threading.Thread(target=self._serve, name="rtx-ring", daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        return self._failure is None and not self._jobs.unfinished_tasks

    def reserve(self, plan: Plan) -> None:
        if self._side:
            self._jobs.join()
            with self._side.entered():
                self.pipeline.reserve(plan)

    def submit(self, plan: Plan, data: Tensor, feedback: Feedback | None = None) -> None:
        started, job = time.perf_counter(), Job(plan, data, feedback)
        job.ready = self._side and self._side.mark()
        self._jobs.put(job)
        self.pipeline.meter.host_seconds += time.perf_counter() - started

    def start(self, task: Task) -> Callable[[], None]:
        job = _Started(task, self._side and self._side.mark())
        self._jobs.put(job)

        def wait() -> None:
            started = time.perf_counter()
            with activity.waiting(MESSAGE):
                job.is_done.wait()
            self.pipeline.meter.wait_seconds += time.perf_counter() - started
            if self._failure is not None:
                raise self._failure
            if self._side:
                self._side.wait_for(job.mark)

        return wait

    def join(self) -> None:
        started = time.perf_counter()
        with activity.waiting(MESSAGE):
            self._jobs.join()
        self.pipeline.meter.wait_seconds += time.perf_counter() - started
        if self._failure is not None:
            raise self._failure
        if self._side:
            self._side.rejoin()

    def close(self) -> None:
        self._jobs.put(None)
        if self._thread is not threading.current_thread():  # a finaliser runs on any thread
            self._thread.join(_STOP_SECONDS)

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            # After a failure the ranks are out of step, so nothing more may be sent.
            if self._failure is None:
                self._run(job)
            if isinstance(job, _Started):
                job.is_done.set()
            del job  # or an idle ring would keep the last buffer alive
            self._jobs.task_done()

    def _run(self, job: Job | _Started) -> None:
        try:
            with self._side.entered() if self._side else contextlib.nullcontext():
                if isinstance(job, _Started):
                    job.run(self.pipeline, self._side)
                else:
                    self.pipeline.run(job, self._upcoming)
        except Exception as error:  # raised again by `join`, on the caller's thread
            self._failure = error
            self._on_failure()

    def _upcoming(self) -> Job | None:
        waiting = self._jobs.queue  # from which only this thread takes
        return waiting[0] if waiting and isinstance(waiting[0], Job) else None


class StreamExecutor:
    """Queues jobs on side streams. It uses no thread, and never waits for the card.

    The caller keeps `data` and the plan alive until `join`. Their memory belongs to its stream, and
    from then on that stream is behind ours.
    """

    def __init__(self, link: Link, side: SideStreams) -> None:
        self.pipeline = Pipeline(link, side.device, side.count, side.switch)
        self.is_idle = True
        self._side = side

    def reserve(self, plan: Plan) -> None:
        with self._side.entered():
            self.pipeline.reserve(plan)

    def submit(self, plan: Plan, data: Tensor, feedback: Feedback | None = None) -> None:
        if plan.hops:
            job = Job(plan, data, feedback)
            with self._queueing() as job.ready:
                self.pipeline.run(job)

    def start(self, task: Task) -> Callable[[], None]:
        with self._queueing() as mark:
            job = _Started(task, mark)
            job.run(self.pipeline, self._side)
        return lambda: self._side.wait_for(job.mark)

    @contextlib.contextmanager
    def _queueing(self) -> Iterator[list[Any]]:
        if not self.is_idle:
            raise RingError(
                "An earlier exchange stopped halfway on this rank, so the ranks are out of step. "
                "Start the run again from its last checkpoint."
            )
        started = time.perf_counter()
        mark, self.is_idle = self._side.mark(in_turn=True), False
        with laps.during(Lap.RANKS, "starting an exchange"), self._side.entered():
            yield mark
        self.is_idle = True
        self.pipeline.meter.host_seconds += time.perf_counter() - started

    def join(self) -> None:
        with laps.during(Lap.RANKS, EXCHANGE):
            self._side.rejoin(self.pipeline.meter)

    def close(self) -> None:
        if self.is_idle:
            self._side.read_stalls()
