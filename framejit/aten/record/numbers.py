"""Turns symbolic numbers into values that compute them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.aten.record.values import TapeValue, Unrecordable
from framejit.shapes import ShapeContext
from framejit.shapes.contract import Symbolic
from framejit.support.backend_contract import UnusualData
from framejit.support.nested import leaves
from framejit.torch_internals.tensors import has_symbolic_sizes

aten = torch.ops.aten

_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


class Numbers:
    def __init__(self, shapes: ShapeContext, add: Callable[..., TapeValue]) -> None:
        self._shapes, self._add = shapes, add
        self._values: dict[Any, TapeValue] = {}  # by sympy expression
        self._checked: set[Any] = set()
        self._has_unknowns = False
        self._last_assumptions: object = None

    @property
    def has_symbols(self) -> bool:
        """Whether there are symbols besides the counters of loops, on which no guard can depend."""
        counters = self._shapes.solver.counters.trips if self._values else {}
        return any(not expr.free_symbols <= counters.keys() for expr in self._values)

    def is_older(self, number: Any, position: int) -> bool:
        """Whether a number follows from what was known before that position on the tape."""
        symbols = number.node.expr.free_symbols if isinstance(number, Symbolic) else ()
        return all(symbol not in self._values or self._values[symbol].position < position for symbol in symbols)

    def operand(self, number: Any) -> Any:
        """The value that computes a symbolic number, or the number itself if it turns out to be fixed."""
        node = number.node
        if node.constant is not None:
            return node.constant
        expr = node.expr
        if not expr.free_symbols:
            return node.pytype(expr)
        if expr not in self._values:
            self._values[expr] = self._symbol(expr) if expr.is_Symbol else self._evaluate(expr, number)
        return self._values[expr]

    def define(self, value: TapeValue) -> None:
        """Note the symbols that first appear in an input or in a call's result."""
        example = value.example
        if isinstance(example, Symbolic):
            if self._is_new(example):
                self._bind(example, value)
        elif isinstance(example, torch.Tensor) and has_symbolic_sizes(example):
            for reader, numbers in ((aten.sym_size.int, example.shape), (aten.sym_stride.int, example.stride())):
                for dim, number in enumerate(numbers):
                    if self._is_new(number):
                        self._bind(number, self._add(reader, (value, dim), {}, number))

    def opaque(self, function: Callable[..., Any], operands: Sequence[Any], kind: type) -> Any:
        """A new symbol for the result of any function of numbers."""
        number = self._shapes.unknown(kind)
        self._bind(number, self._add(function, operands, {}, number, effect=True))
        return number

    def define_view(self, op: OpOverload, base: torch.Tensor, args: Sequence[Any], view: torch.Tensor) -> None:
        """A view with bounds that depend on data has new symbols, and no tensor to read them from at run time."""
        if self._has_unknowns:
            for position, number in enumerate(_geometry(view)):
                if self._is_new(number):
                    measure: Any = functools.partial(_measure_view, op, position)
                    measure.__name__ = "number"
                    arguments = (list(base.shape), list(base.stride()), base.storage_offset(), *args)
                    self._bind(number, self._add(measure, arguments, {}, number, effect=True))

    def check_assumptions(self) -> None:
        """Add run-time checks for what inference has assumed of numbers that depend on data."""
        if not self._has_unknowns:
            return
        solver = self._shapes.solver
        if (state := (self._shapes.check_count(), len(self._values))) == self._last_assumptions:
            return
        self._last_assumptions = state
        for condition in solver.checks():
            if condition not in self._checked and all(map(self._is_known, condition.free_symbols)):
                self._checked.add(condition)
                self._add(_require, (self._evaluate(condition, self._example(condition, bool)),), {}, None, True)

    def input_symbols(self) -> dict[str, TapeValue]:
        """The values of the symbols that guards can name."""
        names = self._shapes.symbols
        return {expr.name: value for expr, value in self._values.items() if expr.is_Symbol and expr.name in names}

    def symbols_in(self, values: Iterable[TapeValue]) -> list[TapeValue]:
        """The values of the symbols in these values' sizes, strides and offsets."""
        tensors = [item for value in values for item in leaves(value.example) if isinstance(item, torch.Tensor)]
        numbers = [number for tensor in tensors if has_symbolic_sizes(tensor) for number in _geometry(tensor)]
        exprs = {number.node.expr for number in numbers if isinstance(number, Symbolic)}
        return [self._symbol(symbol) for symbol in sorted({s for expr in exprs for s in expr.free_symbols}, key=str)]

    def _is_new(self, number: Any) -> bool:
        if not isinstance(number, Symbolic):
            return False
        expr = number.node.expr
        is_bare = expr.is_Symbol or (isinstance(number, torch.SymBool) and len(expr.free_symbols) == 1)
        return is_bare and not all(map(self._is_known, expr.free_symbols))

    def _is_known(self, symbol: Any) -> bool:
        if symbol in self._values:
            return True
        formula = self._shapes.solver.formulas.get(symbol)
        return formula is not None and all(
            self._is_known(inner) for operand in formula.operands for inner in operand.expr.free_symbols
        )

    def _bind(self, number: Any, value: TapeValue) -> None:
        (symbol,) = number.node.expr.free_symbols  # a bool is `symbol == 1`
        self._values[symbol] = self._values[number.node.expr] = value
        self._has_unknowns |= number.node.hint is None

    def _symbol(self, symbol: Any) -> TapeValue:
        formulas = self._shapes.solver.formulas
        pending = [symbol]
        while pending:  # a loop of float arithmetic makes a chain too long for recursion
            if pending[-1] in self._values:
                pending.pop()
                continue
            if (formula := formulas.get(pending[-1])) is None:
                raise Unrecordable(f"no input or result gives the value of {pending[-1]}")
            symbols = [inner for operand in formula.operands for inner in operand.expr.free_symbols]
            if missing := [inner for inner in symbols if inner not in self._values]:
                pending += missing
                continue
            operands = tuple(operand.as_python() for operand in formula.operands)
            example = self._example(pending[-1], float if formula.operation.kind is float else int)
            self._values[pending[-1]] = self._add(formula.operation.function, operands, {}, example)
        return self._values[symbol]

    def _example(self, expr: Any, kind: type) -> Any:
        solver = self._shapes.solver
        return solver.number(expr, kind, None).as_python()

    def _evaluate(self, expr: Any, example: Any) -> TapeValue:
        from framejit.shapes.spelling import as_function

        symbols = sorted(expr.free_symbols, key=str)
        return self._add(as_function(expr, symbols), tuple(map(self._symbol, symbols)), {}, example)


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return (*tensor.shape, *tensor.stride(), tensor.storage_offset())


def _measure_view(op: OpOverload, position: int, sizes: list[int], strides: list[int], offset: int, *args: Any) -> Any:
    if op is aten.slice.Tensor and len(args) >= 3:  # a meta tensor would take ten times as long
        dim, sizes, strides = args[0], list(sizes), list(strides)
        taken = range(sizes[dim])[slice(*args[1:])]
        offset, sizes[dim], strides[dim] = offset + taken.start * strides[dim], len(taken), taken.step * strides[dim]
        return (*sizes, *strides, offset)[position]
    span = offset + 1 + sum(size * stride for size, stride in zip(sizes, strides, strict=True))
    return _geometry(op(torch.empty(span, device="meta").as_strided(sizes, strides, offset), *args))[position]


def _require(condition: bool) -> None:
    if not condition:
        raise UnusualData("a size or number that depends on data is not what the operators around it need")


def require_float32_range(number: float) -> None:
    if _LARGEST_FLOAT32 < abs(number) < math.inf:
        raise UnusualData("a number that depends on data overflows float32")
