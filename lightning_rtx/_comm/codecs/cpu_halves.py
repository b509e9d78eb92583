"""Convert runs of values to and from half precision, in Numba.

With integer arithmetic: LLVM's own conversions call a runtime library that Numba lacks on
processors without F16C.
"""

from typing import Any, TypeAlias

import numba
import numpy as np

from lightning_rtx._comm.codecs import cpu_rows as simd
from lightning_rtx._comm.codecs.cpu_rows import at, from_bits, to_bits

Scalar: TypeAlias = Any
f32, i32 = np.float32, np.int32
FP32, FP16, BF16, FP64 = range(4)

_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inline = numba.njit(forceinline=True, **_OPTIONS)
function = numba.njit(**_OPTIONS)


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
def widen(source: int, target: int, count: int, dtype: int) -> None:
    halves, values = at(source, np.uint16), at(target, f32)
    if dtype == FP32:
        simd.copy(source, target, 4 * count)
    elif dtype == FP16:
        for j in range(count):
            values[j] = _from_fp16(halves[j])
    else:
        for j in range(count):
            values[j] = from_bits(halves[j] << 16)


@function
def narrow(source: int, target: int, count: int, dtype: int) -> None:
    values, halves = at(source, f32), at(target, np.uint16)
    if dtype == FP32:
        simd.copy(source, target, 4 * count)
    elif dtype == FP16:
        for j in range(count):
            halves[j] = _to_fp16(values[j])
    else:
        for j in range(count):
            halves[j] = _to_bf16(values[j])


@function
def saturate_bf16(source: int, target: int, count: int) -> None:
    """As `narrow`, but a finite value never rounds to infinity."""
    values, halves = at(source, f32), at(target, np.uint16)
    for j in range(count):
        half, is_finite = _to_bf16(values[j]), (to_bits(values[j]) & 0x7FFFFFFF) < 0x7F800000
        halves[j] = half - 1 if is_finite and (half & 0x7FFF) == 0x7F80 else half
