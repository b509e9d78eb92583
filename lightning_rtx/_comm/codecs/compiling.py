"""Tell the user that kernels are being compiled, while a first start waits for that."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator

import torch

_SLOW_SECONDS = 3.0


@functools.cache
def _say() -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        text = "lightning-rtx is compiling its kernels. That can take a minute, on a first start."
        print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def announcing(device: torch.device) -> Iterator[None]:
    """Numba tells when it compiles. Triton does not, but reads its cache far sooner than that."""
    if device.type == "cuda":
        timer = threading.Timer(_SLOW_SECONDS, _say)
        timer.name, timer.daemon = "rtx-helper", True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
        return
    from numba.core import event

    class Listener(event.Listener):  # type: ignore[misc]
        def on_start(self, _: object) -> None:
            _say()

        def on_end(self, _: object) -> None:
            """Numba requires this method."""

    with event.install_listener("numba:compile", Listener()):
        yield
