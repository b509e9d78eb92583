"""The format in plain torch: the definition that the compiled kernels are tested against."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_rtx._ring.codecs import format as fmt
from lightning_rtx._ring.codecs.format import Kind, Message, Mix, Op, Tile
from lightning_rtx._ring.codecs.interface import Kernel
from lightning_rtx._ring.codecs.regions import Region


@dataclass(frozen=True)
class _Batch:
    """Tiles of one shape and kind, which are handled as one tensor."""

    tile: Tile
    values: Region
    wire: Region


class ReferenceCodec:
    name = "torch"

    def bind(self, message: Message, dtype: torch.dtype, device: torch.device) -> Kernel:
        places = defaultdict(list)
        for tile, position in zip(message.tiles, message.positions, strict=True):
            places[tile._replace(offset=0)].append((tile.offset, position))
        batches = [
            _Batch(
                tile,
                Region((offset for offset, _ in at), (tile.rows, tile.cols), (tile.stride, 1)),
                Region((position for _, position in at), (tile.nbytes(dtype.itemsize),), (1,)),
            )
            for tile, at in places.items()
        ]
        return partial(_run, batches)


def _run(
    batches: list[_Batch], op: Op, mix: Mix, data: Tensor, source: Tensor, target: Tensor
) -> None:
    wide = torch.promote_types(data.dtype, torch.float32)
    for batch in batches:
        if op is Op.ENCODE:
            values = batch.values.read(data).to(wide)
        else:
            values = _decode(batch.wire.read(source), batch.tile, data.dtype)
            if op is Op.DECODE:
                batch.values.write(data, values)
                continue
            local = batch.values.read(data).to(wide)
            values = (values.to(wide) * mix.wire + local * mix.local) / mix.divisor
        encoded = _encode(values, batch.tile, data.dtype)
        batch.wire.write(target, encoded)
        if op is Op.FINISH:
            batch.values.write(data, _decode(encoded, batch.tile, data.dtype))


def _column_exponents(values: Tensor) -> Tensor:
    """The exponent of each column's sum of magnitudes, over 128.

    The sum is in fixed point. On a card the order of a sum depends on the number of tiles in the
    message, and the bits must not.
    """
    magnitudes = values.abs()
    top = (magnitudes.view(torch.int32) & 0x7FFFFFFF).amax(1) >> 23
    unit = top.clamp(1, fmt.MAX_EXPONENT)
    shares = magnitudes / _column_scales(unit).unsqueeze(1) * 2**16
    total = shares.round_().nan_to_num_(0.0, 0.0).int().sum(1).float()
    exponents = (unit + (total.view(torch.int32) >> 23) - 150).clamp(1, fmt.MAX_EXPONENT)
    return exponents.where(top != fmt.NAN_EXPONENT, fmt.NAN_EXPONENT)


def _encode(values: Tensor, tile: Tile, dtype: torch.dtype) -> Tensor:
    """(tiles, rows, cols) values to (tiles, bytes)."""
    if tile.kind is Kind.EXACT:
        return values.to(dtype).flatten(1).contiguous().view(torch.uint8)
    exponents = _column_exponents(values)
    levelled = values / _column_scales(exponents).nan_to_num(torch.inf).unsqueeze(1)
    peak = levelled.abs().amax(2)
    rounded_up = ((peak / fmt.LEVELS).view(torch.int32) + 0xFFFF) >> 16
    rows = rounded_up.clamp(min=fmt.MIN_ROW_SCALE).where(peak.isfinite(), fmt.NAN_ROW_SCALE)
    steps = (levelled / _row_scales(rows).unsqueeze(2)).round().nan_to_num(0.0).to(torch.int8)
    scales = torch.cat([exponents, rows & 0xFF, rows >> 8], 1).to(torch.uint8)
    return torch.cat([steps.flatten(1).view(torch.uint8), scales], 1)


def _decode(encoded: Tensor, tile: Tile, dtype: torch.dtype) -> Tensor:
    """(tiles, bytes) to (tiles, rows, cols) values."""
    shape = (-1, tile.rows, tile.cols)
    if tile.kind is Kind.EXACT:
        return encoded.view(dtype).view(shape)
    steps, exponents, low, high = encoded.split([tile.elements, tile.cols, tile.rows, tile.rows], 1)
    values = steps.view(torch.int8).reshape(shape).float()
    values *= _row_scales(low.int() | high.int() << 8).unsqueeze(2)
    values *= _column_scales(exponents.int()).unsqueeze(1)
    limit = torch.finfo(dtype).max
    return values.clamp_(-limit, limit)


def _column_scales(exponents: Tensor) -> Tensor:
    return (exponents << 23).view(torch.float32).where(exponents != fmt.NAN_EXPONENT, torch.nan)


def _row_scales(bf16_bits: Tensor) -> Tensor:
    return (bf16_bits << 16).view(torch.float32)
