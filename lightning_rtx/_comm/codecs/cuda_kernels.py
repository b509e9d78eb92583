"""The Triton kernel. One program handles one tile, and one launch one message.

Shapes come from a table, so the kernel is compiled once for each pass, dtype and codec, with and
without error feedback. It has three branches. Where a tile's width is a multiple of 16 (32 for
int4, 64 for int2), as in nearly all layers, its wire bytes move as vectors and the arithmetic is
laid out to suit them. Its gradients move as vectors too if they are aligned, and otherwise one by
one. Any other tile takes the general branch, which is slow. Up to Triton 3.5, its division turns a
mean under 1.2e-38 into zero, on all ranks alike.

Which branch a tile takes depends on its place in a bucket, and the bits must not: so every
reduction here is over integers, and the kernel is compiled without fused multiply-adds.

The loops use `while`, since Triton's interpreter cannot take an argument as the end of a `range`.
The functions pass their many values one by one, since Triton 3.2 takes no tuple as an argument.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_rtx._comm.codecs import formats
from lightning_rtx._comm.codecs.feedback import BF16_LARGEST, BYTE_BIAS, BYTE_SHIFT, Feedback
from lightning_rtx._comm.codecs.protocols import Kernel
from lightning_rtx._comm.codecs.wire import ALIGNMENT, EXACT, SIDE, Codec, Message, Mix, Op, Tile

# With 128 registers, two tiles share a multiprocessor, and one loads while the other computes. The
# passes that hold two tiles' values would lose more to spills, on ragged tiles, than that gains.
_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
_ONE_TILE_OPTIONS = _OPTIONS | {"maxnreg": 128}

_ENCODE, _ACCUMULATE, _FINISH, _DECODE, _SUM = (tl.constexpr(int(op)) for op in Op)
_CODECS = (EXACT, formats.INT8, formats.INT4, formats.FP16, formats.BF16, formats.INT2)
_EXACT, _INT8, _INT4, _FP16, _BF16, _INT2 = (tl.constexpr(codec.number) for codec in _CODECS)
_SIDE = tl.constexpr(SIDE)
_ALIGNMENT = tl.constexpr(ALIGNMENT)
_INT8_LEVELS, _INT4_LEVELS, _FP16_LEVELS = (
    tl.constexpr(float(codec.levels)) for codec in _CODECS[1:4]
)
_INT2_LEVELS = tl.constexpr(formats.INT2.levels)
_INT2_THRESHOLD = tl.constexpr(formats.INT2_THRESHOLD)
_FIT_UNIT = tl.constexpr(2.0**formats.FIT_BITS)
_BYTE_BIAS, _BYTE_SHIFT = tl.constexpr(BYTE_BIAS), tl.constexpr(BYTE_SHIFT)
_BF16_LARGEST = tl.constexpr(BF16_LARGEST)
_BF16_MAX = tl.constexpr(formats.BF16_MAX)
_MAX_EXPONENT = tl.constexpr(formats.MAX_EXPONENT)
_MIN_ROW_SCALE = tl.constexpr(formats.MIN_ROW_SCALE)
_NAN_ROW_SCALE = tl.constexpr(formats.NAN_ROW_SCALE)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits


class TritonKernels:
    """Runs messages on a card, in the current stream."""

    name = "Triton"

    def supports(self, codec: Codec) -> bool:
        return codec in _CODECS

    def bind(self, message: Message, dtype: torch.dtype, device: torch.device) -> Kernel:
        table = torch.tensor(message.table(), dtype=torch.int64, device="cpu")
        if device.type == "cuda":
            # Plans are made during backward, and a copy from pageable memory would stall it.
            table = table.pin_memory().to(device, non_blocking=True)
        limit = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
        return partial(_launch, table, limit, message.codec.number)

    def try_out(self, device: torch.device) -> None:
        """Raise if Triton cannot launch here: it needs a C compiler, and a card that it knows."""
        message = Message.of([Tile(0, 1, 1, 1, EXACT)], 4)
        data = torch.zeros(1, dtype=torch.float32, device=device)
        wire = torch.zeros(message.nbytes, dtype=torch.uint8, device=device)
        with torch.cuda.device(device):
            self.bind(message, data.dtype, device)(Op.ENCODE, Mix(), data, wire, wire)


def _launch(
    table: Tensor,
    limit: float,
    codec: int,
    op: Op,
    mix: Mix,
    data: Tensor,
    source: Tensor,
    target: Tensor,
    feedback: Feedback | None = None,
) -> None:
    if data.dtype == torch.bfloat16:
        data = data.view(torch.int16)
    residuals, factors = table, (0.0, 0.0)  # which a pass without feedback ignores
    if feedback:
        residuals, factors = feedback.residuals, (feedback.read, feedback.of_error(op, mix))
        residuals = residuals.view(torch.int16) if residuals.itemsize == 2 else residuals
    options = _ONE_TILE_OPTIONS if op in (Op.ENCODE, Op.DECODE) and not feedback else _OPTIONS
    buffers, variant = (table, data, source, target, residuals), (int(op), codec, bool(feedback))
    run[(len(table),)](*buffers, limit, *mix, *map(float, factors), *variant, **options)


@triton.jit
def _bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def _floats(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


# bf16 arrives as int16 and is converted by hand, which needs no support from the card.
@triton.jit
def _upcast(stored: tl.tensor) -> tl.tensor:
    if stored.dtype == tl.int16:
        values = _floats(stored.to(tl.int32) << 16)
    elif stored.dtype == tl.float16:
        values = stored.to(tl.float32)
    else:
        values = stored
    return values


@triton.jit
def _downcast(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.int16:
        nearest = (_bits(values) + 0x7FFF + ((_bits(values) >> 16) & 1)) >> 16
        stored = tl.where(values == values, nearest, 0x7FC0).to(tl.int16)
    else:
        stored = values.to(dtype)
    return stored


@triton.jit
def _from_residuals(stored: tl.tensor) -> tl.tensor:
    if stored.dtype == tl.int16:
        values = _upcast(stored)
    else:
        codes = stored.to(tl.int32)
        sizes = tl.where((codes & 0x7F) > 0, ((codes & 0x7F) + _BYTE_BIAS) << _BYTE_SHIFT, 0)
        values = _floats(sizes | (codes >> 7) << 31)
    return values


@triton.jit
def _to_residuals(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    magnitudes = _bits(values) & 0x7FFFFFFF
    magnitudes = tl.where(magnitudes < 0x7F800000, magnitudes, 0)
    if dtype == tl.int16:
        codes = tl.minimum((magnitudes + 0x8000) >> 16, _BF16_LARGEST)
        codes |= _bits(values) >> 16 & 0x8000
    else:
        codes = ((magnitudes >> _BYTE_SHIFT - 1) + 1 >> 1) - _BYTE_BIAS
        codes = tl.minimum(tl.maximum(codes, 0), 0x7F) | _bits(values) >> 24 & 0x80
    return codes.to(dtype)


@triton.jit
def _int2_steps(codes: tl.tensor) -> tl.tensor:
    sizes = tl.where((codes & 1) > 0, _INT2_LEVELS, 1.0)
    return tl.where((codes & 2) > 0, -sizes, sizes)


@triton.jit
def _fit_int2(
    levelled: tl.tensor, peaks: tl.tensor, used: tl.tensor, HAS_FEEDBACK: tl.constexpr
) -> tl.tensor:
    """Give each value's two bits, and each row's scale. `used` counts the columns that have one."""
    unit = tl.minimum(tl.maximum(peaks >> 23, 1), _MAX_EXPONENT)
    sizes = tl.abs(levelled) * _floats((254 - unit) << 23)[:, None] * _FIT_UNIT
    shares = _bits(sizes + _ROUNDER) & 0xFFF
    total = tl.sum(shares, 1).to(tl.float32)
    threshold = tl.div_rn(total * _INT2_THRESHOLD, tl.maximum(used, 1).to(tl.float32))
    is_large = shares.to(tl.float32) > threshold[:, None]
    product = total + tl.sum(tl.where(is_large, shares, 0), 1).to(tl.float32) * (_INT2_LEVELS - 1)
    if HAS_FEEDBACK:
        large = tl.sum(is_large.to(tl.int32), 1).to(tl.float32)
        fit = tl.div_rn(product, used.to(tl.float32) + large * (_INT2_LEVELS * _INT2_LEVELS - 1))
    else:
        fit = tl.div_rn(tl.sum(shares * shares, 1).to(tl.float32), product)
    rounded_up = (_bits(fit * (1 / _FIT_UNIT) * _floats(unit << 23)) + 0xFFFF) >> 16
    rows = tl.where(total > 0, tl.maximum(rounded_up, _MIN_ROW_SCALE), 0)
    return (is_large.to(tl.int32) | _bits(levelled) >> 30 & 2).to(tl.uint8), rows


@triton.jit
def _decode(
    steps: tl.tensor, row_scales: tl.tensor, column_scales: tl.tensor, limit: tl.tensor
) -> tl.tensor:
    """The scales are the top 16 bits of an fp32 for a row, and all 32 for a column."""
    columns = _floats(column_scales)
    values = steps.to(tl.float32) * _floats(row_scales << 16)[:, None] * columns[None, :]
    return tl.where(values > limit, limit, tl.where(values < -limit, -limit, values))  # keeps NaN


@triton.jit
def _encode(values: tl.tensor, CODEC: tl.constexpr, HAS_FEEDBACK: tl.constexpr) -> tl.tensor:
    # As integers, inf and NaN rank above all numbers. `tl.max` on floats would drop NaN.
    magnitudes = _bits(values) & 0x7FFFFFFF
    magnitudes = tl.where(magnitudes < 0x7F800000, magnitudes, 0)
    tops = tl.max(magnitudes, 0)
    unit = tl.minimum(tl.maximum(tops >> 23, 1), _MAX_EXPONENT)
    # Each magnitude in 2**-16ths of its column's unit. The sum gives the mean's bits.
    shares = _bits(_floats(magnitudes) * _floats((254 - unit) << 23)[None, :] + 128.0) & 0x7FFFFF
    means = _bits(tl.sum(shares, 0).to(tl.float32)) + (unit - 150 << 23)
    means = tl.minimum(tl.maximum(means, 1 << 23), _MAX_EXPONENT << 23)
    if CODEC == _INT2:
        columns = means >> 15 << 15
        inverses = tl.div_rn(tl.full((_SIDE,), 1.0, tl.float32), _floats(columns))
    else:
        columns = means >> 23 << 23
        inverses = _floats((254 << 23) - columns)
    levelled = values * inverses[None, :]

    peaks = tl.max(_bits(levelled) & 0x7FFFFFFF, 1)
    if CODEC == _INT2:
        columns = tl.where(tops > 0, columns, 0)
        steps, rows = _fit_int2(levelled, peaks, tl.sum((tops > 0).to(tl.int32), 0), HAS_FEEDBACK)
    else:
        most = _INT8_LEVELS if CODEC == _INT8 else _INT4_LEVELS if CODEC == _INT4 else _FP16_LEVELS
        rounded_up = (_bits(tl.div_rn(_floats(peaks), most)) + 0xFFFF) >> 16
        if CODEC == _FP16:
            rounded_up = (rounded_up + 0x7F) >> 7 << 7
        rows = tl.maximum(rounded_up, _MIN_ROW_SCALE)
        steps = levelled * (1.0 / _floats(rows << 16))[:, None]
        steps = steps.to(tl.float16) if CODEC == _FP16 else _bits(steps + _ROUNDER).to(tl.int8)
    return steps, tl.where(peaks >= 0x7F800000, _NAN_ROW_SCALE, rows), columns


@triton.jit
def _places(rows: tl.tensor, cols: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    """Give the offsets of a scaled tile's values, their mask, and the offsets of its scales."""
    line = tl.arange(0, _SIDE)
    if CODEC == _INT2:
        width, across = cols // 4 + (cols % 4 + 3) // 4, tl.arange(0, _SIDE // 4)
    elif CODEC == _INT4:
        width, across = cols // 2 + cols % 2, tl.arange(0, _SIDE // 2)
    else:
        width, across = cols, line
    inside = (line < rows)[:, None] & (across < width)[None, :]
    scales = rows * width * (2 if CODEC == _FP16 else 1)
    return line[:, None] * width + across[None, :], inside, scales + line


