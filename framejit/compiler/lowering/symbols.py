"""Turns the symbolic sizes of example values into index expressions. Static graphs never import sympy."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from framejit.compiler.index import Index, Size, at_most, hint, maximum, minimum, product, symbol
from framejit.compiler.layout import Layout
from framejit.compiler.lowering import guarded_sizes
from framejit.compiler.lowering.context import Unsupported
from framejit.compiler.schedule import Call
from framejit.shapes.examples import without_floors

# Stands in for a size that depends on data, in heuristics.
_UNKNOWN_HINT = 1024


class Symbols:
    def __init__(self, emit: Callable[[Call], None], outer: Symbols | None = None) -> None:
        """A region starts with the symbols of the `outer` program."""
        self._emit = emit
        self._shape_env: Any = None
        self._known: dict[Any, Index] = dict(outer._known) if outer else {}  # by sympy expression
        self._strides: dict[Any, Index] = dict(outer._strides) if outer else {}
        self._names: Iterator[str] = outer._names if outer else (f"s{number}" for number in itertools.count(1))

    def new_name(self) -> str:
        return next(self._names)

    def define(self, example: Any, size: Index, replaces: bool = True) -> None:
        if isinstance(example, torch.SymInt) and (replaces or example.node.expr not in self._known):
            self._known[example.node.expr] = size

    def as_condition(self, example: Any) -> Index | None:
        """A comparison of ints as a number that is above zero just if it holds."""
        if not isinstance(example, torch.SymBool) or not example.node.expr.is_Relational:
            return None
        expression = example.node.expr
        if not all(free.is_integer and free in self._known for free in expression.free_symbols):
            return None
        if not all(side.is_integer for side in expression.args):
            return None
        excess = self._convert(expression.lhs - expression.rhs, example.node.shape_env)
        if expression.rel_op in ("==", "!="):
            distance = maximum(excess, -excess)
            return distance if expression.rel_op == "!=" else 1 - distance
        return {">": excess, ">=": excess + 1, "<": -excess, "<=": 1 - excess}[expression.rel_op]

    def fresh(self, example: Any) -> Size:
        """A new symbol. From now on it stands for the example, if that is a bare symbol with no value yet."""
        if not isinstance(example, torch.SymInt):
            return symbol(self.new_name(), None, _UNKNOWN_HINT)
        node = example.node
        typical, lower = _UNKNOWN_HINT if node.hint is None else int(node.hint), _lower_bound(node.expr, node.shape_env)
        if self.is_new(example) and node.hint is not None:
            self._shape_env = node.shape_env
            lower = lower and guarded_sizes.least_value(node.expr, lower, guarded_sizes.guards_of(node.shape_env))
        size = symbol(self.new_name(), lower, typical)
        if self.is_new(example):
            self.define(example, size)
        return size

    def use_guards(self) -> None:
        """Once the inputs are bound: write sizes that the guards say are equal in the same way."""
        guards = guarded_sizes.guards_of(self._shape_env) if self._shape_env else []
        equal = [guard for guard in guards if guard.rel_op == "==" and guard.free_symbols <= self._known.keys()]
        values = guarded_sizes.solved([self._convert(guard.lhs - guard.rhs, self._shape_env) for guard in equal])
        self._known = {key: guarded_sizes.with_values(index, values) for key, index in self._known.items()}

    def is_new(self, example: Any) -> bool:
        """Whether it is a bare symbol that has no value yet."""
        return not isinstance(example, int) and example.node.expr.is_Symbol and example.node.expr not in self._known

    def can_convert(self, example: Any) -> bool:
        if isinstance(example, int):
            return True
        expression = example.node.expr
        return expression in self._known or all(free in self._known for free in expression.free_symbols)

    def convert(self, example: Any) -> Index:
        """Raises `Unsupported` if it mentions a symbol that has no value yet."""
        return example if isinstance(example, int) else self._convert(example.node.expr, example.node.shape_env)

    def as_polynomial(self, example: Any) -> Index | None:
        """A SymInt as plain arithmetic on symbols that have values, if it is that."""
        if not isinstance(example, torch.SymInt) or not self.can_convert(example):
            return None
        expression = example.node.expr
        if expression.is_Integer or expression in self._known:
            return self.convert(example)
        return self._polynomial(expression, example.node.shape_env)

    def layout(self, example: torch.Tensor) -> Layout:
        sizes, strides = tuple(example.shape), example.stride()
        if torch.SymInt not in map(type, sizes + strides):
            return Layout(sizes, strides, example.dtype)
        return Layout(tuple(map(self.convert, sizes)), tuple(map(self._stride, strides)), example.dtype)

    def _stride(self, example: Any) -> Index:
        """As `convert`, but it may be wrong for an empty tensor."""
        if isinstance(example, int):
            return example
        expression = example.node.expr
        if expression not in self._strides:
            simpler = without_floors(expression)
            is_given = expression in self._known and not simpler.free_symbols <= self._known.keys()
            self._strides[expression] = self._convert(expression if is_given else simpler, example.node.shape_env)
        return self._strides[expression]

    def _convert(self, expression: Any, shape_env: Any) -> Index:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._known:
            if expression.is_Symbol:
                raise Unsupported
            found = self._polynomial(expression, shape_env)
            self._known[expression] = self._evaluated(expression, shape_env) if found is None else found
        return self._known[expression]

    def _polynomial(self, expression: Any, shape_env: Any) -> Index | None:
        name = type(expression).__name__
        if name not in _OPERATIONS or not all(part.is_integer for part in expression.args):
            return None
        return _OPERATIONS[name]([self._convert(part, shape_env) for part in expression.args])

    def _evaluated(self, expression: Any, shape_env: Any) -> Size:
        """A symbol that Python computes at run time, for what is no polynomial: `int(1.5 * size)`, say."""
        from framejit.shapes.spelling import as_function

        free = sorted(expression.free_symbols, key=str)
        arguments = tuple(self._convert(part, shape_env) for part in free)
        evaluate = as_function(expression, free, "int")
        size = symbol(self.new_name(), _lower_bound(expression, shape_env), evaluate(*map(hint, arguments)))
        self._emit(Call(evaluate, arguments, {}, size))
        return size


def _lower_bound(expression: Any, shape_env: Any) -> int | None:
    """A bound on what depends on data may be checked only after its first use, so rely on no more than its sign."""
    bound = shape_env.bound_sympy(expression).lower
    if not bound.is_Integer:
        return None
    return min(int(bound), 0) if any(map(shape_env.is_unbacked_symint, expression.free_symbols)) else int(bound)


def _divide(operation: Callable[[Index, Index], Index], parts: list[Index]) -> Index | None:
    return operation(*parts) if at_most(1, parts[1]) else None


def _power(parts: list[Index]) -> Index | None:
    base, exponent = parts
    return product([base] * exponent) if isinstance(exponent, int) and 0 <= exponent <= 8 else None


_OPERATIONS: dict[str, Callable[[list[Index]], Index | None]] = {
    "Add": sum,
    "Mul": product,
    **dict.fromkeys(("Pow", "PowByNatural"), _power),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), functools.partial(_divide, operator.floordiv)),
    **dict.fromkeys(("Mod", "PythonMod"), functools.partial(_divide, operator.mod)),
    "Max": lambda parts: functools.reduce(maximum, parts),
    "Min": lambda parts: functools.reduce(minimum, parts),
}
