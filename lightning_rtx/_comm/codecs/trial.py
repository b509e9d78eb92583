"""Try compiled kernels beside the reference, before they touch a gradient."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_rtx._comm.cards import on_card
from lightning_rtx._comm.codecs.feedback import (
    Feedback,
    from_residuals,
    residual_dtype,
    to_residuals,
)
from lightning_rtx._comm.codecs.protocols import Kernel, Kernels
from lightning_rtx._comm.codecs.reference import TorchKernels
from lightning_rtx._comm.codecs.wire import ALIGNMENT, EXACT, SIDE, Codec, Message, Mix, Op, Tile

_CPU = torch.device("cpu")
_WIDTH, _PEERS = 2 * SIDE, 2
_MOST_DIFFERENCE = 0.1
# The first column, the rows and the columns of a tile for each of the kernels' branches: aligned
# and whole, aligned and narrow, unaligned, and ragged.
_TILES = (0, SIDE, SIDE), (0, 8, SIDE // 2), (1, 8, SIDE), (3, 8, 37)


def try_kernels(
    kernels: Kernels,
    device: torch.device,
    codec: Codec,
    dtype: torch.dtype,
    ops: Iterable[Op],
    *,
    has_feedback: bool = False,
) -> None:
    """Run each pass on each kind of tile, and raise if one fails or differs from the reference.

    That also compiles them, so that no rank keeps the others waiting in the first step.
    """
    tiles, row = [], 0
    for each in dict.fromkeys([codec, EXACT]):
        for column, rows, cols in _TILES:
            tiles.append(Tile(row * _WIDTH + column, _WIDTH, rows, cols, each))
            row += rows
    message = Message.of(tiles, dtype.itemsize)
    pitch = -(-message.nbytes // ALIGNMENT) * ALIGNMENT
    ours, reference = (
        kernels.bind(message, dtype, device),
        TorchKernels().bind(message, dtype, _CPU),
    )
    waves = torch.arange((_PEERS + 1) * row * _WIDTH, dtype=torch.float32, device=_CPU).sin()
    data, *theirs = waves.to(dtype).chunk(_PEERS + 1)
    wire = torch.zeros(_PEERS * pitch, dtype=torch.uint8, device=_CPU)
    for values, part in zip(theirs, wire.split(pitch), strict=True):
        reference(Op.ENCODE, Mix(), values, part, part)

    def outcome(kernel: Kernel, op: Op, mix: Mix, on: torch.device) -> Tensor:
        """The gradients after a pass, and what its target's last copy and its residuals hold."""
        values, source, target = (each.to(on, copy=True) for each in (data, wire, wire))
        kept = to_residuals(theirs[0] / 4, residual_dtype(dtype)).to(on)
        kernel(op, mix, values, source, target, Feedback(kept, 2.0, 0.5) if has_feedback else None)
        decoded, last = torch.zeros_like(data), target[(mix.peers - 1) * pitch :].cpu()
        reference(Op.DECODE, Mix(), decoded, last, last)
        return torch.cat([values.cpu(), decoded, from_residuals(kept.cpu())]).double()

    for op in ops:
        mix = Mix(0.25, 0.5, 0.75, 1 if op in (Op.ACCUMULATE, Op.DECODE) else _PEERS, 1, pitch)
        with on_card(device):
            found, expected = outcome(ours, op, mix, device), outcome(reference, op, mix, _CPU)
        # Two encoders may round differently, but all decoders must agree.
        tolerance = min(2 * codec.tolerance, _MOST_DIFFERENCE) + torch.finfo(dtype).eps
        tolerance *= op is not Op.DECODE
        if not (found - expected).norm() <= tolerance * expected.norm():
            raise ArithmeticError(f"{op.name.lower()} gives wrong {codec.name} values for {dtype}")
