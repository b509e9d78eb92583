"""Run calls that may block for ever, so that the caller can give up or be interrupted.

Neither Ctrl-C nor a timeout ends a wait of gloo, an abort of NCCL, or a call to a frozen store.
"""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
_Jobs = queue.Queue[tuple[Callable[[], Any], Future[Any]] | None]
_STOP_SECONDS = 1.0


class HelperThread:
    """Runs jobs one after another, on a thread that the process does not wait for at exit.

    The thread starts with the first job, and ends at `close` or when this object is collected.
    """

    def __init__(self) -> None:
        self._jobs: _Jobs | None = None

    @property
    def is_idle(self) -> bool:
        return self._jobs is None or not self._jobs.unfinished_tasks

    def submit(self, job: Callable[[], T]) -> Future[T]:
        if self._jobs is None:
            self._jobs = queue.Queue()
            thread = threading.Thread(
                target=_serve, args=(self._jobs,), name="rtx-helper", daemon=True
            )
            thread.start()
            self._stop = weakref.finalize(self, _stop, self._jobs, thread)
            self._stop.atexit = False
        outcome: Future[T] = Future()
        self._jobs.put((job, outcome))
        return outcome

    def close(self) -> None:
        """End the thread once it has run its jobs. A later job would start another."""
        if self._jobs is not None:
            self._jobs = None
            self._stop()


def _serve(jobs: _Jobs) -> None:
    while (item := jobs.get()) is not None:
        _run(jobs, *item)
        del item  # or an idle thread would keep the job's owner alive


def _run(jobs: _Jobs, job: Callable[[], Any], outcome: Future[Any]) -> None:
    try:
        result = job()
    except BaseException as error:  # raised again by `outcome.result`
        jobs.task_done()
        outcome.set_exception(error)
    else:
        jobs.task_done()
        outcome.set_result(result)


def _stop(jobs: _Jobs, thread: threading.Thread) -> None:
    is_idle = not jobs.unfinished_tasks
    jobs.put(None)
    if is_idle and thread is not threading.current_thread():  # a finaliser runs on any thread
        thread.join(_STOP_SECONDS)
