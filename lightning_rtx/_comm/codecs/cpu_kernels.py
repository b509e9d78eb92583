"""The Numba kernels. Importing this module compiles them, or loads them from Numba's cache.

They take raw addresses, so that one signature serves all dtypes: ranks that compile different
signatures at the same moment can mix up the files of that cache. The cache watches this file alone:
after an edit to `cpu_rows`, `feedback`, `formats` or `wire`, touch it.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy as np
import torch
from torch import Tensor

from lightning_rtx._comm.codecs import cpu_rows as simd
from lightning_rtx._comm.codecs import formats
from lightning_rtx._comm.codecs.cpu_rows import BF16, FP16, FP32, FP64, at, f32, i32, spread
from lightning_rtx._comm.codecs.feedback import Feedback
from lightning_rtx._comm.codecs.formats import (
    INT2_THRESHOLD,
    MAX_EXPONENT,
    MIN_ROW_SCALE,
    NAN_ROW_SCALE,
)
from lightning_rtx._comm.codecs.protocols import Kernel
from lightning_rtx._comm.codecs.wire import SIDE, Codec, Message, Mix, Op

Row: TypeAlias = Any
Scalar: TypeAlias = Any

_ENCODE, _ACCUMULATE, _FINISH, _DECODE, _SUM = map(int, Op)
_CODECS = (formats.EXACT, formats.INT8, formats.INT4, formats.FP16, formats.BF16, formats.INT2)
_EXACT, _INT8, _INT4, _SCALED_FP16, _PLAIN_BF16, _INT2 = (codec.number for codec in _CODECS)
_BITS = tuple(codec.bits for codec in formats.CODECS.values())
_LEVELS = tuple(
    float(codec.levels if isinstance(codec, formats.ScaledCodec) else 1)
    for codec in formats.CODECS.values()
)
_DTYPE_CODES = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16, torch.float64: FP64}
_ROWS_AHEAD = 8
_BLOCK_ROWS = 16

# Scratch memory, in bytes from its start. A row that is ragged or in fp16 passes through one of the
# first five. The unused ends of the first four hold zeros.
_ROW_BYTES = 4 * SIDE
_READ, _RESIDUALS, _INVERSES, _STEPS, _OUT = range(0, 5 * _ROW_BYTES, _ROW_BYTES)
_COLUMNS, _ROW_SCALES, _TILE = range(5 * _ROW_BYTES, 8 * _ROW_BYTES, _ROW_BYTES)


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
    feedback: Feedback | None = None,
) -> None:
    addresses = table.data_ptr(), data.data_ptr(), source.data_ptr(), target.data_ptr()
    residuals = 0, 0.0, 0.0
    if feedback:
        residuals = feedback.residuals.data_ptr(), feedback.read, feedback.of_error(op, mix)
    run(int(op), dtype, tiles, *addresses, limit, *mix, *residuals)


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
    residuals: int
    """The address of its residuals, which take half the bytes of its gradients, or else 0."""
    of_residual: Scalar
    of_error: Scalar


class _Mix(NamedTuple):
    """A `Mix`, with the address of the first peer's version of the tile."""

    wire: float
    local: float
    divisor: float
    peers: int
    place: int
    pitch: int
    source: int


@simd.inline
def _read(tile: _Tile, address: int, dtype: int) -> Row:
    """Load a row of the tile's width. Beyond that width it holds zeros."""
    if tile.cols == SIDE and dtype == BF16:
        return simd.load_bf16(address)
    if tile.cols < SIDE or dtype != FP32:
        simd.upcast(address, tile.scratch + _READ, tile.cols, dtype)
        address = tile.scratch + _READ
    return simd.load(address)


@simd.inline
def _write(tile: _Tile, address: int, row: Row) -> None:
    if tile.cols == SIDE and tile.dtype == BF16:
        simd.store_bf16(address, row)
        return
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
def _own_row(tile: _Tile, i: int) -> Row:
    """Load a row of the gradients, plus its residuals."""
    _prefetch(tile, i + _ROWS_AHEAD)
    row = _read(tile, tile.data + i * tile.pitch, tile.dtype)
    if not tile.residuals:
        return row
    pitch, nbytes = tile.pitch >> 1, tile.cols * tile.itemsize >> 1
    address = tile.residuals + i * pitch
    for line in range(0, nbytes, 64):
        simd.prefetch(address + _ROWS_AHEAD * pitch + line)
    if tile.cols < SIDE:
        simd.copy(address, tile.scratch + _RESIDUALS, nbytes)
        address = tile.scratch + _RESIDUALS
    kept = simd.load_bf16(address) if tile.dtype == FP32 else simd.load_byte_residuals(address)
    return row + kept * spread(tile.of_residual)


