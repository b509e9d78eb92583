"""The Numba kernels. Importing this module compiles them, or loads them from Numba's cache.

They take raw addresses, so that one signature serves all dtypes: ranks that compile different
signatures at the same moment can mix up the files of that cache. The cache watches this file alone:
after an edit to `cpu_rows`, `wire` or `formats`, touch it.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy as np
import torch
from torch import Tensor

from lightning_rtx._comm.codecs import Kernel, formats
from lightning_rtx._comm.codecs import cpu_rows as simd
from lightning_rtx._comm.codecs.cpu_rows import BF16, FP16, FP32, FP64, at, f32, i32, spread
from lightning_rtx._comm.codecs.formats import (
    MAX_EXPONENT,
    MIN_ROW_SCALE,
    NAN_EXPONENT,
    NAN_ROW_SCALE,
)
from lightning_rtx._comm.codecs.wire import SIDE, Codec, Message, Mix, Op

Row: TypeAlias = Any
Scalar: TypeAlias = Any

_ENCODE, _ACCUMULATE, _FINISH, _DECODE, _RESIDUE = map(int, Op)
_CODECS = (formats.EXACT, formats.INT8, formats.INT4, formats.FP16, formats.BF16)
_EXACT, _INT8, _INT4, _SCALED_FP16, _PLAIN_BF16 = (codec.number for codec in _CODECS)
_BITS = tuple(codec.bits for codec in formats.CODECS.values())
_LEVELS = tuple(
    float(codec.levels if isinstance(codec, formats.ScaledCodec) else 1)
    for codec in formats.CODECS.values()
)
_DTYPE_CODES = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16, torch.float64: FP64}
_ROWS_AHEAD = 8
_BLOCK_ROWS = 16

# Scratch memory, in bytes from its start. A row that is ragged or in half precision passes through
# one of the first four, whose unused ends hold zeros.
_ROW_BYTES = 4 * SIDE
_OWN, _RECEIVED, _STEPS, _OUT, _COLUMNS, _ROW_SCALES, _TILE = range(0, 7 * _ROW_BYTES, _ROW_BYTES)


class NumbaKernels:
    """Runs messages on the CPU, without the GIL."""

    name = "Numba"

    def supports(self, codec: Codec) -> bool:
        return codec in _CODECS

    def bind(self, message: Message, dtype: torch.dtype, device: torch.device) -> Kernel:
        table = torch.tensor(message.table(), dtype=torch.int64, device=device)
        return partial(_launch, table, len(table), _DTYPE_CODES[dtype], torch.finfo(dtype).max)


def _launch(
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
    run(int(op), dtype, tiles, *addresses, *mix, limit)


class _Tile(NamedTuple):
    """A tile as the kernels see it. `data` and `scratch` are addresses, and `pitch` is in bytes."""

    data: int
    pitch: int
    rows: int
    cols: int
    codec: int
    row_bytes: int
    dtype: int
    itemsize: int
    limit: Scalar
    scratch: int


@simd.inline
def _readable(tile: _Tile, address: int, spare: int) -> int:
    """Give the address of the row at `address` as 128 fp32 values, copied if it is not that."""
    if tile.dtype == FP32 and tile.cols == SIDE:
        return address
    simd.upcast(address, tile.scratch + spare, tile.cols, tile.dtype)
    return tile.scratch + spare


@simd.inline
def _write(tile: _Tile, address: int, row: Row) -> None:
    in_place = tile.dtype == FP32 and tile.cols == SIDE
    simd.store(address if in_place else tile.scratch + _OUT, row)
    if not in_place:
        simd.downcast(tile.scratch + _OUT, address, tile.cols, tile.dtype)


@simd.inline
def _prefetch(tile: _Tile, i: int) -> None:
    # A tile's rows are short and far apart, which the hardware prefetcher does not follow.
    for line in range(0, tile.cols * tile.itemsize, 64):
        simd.prefetch(tile.data + i * tile.pitch + line)


@simd.inline
def _exact_tile(op: int, tile: _Tile, source: int, target: int, mix: Any) -> None:
    nbytes = tile.cols * tile.itemsize
    for i in range(tile.rows):
        row, old, new = tile.data + i * tile.pitch, source + i * nbytes, target + i * nbytes
        if op == _RESIDUE:
            _write(tile, row, spread(0.0))
        elif op == _ENCODE:
            simd.copy(row, new, nbytes)
        elif op == _DECODE:
            simd.copy(old, row, nbytes)
        elif tile.dtype == FP64:
            received, own, total = at(old, np.float64), at(row, np.float64), at(new, np.float64)
            for j in range(tile.cols):
                total[j] = (received[j] * mix[0] + own[j] * mix[1]) / mix[2]
        else:
            old, mine = _readable(tile, old, _RECEIVED), _readable(tile, row, _OWN)
            sums = simd.load(old) * spread(mix[0]) + simd.load(mine) * spread(mix[1])
            _write(tile, new, sums / spread(mix[2]))
        if op == _FINISH:
            simd.copy(new, row, nbytes)


@simd.function
def _bf16_tile(op: int, tile: _Tile, source: int, target: int, mix: Any) -> None:
    """Run a pass over a bf16 tile. Its gradient is fp32, since bf16 shrinks no other dtype."""
    cols, received, out = tile.cols, tile.scratch + _RECEIVED, tile.scratch + _OUT
    for i in range(tile.rows):
        _prefetch(tile, i + _ROWS_AHEAD)
        row, old, new = tile.data + i * tile.pitch, source + 2 * i * cols, target + 2 * i * cols
        if op == _ENCODE:
            simd.saturate_bf16(row, new, cols)
        elif op == _DECODE:
            simd.upcast(old, row, cols, BF16)
        else:
            simd.upcast(old, received, cols, BF16)
            theirs, mine = (
                simd.load(received) * spread(mix[0]),
                simd.load(_readable(tile, row, _OWN)),
            )
            if op == _RESIDUE:
                simd.upcast(new, received, cols, BF16)
                _write(tile, row, mine + theirs + simd.load(received) * spread(-mix[1]))
            else:
                simd.store(out, (theirs + mine * spread(mix[1])) / spread(mix[2]))
                simd.saturate_bf16(out, new, cols)
        if op == _FINISH:
            simd.upcast(new, row, cols, BF16)


@simd.function
def _read_column_scales(tile: _Tile, wire: int) -> None:
    exponents = at(wire + tile.rows * tile.row_bytes, np.uint8)
    scales = at(tile.scratch + _COLUMNS, i32)
    simd.store(tile.scratch + _COLUMNS, spread(0.0))
    for j in range(tile.cols):
        scales[j] = 0x7FC00000 if exponents[j] == NAN_EXPONENT else i32(exponents[j]) << 23


@simd.inline
def _load_steps(tile: _Tile, address: int) -> Row:
    spare = tile.scratch + _STEPS
    if tile.codec == _SCALED_FP16:
        simd.upcast(address, spare, tile.cols, FP16)
        return simd.load(spare)
    if tile.cols < SIDE:
        simd.copy(address, spare, tile.row_bytes)
        address = spare
    return simd.load_int8(address) if tile.codec == _INT8 else simd.load_int4(address)


@simd.inline
def _store_steps(tile: _Tile, address: int, steps: Row) -> None:
    spare = tile.scratch + _OUT
    if tile.codec == _SCALED_FP16:
        simd.store(spare, steps)
        simd.downcast(spare, address, tile.cols, FP16)
        return
    if tile.codec == _INT8:
        simd.store_int8(address if tile.cols == SIDE else spare, steps)
    else:
        simd.store_int4(address if tile.cols == SIDE else spare, steps)
    if tile.cols < SIDE:
        simd.copy(spare, address, tile.row_bytes)


@simd.inline
def _decode_row(tile: _Tile, wire: int, i: int) -> Row:
    planes = at(wire + tile.rows * tile.row_bytes + tile.cols, np.uint8)
    scale = simd.from_bits((i32(planes[i]) << 16) | (i32(planes[tile.rows + i]) << 24))
    steps = _load_steps(tile, wire + i * tile.row_bytes)
    return simd.clamp(steps * spread(scale) * simd.load(tile.scratch + _COLUMNS), tile.limit)


@simd.function
def _decode_tile(tile: _Tile, wire: int) -> None:
    _read_column_scales(tile, wire)
    for i in range(tile.rows):
        _prefetch(tile, i + _ROWS_AHEAD)
        _write(tile, tile.data + i * tile.pitch, _decode_row(tile, wire, i))


@simd.function
def _add_decoded(tile: _Tile, wire: int, factor: float, is_last: bool) -> None:
    """Add one of a residual's two terms. The sum stays in _TILE, in fp32, until the last."""
    _read_column_scales(tile, wire)
    for i in range(tile.rows):
        address, kept = tile.data + i * tile.pitch, tile.scratch + _TILE + i * _ROW_BYTES
        term = _decode_row(tile, wire, i) * spread(factor)
        if is_last:
            _write(tile, address, simd.load(kept) + term)
        else:
            _prefetch(tile, i + _ROWS_AHEAD)
            simd.store(kept, simd.load(_readable(tile, address, _OWN)) + term)


