"""Run plans on a worker thread, for transports whose waits block."""

import queue
import threading
import time
from collections.abc import Callable

from torch import Tensor
from torch.futures import Future

from lightning_rtx._ring.pipeline import Link, exchange
from lightning_rtx._ring.plan import Plan
from lightning_rtx._ring.stats import Meter

_STOP_SECONDS = 2.0


class ThreadExecutor:
    def __init__(self, link: Link, on_failure: Callable[[], None]) -> None:
        self.meter = Meter()
        self._link = link
        self._on_failure = on_failure
        self._failure: Exception | None = None
        self._jobs: queue.Queue[tuple[Plan, Tensor, Future[Tensor]] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._serve, name="rtx-ring", daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        return self._failure is None and not self._jobs.unfinished_tasks

    def submit(self, plan: Plan, data: Tensor) -> Future[Tensor]:
        future: Future[Tensor] = Future()
        self._jobs.put((plan, data, future))
        return future

    def join(self) -> None:
        started = time.perf_counter()
        self._jobs.join()
        self.meter.wait_seconds += time.perf_counter() - started
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        self._jobs.put(None)
        if self._thread is not threading.current_thread():  # a finaliser runs on any thread
            self._thread.join(_STOP_SECONDS)

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            self._run(*job)
            del job  # or an idle ring would keep the last buffer alive
            self._jobs.task_done()

    def _run(self, plan: Plan, data: Tensor, future: Future[Tensor]) -> None:
        # After a failure the ranks are out of step, so nothing more may be sent.
        if self._failure is None:
            try:
                exchange(plan, data, self._link, self.meter)
                future.set_result(data)
                return
            except Exception as error:  # raised again by `join`, on the caller's thread
                self._failure = error
                self._on_failure()
        future.set_exception(self._failure)  # type: ignore[arg-type]