@simd.inline
def _keep_error(tile: _Tile, i: int, exact: Row, sent: Row) -> None:
    errors = (exact + sent * spread(-1.0)) * spread(tile.of_error)
    address = tile.residuals + i * (tile.pitch >> 1)
    first = address if tile.cols == SIDE else tile.scratch + _OUT
    if tile.dtype == FP32:
        simd.store_bf16_residuals(first, errors)
    else:
        simd.store_byte_residuals(first, errors)
    if tile.cols < SIDE:
        simd.copy(first, address, tile.cols * tile.itemsize >> 1)


@simd.inline
def _sum_row(tile: _Tile, own: Row, offset: int, dtype: int, mix: _Mix) -> Row:
    """Add the row `own` and the peers' rows, which are plain values of `dtype`, in order."""
    total = spread(-0.0)
    for term in range(mix.peers + 1):
        theirs = mix.source + (term - (term > mix.place)) * mix.pitch + offset
        is_own = term == mix.place
        row = own if is_own else _read(tile, theirs, dtype)
        total = total + row * spread(mix.local if is_own else mix.wire)
    return total if mix.divisor == 1 else total / spread(mix.divisor)


@simd.function
def _sum_float64(tile: _Tile, own: int, offset: int, total: int, mix: _Mix) -> None:
    for j in range(tile.cols):
        value = -0.0
        for term in range(mix.peers + 1):
            theirs = mix.source + (term - (term > mix.place)) * mix.pitch + offset
            is_own = term == mix.place
            weight = mix.local if is_own else mix.wire
            value += at(own if is_own else theirs, np.float64)[j] * weight
        at(total, np.float64)[j] = value / mix.divisor


@simd.function
def _exact_tile(op: int, tile: _Tile, target: int, mix: _Mix) -> None:
    nbytes = tile.cols * tile.itemsize
    for i in range(tile.rows):
        row, new = tile.data + i * tile.pitch, target + i * nbytes
        total = row if op == _SUM else new
        if op == _ENCODE:
            simd.copy(row, new, nbytes)
        elif op == _DECODE:
            simd.copy(mix.source + i * nbytes, row, nbytes)
        elif tile.dtype == FP64:
            _sum_float64(tile, row, i * nbytes, total, mix)
        else:
            own = _read(tile, row, tile.dtype)
            _write(tile, total, _sum_row(tile, own, i * nbytes, tile.dtype, mix))
        if op == _FINISH:
            simd.copy(new, row, nbytes)


@simd.function
def _bf16_tile(op: int, tile: _Tile, target: int, mix: _Mix) -> None:
    """Run a pass over a bf16 tile. Its gradient is fp32, since bf16 shrinks no other dtype."""
    cols, out = tile.cols, tile.scratch + _OUT
    for i in range(tile.rows):
        row, new = tile.data + i * tile.pitch, target + 2 * i * cols
        if op == _DECODE:
            _prefetch(tile, i + _ROWS_AHEAD)
            simd.upcast(mix.source + 2 * i * cols, row, cols, BF16)
            continue
        total = sent = _own_row(tile, i)
        if op != _ENCODE:
            total = sent = _sum_row(tile, total, 2 * i * cols, BF16, mix)
        if op != _SUM:
            simd.store(out, total)
            simd.saturate_bf16(out, new, cols)
            sent = _read(tile, new, BF16)
        if op in (_FINISH, _SUM):
            _write(tile, row, sent)
        if tile.residuals:
            _keep_error(tile, i, total, sent)


@simd.function
def _read_column_scales(tile: _Tile, wire: int) -> None:
    exponents = at(wire + tile.rows * tile.row_bytes, np.uint8)
    scales = at(tile.scratch + _COLUMNS, i32)
    simd.store(tile.scratch + _COLUMNS, spread(0.0))
    for j in range(tile.cols):
        scales[j] = i32(exponents[j]) << 23
    if tile.codec == _INT2:
        fractions = at(wire + tile.rows * (tile.row_bytes + 2) + tile.cols, np.uint8)
        for j in range(tile.cols):
            scales[j] |= i32(fractions[j]) << 15


