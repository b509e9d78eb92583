"""The operations on one row of a tile, from which the Numba kernels are built.

A row is one Numba value: 128 floats that LLVM spreads over the processor's vectors. Numba's own
loops over so few elements spend half their time on alias checks and remainders.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from lightning_rtx._comm.codecs.feedback import BF16_LARGEST, BYTE_BIAS, BYTE_SHIFT
from lightning_rtx._comm.codecs.formats import INT2
from lightning_rtx._comm.codecs.wire import SIDE

Scalar: TypeAlias = Any
f32, i32 = np.float32, np.int32
FP32, FP16, BF16, FP64 = range(4)

_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inline = numba.njit(forceinline=True, **_OPTIONS)
function = numba.njit(**_OPTIONS)

_WORD = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), SIDE)
_WORDS = ir.VectorType(_WORD, SIDE)
_BYTES = ir.VectorType(ir.IntType(8), SIDE)
_HALVES = ir.VectorType(ir.IntType(16), SIDE)
_PAIRS = ir.VectorType(ir.IntType(16), SIDE // 2)
_NIBBLES = ir.VectorType(ir.IntType(8), SIDE // 2)
_QUADS = ir.VectorType(_WORD, SIDE // 4)
_QUARTERS = ir.VectorType(ir.IntType(8), SIDE // 4)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits

_RowType: Any = type("_RowType", (types.Type,), {"__module__": __name__})
_row, _address, _float = _RowType("lightning_rtx.row"), types.int64, types.float32
register_model(_RowType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _primitive(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *arguments)` into a function that compiled code can call."""

    def define(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            result = emit(builder, *args)
            return context.get_dummy_value() if result is None else result

        typers = {
            1: lambda _context, a: (signature, lower),
            2: lambda _context, a, b: (signature, lower),
        }
        return intrinsic(typers[len(signature.args)])

    return define


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_FLOATS(ir.Undefined), value, _WORD(0))
    return builder.shuffle_vector(first, first, _WORDS(None))


def _words(value: int) -> Any:
    return _WORDS([value] * SIDE)


def _pairs(value: int) -> Any:
    return _PAIRS([value] * (SIDE // 2))


def _quads(value: int) -> Any:
    return _QUADS([value] * (SIDE // 4))


def _least(builder: Any, words: Any, limit: int) -> Any:
    return _call(builder, f"llvm.smin.v{SIDE}i32", _WORDS, words, _words(limit))


def _finite_magnitudes(builder: Any, row: Any) -> Any:
    """Give the bits of each magnitude, or zero if it is not finite."""
    bits = builder.bitcast(_abs(builder, row), _WORDS)
    return builder.select(builder.icmp_signed("<", bits, _words(0x7F800000)), bits, _words(0))


def _signs(builder: Any, row: Any, place: int) -> Any:
    """Give each sign as the bit in this place."""
    moved = builder.lshr(builder.bitcast(row, _WORDS), _words(31 - place))
    return builder.and_(moved, _words(1 << place))


def _rounded(builder: Any, row: Any) -> Any:
    """Round to the nearest int8. Unlike a conversion, this is defined for NaN."""
    shifted = builder.bitcast(builder.fadd(row, _FLOATS([_ROUNDER] * SIDE)), _WORDS)
    return builder.trunc(shifted, _BYTES)


def _abs(builder: Any, row: Any) -> Any:
    return _call(builder, f"llvm.fabs.v{SIDE}f32", _FLOATS, row)


@_primitive(types.int32(_float))
def to_bits(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, _WORD)


@_primitive(_float(types.int32))
def from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, ir.FloatType())


@_primitive(types.void(_address))
def prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _WORD(0), _WORD(3), _WORD(1))


@intrinsic
def at(_context: Any, address: Any, element: Any) -> Any:
    """Cast an address to a pointer to `element`s."""
    pointer = types.CPointer(element.instance_type)

    def lower(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer))

    return pointer(_address, element), lower


@intrinsic
def copy(_context: Any, source: Any, target: Any, nbytes: Any) -> Any:
    def lower(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        old, new = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, new, old, args[2], 1)
        return context.get_dummy_value()

    return types.void(_address, _address, types.int64), lower


@_primitive(_row(_float))
def spread(builder: Any, value: Any) -> Any:
    return _spread(builder, value)


@_primitive(_row(_address))
def load(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, _FLOATS.as_pointer()), align=1)


