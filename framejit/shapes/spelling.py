"""Spells sympy expressions in Python. The text is safe as an operand, and calls only what `NAMESPACE` holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy

from framejit.shapes.helpers import number_function

# By the name of the expression's class, sympy's or torch's.
_INFIX = {
    "Add": "+",
    "Mul": "*",
    "And": "and",
    "Or": "or",
    "Equality": "==",
    "Unequality": "!=",
    "LessThan": "<=",
    "StrictLessThan": "<",
    "GreaterThan": ">=",
    "StrictGreaterThan": ">",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "Pow": "**",
    "PowByNatural": "**",
    "FloatPow": "**",
    "LShift": "<<",
    "RShift": ">>",
    "BitwiseFn_bitwise_and": "&",
    "BitwiseFn_bitwise_or": "|",
    "BitwiseFn_bitwise_xor": "^",
}
_FUNCTIONS = {
    "IntTrueDiv": "divide",
    "FloatTrueDiv": "divide",
    "Abs": "abs",
    "Max": "max",
    "Min": "min",
    "ToFloat": "float",
    "RoundToInt": "round",
    "RoundDecimal": "round",
    "floor": "math.floor",
    "FloorToInt": "math.floor",
    "ceiling": "math.ceil",
    "CeilToInt": "math.ceil",
    "TruncToInt": "math.trunc",
    "IsNonOverlappingAndDenseIndicator": "is_dense",
}
_TEMPLATES = {
    "Not": "(not {})",
    "Identity": "{}",
    "TruncToFloat": "float(math.trunc({}))",
    "ModularIndexing": "({} // {} % {})",
    "Where": "({1} if {0} else {2})",
    "ITE": "({1} if {0} else {2})",
}


def spell_constant(value: bool | int | float) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    return f"({value!r})" if repr(value).startswith("-") else repr(value)


def as_function(expr: Any, symbols: Sequence[sympy.Symbol], conversion: str = "") -> Callable[..., Any]:
    """Computes the expression from the values of its symbols."""
    names = {symbol: f"x{index}" for index, symbol in enumerate(symbols)}
    return number_function(f"lambda {', '.join(names.values())}: {conversion}({spell_expression(expr, names)})")


def spell_expression(expr: Any, names: Mapping[sympy.Symbol, str]) -> str:
    if expr.is_Symbol:
        return names[expr]
    if expr is sympy.true or expr is sympy.false:
        return str(bool(expr))
    if expr.is_Number:
        return spell_constant(int(expr) if expr.is_Integer else float(expr))
    kind = type(expr).__name__
    if kind == "Piecewise":
        *cases, (last, _) = [[spell_expression(part, names) for part in case.args] for case in expr.args]
        return "(" + "".join(f"{value} if {condition} else " for value, condition in cases) + last + ")"
    operands = [spell_expression(operand, names) for operand in expr.args]
    if kind in _INFIX:
        return "(" + f" {_INFIX[kind]} ".join(operands) + ")"
    if kind in _TEMPLATES:
        return _TEMPLATES[kind].format(*operands)
    is_math = kind.startswith("OpaqueUnaryFn_")
    function = f"math.{kind.removeprefix('OpaqueUnaryFn_')}" if is_math else _FUNCTIONS[kind]
    return f"{function}({', '.join(operands)})"
