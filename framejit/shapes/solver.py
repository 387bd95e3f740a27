"""The symbols of one trace, and the conditions on them."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from framejit.shapes.contract import SMALL_INT, CannotInfer, Symbolic, SymbolSource
from framejit.shapes.counters import LoopCounters
from framejit.shapes.examples import Extent, stride_sources, without_floors
from framejit.shapes.helpers import NAMESPACE
from framejit.shapes.numbers import Number, Operation
from framejit.shapes.spelling import spell_constant, spell_expression
from framejit.torch_internals.shape_env import Environment
from framejit.torch_internals.sym_nodes import SymNode

# Formulas that use a result twice double in length at each step.
_LONGEST_FORMULA = 4000


class Formula(NamedTuple):
    """How a symbol follows from other numbers by float arithmetic."""

    operation: Operation
    operands: tuple[Number, ...]
    text: str | None  # None if it depends on data


class Solver:
    def __init__(self, origins: dict[str, SymbolSource], shape_env: Any) -> None:
        self.environment = Environment(shape_env)
        self.formulas: dict[sympy.Symbol, Formula] = {}
        self.counters = LoopCounters(self._condition)
        self.inputs: dict[str, Number] = {}  # by the names of their symbols
        self._origins = origins
        self._numbers: dict[object, Number] = {}
        self._known: dict[Number, bool] = {}
        self._shared_sizes: dict[object, Number] = {}
        self._input_guards: list[str] = []
        self._spelled_guards: list[str] = []
        self._spelled_decisions: list[str | None] = []

    def intern(self, node: SymNode) -> Number:
        if type(node) is Number:
            return node
        if node.constant is not None:
            return self.constant(node.constant)
        return self.number(node.expr, node.pytype, node.hint)

    def constant(self, value: bool | int | float) -> Number:
        key = value if type(value) is int else repr(value)
        if (number := self._numbers.get(key)) is None:
            expr = sympy.Float(value) if type(value) is float else sympy.sympify(value)
            number = self._numbers[key] = Number(self, expr, type(value), value, value)
        return number

    def extent(self, node: SymNode) -> Extent:
        expr = node.expr
        return int(expr) if expr.is_Integer else self.number(expr, int, node.hint)

    def number(self, expr: Any, kind: type, hint: Any) -> Number:
        if expr is sympy.true or expr is sympy.false or (kind is int and expr.is_Integer):
            return self.constant(kind(expr))
        if (number := self._numbers.get((expr, kind))) is None:
            number = self._numbers[expr, kind] = Number(self, expr, kind, hint)
        return number

    def _new_symbol(self, value: int | float, is_size: bool) -> Number:
        return self.number(self.environment.new_symbol(value, is_size), type(value), value)

    def _input(self, value: int | float, origin: SymbolSource) -> Number:
        number = self._new_symbol(value, is_size=origin.part != "value")
        name = str(number.expr)
        self._origins[name], self.inputs[name] = origin, number
        if origin.part != "value":
            self._input_guards.append(f"{name} >= 2")
        elif type(value) is int:
            self.limit(number, SMALL_INT if abs(value) < SMALL_INT else 2**63)
        return number

    def limit(self, number: Number, bound: int) -> None:
        """Guard an int's magnitude, which sympy need not know of."""
        self._input_guards.append(f"{-bound} < {self.spell(number.expr)} < {bound}")

    def _require(self, origin: SymbolSource, expected: Extent) -> None:
        """Guard that a size or stride which has no symbol of its own keeps its relation to the others."""
        if not isinstance(expected, int):
            name = f"{origin.part}{len(self._origins)}"
            self._origins[name] = origin
            self._input_guards.append(f"{name} == {self.spell(expected.written)}")

    def input_number(self, value: int | float, origin: SymbolSource) -> torch.SymInt | torch.SymFloat:
        if type(value) is int and abs(value) >= 2**63:
            raise CannotInfer(f"{value} does not fit in 64 bits")
        return self._input(value, origin).as_python()  # type: ignore[no-any-return]

    def input_geometry(
        self, real: torch.Tensor, key: Hashable, dynamic_dims: Collection[int], dynamic_strides: Collection[int]
    ) -> tuple[tuple[Extent, ...], tuple[Extent, ...]]:
        """An input's sizes and strides. Those below 2 stay ints: they broadcast, and change what is contiguous."""
        sizes: list[Extent] = list(real.shape)
        for dim in sorted(dynamic_dims):
            if real.shape[dim] >= 2:
                sizes[dim] = self._input_size(real, SymbolSource(key, "size", dim))
        strides: list[Extent] = list(real.stride())
        varies = False  # whether a dimension further in has a symbolic size
        for dim, inner in stride_sources(real.shape, real.stride()).items():
            origin = SymbolSource(key, "stride", dim)
            if inner is not None:
                strides[dim] = self._product(sizes[inner], strides[inner])
            if not isinstance(strides[dim], int):
                self._require(origin, strides[dim])
            elif real.stride(dim) >= 2 and (dim in dynamic_strides or (varies and inner is None)):
                strides[dim] = self._input(real.stride(dim), origin)
            varies |= not isinstance(sizes[dim], int) and real.stride(dim) != 0
        return tuple(sizes), tuple(strides)

    def _input_size(self, real: torch.Tensor, origin: SymbolSource) -> Number:
        """Inputs of the very same shape share symbols, so that the layers of a KV cache look alike."""
        likeness = (real.shape, origin.dim)
        if real.dim() > 1 and (shared := self._shared_sizes.get(likeness)) is not None:
            self._require(origin, shared)
            return shared
        size = self._shared_sizes[likeness] = self._input(real.shape[origin.dim], origin)
        return size

    def _product(self, first: Extent, second: Extent) -> Extent:
        left, right = (self.constant(factor) if isinstance(factor, int) else factor for factor in (first, second))
        return self.extent(left.mul(right))

    def unknown(self, kind: type) -> Symbolic:
        return self.intern(self.environment.new_unknown(kind)).as_python()  # type: ignore[no-any-return]

    def counter(self, trips: Any) -> torch.SymInt:
        """A new int in `range(trips)`, or with None any that is not negative."""
        counter: Any = self.unknown(int)
        self.environment.exclude_negative(counter.node.expr)
        limit = trips.node.expr if isinstance(trips, torch.SymInt) else trips
        self.counters.trips[counter.node.expr] = limit
        return counter  # type: ignore[no-any-return]

    def on_all_trips(self, number: Number) -> Number:
        """A comparison as a constant, if it has the same answer for all values of the counters in it."""
        if self.counters.trips and number.pytype is bool and number.hint is None and self.environment.records_guards():
            answer = self.counters.decide(number.expr)
            return number if answer is None else self.constant(answer)
        return number

    def _condition(self, condition: Any) -> Number:
        hints = {symbol: self.number(symbol, int, None).hint for symbol in condition.free_symbols}
        if None in hints.values():
            return self.constant(self.environment.proves(condition))
        return self.number(condition, bool, bool(condition.subs(hints)))

    def at_hints(self, expr: Any, kind: type) -> Number:
        """For an expression over the symbols of inputs."""
        if (known := self._numbers.get((expr, kind))) is not None:
            return known
        return self.number(expr, kind, self._value_of(str(self.spell(expr))))

    def _value_of(self, text: str) -> Any:
        return eval(text, NAMESPACE | {name: number.hint for name, number in self.inputs.items()})

    def progress(self) -> tuple[int, ...]:
        """It changes when anything is learnt or made, other than by a decision on symbols that there were."""
        unknowns, assumptions = self.environment.unknown_count(), self.environment.assumption_count()
        return unknowns, assumptions, len(self.formulas), len(self._spelled_guards), len(self._input_guards)

    def derive(self, operation: Operation, operands: tuple[Number, ...]) -> Number:
        """A new symbol for the result of float arithmetic."""
        text = None
        if any(operand.hint is None for operand in operands):
            result: Number = self.unknown(operation.kind).node
        else:
            if isinstance(value := operation.function(*(operand.hint for operand in operands)), complex):
                raise CannotInfer("a complex number cannot be symbolic")
            value = operation.kind(value)
            result = self._new_symbol(int(value) if operation.kind is bool else value, is_size=False)
            if operation.kind is bool:
                result = self.number(sympy.Eq(result.expr, 1), bool, value)
            text = operation.template.format(*map(self._spell_operand, operands))
        (symbol,) = result.expr.free_symbols
        self.formulas[symbol] = Formula(operation, operands, text)
        return result

    def _spell_operand(self, operand: Number) -> str:
        text = self.spell(operand.expr) if operand.constant is None else None
        if text is not None and len(text) <= _LONGEST_FORMULA:
            return text
        return spell_constant(operand.evaluate())

    def require_float(self, number: Number) -> float:
        assert isinstance(number.hint, float)
        if self.environment.records_guards():
            self._spelled_guards.append(f"same_float({self.spell(number.expr)}, {spell_constant(number.hint)})")
        return number.hint

    def is_known(self, condition: Number) -> bool:
        """Whether a condition holds without a new guard."""
        if condition.hint is False:
            return False
        if condition.hint is None or condition not in self._known:
            self._known[condition] = self.environment.proves(condition.expr)
        return self._known[condition]

    def checks(self) -> list[sympy.Basic]:
        """What has been assumed of numbers that depend on data. Compiled code must raise where one fails."""
        return [check for check in self.environment.assumptions() if not _is_about_storage(check)]

    def spell(self, expr: Any) -> str | None:
        names = {}
        for symbol in expr.free_symbols:
            formula = self.formulas.get(symbol)
            text = symbol.name if symbol.name in self._origins else formula and formula.text
            if not text:
                return None
            names[symbol] = text
        return spell_expression(expr, names)

    def guards(self) -> list[str]:
        decisions = self._spelled_decisions
        decisions += map(self.spell, self.environment.decisions()[len(decisions) :])
        assert None not in decisions, "a guard depends on data"
        return list(dict.fromkeys([*self._input_guards, *map(str, decisions), *self._spelled_guards]))

    def adopt(self, guards: Sequence[str]) -> bool:
        """Add guards that were taken in another process, if they hold in this call."""
        try:
            hold = all(map(self._value_of, guards))
        except (ArithmeticError, NameError, ValueError):
            return False
        self._spelled_guards += guards if hold else ()
        return hold

    def knowledge(self) -> str:
        """All that a compiler may rely on of the symbols, and the rough sizes that it tunes for."""
        scales = {name: (n.hint.bit_length() + 1) // 3 for name, n in self.inputs.items() if type(n.hint) is int}
        return f"{sorted(self.guards())} {self.environment.assumptions()} {self.environment.ranges()} {scales}"


def _is_about_storage(check: Any) -> bool:
    """FakeTensor requires that a span worked out from strides is not negative, which it is for some empty tensors."""
    return isinstance(check, sympy.Le | sympy.Ge) and check.lts == 0 and without_floors(check.gts) != check.gts