@_primitive(types.void(_address, _row))
def store(builder: Any, address: Any, row: Any) -> None:
    builder.store(row, builder.inttoptr(address, _FLOATS.as_pointer()), align=1)


@_primitive(_row(_address))
def load_bf16(builder: Any, address: Any) -> Any:
    halves = builder.load(builder.inttoptr(address, _HALVES.as_pointer()), align=1)
    return builder.bitcast(builder.shl(builder.zext(halves, _WORDS), _words(16)), _FLOATS)


@_primitive(types.void(_address, _row))
def store_bf16(builder: Any, address: Any, row: Any) -> None:
    """Round to the nearest bf16, and to even on a tie."""
    bits = builder.bitcast(row, _WORDS)
    odd = builder.and_(builder.lshr(bits, _words(16)), _words(1))
    nearest = builder.lshr(builder.add(builder.add(bits, _words(0x7FFF)), odd), _words(16))
    halves = builder.select(builder.fcmp_unordered("uno", row, row), _words(0x7FC0), nearest)
    pointer = builder.inttoptr(address, _HALVES.as_pointer())
    builder.store(builder.trunc(halves, _HALVES), pointer, align=1)


@_primitive(_row(_address))
def load_int8(builder: Any, address: Any) -> Any:
    steps = builder.load(builder.inttoptr(address, _BYTES.as_pointer()), align=1)
    return builder.sitofp(steps, _FLOATS)


@_primitive(types.void(_address, _row))
def store_int8(builder: Any, address: Any, row: Any) -> None:
    builder.store(_rounded(builder, row), builder.inttoptr(address, _BYTES.as_pointer()), align=1)


@_primitive(_row(_address))
def load_int4(builder: Any, address: Any) -> Any:
    packed = builder.load(builder.inttoptr(address, _NIBBLES.as_pointer()), align=1)
    pairs = builder.zext(packed, _PAIRS)
    # Each value goes to the top of a byte of its own, where it is a signed 16 times itself.
    low = builder.and_(builder.shl(pairs, _pairs(4)), _pairs(0xF0))
    high = builder.shl(builder.and_(pairs, _pairs(0xF0)), _pairs(8))
    steps = builder.sitofp(builder.bitcast(builder.or_(low, high), _BYTES), _FLOATS)
    return builder.fmul(steps, _FLOATS([1 / 16] * SIDE))


@_primitive(types.void(_address, _row))
def store_int4(builder: Any, address: Any, row: Any) -> None:
    pairs = builder.bitcast(_rounded(builder, row), _PAIRS)
    high = builder.and_(builder.lshr(pairs, _pairs(4)), _pairs(0xF0))
    packed = builder.trunc(builder.or_(builder.and_(pairs, _pairs(0xF)), high), _NIBBLES)
    builder.store(packed, builder.inttoptr(address, _NIBBLES.as_pointer()), align=1)