@simd.inline
def _gather_tile(add: bool, tile: _Tile, wire: int, mix: Any) -> None:
    """Leave the values to encode in _TILE, and their column means in _COLUMNS."""
    of_wire, of_local = f32(mix[0] / mix[2]), f32(mix[1] / mix[2])
    if add:
        _read_column_scales(tile, wire)
    means = spread(0.0)
    for i in range(tile.rows):
        _prefetch(tile, i + _ROWS_AHEAD)
        row = simd.load(_readable(tile, tile.data + i * tile.pitch, _OWN))
        if add:
            row = _decode_row(tile, wire, i) * spread(of_wire) + row * spread(of_local)
        simd.store(tile.scratch + _TILE + i * _ROW_BYTES, row)
        # Dividing before the sum keeps it finite for any finite input.
        means = means + simd.magnitudes(row) * spread(1 / SIDE)
    simd.store(tile.scratch + _COLUMNS, means)


@simd.inline
def _encode_tile(tile: _Tile, wire: int) -> None:
    """Encode what `_gather_tile` left."""
    rows, cols, scratch = tile.rows, tile.cols, tile.scratch
    scales, levels = wire + rows * tile.row_bytes, f32(_LEVELS[tile.codec])
    coarser = 0x7F if tile.codec == _SCALED_FP16 else 0  # the bits that a power of two lacks
    columns, exponents = at(scratch + _COLUMNS, i32), at(scales, np.uint8)
    for j in range(cols):
        found = (columns[j] >> 23) & 0xFF
        exponent = min(max(found, 1), MAX_EXPONENT)
        exponents[j] = found if found == NAN_EXPONENT else exponent
        columns[j] = 0 if found == NAN_EXPONENT else (254 - exponent) << 23
    simd.copy(scratch + _COLUMNS, scratch + _RECEIVED, 4 * cols)
    inverses = simd.load(scratch + _RECEIVED)
    row_inverses, planes = at(scratch + _ROW_SCALES, f32), at(scales + cols, np.uint8)
    # Rows go in blocks that stay in the first-level cache, and whose divisions can overlap.
    for first in range(0, rows, _BLOCK_ROWS):
        last = min(first + _BLOCK_ROWS, rows)
        for i in range(first, last):
            peak = simd.peak_bits(simd.load(scratch + _TILE + i * _ROW_BYTES) * inverses)
            unrounded = simd.to_bits(simd.from_bits(peak) / levels)
            rounded_up = (((unrounded + 0xFFFF) >> 16) + coarser) & ~coarser
            scale = NAN_ROW_SCALE if peak >= 0x7F800000 else max(rounded_up, MIN_ROW_SCALE)
            planes[i], planes[rows + i] = scale & 0xFF, scale >> 8
            row_inverses[i] = f32(1) / simd.from_bits(scale << 16)
        for i in range(first, last):
            steps = simd.load(scratch + _TILE + i * _ROW_BYTES) * inverses * spread(row_inverses[i])
            _store_steps(tile, wire + i * tile.row_bytes, steps)


