"""What each library's kernels must offer."""

from typing import Protocol

import torch
from torch import Tensor

from lightning_rtx._comm.codecs.feedback import Feedback
from lightning_rtx._comm.codecs.wire import Codec, Message, Mix, Op


class Kernel(Protocol):
    """Runs the passes over one message."""

    def __call__(
        self,
        op: Op,
        mix: Mix,
        data: Tensor,
        source: Tensor,
        target: Tensor,
        feedback: Feedback | None = None,
    ) -> None:
        """`data` is flat and contiguous, and `source` and `target` are distinct uint8 buffers.

        Both are aligned to 16 bytes and hold the message. One that `op` does not use is ignored.
        """


class Kernels(Protocol):
    """One library's implementation of the codecs."""

    name: str

    def supports(self, codec: Codec) -> bool: ...

    def bind(self, message: Message, dtype: torch.dtype, device: torch.device) -> Kernel:
        """Prepare a message's tables once, for a kernel that then runs at every step."""