@_primitive(_row(_address))
def load_int2(builder: Any, address: Any) -> Any:
    packed = builder.load(builder.inttoptr(address, _QUARTERS.as_pointer()), align=1)
    words = builder.bitcast(packed, ir.VectorType(_WORD, SIDE // 16))
    repeated = builder.shuffle_vector(words, words, _WORDS([j // 16 for j in range(SIDE)]))
    # Each value's two bits go to the top of its word, where the high one is a float's sign.
    tops = builder.shl(repeated, _WORDS([30 - 2 * (j % 16) for j in range(SIDE)]))
    is_large = builder.icmp_unsigned("!=", builder.and_(tops, _words(1 << 30)), _words(0))
    sizes = builder.select(is_large, _FLOATS([INT2.levels] * SIDE), _FLOATS([1.0] * SIDE))
    signs = builder.and_(tops, _words(1 << 31))
    return builder.bitcast(builder.or_(builder.bitcast(sizes, _WORDS), signs), _FLOATS)


@_primitive(types.void(_address, _row))
def store_int2(builder: Any, address: Any, row: Any) -> None:
    """A magnitude above 1 is stored as the large level."""
    is_large = builder.fcmp_ordered(">", _abs(builder, row), _FLOATS([1.0] * SIDE))
    codes = builder.or_(builder.zext(is_large, _WORDS), _signs(builder, row, 1))
    quads = builder.bitcast(builder.trunc(codes, _BYTES), _QUADS)
    for shift in (6, 12):
        quads = builder.or_(quads, builder.lshr(quads, _quads(shift)))
    pointer = builder.inttoptr(address, _QUARTERS.as_pointer())
    builder.store(builder.trunc(quads, _QUARTERS), pointer, align=1)


@_primitive(types.void(_address, _row))
def store_bf16_residuals(builder: Any, address: Any, row: Any) -> None:
    nearest = builder.lshr(
        builder.add(_finite_magnitudes(builder, row), _words(0x8000)), _words(16)
    )
    halves = builder.or_(_least(builder, nearest, BF16_LARGEST), _signs(builder, row, 15))
    pointer = builder.inttoptr(address, _HALVES.as_pointer())
    builder.store(builder.trunc(halves, _HALVES), pointer, align=1)


@_primitive(_row(_address))
def load_byte_residuals(builder: Any, address: Any) -> Any:
    stored = builder.load(builder.inttoptr(address, _BYTES.as_pointer()), align=1)
    words = builder.sext(stored, _WORDS)
    codes = builder.and_(words, _words(0x7F))
    sizes = builder.shl(builder.add(codes, _words(BYTE_BIAS)), _words(BYTE_SHIFT))
    sizes = builder.select(builder.icmp_signed(">", codes, _words(0)), sizes, _words(0))
    return builder.bitcast(builder.or_(sizes, builder.and_(words, _words(1 << 31))), _FLOATS)


@_primitive(types.void(_address, _row))
def store_byte_residuals(builder: Any, address: Any, row: Any) -> None:
    raised = builder.add(_finite_magnitudes(builder, row), _words(1 << BYTE_SHIFT - 1))
    nearest = builder.lshr(raised, _words(BYTE_SHIFT))
    codes = _call(builder, f"llvm.usub.sat.v{SIDE}i32", _WORDS, nearest, _words(BYTE_BIAS))
    stored = builder.or_(_least(builder, codes, 0x7F), _signs(builder, row, 7))
    pointer = builder.inttoptr(address, _BYTES.as_pointer())
    builder.store(builder.trunc(stored, _BYTES), pointer, align=1)


@_primitive(_float(_row))
def total(builder: Any, row: Any) -> Any:
    """Add up the row, by halving it again and again."""
    for count in (SIDE >> shift for shift in range(1, SIDE.bit_length())):
        places = ir.VectorType(_WORD, count)
        halves = (places(list(range(first, first + count))) for first in (0, count))
        row = builder.fadd(*(builder.shuffle_vector(row, row, half) for half in halves))
    return builder.extract_element(row, _WORD(0))


@_primitive(_row(_row, _float))
def above(builder: Any, row: Any, limit: Any) -> Any:
    """Give 1 where the row exceeds the limit, and 0 elsewhere."""
    is_above = builder.fcmp_ordered(">", row, _spread(builder, limit))
    return builder.select(is_above, _FLOATS([1.0] * SIDE), _FLOATS(None))


@_primitive(_row(_row, _row))
def with_signs(builder: Any, row: Any, signs: Any) -> Any:
    return _call(builder, f"llvm.copysign.v{SIDE}f32", _FLOATS, row, signs)


@_primitive(_row(_row))
def magnitudes(builder: Any, row: Any) -> Any:
    return _abs(builder, row)


@_primitive(types.int32(_row))
def peak_bits(builder: Any, row: Any) -> Any:
    """The bits of the largest magnitude. As integers, inf and NaN rank above all numbers."""
    bits = builder.bitcast(_abs(builder, row), _WORDS)
    return _call(builder, f"llvm.vector.reduce.smax.v{SIDE}i32", _WORD, bits)


@_primitive(_row(_row, _float))
def clamp(builder: Any, row: Any, limit: Any) -> Any:
    """Clamp to +-limit. NaN stays."""
    for comparison, bound in ((">", limit), ("<", builder.fneg(limit))):
        bounds = _spread(builder, bound)
        row = builder.select(builder.fcmp_ordered(comparison, row, bounds), bounds, row)
    return row


def _define(operation: Callable[..., Any], instruction: str) -> None:
    apply = _primitive(_row(_row, _row))(lambda builder, a, b: getattr(builder, instruction)(a, b))

    @overload(operation, strict=False)
    def _(a: Any, b: Any) -> Any:
        return (lambda a, b: apply(a, b)) if a == _row and b == _row else None


_define(operator.add, "fadd")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


# Half precision is converted with integer arithmetic: LLVM's own conversions call a runtime library
# that Numba lacks on processors without F16C.
@inline
def _from_fp16(half: Scalar) -> Scalar:
    magnitude = i32((half & 0x7FFF) << 13)
    bits = i32(magnitude + 0x38000000)
    if magnitude < 0x00800000:
        bits = to_bits(from_bits(bits + 0x00800000) - f32(2.0**-14))
    if magnitude >= 0x0F800000:
        bits = i32(magnitude | 0x7F800000)
    return from_bits(bits | ((half & 0x8000) << 16))


@inline
def _to_fp16(value: Scalar) -> Scalar:
    magnitude = i32(to_bits(value) & 0x7FFFFFFF)
    half = i32(i32(magnitude - 0x38000000 + 0xFFF + ((magnitude >> 13) & 1)) >> 13)
    if magnitude < 0x38800000:
        half = i32(to_bits(from_bits(magnitude) + f32(0.5)) - 0x3F000000)
    if magnitude >= 0x47800000:
        half = i32(0x7C00)
    half = i32(half | ((to_bits(value) >> 16) & 0x8000))
    return half if magnitude <= 0x7F800000 else i32(0x7E00)


@inline
def _to_bf16(value: Scalar) -> Scalar:
    bits = to_bits(value)
    return i32(i32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16) if value == value else i32(0x7FC0)


@function
def upcast(source: int, target: int, count: int, dtype: int) -> None:
    halves, values = at(source, np.uint16), at(target, f32)
    if dtype == FP32:
        copy(source, target, 4 * count)
    elif dtype == FP16:
        for j in range(count):
            values[j] = _from_fp16(halves[j])
    else:
        for j in range(count):
            values[j] = from_bits(halves[j] << 16)


@function
def downcast(source: int, target: int, count: int, dtype: int) -> None:
    values, halves = at(source, f32), at(target, np.uint16)
    if dtype == FP32:
        copy(source, target, 4 * count)
    elif dtype == FP16:
        for j in range(count):
            halves[j] = _to_fp16(values[j])
    else:
        for j in range(count):
            halves[j] = _to_bf16(values[j])


@function
def saturate_bf16(source: int, target: int, count: int) -> None:
    """Downcast to bf16 so that a finite value never rounds to infinity."""
    values, halves = at(source, f32), at(target, np.uint16)
    for j in range(count):
        half, is_finite = _to_bf16(values[j]), (to_bits(values[j]) & 0x7FFFFFFF) < 0x7F800000
        halves[j] = half - 1 if is_finite and (half & 0x7FFF) == 0x7F80 else half
