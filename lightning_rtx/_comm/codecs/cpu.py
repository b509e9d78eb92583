"""The codec on CPU: Numba kernels behind the `Codec` interface."""

from functools import partial

import torch
from torch import Tensor

from lightning_rtx._comm.codecs import cpu_halves, cpu_kernels
from lightning_rtx._comm.codecs.format import Message, Mix, Op
from lightning_rtx._comm.codecs.interface import Kernel

_DTYPE_CODES = {
    torch.float32: cpu_halves.FP32,
    torch.float16: cpu_halves.FP16,
    torch.bfloat16: cpu_halves.BF16,
    torch.float64: cpu_halves.FP64,
}


class NumbaCodec:
    name = "Numba"

    def bind(self, message: Message, dtype: torch.dtype, device: torch.device) -> Kernel:
        table = torch.tensor(message.table(), dtype=torch.int64, device=device)
        return partial(_run, table, len(table), _DTYPE_CODES[dtype], torch.finfo(dtype).max)


def _run(
    table: Tensor,
    tiles: int,
    dtype: int,
    limit: float,
    op: Op,
    mix: Mix,
    data: Tensor,
    source: Tensor,
    target: Tensor,
) -> None:
    addresses = table.data_ptr(), data.data_ptr(), source.data_ptr(), target.data_ptr()
    cpu_kernels.run(int(op), dtype, tiles, *addresses, *mix, limit)
