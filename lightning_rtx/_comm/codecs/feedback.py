"""What a pass needs for error feedback, and the format of its residuals in plain torch.

A residual takes half the bytes of its gradient. Beside fp32 it is bf16. Beside a half type it is
one byte, with a sign, six bits of exponent and one of mantissa: torch's float8 types have too small
a range for gradients that nobody has scaled.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_rtx._comm.codecs.wire import Mix, Op

BYTE_BIAS = 2 * (127 - 46)
"""A byte's magnitude plus this is the top of an fp32's. So it reaches from 2**-45.4 to 2**17.6."""
BYTE_SHIFT = 22
BF16_LARGEST = 0x7F7F


class Feedback(NamedTuple):
    """Makes a pass add residuals to its gradients, and replace them by what it rounds away.

    Any pass but DECODE takes it. It acts on lossy tiles only. An error that is not finite is kept
    as zero.
    """

    residuals: Tensor
    """It is laid out as the gradients are, and starts at an aligned address."""
    read: float
    """The pass takes data + residuals * read for its own term."""
    write: float
    """A residual becomes this times the error, counted in the units of that own term."""

    def of_error(self, op: Op, mix: Mix) -> float:
        """What turns the error of the values that a pass encodes into a residual."""
        return self.write if op is Op.ENCODE else self.write * mix.divisor / mix.local


def residual_dtype(gradient: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if gradient.itemsize > 2 else torch.uint8


def to_residuals(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to the nearest residual, and away from zero on a tie."""
    bits = values.float().nan_to_num(0.0, 0.0, 0.0).view(torch.int32)
    magnitudes, is_negative = bits & 0x7FFFFFFF, bits < 0
    if dtype == torch.bfloat16:
        halves = ((magnitudes + 0x8000) >> 16).clamp(max=BF16_LARGEST)
        return (halves - is_negative * 0x8000).short().view(dtype)
    codes = ((magnitudes + (1 << BYTE_SHIFT - 1)) >> BYTE_SHIFT) - BYTE_BIAS
    return (codes.clamp(0, 0x7F) + is_negative * 0x80).to(dtype)


def from_residuals(residuals: Tensor) -> Tensor:
    """Give their values in bf16, which holds either format exactly."""
    if residuals.is_floating_point():
        return residuals
    codes = residuals.short() & 0x7F
    values = ((codes + BYTE_BIAS) * (codes > 0) << BYTE_SHIFT - 16).view(torch.bfloat16)
    return values.where(residuals < 0x80, -values)
