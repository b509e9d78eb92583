"""The format in plain torch: the definition that the compiled kernels are tested against."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_rtx._ring.codecs import format as fmt
from lightning_rtx._ring.codecs.format import Kind, Message, Mix, Op, Tile
from lightning_rtx._ring.codecs.interface import Kernel


@dataclass(frozen=True)
class _Batch:
    """Tiles of one shape and kind, which are handled as one tensor."""

    tile: Tile
    offsets: Tensor
    positions: Tensor


class ReferenceCodec:
    name = "torch"

    def bind(self, message: Message, dtype: torch.dtype, device: torch.device) -> Kernel:
        places = defaultdict(list)
        for tile, position in zip(message.tiles, message.positions, strict=True):
            places[tile._replace(offset=0)].append((tile.offset, position))
        batches = [
            _Batch(tile, *torch.tensor(at, device=device).unbind(1)) for tile, at in places.items()
        ]
        return partial(_run, batches)


def _run(
    batches: list[_Batch], op: Op, mix: Mix, data: Tensor, source: Tensor, target: Tensor
) -> None:
    wide = torch.promote_types(data.dtype, torch.float32)
    for batch in batches:
        tile, nbytes = batch.tile, batch.tile.nbytes(data.itemsize)
        tiles = _windows(data, tile.rows, tile.stride, tile.cols)
        if op is Op.ENCODE:
            values = tiles[batch.offsets].to(wide)
        else:
            received = _windows(source, 1, 0, nbytes)[batch.positions].flatten(1)
            values = _decode(received, tile, data.dtype)
            if op is Op.DECODE:
                tiles[batch.offsets] = values.to(data.dtype)
                continue
            local = tiles[batch.offsets].to(wide)
            values = (values.to(wide) * mix.wire + local * mix.local) / mix.divisor
        encoded = _encode(values, tile, data.dtype)
        _windows(target, 1, nbytes, nbytes)[batch.positions] = encoded.unsqueeze(1)
        if op is Op.FINISH:
            tiles[batch.offsets] = _decode(encoded, tile, data.dtype).to(data.dtype)


def _windows(flat: Tensor, rows: int, stride: int, cols: int) -> Tensor:
    """A view whose item i is the rows x cols block that starts at element i."""
    span = (rows - 1) * stride + cols
    return flat.as_strided((flat.numel() - span + 1, rows, cols), (1, stride, 1))


def _encode(values: Tensor, tile: Tile, dtype: torch.dtype) -> Tensor:
    """(tiles, rows, cols) values to (tiles, bytes)."""
    if tile.kind is Kind.EXACT:
        return values.to(dtype).flatten(1).contiguous().view(torch.uint8)
    # Dividing before the sum keeps it finite for any finite input.
    mean = (values.abs() / fmt.SIDE).sum(1)
    exponents = (mean.view(torch.int32) >> 23).clamp(1, fmt.MAX_EXPONENT)
    exponents = exponents.where(mean.isfinite(), fmt.NAN_EXPONENT)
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
