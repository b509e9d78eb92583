"""Keep a data loader's workers alive when a launcher signals a rank's whole process group.

The rank needs them to finish its step. torch ends a worker on any SIGTERM, and then raises in the
rank. So each worker leaves the group, and ends when the rank does.
"""

import functools
import gc
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Callable
from typing import Any


def shelter_forked_workers(owner: object) -> None:
    """Act on the workers of every loader that this process forks while `owner` lives."""
    multiprocessing.util.register_after_fork(owner, _after_fork)
    _keep_garbage_in_children()


@functools.cache
def _keep_garbage_in_children() -> None:
    """A child that collected a closed ring's group would wait for threads that it does not have."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=gc.freeze)


def _after_fork(_: object) -> None:
    target = vars(multiprocessing.current_process()).get("_target")
    if getattr(target, "__name__", "") == "_worker_loop":  # torch's, or torchdata's
        _leave_group()


def shelter_spawned_workers(loader: Any) -> None:
    """Act on one loader's workers if they are not forked, through its `worker_init_fn`."""
    if not getattr(loader, "num_workers", 0) or not hasattr(loader, "worker_init_fn"):
        return
    context = loader.multiprocessing_context or multiprocessing
    method = context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if method != "fork" and not isinstance(loader.worker_init_fn, _WorkerInit):
        loader.worker_init_fn = _WorkerInit(loader.worker_init_fn)


class _WorkerInit:
    """Leaves the process group, and then calls the user's `worker_init_fn`."""

    def __init__(self, theirs: Callable[[int], None] | None) -> None:
        self._theirs = theirs

    def __call__(self, worker: int) -> None:
        _leave_group()
        if self._theirs:
            self._theirs(worker)


def _leave_group() -> None:
    rank = multiprocessing.parent_process()
    if rank is None or not hasattr(os, "setpgid") or os.getpgrp() == os.getpid():
        return

    def end_with_rank() -> None:
        rank.join()
        os._exit(0)

    os.setpgid(0, 0)
    threading.Thread(target=end_with_rank, name="rtx-worker", daemon=True).start()


def ignore_lost_workers() -> None:
    """A run that is about to stop may need no more batches, so a dead worker is no error yet."""
    if hasattr(signal, "SIGCHLD"):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
