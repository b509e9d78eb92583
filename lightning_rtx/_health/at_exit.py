"""Close the heartbeats and the rings that are still open as the process ends."""

import atexit
import os
import sys
import weakref

from lightning_rtx._comm.engine import RingEngine
from lightning_rtx._health.health import close_all

_open_rings: "weakref.WeakKeyDictionary[RingEngine, int]" = weakref.WeakKeyDictionary()


def close_at_exit(ring: RingEngine) -> None:
    _open_rings[ring] = os.getpid()


@atexit.register
def _close_rings() -> None:
    """A loop of the user's own need not say when it is over, and may end on an exception."""
    close_all()
    error = getattr(sys, "last_value", None)
    for ring, process in list(_open_rings.items()):
        # Destroying an NCCL group in order would wait for ranks that may never come.
        if process == os.getpid() and not ring.is_closed and (error or ring.comm.has_gloo):
            ring.close(error)
