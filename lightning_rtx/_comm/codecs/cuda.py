"""The codec on CUDA: the Triton kernel behind the `Codec` interface."""

from functools import partial

import torch
from torch import Tensor

from lightning_rtx._comm.codecs import cuda_kernels
from lightning_rtx._comm.codecs.format import Kind, Message, Mix, Op, Tile
from lightning_rtx._comm.codecs.interface import Kernel


class TritonCodec:
    name = "Triton"

    def bind(self, message: Message, dtype: torch.dtype, device: torch.device) -> Kernel:
        table = torch.tensor(message.table(), dtype=torch.int64, device="cpu")
        if device.type == "cuda":
            # Plans are made during backward, and a copy from pageable memory would stall it.
            table = table.pin_memory().to(device, non_blocking=True)
        limit = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
        return partial(_run, table, limit, message.kind)

    def try_out(self, device: torch.device) -> None:
        """Raise if Triton cannot launch here: it needs a C compiler, and a card that it knows."""
        message = Message.of([Tile(0, 1, 1, 1, Kind.EXACT)], 4)
        data = torch.zeros(1, dtype=torch.float32, device=device)
        wire = torch.zeros(message.nbytes, dtype=torch.uint8, device=device)
        with torch.cuda.device(device):
            self.bind(message, data.dtype, device)(Op.ENCODE, Mix(), data, wire, wire)


def _run(
    table: Tensor,
    limit: float,
    kind: Kind,
    op: Op,
    mix: Mix,
    data: Tensor,
    source: Tensor,
    target: Tensor,
) -> None:
    if data.dtype == torch.bfloat16:
        data = data.view(torch.int16)
    launch, options = cuda_kernels.run[(len(table),)], cuda_kernels.OPTIONS[op]
    launch(table, data, source, target, *mix, limit, int(op), int(kind), **options)