@triton.jit
def _receive(
    wire: tl.tensor, rows: tl.tensor, cols: tl.tensor, limit: tl.tensor, CODEC: tl.constexpr
) -> tl.tensor:
    """Read and decode a lossy tile."""
    packed, inside, columns = _places(rows, cols, CODEC)
    line = tl.arange(0, _SIDE)
    if CODEC == _BF16:
        values = _upcast(tl.load(wire.to(tl.pointer_type(tl.int16)) + packed, inside, 0))
    else:
        if CODEC == _FP16:
            steps = tl.load(wire.to(tl.pointer_type(tl.float16)) + packed, inside, 0)
        elif CODEC == _INT4:
            pairs = tl.load(wire + packed, inside, 0).to(tl.int8)
            steps = tl.interleave((pairs << 4) >> 4, pairs >> 4)
        elif CODEC == _INT2:
            quads = tl.load(wire + packed, inside, 0)
            pairs = tl.interleave(quads, quads >> 4)
            steps = _int2_steps(tl.interleave(pairs, pairs >> 2))
        else:
            steps = tl.load(wire + packed, inside, 0).to(tl.int8)
        low = tl.load(wire + columns + cols, line < rows, 0).to(tl.int32)
        high = tl.load(wire + columns + cols + rows, line < rows, 0).to(tl.int32)
        scales = tl.load(wire + columns, line < cols, 0).to(tl.int32) << 23
        if CODEC == _INT2:
            scales |= tl.load(wire + columns + cols + 2 * rows, line < cols, 0).to(tl.int32) << 15
        values = _decode(steps, low | high << 8, scales, limit)
    return values


