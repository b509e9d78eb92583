"""The Numba kernels. Importing this module compiles them, or loads them from Numba's cache.

They take raw addresses, so that one signature serves all dtypes: ranks that compile different
signatures at the same moment can mix up the files of that cache. The cache watches this file alone:
after an edit to `cpu_rows` or `format`, touch it.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy as np

from lightning_rtx._ring.codecs import cpu_rows as simd
from lightning_rtx._ring.codecs import format as fmt
from lightning_rtx._ring.codecs.cpu_rows import at, from_bits, spread, to_bits

Row: TypeAlias = Any
Scalar: TypeAlias = Any
f32, i32 = np.float32, np.int32

FP32, FP16, BF16, FP64 = range(4)
_ENCODE, _ACCUMULATE, _FINISH, _DECODE = map(int, fmt.Op)
_EXACT = int(fmt.Kind.EXACT)
_SIDE = fmt.SIDE
_ROWS_AHEAD = 8
_BLOCK_ROWS = 16

# Scratch memory, in bytes from its start. A row that is ragged or in half precision passes through
# one of the first four, whose unused ends hold zeros.
_ROW_BYTES = 4 * _SIDE
_OWN, _RECEIVED, _STEPS, _OUT, _COLUMNS, _ROW_SCALES, _TILE = range(0, 7 * _ROW_BYTES, _ROW_BYTES)

_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_inline = numba.njit(forceinline=True, **_OPTIONS)
_function = numba.njit(**_OPTIONS)


class _Tile(NamedTuple):
    data: int
    pitch: int
    rows: int
    cols: int
    dtype: int
    itemsize: int
    limit: Scalar
    scratch: int


# Half precision is converted with integer arithmetic: LLVM's own conversions call a runtime
# library that Numba lacks on processors without F16C.
@_inline
def _from_fp16(half: Scalar) -> Scalar:
    magnitude = i32((half & 0x7FFF) << 13)
    bits = i32(magnitude + 0x38000000)
    if magnitude < 0x00800000:
        bits = to_bits(from_bits(bits + 0x00800000) - f32(2.0**-14))
    if magnitude >= 0x0F800000:
        bits = i32(magnitude | 0x7F800000)
    return from_bits(bits | ((half & 0x8000) << 16))


@_inline
def _to_fp16(value: Scalar) -> Scalar:
    magnitude = i32(to_bits(value) & 0x7FFFFFFF)
    half = i32(i32(magnitude - 0x38000000 + 0xFFF + ((magnitude >> 13) & 1)) >> 13)
    if magnitude < 0x38800000:
        half = i32(to_bits(from_bits(magnitude) + f32(0.5)) - 0x3F000000)
    if magnitude >= 0x47800000:
        half = i32(0x7C00)
    half = i32(half | ((to_bits(value) >> 16) & 0x8000))
    return half if magnitude <= 0x7F800000 else i32(0x7E00)


@_inline
def _to_bf16(value: Scalar) -> Scalar:
    bits = to_bits(value)
    return i32(i32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16) if value == value else i32(0x7FC0)


@_function
def _widen(source: int, target: int, count: int, dtype: int) -> None:
    halves, values = at(source, np.uint16), at(target, f32)
    if dtype == FP32:
        simd.copy(source, target, 4 * count)
    elif dtype == FP16:
        for j in range(count):
            values[j] = _from_fp16(halves[j])
    else:
        for j in range(count):
            values[j] = from_bits(halves[j] << 16)


@_function
def _narrow(source: int, target: int, count: int, dtype: int) -> None:
    values, halves = at(source, f32), at(target, np.uint16)
    if dtype == FP32:
        simd.copy(source, target, 4 * count)
    elif dtype == FP16:
        for j in range(count):
            halves[j] = _to_fp16(values[j])
    else:
        for j in range(count):
            halves[j] = _to_bf16(values[j])


@_inline
def _readable(tile: _Tile, address: int, spare: int) -> int:
    """The address of a whole fp32 row with the values at `address`."""
    if tile.dtype == FP32 and tile.cols == _SIDE:
        return address
    _widen(address, tile.scratch + spare, tile.cols, tile.dtype)
    return tile.scratch + spare


@_inline
def _write(tile: _Tile, address: int, row: Row) -> None:
    in_place = tile.dtype == FP32 and tile.cols == _SIDE
    simd.store(address if in_place else tile.scratch + _OUT, row)
    if not in_place:
        _narrow(tile.scratch + _OUT, address, tile.cols, tile.dtype)


@_inline
def _prefetch(tile: _Tile, i: int) -> None:
    # A tile's rows are short and far apart, which the hardware prefetcher does not follow.
    for line in range(0, tile.cols * tile.itemsize, 64):
        simd.prefetch(tile.data + i * tile.pitch + line)


@_inline
def _exact_tile(op: int, tile: _Tile, source: int, target: int, mix: Any) -> None:
    nbytes = tile.cols * tile.itemsize
    for i in range(tile.rows):
        row, old, new = tile.data + i * tile.pitch, source + i * nbytes, target + i * nbytes
        if op == _ENCODE:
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


@_function
def _read_column_scales(tile: _Tile, wire: int) -> None:
    exponents, scales = at(wire + tile.rows * tile.cols, np.uint8), at(tile.scratch + _COLUMNS, i32)
    simd.store(tile.scratch + _COLUMNS, spread(0.0))
    for j in range(tile.cols):
        scales[j] = 0x7FC00000 if exponents[j] == fmt.NAN_EXPONENT else i32(exponents[j]) << 23


@_inline
def _decode_row(tile: _Tile, wire: int, i: int) -> Row:
    planes = at(wire + (tile.rows + 1) * tile.cols, np.uint8)
    scale = from_bits((i32(planes[i]) << 16) | (i32(planes[tile.rows + i]) << 24))
    steps = wire + i * tile.cols
    if tile.cols < _SIDE:
        simd.copy(steps, tile.scratch + _STEPS, tile.cols)
        steps = tile.scratch + _STEPS
    values = simd.load_int8(steps) * spread(scale) * simd.load(tile.scratch + _COLUMNS)
    return simd.clamp(values, tile.limit)


@_function
def _decode_tile(tile: _Tile, wire: int) -> None:
    _read_column_scales(tile, wire)
    for i in range(tile.rows):
        _prefetch(tile, i + _ROWS_AHEAD)
        _write(tile, tile.data + i * tile.pitch, _decode_row(tile, wire, i))


@_inline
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


@_inline
def _encode_tile(tile: _Tile, wire: int) -> None:
    """Encode what `_gather_tile` left."""
    rows, cols, scratch = tile.rows, tile.cols, tile.scratch
    columns, exponents = at(scratch + _COLUMNS, i32), at(wire + rows * cols, np.uint8)
    for j in range(cols):
        found = (columns[j] >> 23) & 0xFF
        exponent = min(max(found, 1), fmt.MAX_EXPONENT)
        exponents[j] = found if found == fmt.NAN_EXPONENT else exponent
        columns[j] = 0 if found == fmt.NAN_EXPONENT else (254 - exponent) << 23
    simd.copy(scratch + _COLUMNS, scratch + _RECEIVED, 4 * cols)
    inverses = simd.load(scratch + _RECEIVED)
    row_inverses, planes = at(scratch + _ROW_SCALES, f32), at(wire + (rows + 1) * cols, np.uint8)
    # Rows go in blocks that stay in the first-level cache, and whose divisions can overlap.
    for first in range(0, rows, _BLOCK_ROWS):
        last = min(first + _BLOCK_ROWS, rows)
        for i in range(first, last):
            peak = simd.peak_bits(simd.load(scratch + _TILE + i * _ROW_BYTES) * inverses)
            rounded_up = (to_bits(from_bits(peak) / f32(fmt.LEVELS)) + 0xFFFF) >> 16
            scale = fmt.NAN_ROW_SCALE if peak >= 0x7F800000 else max(rounded_up, fmt.MIN_ROW_SCALE)
            planes[i], planes[rows + i] = scale & 0xFF, scale >> 8
            row_inverses[i] = f32(1) / from_bits(scale << 16)
        for i in range(first, last):
            steps = simd.load(scratch + _TILE + i * _ROW_BYTES) * inverses * spread(row_inverses[i])
            simd.store_int8(wire + i * cols if cols == _SIDE else scratch + _OUT, steps)
            if cols < _SIDE:
                simd.copy(scratch + _OUT, wire + i * cols, cols)


def _compile(function: Callable[..., None]) -> Callable[..., None]:
    signature = numba.void(*[numba.int64] * 7, *[numba.float64] * 4)
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    compiled: Callable[..., None]
    try:
        compiled = numba.njit(signature, cache=True, **options)(function)
    except (RuntimeError, OSError) as error:
        warnings.warn(
            f"The CPU kernels cannot be cached ({error}), so each start compiles them again. "
            "Set NUMBA_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )
        compiled = numba.njit(signature, **options)(function)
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
        tile = _Tile(first, pitch, entry[2], entry[3], dtype, size, f32(limit), scratch)
        old, new = source + entry[5], target + entry[5]
        if tile.cols < _SIDE:
            for spare in range(_OWN, _OUT, _ROW_BYTES):
                simd.store(scratch + spare, spread(0.0))
        if entry[4] == _EXACT:
            _exact_tile(op, tile, old, new, mix)
            continue
        if op != _DECODE:
            _gather_tile(op != _ENCODE, tile, old, mix)
            _encode_tile(tile, new)
        if op >= _FINISH:
            _decode_tile(tile, new if op == _FINISH else old)
    memory[0] = 0  # Numba frees an array after its last use, and an address does not count as one
