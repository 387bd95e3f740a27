"""The node behind each SymInt, SymFloat and SymBool of a trace."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import sympy
import torch

from framejit.shapes.helpers import divide, division_depth
from framejit.torch_internals.shape_env import Environment
from framejit.torch_internals.sym_nodes import SymNode


class Operation(NamedTuple):
    function: Callable[..., Any]
    template: str  # spells it in Python
    kind: type  # of its result, when an operand is a float


_MATH = ("sqrt", "cos", "cosh", "sin", "sinh", "tan", "tanh", "asin", "acos", "atan", "log2")
# By the name of SymNode's method.
FLOAT_OPERATIONS = {
    "add": Operation(operator.add, "({} + {})", float),
    "sub": Operation(operator.sub, "({} - {})", float),
    "mul": Operation(operator.mul, "({} * {})", float),
    "mod": Operation(operator.mod, "({} % {})", float),
    "float_truediv": Operation(divide, "divide({}, {})", float),
    "float_pow": Operation(operator.pow, "({} ** {})", float),
    "neg": Operation(operator.neg, "(-{})", float),
    "pos": Operation(operator.pos, "{}", float),
    "abs": Operation(abs, "abs({})", float),
    "sym_min": Operation(min, "min({}, {})", float),
    "sym_max": Operation(max, "max({}, {})", float),
    "sym_float": Operation(float, "float({})", float),
    "floor": Operation(math.floor, "math.floor({})", int),
    "ceil": Operation(math.ceil, "math.ceil({})", int),
    "trunc": Operation(math.trunc, "math.trunc({})", int),
    "is_integer": Operation(float.is_integer, "{}.is_integer()", bool),
    "eq": Operation(operator.eq, "({} == {})", bool),
    "ne": Operation(operator.ne, "({} != {})", bool),
    "lt": Operation(operator.lt, "({} < {})", bool),
    "le": Operation(operator.le, "({} <= {})", bool),
    "gt": Operation(operator.gt, "({} > {})", bool),
    "ge": Operation(operator.ge, "({} >= {})", bool),
    **{f"sym_{name}": Operation(getattr(math, name), f"math.{name}({{}})", float) for name in _MATH},
}
_ROUND = Operation(round, "round({})", int)
_ROUND_TO_DIGITS = Operation(round, "round({}, {})", float)
_EXACT_OPERATIONS = ("and_", "or_", "sym_not", "sym_ite", "int_floordiv", "int_truediv", "pow_by_natural")
_LAYOUT_TESTS = (
    "is_contiguous",
    "is_channels_last_contiguous_2d",
    "is_channels_last_contiguous_3d",
    "is_channels_last_strides_2d",
    "is_channels_last_strides_3d",
    "is_non_overlapping_and_dense_indicator",
)
_DEEPEST_SIMPLIFIED = 2
_WRAPPERS: dict[type, Callable[[SymNode], Any]] = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}


class Pool(Protocol):
    """Where the numbers of one trace are made and kept."""

    environment: Environment

    def constant(self, value: bool | int | float) -> Number: ...
    def intern(self, node: SymNode) -> Number: ...
    def derive(self, operation: Operation, operands: tuple[Number, ...]) -> Number: ...
    def at_hints(self, expr: Any, kind: type) -> Number: ...
    def spell(self, expr: Any) -> str | None: ...
    def require_float(self, number: Number) -> float: ...
    def on_all_trips(self, number: Number) -> Number: ...
    def is_known(self, condition: Number) -> bool: ...


class Number(SymNode):
    """A SymNode that is unique for its expression and remembers its arithmetic, so repeated layers skip sympy.

    sympy would reorder float arithmetic and knows nothing of NaN, so the result of such an operation is a new
    symbol instead, whose formula the solver keeps.
    """

    def __init__(self, solver: Pool, expr: Any, kind: type, hint: Any, constant: Any = None) -> None:
        super().__init__(expr, solver.environment.env, kind, hint, constant)
        self.written = expr  # `expr` changes as symbols are found to be equal
        self._solver = solver
        self._results: dict[object, Number] = {}
        self._value = constant
        self._is_opaque = kind is float and (
            any(not symbol.is_integer for symbol in expr.free_symbols) or isinstance(expr, sympy.Add | sympy.Mul)
        )

    @property
    def is_fixed(self) -> bool:
        """Whether the guards so far leave it only one value."""
        return self._value is not None or not self.expr.free_symbols

    def as_python(self) -> Any:
        if self.pytype is int and (value := self.maybe_as_int()) is not None:
            return value
        return _WRAPPERS[self.pytype](self)

    def factors(self) -> list[Any]:
        """Of an int that has a hint: numbers whose product it is."""
        content, rest = self.expr.as_content_primitive() if self.expr.is_Add else (1, self.expr)
        parts = [part for whole in (content, rest) for part in sympy.Mul.make_args(whole) if part != 1]
        if len(parts) < 2 or not all(part.is_integer and self._solver.spell(part) for part in parts):
            return [self.as_python()]
        return [int(part) if part.is_Integer else self._solver.at_hints(part, int).as_python() for part in parts]

    def wrap_int(self, num: float) -> Number:
        return self._solver.constant(num)

    wrap_float = wrap_bool = wrap_int

    def maybe_as_int(self) -> int | None:
        expr = self.expr
        return int(expr) if expr.is_Integer else None

    def round(self, ndigits: int | None = None) -> SymNode:
        if not self._is_opaque:
            return self._solver.intern(super().round(ndigits))
        if ndigits is None:
            return self._solver.derive(_ROUND, (self,))
        return self._solver.derive(_ROUND_TO_DIGITS, (self, self.wrap_int(ndigits)))

    def evaluate(self, size_oblivious: bool = False) -> bool | int | float:
        """Older torch may ask to take sizes that depend on data to be above 1. Nothing is assumed of them."""
        if self._value is not None:
            return self._value  # type: ignore[no-any-return]
        if self.pytype is float and self.hint is not None:
            value = self._solver.require_float(self)
        elif self.pytype is bool and self.hint is not None and self._is_taken_as_given():
            value = bool(self.hint)
        else:
            value = self.pytype(super().evaluate())
        if self.hint is not None and self._solver.environment.records_guards():
            self._value = value
        return value

    def _is_taken_as_given(self) -> bool:
        """torch would take a tenth of a second to simplify it, as after windows have been padded at several scales."""
        if division_depth(expr := self.expr) <= _DEEPEST_SIMPLIFIED:
            return False
        return self._solver.environment.take_as_given(expr if self.hint else sympy.Not(expr))

    def keep_as_guard(self) -> None:
        """For an equality that holds. torch records none that it can prove, but the kernel compiler needs to know."""
        if self.expr.is_Relational and self.expr.rel_op == "==" and division_depth(self.expr):
            self._solver.environment.take_as_given(self.expr)

    def guard_or_false(self, file: str, line: int) -> bool:
        return super().guard_or_false(file, line) if self.hint is None else bool(self.evaluate())

    def guard_or_true(self, file: str, line: int) -> bool:
        return super().guard_or_true(file, line) if self.hint is None else bool(self.evaluate())

    def expect_true(self, file: str, line: int) -> bool:
        return super().expect_true(file, line) if self.hint is None else bool(self.evaluate())

    def statically_known_true(self, file: str, line: int) -> bool:
        return self._value if self._value is not None else self._solver.is_known(self)


def _remembered(name: str) -> Callable[..., Number]:
    compute = getattr(SymNode, name)

    def method(self: Number, *others: SymNode) -> Number:
        key = (name, *others)
        if (result := self._results.get(key)) is None:
            operands = (self, *map(self._solver.intern, others))
            if name in FLOAT_OPERATIONS and any(operand._is_opaque for operand in operands):
                result = self._solver.derive(FLOAT_OPERATIONS[name], operands)
            else:
                result = self._solver.on_all_trips(self._solver.intern(compute(*operands)))
            self._results[key] = result
        return result

    return method


def _remembered_layout_test(name: str) -> Callable[..., Number]:
    compute = getattr(SymNode, name)

    def method(self: Number, sizes: list[SymNode], strides: list[SymNode]) -> Number:
        key = (name, *sizes, *strides)
        if (result := self._results.get(key)) is None:
            result = self._results[key] = self._solver.intern(compute(self, sizes, strides))
        return result

    return method


for _name in (*FLOAT_OPERATIONS, *_EXACT_OPERATIONS):
    setattr(Number, _name, _remembered(_name))
for _name in _LAYOUT_TESTS:
    setattr(Number, _name, _remembered_layout_test(_name))
