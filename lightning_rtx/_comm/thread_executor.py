"""Run plans on a worker thread, for transports whose waits block."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import Tensor
from torch.futures import Future

from lightning_rtx._comm.pipeline import Link, exchange
from lightning_rtx._comm.plan import Plan
from lightning_rtx._comm.side_stream import SideStream, new_future
from lightning_rtx._comm.stats import Meter

_STOP_SECONDS = 2.0
_Job = tuple[Plan, Tensor, Tensor | None, Future[Tensor], AbstractContextManager[None]]


class ThreadExecutor:
    """With tensors on a card, the thread queues its kernels and copies on `stream`."""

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