@triton.jit
def _send(
    wire: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    limit: tl.tensor,
    copies: tl.tensor,
    pitch: tl.tensor,
    CODEC: tl.constexpr,
    HAS_FEEDBACK: tl.constexpr,
) -> tl.tensor:
    """Encode a lossy tile, write its copies, and give the values that its bytes decode to."""
    packed, inside, columns = _places(rows, cols, CODEC)
    line = tl.arange(0, _SIDE)
    if CODEC == _BF16:
        is_finite = (_bits(values) & 0x7FFFFFFF) < 0x7F800000
        limited = tl.minimum(tl.maximum(values, -_BF16_MAX), _BF16_MAX)
        stored = _downcast(tl.where(is_finite, limited, values), tl.int16)
        decoded = _upcast(stored)
    else:
        steps, row_scales, scales = _encode(values, CODEC, HAS_FEEDBACK)
        levels = _int2_steps(steps) if CODEC == _INT2 else steps
        decoded = _decode(levels, row_scales, scales, limit)
        if CODEC == _INT2:
            first, second = tl.split(tl.reshape(steps, (_SIDE, _SIDE // 2, 2)))
            low, high = tl.split(tl.reshape(first | second << 2, (_SIDE, _SIDE // 4, 2)))
            stored = (low | high << 4).to(tl.uint8)
        elif CODEC == _INT4:
            first, second = tl.split(tl.reshape(steps, (_SIDE, _SIDE // 2, 2)))
            stored = (first & 0xF | second << 4).to(tl.uint8)
        else:
            stored = steps if CODEC == _FP16 else steps.to(tl.uint8)
    copy = 0
    while copy < copies:
        at = wire + copy * pitch
        copy += 1
        tl.store(at.to(tl.pointer_type(stored.dtype)) + packed, stored, inside)
        if CODEC != _BF16:
            tl.store(at + columns, (scales >> 23).to(tl.uint8), line < cols)
            tl.store(at + columns + cols, row_scales.to(tl.uint8), line < rows)
            tl.store(at + columns + cols + rows, (row_scales >> 8).to(tl.uint8), line < rows)
        if CODEC == _INT2:
            tl.store(at + columns + cols + 2 * rows, (scales >> 15).to(tl.uint8), line < cols)
    return decoded


@triton.jit
def _term(
    wire: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    limit: tl.tensor,
    dtype: tl.constexpr,
    CODEC: tl.constexpr,
) -> tl.tensor:
    """Read a peer's version of a tile, in at least fp32."""
    if CODEC == _EXACT:
        packed, inside, _ = _places(rows, cols, CODEC)
        values = _upcast(tl.load(wire.to(tl.pointer_type(dtype)) + packed, inside, 0))
    else:
        values = _receive(wire, rows, cols, limit, CODEC)
    return values


@triton.jit
def _pass(
    own: tl.tensor,
    kept: tl.tensor,
    old: tl.tensor,
    new: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    limit: tl.tensor,
    of_wire: tl.tensor,
    of_local: tl.tensor,
    divisor: tl.tensor,
    peers: tl.tensor,
    place: tl.tensor,
    pitch: tl.tensor,
    of_residual: tl.tensor,
    of_error: tl.tensor,
    OP: tl.constexpr,
    CODEC: tl.constexpr,
    HAS_FEEDBACK: tl.constexpr,
) -> None:
    """Run a pass over a tile of this very codec.

    `own` holds the addresses of its gradients, and `kept` those of its residuals.
    """
    dtype: tl.constexpr = own.dtype.element_ty
    line = tl.arange(0, _SIDE)
    inside = (line < rows)[:, None] & (line < cols)[None, :]
    if CODEC != _EXACT:
        of_wire, of_local = tl.div_rn(of_wire, divisor), tl.div_rn(of_local, divisor)

    if OP == _DECODE:
        values = _term(old, rows, cols, limit, dtype, CODEC)
    else:
        values = _upcast(tl.load(own, inside, 0))
    if HAS_FEEDBACK:
        values += _from_residuals(tl.load(kept, inside, 0)) * of_residual
    if OP != _ENCODE and OP != _DECODE:
        mine = values * of_local
        if OP == _ACCUMULATE:
            values = _term(old, rows, cols, limit, dtype, CODEC) * of_wire + mine
        else:
            values = tl.zeros_like(mine)
            peer = 0
            while peer < peers:
                values += _term(old + peer * pitch, rows, cols, limit, dtype, CODEC) * of_wire
                peer += 1
                if peer == tl.maximum(place, 1):  # the first two may swap, with the same bits
                    values += mine
        if CODEC == _EXACT:
            values = values / divisor if dtype == tl.float64 else tl.div_rn(values, divisor)

    sent = values
    if OP <= _FINISH:
        copies = 1 if OP == _ACCUMULATE else peers
        if CODEC == _EXACT:
            packed, _, _ = _places(rows, cols, CODEC)
            stored = _downcast(values, dtype)
            copy = 0
            while copy < copies:
                tl.store((new + copy * pitch).to(tl.pointer_type(dtype)) + packed, stored, inside)
                copy += 1
        else:
            sent = _send(new, values, rows, cols, limit, copies, pitch, CODEC, HAS_FEEDBACK)
    if OP >= _FINISH:
        tl.store(own, _downcast(sent, dtype), inside)
    if HAS_FEEDBACK:
        tl.store(kept, _to_residuals((values - sent) * of_error, kept.dtype.element_ty), inside)


@triton.jit
def _tile(
    data: tl.tensor,
    residuals: tl.tensor,
    stride: tl.tensor,
    code: tl.tensor,
    old: tl.tensor,
    new: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    limit: tl.tensor,
    of_wire: tl.tensor,
    of_local: tl.tensor,
    divisor: tl.tensor,
    peers: tl.tensor,
    place: tl.tensor,
    pitch: tl.tensor,
    of_residual: tl.tensor,
    of_error: tl.tensor,
    OP: tl.constexpr,
    CODEC: tl.constexpr,
    HAS_FEEDBACK: tl.constexpr,
) -> None:
    line = tl.arange(0, _SIDE)
    starts = (line.to(tl.int64) * stride)[:, None]
    own, kept = data + starts + line[None, :], residuals + starts + line[None, :]
    # fmt: off
    if code == _EXACT:
        _pass(own, kept, old, new, rows, cols, limit, of_wire, of_local, divisor,
              peers, place, pitch, of_residual, of_error, OP, _EXACT, False)
    elif CODEC != _EXACT:
        _pass(own, kept, old, new, rows, cols, limit, of_wire, of_local, divisor,
              peers, place, pitch, of_residual, of_error, OP, CODEC, HAS_FEEDBACK)
    # fmt: on


@triton.jit(do_not_specialize=["peers", "place", "pitch"], do_not_specialize_on_alignment=["data"])
def run(
    table: tl.tensor,
    data: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    residuals: tl.tensor,
    limit: tl.tensor,
    of_wire: tl.tensor,
    of_local: tl.tensor,
    divisor: tl.tensor,
    peers: tl.tensor,
    place: tl.tensor,
    pitch: tl.tensor,
    of_residual: tl.tensor,
    of_error: tl.tensor,
    OP: tl.constexpr,
    CODEC: tl.constexpr,
    HAS_FEEDBACK: tl.constexpr,
) -> None:
    """Run one pass over a message. `table` is `Message.table()` as int64."""
    entry = table + 6 * tl.program_id(0).to(tl.int64)
    offset, stride, at = tl.load(entry), tl.load(entry + 1), tl.load(entry + 5)
    rows, cols = tl.load(entry + 2).to(tl.int32), tl.load(entry + 3).to(tl.int32)
    code = tl.load(entry + 4)  # the number of this tile's codec, which is CODEC or _EXACT
    of_wire, of_local = tl.cast(of_wire, tl.float32), tl.cast(of_local, tl.float32)
    of_residual, of_error = tl.cast(of_residual, tl.float32), tl.cast(of_error, tl.float32)
    divisor = tl.cast(divisor, tl.float32)
    # Rounding changes nothing in this function, and proves an alignment to the compiler.
    pitch = tl.cast(pitch, tl.int64) // _ALIGNMENT * _ALIGNMENT
    vector: tl.constexpr = 8 * _ALIGNMENT // data.dtype.element_ty.primitive_bitwidth
    unit: tl.constexpr = _ALIGNMENT * (4 if CODEC == _INT2 else 2 if CODEC == _INT4 else 1)
    address = (data + offset).to(tl.int64)
    # fmt: off
    if (cols % unit == 0) & (at % _ALIGNMENT == 0):
        width, start = cols // unit * unit, at // _ALIGNMENT * _ALIGNMENT
        old, new = source + start, target + start
        is_aligned = (address % _ALIGNMENT == 0) & (stride % vector == 0)
        if HAS_FEEDBACK:
            is_aligned &= offset % vector == 0
        if is_aligned:
            # A hint on a value that is made before the branch would hold for the other side too.
            first = tl.multiple_of((address // _ALIGNMENT * _ALIGNMENT).to(data.dtype), _ALIGNMENT)
            _tile(first, residuals + offset // vector * vector, stride // vector * vector, code,
                  old, new, rows, width, limit, of_wire, of_local, divisor,
                  peers, place, pitch, of_residual, of_error, OP, CODEC, HAS_FEEDBACK)
        else:
            _tile(data + offset, residuals + offset, stride, code,
                  old, new, rows, width, limit, of_wire, of_local, divisor,
                  peers, place, pitch, of_residual, of_error, OP, CODEC, HAS_FEEDBACK)
    else:
        _tile(data + offset, residuals + offset, stride, code,
              source + at, target + at, rows, cols, limit, of_wire, of_local, divisor,
              peers, place, pitch, of_residual, of_error, OP, CODEC, HAS_FEEDBACK)
    # fmt: on
