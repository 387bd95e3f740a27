"""How Triton spells the loop IR's dtypes, constants, operations and index expressions, with the IR's exact meaning."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from framejit.compiler import index as indexing
from framejit.compiler.gpu.contract import Parameter
from framejit.compiler.index import Apply, Atom, Index, Indirect, Size, Var, at_most
from framejit.compiler.ir import Kernel
from framejit.compiler.ops import MATH, Scalar
from framejit.support.dtypes import HALVES, INTEGERS, dtype_name
from framejit.support.floats import is_negative_nan

_POINTEES = {
    **{integer: f"{'i' if integer.is_signed else 'u'}{8 * integer.itemsize}" for integer in INTEGERS},
    **{torch.bool: "i1", torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"},
}
_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "quotient": "//",
    "remainder": "%",
    "shift_left": "<<",
    "shift_right": ">>",
    "and": "&",
    "or": "|",
    "xor": "^",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
}
# Triton's own exp, sqrt and `/` are approximate. libdevice is the library that eager's kernels call.
_CALLS = {
    **{name: f"libdevice.{name}" for name in (*MATH, "pow", "atan2", "fmod", "copysign")},
    "sqrt": "libdevice.sqrt_rn",
    "div": "libdevice.div_rn",
    "round": "libdevice.rint",
    "fma": "libdevice.fma",
    "abs": "tl.abs",
    "where": "tl.where",
}


def dtype(of: torch.dtype) -> str:
    return "tl.int1" if of == torch.bool else f"tl.{dtype_name(of)}"


def pointer_type(to: torch.dtype) -> str:
    return f"*{_POINTEES[to]}"


def parameters(kernel: Kernel) -> list[Parameter]:
    """Its pointers, sizes and scalars."""
    return [
        *(Parameter(f"a{argument.position}", pointer_type(argument.dtype)) for argument in kernel.arguments),
        *(Parameter(size.name, "i64") for size in kernel.sizes),
        *(Parameter(scalar.name, "fp64") for scalar in kernel.scalars),
    ]


def constant(value: Scalar, shape: str = "()") -> str:
    number = value.detail
    literal = repr(number) if math.isfinite(number) else f'float("{number}")'
    wide = dtype(torch.float32 if value.dtype in HALVES else value.dtype)
    # Triton 3.6 drops the sign of a literal zero.
    source = f"(tl.full({shape}, 0.0, {wide}) * -1.0)" if literal == "-0.0" else f"tl.full({shape}, {literal}, {wide})"
    if is_negative_nan(number):
        integer, bits = ("int64", 51) if value.dtype == torch.float64 else ("int32", 22)
        source = f"tl.full({shape}, {-1 << bits}, tl.{integer}).to({wide}, bitcast=True)"
    return f"{source}.to({dtype(value.dtype)})" if value.dtype in HALVES else source


def operation(op: str, result: torch.dtype, *operands: str) -> str:
    """The operands are names or calls."""
    if op in _INFIX:
        return f" {_INFIX[op]} ".join(operands)
    if op in ("maximum", "minimum"):
        return f"tl.{op}({', '.join(operands)}{', tl.PropagateNan.ALL' * result.is_floating_point})"
    if op == "neg":  # Triton subtracts from zero, which loses the sign of a zero
        return f"{operands[0]} * -1.0" if result.is_floating_point else f"-{operands[0]}"
    if op == "not":
        return f"~{operands[0]}"
    if op == "bitcast":
        return f"{operands[0]}.to({dtype(result)}, bitcast=True)"
    return f"{_CALLS[op]}({', '.join(operands)})"


def cast(operand: str, source: torch.dtype, result: torch.dtype) -> str:
    """A float that does not fit a narrow integer wraps around, as in eager."""
    wraps = source.is_floating_point and result in (torch.uint8, torch.int8, torch.int16)
    return f"{operand}{'.to(tl.int64)' * wraps}.to({dtype(result)})"


def index(expression: Index, name_of: Callable[[Scalar], str]) -> str:
    def factor(atom: Atom) -> str:
        if isinstance(atom, (Var, Size)):
            return atom.name
        if isinstance(atom, Indirect):
            return name_of(atom.value)
        assert isinstance(atom, Apply)
        left, right = (f"({index(side, name_of)})" for side in (atom.left, atom.right))
        if atom.op in ("min", "max"):
            return f"tl.{atom.op}imum({left}, {right})"
        if at_most(0, atom.left):
            return f"({left} {atom.op} {right})"
        remainder = f"(({left} % {right} + {right}) % {right})"  # Triton rounds towards zero
        return remainder if atom.op == "%" else f"(({left} - {remainder}) // {right})"

    summands = sorted((sorted(map(factor, atoms)), scale) for atoms, scale in indexing.terms(expression))
    products = (" * ".join(names if scale == 1 and names else [*names, str(scale)]) for names, scale in summands)
    return " + ".join(products) or "0"
