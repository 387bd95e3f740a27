"""How each dtype sits in memory and in registers. Half precision is float32 in registers, and bool is one bit."""

from __future__ import annotations

import torch

from framejit.compiler.cpu.builder import F16, F32, F64, I1, I8, I16, I32, I64, Int, LlvmValue, Type
from framejit.compiler.cpu.target import Target
from framejit.compiler.cpu.vector_math import absolute, bits, is_nan
from framejit.support.dtypes import FLOAT8, HALVES

_STORED = {
    **{torch.bool: I8, torch.uint8: I8, torch.int8: I8, torch.int16: I16, torch.int32: I32, torch.int64: I64},
    **{torch.float16: F16, torch.bfloat16: I16, torch.float32: F32, torch.float64: F64},
    **dict.fromkeys(FLOAT8, I8),
}
_HELD = {**_STORED, torch.bool: I1, **dict.fromkeys(HALVES | FLOAT8, F32)}


def stored_type(dtype: torch.dtype) -> Type:
    return _STORED[dtype]


def held_type(dtype: torch.dtype) -> Type:
    return _HELD[dtype]


def widen(stored: LlvmValue, dtype: torch.dtype) -> LlvmValue:
    """From the form in memory to the form in registers."""
    b = stored.builder
    if dtype == torch.bool:
        return stored.ne(0)
    if dtype == torch.bfloat16:
        return b.cast("bitcast", b.resize(stored, I32, signed=False) << 16, F32)
    if dtype in FLOAT8:
        return _from_float8(b.resize(stored, I16), dtype)
    if dtype == torch.float16 and _lacks_float16(b.target):
        return _from_float16(b.resize(b.cast("bitcast", stored, I16), I32))
    return b.resize(stored, _HELD[dtype])


def narrow(held: LlvmValue, dtype: torch.dtype) -> LlvmValue:
    """From the form in registers to the form in memory, rounding to nearest even."""
    b = held.builder
    if dtype == torch.bfloat16:
        return b.resize(_bfloat16_bits(held) >> 16, I16)
    if dtype == torch.float16 and _lacks_float16(b.target):
        return b.cast("bitcast", b.resize(_float16_bits(held), I16), F16)
    return b.resize(held, _STORED[dtype], signed=False)


def _from_float8(code: LlvmValue, dtype: torch.dtype) -> LlvmValue:
    """Widen a float8 by way of float16, which processors convert. The code's sign is extended to 16 bits."""
    if dtype == torch.float8_e5m2:
        return widen(code.builder.cast("bitcast", code << 8, F16), torch.float16)
    # The exponent's top bit holds a copy of the sign. It must be clear, except for NaN, from which the sum carries.
    shifted = code << 7
    return widen(code.builder.cast("bitcast", shifted ^ (shifted + 0x80 & 0x4000), F16), torch.float16) * 256.0


def _lacks_float16(target: Target) -> bool:
    """LLVM would call a library of its own for the conversions, which is not in the process."""
    return target.isa == "baseline"


def _from_float16(pattern: LlvmValue) -> LlvmValue:
    """The pattern's sign is extended to 32 bits."""
    b, size = pattern.builder, pattern & 0x7FFF
    normal = (size << 13) + b.select(size < 0x7C00, b.constant(112 << 23, size.type), 224 << 23)
    subnormal = bits(b.cast("sitofp", size, F32) * 2.0**-24)
    return b.cast("bitcast", b.select(size < 0x400, subnormal, normal) | pattern & 1 << 31, F32)


def _float16_bits(x: LlvmValue) -> LlvmValue:
    b, size = x.builder, bits(absolute(x))
    normal = b.minimum((size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13, 0x7C00)
    subnormal = bits(absolute(x) + 0.5) - (126 << 23)  # the sum's last place is that of a subnormal float16
    return b.select(is_nan(x), 0x7E00, b.select(size < 113 << 23, subnormal, normal)) | bits(x) >> 16 & 0x8000


def narrow_exact(held: LlvmValue, dtype: torch.dtype) -> LlvmValue:
    """`narrow` for a value that needs no rounding, as every value of the loop IR in its own dtype."""
    return held.builder.resize(bits(held) >> 16, I16) if dtype == torch.bfloat16 else narrow(held, dtype)


def _bfloat16_bits(x: LlvmValue) -> LlvmValue:
    """The rounded value in the upper half of 32 bits."""
    pattern = bits(x)
    return x.builder.select(is_nan(x), 0x7FC00000, pattern + 0x7FFF + (x.builder.binary("lshr", pattern, 16) & 1))


def rounded(held: LlvmValue, dtype: torch.dtype) -> LlvmValue:
    """The value as it would be after a store and a load."""
    if dtype == torch.bfloat16:
        return held.builder.cast("bitcast", _bfloat16_bits(held) & -0x10000, F32)
    return widen(narrow(held, dtype), dtype) if dtype in HALVES else held


def load_element(pointer: LlvmValue, dtype: torch.dtype, lanes: int, index: Int = 0) -> LlvmValue:
    return widen(pointer.builder.load(pointer, _STORED[dtype].of(lanes), index), dtype)


def store_element(held: LlvmValue, pointer: LlvmValue, dtype: torch.dtype, index: Int = 0) -> None:
    pointer.builder.store(narrow(held, dtype), pointer, index)


def convert(x: LlvmValue, source: torch.dtype, result: torch.dtype) -> LlvmValue:
    """What `Tensor.to` does to one value."""
    b, type = x.builder, _HELD[result]
    signed = source not in (torch.bool, torch.uint8)
    if source == result:
        return x
    if result == torch.bool:
        return x.ne(0)
    if source.is_floating_point == result.is_floating_point:
        return rounded(b.resize(x, type, signed=signed), result)
    if source == torch.bool and result.is_floating_point:
        return b.select(x, b.constant(1, type), 0)
    if result.is_floating_point:
        return rounded(b.cast("sitofp" if signed else "uitofp", x, type), result)
    # Eager takes uint8 through int64. But a float32 past 32 bits has a low byte of zero, as x86's overflow has.
    is_wide = result == torch.int64 or (result == torch.uint8 and (x.type.bits == 64 or not _is_x86(b.target)))
    return b.resize(_truncate(x, I64 if is_wide else I32), type)


def _is_x86(target: Target) -> bool:
    return target.machine.triple.startswith("x86")


def _truncate(x: LlvmValue, type: Type) -> LlvmValue:
    """Out of range, C++ leaves the result to the processor; this gives what eager then gets."""
    b = x.builder
    type = type.of(x.type.lanes)
    if _is_x86(b.target):
        limit = 2.0 ** (type.bits - 1)
        return b.cast("fptosi", b.select(absolute(x) < limit, x, -limit), type)
    return b.call(f"llvm.fptosi.sat.{type.suffix}.{x.type.suffix}", type, x)
