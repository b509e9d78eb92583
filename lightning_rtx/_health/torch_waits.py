"""Label a wait in a collective that the script or its framework has begun past all our hooks."""

import contextlib
import gc
import sys
import threading
import traceback
from collections.abc import Iterator

from lightning_rtx._comm.activity import COLLECTIVE, FORWARD

_LABELS = {
    "torch.distributed.distributed_c10d": COLLECTIVE,
    "torch.nn.parallel.distributed": FORWARD,
}
_reading = threading.Lock()


def label_of_main_thread() -> str | None:
    """Return a label if the main thread is in one of torch's collectives, or in DDP's forward.

    torch does not tell whether a collective is pending. Without this, a frozen rank would hold the
    others up for the timeout of the framework's group, which is half an hour.
    """
    with _no_collection():
        top = sys._current_frames().get(threading.main_thread().ident or 0)
        # A backend may have Python frames of its own, below the call that waits.
        frames = traceback.walk_stack(top) if top else ()
        labels = (_LABELS.get(frame.f_globals.get("__name__", "")) for frame, _ in frames)
        return next(filter(None, labels), None)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Python 3.11 can crash if a collection lets a thread run while one of its frames is read."""
    with _reading:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()