@simd.inline
def _load_steps(tile: _Tile, address: int) -> Row:
    spare = tile.scratch + _STEPS
    if tile.codec == _SCALED_FP16:
        simd.upcast(address, spare, tile.cols, FP16)
        return simd.load(spare)
    if tile.cols < SIDE:
        simd.copy(address, spare, tile.row_bytes)
        address = spare
    if tile.codec == _INT2:
        return simd.load_int2(address)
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
    elif tile.codec == _INT4:
        simd.store_int4(address if tile.cols == SIDE else spare, steps)
    else:
        simd.store_int2(address if tile.cols == SIDE else spare, steps)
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
def _sum_tile(tile: _Tile, mix: _Mix) -> None:
    """Add the peers' versions and the gradient in order. With no peers, take the gradient alone.

    It leaves the sum in _TILE, and the mean magnitudes of its columns in _COLUMNS.
    """
    of_wire, of_local = f32(mix.wire / mix.divisor), f32(mix.local / mix.divisor)
    means = spread(0.0)
    if not mix.peers:
        for i in range(tile.rows):
            row = _own_row(tile, i)
            simd.store(tile.scratch + _TILE + i * _ROW_BYTES, row)
            # Dividing before the sum keeps it finite for any finite input.
            means = means + simd.magnitudes(row) * spread(1 / SIDE)
    for peer in range(mix.peers):
        wire = mix.source + peer * mix.pitch
        _read_column_scales(tile, wire)
        for i in range(tile.rows):
            kept = tile.scratch + _TILE + i * _ROW_BYTES
            row = _decode_row(tile, wire, i) * spread(of_wire)
            if peer:
                row = simd.load(kept) + row
            # The first two terms may swap, which changes no bit.
            if peer + 1 == max(mix.place, 1):
                row = row + _own_row(tile, i) * spread(of_local)
            simd.store(kept, row)
            if peer + 1 == mix.peers:
                means = means + simd.magnitudes(row) * spread(1 / SIDE)
    simd.store(tile.scratch + _COLUMNS, means)


@simd.function
def _adopt(op: int, tile: _Tile, wire: int) -> None:
    """Write a pass's result to the gradient, and its error to the residuals, as far as it must."""
    if op != _SUM:
        _read_column_scales(tile, wire)
    for i in range(tile.rows):
        exact = tile.scratch + _TILE + i * _ROW_BYTES
        sent = simd.load(exact) if op == _SUM else _decode_row(tile, wire, i)
        if op in (_FINISH, _SUM):
            _write(tile, tile.data + i * tile.pitch, sent)
        if tile.residuals:
            _keep_error(tile, i, simd.load(exact), sent)


@simd.function
def _mean_finite_magnitudes(tile: _Tile) -> None:
    """Find the means in _COLUMNS again, without the values that are not finite."""
    means = at(tile.scratch + _COLUMNS, f32)
    simd.store(tile.scratch + _COLUMNS, spread(0.0))
    for i in range(tile.rows):
        row = at(tile.scratch + _TILE + i * _ROW_BYTES, i32)
        for j in range(tile.cols):
            bits = row[j] & 0x7FFFFFFF
            means[j] += simd.from_bits(bits if bits < 0x7F800000 else 0) * f32(1 / SIDE)


