"""The lossy codecs. Each class defines its bytes in plain torch, and the kernels must match it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_rtx._comm.codecs.wire import EXACT, Codec

MAX_EXPONENT = 253  # the largest column scale whose reciprocal is a normal number
MIN_ROW_SCALE = 0x0080  # the least normal bf16: its reciprocal is finite
NAN_ROW_SCALE = 0x7FC0
BF16_MAX = (2 - 2**-7) * 2.0**127


class LossyCodec(Codec, ABC):
    """A format that rounds. A value that is not finite must decode as not finite."""

    is_lossy = True

    def row_bytes(self, cols: int) -> int:
        return (cols * self.bits + 7) // 8

    def nbytes(self, rows: int, cols: int, itemsize: int) -> int:
        return rows * self.row_bytes(cols)

    @abstractmethod
    def encode(self, values: Tensor) -> Tensor:
        """Turn fp32 values of shape (tiles, rows, cols) into bytes of shape (tiles, nbytes)."""

    @abstractmethod
    def decode(self, encoded: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        """Give the values, for a gradient of `dtype`. No rounding may depend on the device."""


class Bf16Codec(LossyCodec):
    """Sends the values row by row in bf16. A finite value never rounds to infinity."""

    def encode(self, values: Tensor) -> Tensor:
        limited = values.where(values.isinf(), values.clamp(-BF16_MAX, BF16_MAX))
        return limited.bfloat16().flatten(1).contiguous().view(torch.uint8)

    def decode(self, encoded: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        return encoded.view(torch.bfloat16).view(-1, rows, cols).to(dtype)


@dataclass(frozen=True, kw_only=True)
class ScaledCodec(LossyCodec):
    """Divides each value by a scale of its column and one of its row. A subclass packs the result.

    A tile of r rows and c columns is:

        r rows        the packed values q
        c bytes       column scales, each the exponent field of an fp32
        r bytes       the low bytes of the bf16 row scales
        r bytes       their high bytes (two planes, so that nothing needs alignment)

    A value decodes to (q * row scale) * column scale, clamped to the dtype's finite range. The
    first product is exact in fp32 and the second moves the exponent, so all decoders agree.

    A value that is not finite makes its row's scale NaN, and counts as zero in its column's.
    """

    levels: int
    """The largest magnitude of q."""

    @abstractmethod
    def pack(self, steps: Tensor) -> Tensor:
        """Round values within +-`levels`, and give bytes of shape (tiles, rows, row bytes)."""

    @abstractmethod
    def unpack(self, packed: Tensor, cols: int) -> Tensor:
        """Give the fp32 values that `pack` rounded to."""

    def round_row_scales(self, bf16_bits: Tensor) -> Tensor:
        """A subclass may round the row scales further up."""
        return bf16_bits

    def nbytes(self, rows: int, cols: int, itemsize: int) -> int:
        padding = cols % 2 if self.bits == 16 else 0  # keeps the next tile's values aligned
        return rows * self.row_bytes(cols) + cols + 2 * rows + padding

    def encode(self, values: Tensor) -> Tensor:
        exponents = _column_exponents(values)
        levelled = values / _column_scales(exponents).unsqueeze(1)
        peak = levelled.abs().amax(2)
        rows = self.round_row_scales(((peak / self.levels).view(torch.int32) + 0xFFFF) >> 16)
        rows = rows.clamp(min=MIN_ROW_SCALE).where(peak.isfinite(), NAN_ROW_SCALE)
        packed = self.pack((levelled / _row_scales(rows).unsqueeze(2)).nan_to_num(0.0))
        scales = torch.cat([exponents, rows & 0xFF, rows >> 8], 1).to(torch.uint8)
        encoded = torch.cat([packed.flatten(1), scales], 1)
        nbytes = self.nbytes(values.shape[1], values.shape[2], values.itemsize)
        return pad(encoded, (0, nbytes - encoded.shape[1]))

    def decode(self, encoded: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        sizes = [rows * self.row_bytes(cols), cols, rows, rows]
        packed, exponents, low, high = encoded[:, : sum(sizes)].split(sizes, 1)
        values = self.unpack(packed.reshape(len(packed), rows, -1), cols)
        values *= _row_scales(low.int() | high.int() << 8).unsqueeze(2)
        values *= _column_scales(exponents.int()).unsqueeze(1)
        limit = torch.finfo(dtype).max
        return values.clamp_(-limit, limit)


class Int8Codec(ScaledCodec):
    """Packs each scaled value into a signed byte."""

    def pack(self, steps: Tensor) -> Tensor:
        return steps.round().to(torch.int8).view(torch.uint8)

    def unpack(self, packed: Tensor, cols: int) -> Tensor:
        return packed.view(torch.int8).float()


class Int4Codec(ScaledCodec):
    """Packs two scaled values into a byte, with the first in the low bits."""

    def pack(self, steps: Tensor) -> Tensor:
        nibbles = pad(steps.round().to(torch.int8).view(torch.uint8), (0, steps.shape[2] % 2))
        return nibbles[..., ::2] & 0xF | nibbles[..., 1::2] << 4

    def unpack(self, packed: Tensor, cols: int) -> Tensor:
        high_first = torch.stack([packed << 4, packed], 3).flatten(2)[..., :cols]
        return (high_first.view(torch.int8) >> 4).float()


class Fp16Codec(ScaledCodec):
    """Sends the scaled values in fp16, which gives them the range of fp32."""

    def round_row_scales(self, bf16_bits: Tensor) -> Tensor:
        """Round up to a power of two, so that a value that fp16 can hold is not rounded."""
        return (bf16_bits + 0x7F) & ~0x7F

    def pack(self, steps: Tensor) -> Tensor:
        return steps.half().contiguous().view(torch.uint8)

    def unpack(self, packed: Tensor, cols: int) -> Tensor:
        return packed.contiguous().view(torch.float16).float()


INT8 = Int8Codec("int8", number=1, bits=8, levels=127)
INT4 = Int4Codec("int4", number=2, bits=4, levels=7, tolerance=0.12)
FP16 = Fp16Codec("fp16", number=3, bits=16, levels=2**15)
BF16 = Bf16Codec("bf16", number=4, bits=16)
CODECS = {codec.name: codec for codec in (EXACT, INT8, INT4, FP16, BF16)}
"""Every codec by its name, in the order of their numbers."""


def _column_exponents(values: Tensor) -> Tensor:
    """Give the exponent of each column's sum of magnitudes, divided by 128.

    The sum is in fixed point. On a card the order of a sum depends on the number of tiles in the
    message, and the bits must not.
    """
    magnitudes = values.abs().nan_to_num_(0.0, 0.0)
    top = (magnitudes.view(torch.int32) & 0x7FFFFFFF).amax(1) >> 23
    unit = top.clamp(1, MAX_EXPONENT)
    shares = magnitudes / _column_scales(unit).unsqueeze(1) * 2**16
    total = shares.round_().int().sum(1).float()
    return (unit + (total.view(torch.int32) >> 23) - 150).clamp(1, MAX_EXPONENT)


def _column_scales(exponents: Tensor) -> Tensor:
    return (exponents << 23).view(torch.float32)


def _row_scales(bf16_bits: Tensor) -> Tensor:
    return (bf16_bits << 16).view(torch.float32)
