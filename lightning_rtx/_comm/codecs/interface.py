"""What the ring needs from a codec."""

from typing import Protocol

import torch
from torch import Tensor

from lightning_rtx._comm.codecs.format import Message, Mix, Op

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class Kernel(Protocol):
    def __call__(self, op: Op, mix: Mix, data: Tensor, source: Tensor, target: Tensor) -> None:
        """One pass over one message.

        `data` is flat and contiguous. `source` and `target` are distinct uint8 buffers, aligned to
        16 bytes and at least as long as the message. One that `op` does not use is ignored.
        """


class Codec(Protocol):
    name: str

    def bind(self, message: Message, dtype: torch.dtype, device: torch.device) -> Kernel:
        """Prepare a message's tables once, for a kernel that then runs at every step."""
