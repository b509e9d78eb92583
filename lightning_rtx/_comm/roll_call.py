"""Learn through the c10d store which ranks have come to a point, when the link cannot tell."""

import contextlib
import threading
import time
from collections.abc import Sequence

import torch.distributed as dist

from lightning_rtx._compat.distributed import store_of

_POLL_SECONDS = 0.05


class RollCall:
    """Each rank that comes to a point constructs one, with the same `name`.

    It asks the store on a thread, since the process that serves the store may be the lost one.
    """

    def __init__(self, group: dist.ProcessGroup, name: str, rank: int, size: int) -> None:
        self.absent: Sequence[int] | None = None
        """The ranks that have not come, or None while the store has not answered."""
        self._over = threading.Event()
        store = dist.PrefixStore(f"rtx/{name}", store_of(group))
        self._thread = threading.Thread(
            target=self._ask, args=(store, rank, size), name="rtx-roll-call", daemon=True
        )
        self._thread.start()

    def _ask(self, store: dist.Store, rank: int, size: int) -> None:
        with contextlib.suppress(dist.DistError):
            store.set(str(rank), "here")
            while True:
                asked = self.absent or range(size)
                self.absent = [each for each in asked if not store.check([str(each)])]
                if not self.absent or self._over.wait(_POLL_SECONDS):
                    return

    def end(self, patience: float = 0.0) -> None:
        """Stop asking, once all ranks have come or `patience` seconds have passed."""
        deadline = time.monotonic() + patience
        self._thread.join(patience)
        self._over.set()
        self._thread.join(max(deadline - time.monotonic(), 10 * _POLL_SECONDS))
