"""The format in plain torch: the definition that the compiled kernels are tested against."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_rtx._comm.codecs import format as fmt
from lightning_rtx._comm.codecs.format import Kind, Message, Mix, Op, Tile
from lightning_rtx._comm.codecs.interface import Kernel
from lightning_rtx._comm.codecs.regions import Region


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
        if op is Op.RESIDUE:
            old, new = (
                _decode(batch.wire.read(w), batch.tile, data.dtype) for w in (source, target)
            )
            values = batch.values.read(data).to(wide) + old.to(wide) * mix.wire
            values -= new.to(wide) * mix.local
            batch.values.write(data, values.zero_() if batch.tile.kind is Kind.EXACT else values)
            continue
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
    if tile.kind is Kind.BF16:
        limited = values.clamp(-fmt.BF16_MAX, fmt.BF16_MAX)
        values, dtype = values.where(values.isinf(), limited), torch.bfloat16
    if tile.kind not in fmt.LEVELS:
        return values.to(dtype).flatten(1).contiguous().view(torch.uint8)
    exponents = _column_exponents(values)
    levelled = values / _column_scales(exponents).nan_to_num(torch.inf).unsqueeze(1)
    peak = levelled.abs().amax(2)
    rows = ((peak / fmt.LEVELS[tile.kind]).view(torch.int32) + 0xFFFF) >> 16
    if tile.kind is Kind.FP16:
        rows = (rows + 0x7F) & ~0x7F
    rows = rows.clamp(min=fmt.MIN_ROW_SCALE).where(peak.isfinite(), fmt.NAN_ROW_SCALE)
    steps = _pack((levelled / _row_scales(rows).unsqueeze(2)).nan_to_num(0.0), tile.kind)
    scales = torch.cat([exponents, rows & 0xFF, rows >> 8], 1).to(torch.uint8)
    encoded = torch.cat([steps.flatten(1), scales], 1)
    return pad(encoded, (0, tile.nbytes(dtype.itemsize) - encoded.shape[1]))


def _pack(steps: Tensor, kind: Kind) -> Tensor:
    if kind is Kind.FP16:
        return steps.half().contiguous().view(torch.uint8)
    steps = steps.round().to(torch.int8).view(torch.uint8)
    if kind is Kind.INT4:
        steps = pad(steps, (0, steps.shape[2] % 2))
        return steps[..., ::2] & 0xF | steps[..., 1::2] << 4
    return steps


def _unpack(packed: Tensor, tile: Tile) -> Tensor:
    packed = packed.reshape(len(packed), tile.rows, -1)
    if tile.kind is Kind.FP16:
        return packed.contiguous().view(torch.float16).float()
    if tile.kind is Kind.INT4:
        high_first = torch.stack([packed << 4, packed], 3).flatten(2)[..., : tile.cols]
        return (high_first.view(torch.int8) >> 4).float()
    return packed.view(torch.int8).float()


def _decode(encoded: Tensor, tile: Tile, dtype: torch.dtype) -> Tensor:
    """(tiles, bytes) to (tiles, rows, cols) values."""
    if tile.kind not in fmt.LEVELS:
        stored = encoded.view(dtype if tile.kind is Kind.EXACT else torch.bfloat16)
        return stored.view(-1, tile.rows, tile.cols).to(dtype)
    sizes = [tile.rows * tile.kind.row_bytes(tile.cols), tile.cols, tile.rows, tile.rows]
    packed, exponents, low, high = encoded[:, : sum(sizes)].split(sizes, 1)
    values = _unpack(packed, tile)
    values *= _row_scales(low.int() | high.int() << 8).unsqueeze(2)
    values *= _column_scales(exponents.int()).unsqueeze(1)
    limit = torch.finfo(dtype).max
    return values.clamp_(-limit, limit)


def _column_scales(exponents: Tensor) -> Tensor:
    return (exponents << 23).view(torch.float32).where(exponents != fmt.NAN_EXPONENT, torch.nan)


def _row_scales(bf16_bits: Tensor) -> Tensor:
    return (bf16_bits << 16).view(torch.float32)
