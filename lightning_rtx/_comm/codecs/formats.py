"""The lossy codecs. Each class defines its bytes in plain torch, and the kernels must match it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_rtx._comm.codecs.wire import EXACT, Codec

MAX_EXPONENT = 253  # the largest column scale whose reciprocal is a normal number
MIN_ROW_SCALE = 0x0080  # the least normal bf16: its reciprocal is finite
NAN_ROW_SCALE = 0x7FC0
BF16_MAX = (2 - 2**-7) * 2.0**127
INT2_THRESHOLD = 1.22  # a value is large above this many times its row's mean magnitude
FIT_BITS = 10  # of a value beside its row's largest, in the fit of int2's row scale


class LossyCodec(Codec, ABC):
    """A format that rounds. A value that is not finite must decode as not finite."""

    is_lossy = True

    def row_bytes(self, cols: int) -> int:
        return (cols * self.bits + 7) // 8

    def nbytes(self, rows: int, cols: int, itemsize: int) -> int:
        return rows * self.row_bytes(cols)

    @abstractmethod
    def encode(self, values: Tensor, *, has_feedback: bool) -> Tensor:
        """Turn fp32 values of shape (tiles, rows, cols) into bytes of shape (tiles, nbytes)."""

    @abstractmethod
    def decode(self, encoded: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        """Give the values, for a gradient of `dtype`. No rounding may depend on the device."""


class Bf16Codec(LossyCodec):
    """Sends the values row by row in bf16. A finite value never rounds to infinity."""

    def encode(self, values: Tensor, *, has_feedback: bool) -> Tensor:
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
        c bytes       with `has_fine_columns`, the top of each column scale's mantissa

    A value decodes to (q * row scale) * column scale, clamped to the dtype's finite range. Both
    products are exact in fp32, so all decoders agree.

    A value that is not finite makes its row's scale NaN, and counts as zero in its column's.
    """

    levels: float
    """The largest magnitude of q."""
    has_fine_columns: ClassVar[bool] = False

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
        return rows * self.row_bytes(cols) + cols * (1 + self.has_fine_columns) + 2 * rows + padding

    def scale(self, values: Tensor, *, has_feedback: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Give the values to pack, and the bits of the column scales and of the row scales."""
        columns = _column_means(values) >> 23 << 23
        levelled = values / _floats(columns).unsqueeze(1)
        peak = levelled.abs().amax(2)
        rows = self.round_row_scales(_rounded_up(peak / self.levels))
        rows = rows.clamp(min=MIN_ROW_SCALE).where(peak.isfinite(), NAN_ROW_SCALE)
        return (levelled / _row_scales(rows).unsqueeze(2)).nan_to_num(0.0), columns, rows

    def encode(self, values: Tensor, *, has_feedback: bool) -> Tensor:
        steps, columns, rows = self.scale(values, has_feedback=has_feedback)
        packed = self.pack(steps)
        fractions = [columns >> 15 & 0xFF] if self.has_fine_columns else []
        scales = torch.cat([columns >> 23, rows & 0xFF, rows >> 8, *fractions], 1).to(torch.uint8)
        encoded = torch.cat([packed.flatten(1), scales], 1)
        nbytes = self.nbytes(values.shape[1], values.shape[2], values.itemsize)
        return pad(encoded, (0, nbytes - encoded.shape[1]))

    def decode(self, encoded: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        sizes = [rows * self.row_bytes(cols), cols, rows, rows, cols * self.has_fine_columns]
        packed, exponents, low, high, fractions = encoded[:, : sum(sizes)].split(sizes, 1)
        values = self.unpack(packed.reshape(len(packed), rows, -1), cols)
        values *= _row_scales(low.int() | high.int() << 8).unsqueeze(2)
        columns = exponents.int() << 23 | (fractions.int() << 15 if self.has_fine_columns else 0)
        values *= _floats(columns).unsqueeze(1)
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


class Int2Codec(ScaledCodec):
    """Packs four values into a byte, with the first in the low bits. Each is +-1 or +-`levels`.

    Of a value's two bits, the low one says that it is large and the high one that it is negative.
    No level is zero, so a row or a column of zeros gets a scale of zero.
    """

    has_fine_columns = True  # with powers of two, the squared error would be 14% larger

    def scale(self, values: Tensor, *, has_feedback: bool) -> tuple[Tensor, Tensor, Tensor]:
        """With error feedback, fit each row's scale by least squares, so that residuals stay small.

        That fit shrinks a row by about an eighth. Without feedback nothing would make up for it, so
        the scale is then the one that keeps the row's size.
        """
        columns, is_used = _column_means(values) >> 15 << 15, values.nan_to_num(0, 0, 0).any(1)
        sizes = values.abs() / _floats(columns).unsqueeze(1)
        peak = sizes.amax(2)
        unit = _floats((peak.view(torch.int32) >> 23).clamp(1, MAX_EXPONENT) << 23)
        # These are integers whose sums are exact, and so the same in any order.
        shares = (sizes / unit.unsqueeze(2) * 2**FIT_BITS).nan_to_num(0.0, 0.0).round().double()
        total, used = shares.sum(2), is_used.sum(1, keepdim=True).clamp(min=1)
        is_large = shares > (INT2_THRESHOLD * total / used).unsqueeze(2)
        steps = torch.where(is_large, self.levels, is_used.unsqueeze(1).double())
        product = (shares * steps).sum(2)
        fit = product / steps.square().sum(2) if has_feedback else shares.square().sum(2) / product
        rows = _rounded_up((fit / 2**FIT_BITS).float() * unit).clamp(min=MIN_ROW_SCALE)
        rows = rows.where(total > 0, 0).where(peak.isfinite(), NAN_ROW_SCALE)
        return steps.float().copysign(values), columns * is_used, rows

    def pack(self, steps: Tensor) -> Tensor:
        codes = (steps.abs() > 1).to(torch.uint8) | steps.signbit().to(torch.uint8) << 1
        codes = pad(codes, (0, -steps.shape[2] % 4))
        pairs = codes[..., ::2] | codes[..., 1::2] << 2
        return pairs[..., ::2] | pairs[..., 1::2] << 4

    def unpack(self, packed: Tensor, cols: int) -> Tensor:
        codes = torch.stack([packed >> shift for shift in (0, 2, 4, 6)], 3).flatten(2)[..., :cols]
        return ((codes & 1).float() * (self.levels - 1) + 1) * (1 - (codes & 2).float())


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
INT2 = Int2Codec("int2", number=5, bits=2, levels=3.375, tolerance=0.4, decay=0.8)
CODECS = {codec.name: codec for codec in (EXACT, INT8, INT4, FP16, BF16, INT2)}
"""Every codec by its name, in the order of their numbers."""


def _column_means(values: Tensor) -> Tensor:
    """Give the bits of each column's sum of magnitudes, divided by 128.

    The sum is in fixed point. On a card the order of a sum depends on the number of tiles in the
    message, and the bits must not.
    """
    magnitudes = values.abs().nan_to_num_(0.0, 0.0)
    top = (magnitudes.view(torch.int32) & 0x7FFFFFFF).amax(1) >> 23
    unit = top.clamp(1, MAX_EXPONENT)
    shares = magnitudes / _floats(unit << 23).unsqueeze(1) * 2**16
    total = shares.round_().int().sum(1).float()
    return (total.view(torch.int32) + (unit - 150 << 23)).clamp(1 << 23, MAX_EXPONENT << 23)


def _floats(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def _rounded_up(scales: Tensor) -> Tensor:
    """Give the bits of the next bf16."""
    return (scales.view(torch.int32) + 0xFFFF) >> 16


def _row_scales(bf16_bits: Tensor) -> Tensor:
    return _floats(bf16_bits << 16)