def _compile(kernel: Callable[..., None]) -> Callable[..., None]:
    signature = numba.void(*[numba.int64] * 7, *[numba.float64] * 4)
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    compiled: Callable[..., None]
    try:
        compiled = numba.njit(signature, cache=True, **options)(kernel)
    except (RuntimeError, OSError) as error:
        warnings.warn(
            f"The CPU kernels cannot be cached ({error}), so each start compiles them again. "
            "Set NUMBA_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )
        compiled = numba.njit(signature, **options)(kernel)
    return compiled


@_compile
def run(
    op: int,
    dtype: int,
    tiles: int,
    table: int,
    data: int,
    source: int,
    target: int,
    of_wire: float,
    of_local: float,
    divisor: float,
    limit: float,
) -> None:
    """Run one pass over a message. `table` is the address of `Message.table()` as int64."""
    memory = np.empty(_TILE + SIDE * _ROW_BYTES + 64, np.uint8)
    scratch: Scalar = (np.int64(memory.ctypes.data) + 63) & -64
    size = 4 if dtype == FP32 else 8 if dtype == FP64 else 2
    mix = (of_wire, of_local, divisor)
    for index in range(tiles):
        entry = at(table + 48 * index, np.int64)
        first, pitch = data + entry[0] * size, entry[1] * size
        rows, cols, codec = entry[2], entry[3], entry[4]
        row_bytes = (cols * _BITS[codec] + 7) >> 3
        tile = _Tile(first, pitch, rows, cols, codec, row_bytes, dtype, size, f32(limit), scratch)
        old, new = source + entry[5], target + entry[5]
        if tile.cols < SIDE:
            for spare in range(_OWN, _OUT, _ROW_BYTES):
                simd.store(scratch + spare, spread(0.0))
        if codec == _EXACT:
            _exact_tile(op, tile, old, new, mix)
        elif codec == _PLAIN_BF16:
            _bf16_tile(op, tile, old, new, mix)
        elif op == _RESIDUE:
            _add_decoded(tile, old, of_wire, False)
            _add_decoded(tile, new, -of_local, True)
        else:
            if op != _DECODE:
                _gather_tile(op != _ENCODE, tile, old, mix)
                _encode_tile(tile, new)
            if op >= _FINISH:
                _decode_tile(tile, new if op == _FINISH else old)
    memory[0] = 0  # Numba frees an array after its last use, and an address does not count as one
