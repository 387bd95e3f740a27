"""What a loop keeps of each trip, and how its backward sums gradients over the trips."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import torch

from framejit.aten.record import layouts
from framejit.aten.record.sums import added, scatter, terms_of
from framejit.aten.record.tape import Tape
from framejit.aten.record.values import TapeValue, Unrecordable
from framejit.aten.regions.ways import as_state, new_state

aten = torch.ops.aten

_LINEAR = (aten.t.default, aten.transpose.int, aten.permute.default, aten.view.default, aten._to_copy.default)


class States:
    """The state of a loop in the making: for each, its first value, the input of a trip, and what the trip leaves."""

    def __init__(self, tape: Tape, counter: TapeValue, rows: Any) -> None:
        self.tape, self.counter, self.rows = tape, counter, rows
        self.first: list[TapeValue] = []
        self.inputs: list[TapeValue] = []
        self.outputs: list[TapeValue] = []
        self.last: list[TapeValue] = []  # once the loop is on the tape
        self._stacks: dict[tuple[TapeValue, tuple[int, ...]], int] = {}

    def add(self, first: TapeValue, state: TapeValue, following: TapeValue) -> int:
        self.first.append(first)
        self.inputs.append(state)
        self.outputs.append(as_state(self.tape, following, state))
        return len(self.first) - 1

    def is_steady(self, sizes: Iterable[Any]) -> bool:
        """Whether they are the same on every trip."""
        return all(self.tape.numbers.is_older(size, self.counter.position) for size in sizes)

    def stack(self, value: TapeValue, is_contiguous: bool = True) -> int:
        """A state with a row for the value on each trip. A row is contiguous, or else laid out like the value."""
        tape, row = self.tape, value.example
        if not isinstance(row, torch.Tensor):
            raise Unrecordable("the backward of a loop needs something of each trip that is no tensor")
        order = tuple(range(row.dim()) if is_contiguous else layouts.dimension_order(row))
        if (value, order) not in self._stacks:
            if not self.is_steady(row.shape):
                raise Unrecordable("a loop keeps a tensor whose size may change from trip to trip")
            strides = layouts.dense(tape.shapes, row, order).stride()
            span = math.prod(torch.sym_max(size, 1) for size in row.shape)
            example = tape.shapes.empty_strided((self.rows, *row.shape), (span, *strides), row.dtype, row.device)
            state = new_state(tape, example)
            filled = scatter(tape, aten.select_scatter.default, state, value, 0, self.counter)
            self._stacks[value, order] = self.add(tape.empty(example), state, filled)
        return self._stacks[value, order]

    def row(self, stack: TapeValue, like: TapeValue) -> TapeValue:
        """This trip's row, as a copy that stands for `like`. The compiler reads it where it lies."""
        return self.tape.copy(self.tape.call(aten.select.int, stack, 0, self.counter), like.example)


class Sums:
    """Sums of a backward loop's values over all its trips. Each is a function to call once the loop is on the tape."""

    def __init__(
        self, states: States, varying: Container[TapeValue], stacks: Mapping[TapeValue, TapeValue] | None
    ) -> None:
        """`stacks` have the rows of saved values. Without them, some rows may be unused, and all is summed in place."""
        self._states, self._tape, self._varying, self._stacks = states, states.tape, varying, stacks

    def total(self, value: TapeValue) -> Callable[[], TapeValue]:
        tape, states = self._tape, self._states
        terms = terms_of(value)
        if len(terms) == 1 and self._fills_its_row(value):
            return self._all_rows(value.args[0])
        parts = [self._one_product(term) for term in terms if self._is_worth_one_product(term)]
        if rest := [term for term in terms if not self._is_worth_one_product(term)]:
            state = new_state(tape, value.example)
            following = functools.reduce(functools.partial(added, tape), rest, state)
            position = states.add(tape.full(tape.shapes.fresh_like(state.example), 0), state, following)
            parts.append(lambda: states.last[position])
        return lambda: functools.reduce(functools.partial(tape.call, aten.add.Tensor), (part() for part in parts))

    def _fills_its_row(self, term: TapeValue) -> bool:
        """Whether it is the gradient of `xs[t]`, on a loop over all of `xs`."""
        states, place = self._states, term.args[2:]
        is_row = term.target is aten.select_backward.default and place[0] == 0 and place[1] is states.counter
        return is_row and self._stacks is not None and layouts.same(term.example.shape[:1], [states.rows])

    def _is_worth_one_product(self, term: TapeValue) -> bool:
        """A weight's gradient is a shallow product on each trip. Their sum is one deep product of all the rows."""
        if term.target in _LINEAR and len(term.operands) == 1:
            return self._is_worth_one_product(term.args[0])
        if term.target is not aten.mm.default or self._stacks is None:
            return False
        sizes = (*term.example.shape, term.args[0].example.shape[1])
        if not self._states.is_steady(sizes):
            return False
        rows, columns, depth = map(layouts.estimate, sizes)
        return depth * (rows + columns) <= 2 * rows * columns

    def _one_product(self, term: TapeValue) -> Callable[[], TapeValue]:
        tape = self._tape
        if term.target is not aten.mm.default:
            inner, op = self._one_product(term.args[0]), term.target
            if op is aten.view.default:
                return lambda: tape.reshape(inner(), term.example.shape)
            return lambda: tape.call(op, inner(), *term.args[1:], **term.kwargs)  # type: ignore[arg-type]
        left = term.args[0]
        turned = left.args[0] if left.target is aten.t.default else tape.call(aten.t.default, left)
        factors = self._all_rows(turned), self._all_rows(term.args[1])

        def product() -> TapeValue:
            stacks = [factor() for factor in factors]
            first, second = (tape.reshape(x, (math.prod(x.example.shape[:2]), x.example.shape[2])) for x in stacks)
            return tape.call(aten.mm.default, tape.call(aten.t.default, first), second)

        return product

    def _all_rows(self, value: TapeValue) -> Callable[[], TapeValue]:
        states, tape = self._states, self._tape
        if self._stacks and (saved := self._stacks.get(value)) is not None:
            return lambda: saved
        if value.target is aten.select.int and value.args[0] not in self._varying and value.args[2] in self._varying:
            base, dim, index = value.args
            start = index.example - states.counter.example
            if (start.node.hint is not None if isinstance(start, torch.SymInt) else True) and start >= 0:
                order = sorted(range(base.example.dim()), key=lambda at: at != dim % base.example.dim())
                rows = tape.call(aten.slice.Tensor, base, dim, start, start + states.rows)
                return lambda: tape.call(aten.permute.default, rows, order)
        position = states.stack(value)
        return lambda: states.last[position]
