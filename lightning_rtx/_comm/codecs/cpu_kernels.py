"""The Numba kernels. Importing this module compiles them, or loads them from Numba's cache.

They take raw addresses, so that one signature serves all dtypes: ranks that compile different
signatures at the same moment can mix up the files of that cache. The cache watches this file alone:
after an edit to `cpu_rows`, `cpu_halves` or `format`, touch it.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy as np

from lightning_rtx._comm.codecs import cpu_rows as simd
from lightning_rtx._comm.codecs import format as fmt
from lightning_rtx._comm.codecs.cpu_halves import (
    BF16,
    FP16,
    FP32,
    FP64,
    Scalar,
    f32,
    function,
    i32,
    inline,
    narrow,
    saturate_bf16,
    widen,
)
from lightning_rtx._comm.codecs.cpu_rows import at, from_bits, spread, to_bits

Row: TypeAlias = Any

_ENCODE, _ACCUMULATE, _FINISH, _DECODE, _RESIDUE = map(int, fmt.Op)
_EXACT, _INT8, _INT4, _SCALED_FP16, _PLAIN_BF16 = map(int, fmt.Kind)
_LEVELS = tuple(float(fmt.LEVELS.get(kind, 1)) for kind in fmt.Kind)
_SIDE = fmt.SIDE
_ROWS_AHEAD = 8
_BLOCK_ROWS = 16

# Scratch memory, in bytes from its start. A row that is ragged or in half precision passes through
# one of the first four, whose unused ends hold zeros.
_ROW_BYTES = 4 * _SIDE
_OWN, _RECEIVED, _STEPS, _OUT, _COLUMNS, _ROW_SCALES, _TILE = range(0, 7 * _ROW_BYTES, _ROW_BYTES)


class _Tile(NamedTuple):
    data: int
    pitch: int
    rows: int
    cols: int
    kind: int
    row_bytes: int
    dtype: int
    itemsize: int
    limit: Scalar
    scratch: int


@inline
def _readable(tile: _Tile, address: int, spare: int) -> int:
    """The address of a whole fp32 row with the values at `address`."""
    if tile.dtype == FP32 and tile.cols == _SIDE:
        return address
    widen(address, tile.scratch + spare, tile.cols, tile.dtype)
    return tile.scratch + spare


@inline
def _write(tile: _Tile, address: int, row: Row) -> None:
    in_place = tile.dtype == FP32 and tile.cols == _SIDE
    simd.store(address if in_place else tile.scratch + _OUT, row)
    if not in_place:
        narrow(tile.scratch + _OUT, address, tile.cols, tile.dtype)


@inline
def _prefetch(tile: _Tile, i: int) -> None:
    # A tile's rows are short and far apart, which the hardware prefetcher does not follow.
    for line in range(0, tile.cols * tile.itemsize, 64):
        simd.prefetch(tile.data + i * tile.pitch + line)


@inline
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


@function
def _bf16_tile(op: int, tile: _Tile, source: int, target: int, mix: Any) -> None:
    """Of fp32 gradients, the only ones that bf16 makes smaller."""
    cols, received, out = tile.cols, tile.scratch + _RECEIVED, tile.scratch + _OUT
    for i in range(tile.rows):
        _prefetch(tile, i + _ROWS_AHEAD)
        row, old, new = tile.data + i * tile.pitch, source + 2 * i * cols, target + 2 * i * cols
        if op == _ENCODE:
            saturate_bf16(row, new, cols)
        elif op == _DECODE:
            widen(old, row, cols, BF16)
        else:
            widen(old, received, cols, BF16)
            theirs, mine = (
                simd.load(received) * spread(mix[0]),
                simd.load(_readable(tile, row, _OWN)),
            )
            if op == _RESIDUE:
                widen(new, received, cols, BF16)
                _write(tile, row, mine + theirs + simd.load(received) * spread(-mix[1]))
            else:
                simd.store(out, (theirs + mine * spread(mix[1])) / spread(mix[2]))
                saturate_bf16(out, new, cols)
        if op == _FINISH:
            widen(new, row, cols, BF16)


@function
def _read_column_scales(tile: _Tile, wire: int) -> None:
    exponents = at(wire + tile.rows * tile.row_bytes, np.uint8)
    scales = at(tile.scratch + _COLUMNS, i32)
    simd.store(tile.scratch + _COLUMNS, spread(0.0))
    for j in range(tile.cols):
        scales[j] = 0x7FC00000 if exponents[j] == fmt.NAN_EXPONENT else i32(exponents[j]) << 23


@inline
def _load_steps(tile: _Tile, address: int) -> Row:
    spare = tile.scratch + _STEPS
    if tile.kind == _SCALED_FP16:
        widen(address, spare, tile.cols, FP16)
        return simd.load(spare)
    if tile.cols < _SIDE:
        simd.copy(address, spare, tile.row_bytes)
        address = spare
    return simd.load_int8(address) if tile.kind == _INT8 else simd.load_int4(address)


@inline
def _store_steps(tile: _Tile, address: int, steps: Row) -> None:
    spare = tile.scratch + _OUT
    if tile.kind == _SCALED_FP16:
        simd.store(spare, steps)
        narrow(spare, address, tile.cols, FP16)
        return
    if tile.kind == _INT8:
        simd.store_int8(address if tile.cols == _SIDE else spare, steps)
    else:
        simd.store_int4(address if tile.cols == _SIDE else spare, steps)
    if tile.cols < _SIDE:
        simd.copy(spare, address, tile.row_bytes)


@inline
def _decode_row(tile: _Tile, wire: int, i: int) -> Row:
    planes = at(wire + tile.rows * tile.row_bytes + tile.cols, np.uint8)
    scale = from_bits((i32(planes[i]) << 16) | (i32(planes[tile.rows + i]) << 24))
    steps = _load_steps(tile, wire + i * tile.row_bytes)
    return simd.clamp(steps * spread(scale) * simd.load(tile.scratch + _COLUMNS), tile.limit)


@function
def _decode_tile(tile: _Tile, wire: int) -> None:
    _read_column_scales(tile, wire)
    for i in range(tile.rows):
        _prefetch(tile, i + _ROWS_AHEAD)
        _write(tile, tile.data + i * tile.pitch, _decode_row(tile, wire, i))


@function
def _add_decoded(tile: _Tile, wire: int, factor: float, is_last: bool) -> None:
    """One of the two terms of a residue. Their sum stays in fp32, in _TILE, till the last."""
    _read_column_scales(tile, wire)
    for i in range(tile.rows):
        address, kept = tile.data + i * tile.pitch, tile.scratch + _TILE + i * _ROW_BYTES
        term = _decode_row(tile, wire, i) * spread(factor)
        if is_last:
            _write(tile, address, simd.load(kept) + term)
        else:
            _prefetch(tile, i + _ROWS_AHEAD)
            simd.store(kept, simd.load(_readable(tile, address, _OWN)) + term)


@inline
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
        means = means + simd.magnitudes(row) * spread(1 / _SIDE)
    simd.store(tile.scratch + _COLUMNS, means)


@inline
def _encode_tile(tile: _Tile, wire: int) -> None:
    """Encode what `_gather_tile` left."""
    rows, cols, scratch = tile.rows, tile.cols, tile.scratch
    scales, levels = wire + rows * tile.row_bytes, f32(_LEVELS[tile.kind])
    coarser = 0x7F if tile.kind == _SCALED_FP16 else 0  # the bits that a power of two lacks
    columns, exponents = at(scratch + _COLUMNS, i32), at(scales, np.uint8)
    for j in range(cols):
        found = (columns[j] >> 23) & 0xFF
        exponent = min(max(found, 1), fmt.MAX_EXPONENT)
        exponents[j] = found if found == fmt.NAN_EXPONENT else exponent
        columns[j] = 0 if found == fmt.NAN_EXPONENT else (254 - exponent) << 23
    simd.copy(scratch + _COLUMNS, scratch + _RECEIVED, 4 * cols)
    inverses = simd.load(scratch + _RECEIVED)
    row_inverses, planes = at(scratch + _ROW_SCALES, f32), at(scales + cols, np.uint8)
    # Rows go in blocks that stay in the first-level cache, and whose divisions can overlap.
    for first in range(0, rows, _BLOCK_ROWS):
        last = min(first + _BLOCK_ROWS, rows)
        for i in range(first, last):
            peak = simd.peak_bits(simd.load(scratch + _TILE + i * _ROW_BYTES) * inverses)
            rounded_up = (((to_bits(from_bits(peak) / levels) + 0xFFFF) >> 16) + coarser) & ~coarser
            scale = fmt.NAN_ROW_SCALE if peak >= 0x7F800000 else max(rounded_up, fmt.MIN_ROW_SCALE)
            planes[i], planes[rows + i] = scale & 0xFF, scale >> 8
            row_inverses[i] = f32(1) / from_bits(scale << 16)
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
    """One pass over a message. `table` is the address of `Message.table()` as int64."""
    memory = np.empty(_TILE + _SIDE * _ROW_BYTES + 64, np.uint8)
    scratch: Scalar = (np.int64(memory.ctypes.data) + 63) & -64
    size = 4 if dtype == FP32 else 8 if dtype == FP64 else 2
    mix = (of_wire, of_local, divisor)
    for index in range(tiles):
        entry = at(table + 48 * index, np.int64)
        first, pitch = data + entry[0] * size, entry[1] * size
        rows, cols, kind = entry[2], entry[3], entry[4]
        row_bytes = cols if kind == _INT8 else (cols + 1) // 2 if kind == _INT4 else 2 * cols
        tile = _Tile(first, pitch, rows, cols, kind, row_bytes, dtype, size, f32(limit), scratch)
        old, new = source + entry[5], target + entry[5]
        if tile.cols < _SIDE:
            for spare in range(_OWN, _OUT, _ROW_BYTES):
                simd.store(scratch + spare, spread(0.0))
        if kind == _EXACT:
            _exact_tile(op, tile, old, new, mix)
        elif kind == _PLAIN_BF16:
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
