"""The Triton kernel. One program handles one tile, and one launch one message.

Shapes come from a table, so the kernel is compiled once for each pass, dtype and kind. A whole
and aligned tile takes a branch without masks, whose loads are vectors. Which branch a tile takes
depends on its place in a bucket, and the bits must not: so every reduction here is over integers,
and the kernel is compiled without fused multiply-adds.
"""

import triton
import triton.language as tl

from lightning_rtx._comm.codecs import format as fmt

# With 128 registers, two tiles share a multiprocessor, and one loads while the other computes. The
# passes that hold two tiles' values would lose more to spills, on ragged tiles, than that gains.
OPTIONS = {
    op: {"num_warps": 8, "enable_fp_fusion": False}
    | ({"maxnreg": 128} if op in (fmt.Op.ENCODE, fmt.Op.DECODE) else {})
    for op in fmt.Op
}

_ENCODE, _ACCUMULATE, _FINISH, _DECODE, _RESIDUE = (tl.constexpr(int(op)) for op in fmt.Op)
_EXACT, _INT8, _INT4, _FP16, _BF16 = (tl.constexpr(int(kind)) for kind in fmt.Kind)
_SIDE = tl.constexpr(fmt.SIDE)
_ALIGNMENT = tl.constexpr(fmt.ALIGNMENT)
_INT8_LEVELS, _INT4_LEVELS, _FP16_LEVELS = (tl.constexpr(float(n)) for n in fmt.LEVELS.values())
_BF16_MAX = tl.constexpr(fmt.BF16_MAX)
_MAX_EXPONENT = tl.constexpr(fmt.MAX_EXPONENT)
_NAN_EXPONENT = tl.constexpr(fmt.NAN_EXPONENT)
_MIN_ROW_SCALE = tl.constexpr(fmt.MIN_ROW_SCALE)
_NAN_ROW_SCALE = tl.constexpr(fmt.NAN_ROW_SCALE)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits


