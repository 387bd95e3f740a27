"""The instructions that multiply and add in a product's innermost loop.

A dot-product instruction takes a 32-bit *word* of two or four neighbours along the depth from each operand, and adds
their products to one lane. A weight of shape `[columns, depth]` is made of such words as it lies. So the products move
words about as if they were float32 numbers, over a depth that is two or four times shorter.
"""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from framejit.compiler.cpu import engine
from framejit.compiler.cpu.builder import F32, I8, I16, I32, PTR, LlvmValue, Type
from framejit.compiler.cpu.elements import stored_type, widen
from framejit.compiler.cpu.function import ENTRY, KernelFunction
from framejit.compiler.cpu.target import Target
from framejit.support.log import log

WORD = F32
_BFLOAT = Type("bfloat")
_SIGN_BITS = 0x80808080


class DotInstruction(NamedTuple):
    isa: str
    feature: str
    intrinsic: str
    operand: Type  # of the vectors that the intrinsic multiplies
    adds: bool = True  # it takes the running total too
    weight_offset: int = 0  # it takes the weights as unsigned numbers, which are larger by this much


@dataclass(frozen=True, repr=False)
class Microkernel:
    """Weights are its left operand. Without an instruction, ordinary arithmetic gives the same results."""

    dtype: torch.dtype  # of both operands
    total: torch.dtype
    instruction: DotInstruction | None = None
    weight_offset: int = 0

    def __repr__(self) -> str:
        return f"{self.instruction.intrinsic if self.instruction else self.dtype}+{self.weight_offset}"

    @property
    def per_word(self) -> int:
        return WORD.bytes // self.dtype.itemsize

    def zeros(self, f: KernelFunction, vector: Type) -> LlvmValue:
        return f.constant(0, vector if self.total.is_floating_point else vector.as_integer)

    def multiply_add(self, f: KernelFunction, weights: LlvmValue, inputs: LlvmValue, total: LlvmValue) -> LlvmValue:
        if self.per_word == 1:
            return f.fma(weights, inputs, total)
        weights, inputs = (f.cast("bitcast", f.splat(words, total.type.lanes), I32) for words in (weights, inputs))
        if self.weight_offset:
            weights ^= _SIGN_BITS
        if self.instruction is None:
            return self._emulated(f, weights, inputs, total)
        operands = [f.reinterpret(words, self.instruction.operand) for words in (weights, inputs)]
        if self.instruction.adds:
            return f.call(self.instruction.intrinsic, total.type, total, *operands)
        return total + f.call(self.instruction.intrinsic, total.type, *operands)

    def _emulated(self, f: KernelFunction, weights: LlvmValue, inputs: LlvmValue, total: LlvmValue) -> LlvmValue:
        def part(words: LlvmValue, position: int, dtype: torch.dtype) -> LlvmValue:
            stored = f.resize(words >> position * 8 * dtype.itemsize, stored_type(dtype))
            return widen(stored, dtype) if dtype.is_floating_point else f.resize(stored, I32, signed=dtype.is_signed)

        weight_dtype = torch.uint8 if self.weight_offset else self.dtype
        for position in range(self.per_word):
            total += part(weights, position, weight_dtype) * part(inputs, position, self.dtype)
        return total


FLOAT = Microkernel(torch.float32, torch.float32)  # float64 too: it is the plain multiply-add of the operands' type
BFLOAT16_PAIRS = Microkernel(torch.bfloat16, torch.float32)
INT8_FOURS = Microkernel(torch.int8, torch.int32)
INT16_PAIRS = Microkernel(torch.int16, torch.int32)

INSTRUCTIONS = {
    BFLOAT16_PAIRS: [
        DotInstruction("avx512", "avx512bf16", "llvm.x86.avx512bf16.dpbf16ps.512", _BFLOAT),
        DotInstruction("neon", "bf16", "llvm.aarch64.neon.bfdot.v4f32.v8bf16", _BFLOAT),
    ],
    INT8_FOURS: [
        DotInstruction("avx512", "avx512vnni", "llvm.x86.avx512.vpdpbusd.512", I32, weight_offset=128),
        DotInstruction("avx2", "avxvnni", "llvm.x86.avx512.vpdpbusd.256", I32, weight_offset=128),
        DotInstruction("neon", "dotprod", "llvm.aarch64.neon.sdot.v4i32.v16i8", I8),
    ],
    INT16_PAIRS: [
        DotInstruction("avx512", "avx512bw", "llvm.x86.avx512.pmaddw.d.512", I16, adds=False),
        DotInstruction("avx2", "avx2", "llvm.x86.avx2.pmadd.wd", I16, adds=False),
    ],
}


@functools.cache
def available(wanted: Microkernel, target: Target) -> Microkernel | None:
    """The microkernel with this processor's instruction, if it has one and that gives ATen's results."""
    for instruction in INSTRUCTIONS[wanted]:
        if instruction.isa == target.isa and target.machine.has(instruction.feature):
            kernel = replace(wanted, instruction=instruction, weight_offset=instruction.weight_offset)
            if agrees_with_aten(kernel, target):
                return kernel
            log("kernels", lambda: f"{kernel} differs from ATen on this processor, and is not used")  # noqa: B023
    return None


def probe_source(kernel: Microkernel, target: Target) -> str:
    """A function of a worker that it ignores, and of one vector each of weights, inputs and results."""
    f, vector = KernelFunction(target, parameters=[PTR] * 3), WORD.of(target.lanes())
    weights, inputs = (f.load(pointer, vector) for pointer in f.parameters[:2])
    f.store(kernel.multiply_add(f, weights, inputs, kernel.zeros(f, vector)), f.parameters[2])
    return f.module()


def agrees_with_aten(kernel: Microkernel, target: Target) -> bool:
    """The operands are whole numbers whose products and sums are exact in every format."""
    code = engine.LoadedCode("probe", ENTRY, engine.compile_object(probe_source(kernel, target), target.machine), {})
    steps = torch.arange(target.lanes() * kernel.per_word, device="cpu").view(-1, kernel.per_word)
    weights, inputs = (steps * 37 % 256 - 128), (127 - steps * 59 % 256)
    tensors = weights.to(kernel.dtype), inputs.to(kernel.dtype), steps.new_empty(len(steps), dtype=kernel.total)
    worker = ctypes.create_string_buffer(256)
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(code.address)(worker, *(tensor.data_ptr() for tensor in tensors))
    return torch.equal(tensors[2].long(), ((weights + kernel.weight_offset) * inputs).sum(1))
