"""Arithmetic on numbers and text that may differ from call to call.

The result stays open for as long as possible: a guard can compute it, a symbolic size can express it, or the graph
can. Only a decision in Python fixes it, and then only the decision is guarded.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from framejit.guards.kinds import TypeIs
from framejit.guards.sources import Computed, Source
from framejit.support.type_facts import SCALARS
from framejit.tracer import breaks, constants
from framejit.tracer.builtin.keys import is_changing_name
from framejit.tracer.journal import step, step_unless_own
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules.graph import SIZE_ARITHMETIC
from framejit.tracer.torch_rules.integers import are_modest_ints
from framejit.variables import Constant, ScalarValue, Value


def interpolate(template: str, *values: Any) -> str:
    return template % values


_SYMBOLS: dict[Any, str] = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.truediv: "/",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.pow: "**",
    operator.lt: "<",
    operator.le: "<=",
    operator.eq: "==",
    operator.ne: "!=",
    operator.gt: ">",
    operator.ge: ">=",
}
COMPARISONS = frozenset({operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge})
_NEVER_RAISES = COMPARISONS | {operator.add, operator.sub, operator.mul, operator.neg, abs}
_TEXT_BUILDERS = frozenset({format, str, repr, str.format, interpolate, operator.add, operator.iadd})
_MAX_NAME_LENGTH = 80


def is_open(value: Value) -> bool:
    return isinstance(value, ScalarValue) and not value.settled


def is_known(value: Value) -> bool:
    """Whether it is open, and guards can compute it."""
    return isinstance(value, ScalarValue) and not (value.settled or value.depends_on_data)


def require_few_values(tx: Tracer, *values: Value) -> None:
    """These are about to be fixed in order to pick an entry of a large or growing container."""
    if hints := [hint_of(value) for value in values if is_known(value)]:
        tx.require_steady(tx.frame.location, hints, "this index or key")


def is_scalar(value: Value) -> bool:
    return isinstance(value, (ScalarValue, Constant)) and value.type in SCALARS


def compute(tx: Tracer, function: Callable[..., Any], *operands: Value) -> Value:
    """`function(*operands)`, for a pure function and operands that are all `is_scalar`."""
    return (
        _compute(tx, function, operands)
        if ScalarValue in map(type, operands)
        else constants.fold(tx, function, operands)
    )


@step
def _compute(tx: Tracer, function: Callable[..., Any], operands: tuple[Value, ...]) -> Value:
    if function not in _TEXT_BUILDERS:
        for operand in operands:
            # Text that is examined, and not just pieced together, is configuration: its value is the clearest guard.
            is_name = function in (operator.eq, operator.ne) and is_changing_name(tx, operand)
            if isinstance(operand, ScalarValue) and operand.type is str and not is_name:
                tx.settle(operand)
    opened = [operand for operand in operands if isinstance(operand, ScalarValue) and not operand.settled]
    if not opened:
        return constants.fold(tx, function, operands)
    on_sizes = are_modest_ints(operands) and any(o.source is None for o in opened)
    is_symbolic = on_sizes and (function in SIZE_ARITHMETIC or function in COMPARISONS)
    if is_symbolic and (symbolic := _compute_symbolically(tx, function, operands)) is not None:
        return symbolic
    if any(operand.depends_on_data for operand in opened):
        return _compute_in_graph(tx, function, operands)
    try:
        hint = function(*map(hint_of, operands))
    except Exception:  # the fold raises it in the traced program
        hint = None
    if type(hint) not in SCALARS:
        return constants.fold(tx, function, operands)
    arguments = [source_of(tx, o) if isinstance(o, ScalarValue) and not o.settled else hint_of(o) for o in operands]
    source = Computed(function, *arguments, template=_template(function, operands))
    name = str(source)
    source.label = name if len(name) <= _MAX_NAME_LENGTH else f"({name[1 : _MAX_NAME_LENGTH - 5]}...)"
    result = ScalarValue(type(hint), hint, tx.intern(source))
    result.recipe = (function, operands)
    result.varies = any(operand.varies or operand.source is None for operand in opened)
    if function not in _NEVER_RAISES:
        tx.guard(TypeIs(source, result.type))  # also fails if a later call's values make it raise
    return result


def hint_of(value: Value) -> Any:
    assert isinstance(value, (ScalarValue, Constant))
    return value.hint if isinstance(value, ScalarValue) else value.value


def _template(function: Callable[..., Any], operands: Sequence[Value]) -> str | None:
    return f"({{}} {_SYMBOLS[function]} {{}})" if function in _SYMBOLS and len(operands) == 2 else None


def source_of(tx: Tracer, scalar: ScalarValue) -> Source:
    return scalar.source or tx.graph.expression_source(scalar.example)


def _compute_symbolically(tx: Tracer, function: Callable[..., Any], operands: Sequence[Value]) -> Value | None:
    if function in (operator.floordiv, operator.mod):
        divisor = operands[1]
        if isinstance(divisor, ScalarValue) and divisor.depends_on_data:
            return None
        if not truth(tx, divisor):
            return constants.fold(tx, function, [Constant(1), Constant(0)])
    examples = map(tx.graph.number_example, operands)
    example = function(*examples) if function in COMPARISONS else tx.graph.integers.compute(function, *examples)
    return None if example is None else tx.graph.number(example, recipe=(function, tuple(operands)))


def _compute_in_graph(tx: Tracer, function: Callable[..., Any], operands: Sequence[Value]) -> Value:
    samples = [o.type(1) if isinstance(o, ScalarValue) and o.depends_on_data else hint_of(o) for o in operands]
    try:
        kind: type = type(function(*samples))
    except (ArithmeticError, TypeError, ValueError):
        kind = object
    # An int to an unknown int power, or the greater of an int and a float, has a type that depends on the data.
    steady = kind is float or function is not operator.pow or isinstance(operands[1], Constant)
    if function in (min, max):
        steady = len({operand.type for operand in operands}) == 1
    if kind not in (int, float, bool) or not steady or any(operand.type is str for operand in operands):
        raise breaks.TENSOR_DATA(f"`{constants.name_of(function)}`")
    return tx.graph.add_number(function, operands, kind, fallible=function not in _NEVER_RAISES)


@step_unless_own
def truth(tx: Tracer, value: Value) -> bool:
    if not (isinstance(value, ScalarValue) and not value.settled):
        return bool(hint_of(value))
    if value.type not in (bool, str):
        return truth(tx, compute(tx, operator.ne, value, Constant(0)))
    if value.depends_on_data:
        return tx.graph.decide_without_data(value)
    return bool(tx.settle(value))


# Pure functions of numbers whose results may stay open.
NUMERIC_FUNCTIONS = frozenset(
    {abs, round, pow, int, float, format, str, repr, str.format, int.bit_length}
    | {function for function in vars(math).values() if callable(function) and not isinstance(function, type)}
)