@triton.jit
def _bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def _floats(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


# bf16 arrives as int16 and is converted by hand, which needs no support from the card.
@triton.jit
def _widen(stored: tl.tensor) -> tl.tensor:
    if stored.dtype == tl.int16:
        values = _floats(stored.to(tl.int32) << 16)
    elif stored.dtype == tl.float16:
        values = stored.to(tl.float32)
    else:
        values = stored
    return values


@triton.jit
def _narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.int16:
        nearest = (_bits(values) + 0x7FFF + ((_bits(values) >> 16) & 1)) >> 16
        stored = tl.where(values == values, nearest, 0x7FC0).to(tl.int16)
    else:
        stored = values.to(dtype)
    return stored


@triton.jit
def _decode(
    steps: tl.tensor, row_scales: tl.tensor, exponents: tl.tensor, limit: tl.tensor
) -> tl.tensor:
    columns = _floats(tl.where(exponents == _NAN_EXPONENT, 0x7FC00000, exponents << 23))
    values = steps.to(tl.float32) * _floats(row_scales << 16)[:, None] * columns[None, :]
    return tl.where(values > limit, limit, tl.where(values < -limit, -limit, values))  # keeps NaN


@triton.jit
def _encode(values: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    # As integers, inf and NaN rank above all numbers. `tl.max` on floats would drop NaN.
    magnitudes = _bits(values) & 0x7FFFFFFF
    top = tl.max(magnitudes, 0) >> 23
    unit = tl.minimum(tl.maximum(top, 1), _MAX_EXPONENT)
    # Each magnitude in 2**-16ths of its column's unit. The sum's exponent is that of the mean.
    shares = _bits(_floats(magnitudes) * _floats((254 - unit) << 23)[None, :] + 128.0) & 0x7FFFFF
    exponents = unit + (_bits(tl.sum(shares, 0).to(tl.float32)) >> 23) - 150
    exponents = tl.minimum(tl.maximum(exponents, 1), _MAX_EXPONENT)
    levelled = values * _floats(tl.where(top == _NAN_EXPONENT, 0, (254 - exponents) << 23))[None, :]

    peaks = tl.max(_bits(levelled) & 0x7FFFFFFF, 1)
    levels = _INT8_LEVELS if KIND == _INT8 else _INT4_LEVELS if KIND == _INT4 else _FP16_LEVELS
    rounded_up = (_bits(tl.div_rn(_floats(peaks), levels)) + 0xFFFF) >> 16
    if KIND == _FP16:
        rounded_up = (rounded_up + 0x7F) >> 7 << 7
    rows = tl.where(peaks >= 0x7F800000, _NAN_ROW_SCALE, tl.maximum(rounded_up, _MIN_ROW_SCALE))
    steps = levelled * (1.0 / _floats(rows << 16))[:, None]
    steps = steps.to(tl.float16) if KIND == _FP16 else _bits(steps + _ROUNDER).to(tl.int8)
    return steps, rows, tl.where(top == _NAN_EXPONENT, _NAN_EXPONENT, exponents)


@triton.jit
def _places(rows: tl.tensor, cols: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Where a scaled tile's values are, which of them exist, and where its scales start."""
    line = tl.arange(0, _SIDE)
    width = (cols + 1) // 2 if KIND == _INT4 else cols
    across = tl.arange(0, _SIDE // 2 if KIND == _INT4 else _SIDE)
    inside = (line < rows)[:, None] & (across < width)[None, :]
    scales = rows * width * (2 if KIND == _FP16 else 1)
    return line[:, None] * width + across[None, :], inside, scales + line


@triton.jit
def _receive(
    wire: tl.tensor, rows: tl.tensor, cols: tl.tensor, limit: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    """A lossy tile's values."""
    packed, inside, columns = _places(rows, cols, KIND)
    line = tl.arange(0, _SIDE)
    if KIND == _BF16:
        values = _widen(tl.load(wire.to(tl.pointer_type(tl.int16)) + packed, inside, 0))
    else:
        if KIND == _FP16:
            steps = tl.load(wire.to(tl.pointer_type(tl.float16)) + packed, inside, 0)
        elif KIND == _INT4:
            pairs = tl.load(wire + packed, inside, 0).to(tl.int8)
            steps = tl.interleave((pairs << 4) >> 4, pairs >> 4)
        else:
            steps = tl.load(wire + packed, inside, 0).to(tl.int8)
        low = tl.load(wire + columns + cols, line < rows, 0).to(tl.int32)
        high = tl.load(wire + columns + cols + rows, line < rows, 0).to(tl.int32)
        exponents = tl.load(wire + columns, line < cols, 0).to(tl.int32)
        values = _decode(steps, low | high << 8, exponents, limit)
    return values


@triton.jit
def _send(
    wire: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    limit: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    """Write a lossy tile. Gives what its bytes decode to."""
    packed, inside, columns = _places(rows, cols, KIND)
    line = tl.arange(0, _SIDE)
    if KIND == _BF16:
        is_finite = (_bits(values) & 0x7FFFFFFF) < 0x7F800000
        limited = tl.minimum(tl.maximum(values, -_BF16_MAX), _BF16_MAX)
        stored = _narrow(tl.where(is_finite, limited, values), tl.int16)
        tl.store(wire.to(tl.pointer_type(tl.int16)) + packed, stored, inside)
        decoded = _widen(stored)
    else:
        steps, row_scales, exponents = _encode(values, KIND)
        if KIND == _FP16:
            tl.store(wire.to(tl.pointer_type(tl.float16)) + packed, steps, inside)
        elif KIND == _INT4:
            first, second = tl.split(tl.reshape(steps, (_SIDE, _SIDE // 2, 2)))
            tl.store(wire + packed, (first & 0xF | second << 4).to(tl.uint8), inside)
        else:
            tl.store(wire + packed, steps.to(tl.uint8), inside)
        tl.store(wire + columns, exponents.to(tl.uint8), line < cols)
        tl.store(wire + columns + cols, row_scales.to(tl.uint8), line < rows)
        tl.store(wire + columns + cols + rows, (row_scales >> 8).to(tl.uint8), line < rows)
        decoded = _decode(steps, row_scales, exponents, limit)
    return decoded


@triton.jit
def _exact_tile(
    own: tl.tensor,
    old: tl.tensor,
    new: tl.tensor,
    packed: tl.tensor,
    inside: tl.tensor,
    mix: tl.tensor,
    OP: tl.constexpr,
) -> None:
    dtype: tl.constexpr = own.dtype.element_ty
    if OP == _RESIDUE:
        stored = tl.zeros((_SIDE, _SIDE), dtype)
    elif OP == _ENCODE:
        stored = tl.load(own, inside)
    else:
        stored = tl.load(old.to(tl.pointer_type(dtype)) + packed, inside)
    if OP == _ACCUMULATE or OP == _FINISH:
        total = _widen(stored) * mix[0] + _widen(tl.load(own, inside)) * mix[1]
        if dtype == tl.float64:
            stored = total / mix[2]
        else:
            stored = _narrow(tl.div_rn(total, mix[2]), dtype)
    if OP <= _FINISH:
        tl.store(new.to(tl.pointer_type(dtype)) + packed, stored, inside)
    if OP >= _FINISH:
        tl.store(own, stored, inside)


@triton.jit
def _tile(
    data: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    kind: tl.tensor,
    old: tl.tensor,
    new: tl.tensor,
    mix: tl.tensor,
    limit: tl.tensor,
    OP: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    line = tl.arange(0, _SIDE)
    inside = (line < rows)[:, None] & (line < cols)[None, :]
    own = data + (line.to(tl.int64) * stride)[:, None] + line[None, :]
    if kind == _EXACT:
        _exact_tile(own, old, new, line[:, None] * cols + line[None, :], inside, mix, OP)
    elif KIND != _EXACT:
        if OP == _ENCODE:
            values = _widen(tl.load(own, inside, 0))
        else:
            values = _receive(old, rows, cols, limit, KIND)
        if OP == _RESIDUE:
            values = _widen(tl.load(own, inside, 0)) + values * mix[0]
            values -= _receive(new, rows, cols, limit, KIND) * mix[1]
        if OP == _ACCUMULATE or OP == _FINISH:
            local = _widen(tl.load(own, inside, 0))
            values = values * tl.div_rn(mix[0], mix[2]) + local * tl.div_rn(mix[1], mix[2])
        if OP <= _FINISH:
            values = _send(new, values, rows, cols, limit, KIND)
        if OP >= _FINISH:
            tl.store(own, _narrow(values, data.dtype.element_ty), inside)


@triton.jit(do_not_specialize_on_alignment=["data"])
def run(
    table: tl.tensor,
    data: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    of_wire: tl.tensor,
    of_local: tl.tensor,
    divisor: tl.tensor,
    limit: tl.tensor,
    OP: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    """One pass over a message. `table` is `Message.table()` as int64."""
    entry = table + 6 * tl.program_id(0).to(tl.int64)
    offset, stride, at = tl.load(entry), tl.load(entry + 1), tl.load(entry + 5)
    rows, cols = tl.load(entry + 2).to(tl.int32), tl.load(entry + 3).to(tl.int32)
    kind = tl.load(entry + 4)
    mix = (
        tl.cast(of_wire, tl.float32),
        tl.cast(of_local, tl.float32),
        tl.cast(divisor, tl.float32),
    )
    vector: tl.constexpr = 8 * _ALIGNMENT // data.dtype.element_ty.primitive_bitwidth
    address = (data + offset).to(tl.int64)
    is_aligned = ((address | at) % _ALIGNMENT == 0) & (stride % vector == 0)
    if (rows == _SIDE) & (cols == _SIDE) & is_aligned:
        # Rounding changes nothing here, and proves the alignment to the compiler. It also makes new
        # values: a hint on one that is made before the branch would hold for the other side too.
        first = tl.multiple_of((address // _ALIGNMENT * _ALIGNMENT).to(data.dtype), _ALIGNMENT)
        pitch, start = stride // vector * vector, at // _ALIGNMENT * _ALIGNMENT
        _tile(
            first, pitch, _SIDE, _SIDE, kind, source + start, target + start, mix, limit, OP, KIND
        )
    else:
        _tile(
            data + offset, stride, rows, cols, kind, source + at, target + at, mix, limit, OP, KIND
        )