@simd.function
def _encode_int2(tile: _Tile, wire: int) -> None:
    scales, means = wire + tile.rows * tile.row_bytes, at(tile.scratch + _COLUMNS, i32)
    exponents, planes = at(scales, np.uint8), at(scales + tile.cols, np.uint8)
    is_used = simd.above(simd.load(tile.scratch + _COLUMNS), 0.0)
    for j in range(SIDE):
        bits = min(max(means[j], 1 << 23), MAX_EXPONENT << 23) >> 15
        if j < tile.cols:
            exponents[j], planes[2 * tile.rows + j] = (bits >> 8) * (means[j] > 0), bits & 0xFF
        means[j] = bits << 15
    inverses = spread(1.0) / simd.load(tile.scratch + _COLUMNS)
    of_total = f32(INT2_THRESHOLD) / max(simd.total(is_used), f32(1))
    for i in range(tile.rows):
        row = simd.load(tile.scratch + _TILE + i * _ROW_BYTES)
        sizes = simd.magnitudes(row * inverses)
        total = simd.total(sizes)
        steps = is_used + simd.above(sizes, total * of_total) * spread(_LEVELS[_INT2] - 1)
        product = simd.total(sizes * steps)
        if tile.residuals:
            fit = product / simd.total(steps * steps)
        else:  # dividing first keeps a quiet row's squares in range
            fit = simd.total(sizes / spread(product) * sizes)
        scale = max((simd.to_bits(fit) + 0xFFFF) >> 16, MIN_ROW_SCALE) if product > 0 else 0
        scale = scale if total < np.inf else NAN_ROW_SCALE
        planes[i], planes[tile.rows + i] = scale & 0xFF, scale >> 8
        _store_steps(tile, wire + i * tile.row_bytes, simd.with_signs(steps, row))


@simd.inline
def _encode_tile(tile: _Tile, wire: int) -> None:
    """Encode what `_sum_tile` left."""
    rows, cols, scratch = tile.rows, tile.cols, tile.scratch
    scales, levels = wire + rows * tile.row_bytes, f32(_LEVELS[tile.codec])
    coarser = 0x7F if tile.codec == _SCALED_FP16 else 0  # the bits that a power of two lacks
    columns, exponents = at(scratch + _COLUMNS, i32), at(scales, np.uint8)
    if simd.peak_bits(simd.load(scratch + _COLUMNS)) >= 0x7F800000:
        _mean_finite_magnitudes(tile)
    if tile.codec == _INT2:
        _encode_int2(tile, wire)
        return
    for j in range(cols):
        exponent = min(max((columns[j] >> 23) & 0xFF, 1), MAX_EXPONENT)
        exponents[j] = exponent
        columns[j] = (254 - exponent) << 23
    simd.copy(scratch + _COLUMNS, scratch + _INVERSES, 4 * cols)
    inverses = simd.load(scratch + _INVERSES)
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
    whole, real = [numba.int64], [numba.float64]
    signature = numba.void(*whole * 7, *real * 4, *whole * 4, *real * 2)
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
    limit: float,
    of_wire: float,
    of_local: float,
    divisor: float,
    peers: int,
    place: int,
    pitch: int,
    residuals: int,
    of_residual: float,
    of_error: float,
) -> None:
    """Run one pass over a message. `table` is the address of `Message.table()` as int64."""
    memory = np.empty(_TILE + SIDE * _ROW_BYTES + 64, np.uint8)
    scratch: Scalar = (np.int64(memory.ctypes.data) + 63) & -64
    size = 4 if dtype == FP32 else 8 if dtype == FP64 else 2
    for index in range(tiles):
        entry = at(table + 48 * index, np.int64)
        first, stride = data + entry[0] * size, entry[1] * size
        rows, cols, codec = entry[2], entry[3], entry[4]
        row_bytes = (cols * _BITS[codec] + 7) >> 3
        kept = residuals + (entry[0] * size >> 1) if residuals else 0
        # fmt: off
        tile = _Tile(first, stride, rows, cols, codec, row_bytes, dtype, size, f32(limit), scratch,
                     kept, f32(of_residual), f32(of_error))
        # fmt: on
        old, new = source + entry[5], target + entry[5]
        if tile.cols < SIDE:
            for spare in range(_READ, _OUT, _ROW_BYTES):
                simd.store(scratch + spare, spread(0.0))
        mix = _Mix(of_wire, of_local, divisor, peers, place, pitch, old)
        if codec == _EXACT:
            _exact_tile(op, tile, new, mix)
        elif codec == _PLAIN_BF16:
            _bf16_tile(op, tile, new, mix)
        elif op == _DECODE:
            _decode_tile(tile, old)
        else:
            _sum_tile(tile, _Mix(1.0, 1.0, 1.0, 0, 0, 0, old) if op == _ENCODE else mix)
            if op != _SUM:
                _encode_tile(tile, new)
            if residuals or op in (_FINISH, _SUM):
                _adopt(op, tile, new)
    for peer in range(1, peers if op in (_ENCODE, _FINISH) else 1):
        simd.copy(target, target + peer * pitch, pitch)
    memory[0] = 0  # Numba frees an array after its last use, and an address does not count as one
