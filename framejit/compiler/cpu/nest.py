"""The loops that all kinds of kernel are made of."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar, cast

from framejit.compiler import index as indexing
from framejit.compiler import ops
from framejit.compiler.cpu.builder import Int, LlvmValue
from framejit.compiler.cpu.scope import Scope
from framejit.compiler.cpu.target import Target
from framejit.compiler.index import Var

State: TypeAlias = list[LlvmValue]  # what a loop carries
Body: TypeAlias = Callable[[Scope, State], State]
_Count = TypeVar("_Count", bound=Int)

CACHE_LINE = 64
GRAIN = 64  # threads' parts of a dim start at multiples of this, so that they share no vector and no cache line


class Team(NamedTuple):
    """The threads that divide a loop among themselves."""

    member: LlvmValue
    size: LlvmValue

    @staticmethod
    def of(scope: Scope, everyone: LlvmValue | bool = True) -> Team:
        """All threads, or else this one alone."""
        k = scope.k
        if isinstance(everyone, bool):
            return Team(k.thread, k.threads) if everyone else Team(k.constant(0), k.constant(1))
        return Team(k.select(everyone, k.thread, 0), k.select(everyone, k.threads, 1))

    def share(self, count: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
        return self.member * count // self.size, (self.member + 1) * count // self.size


def ceil_div(count: _Count, step: Int) -> _Count:
    return cast(_Count, (count + (step - 1)) // step)


def round_up(count: _Count, step: Int) -> _Count:
    return cast(_Count, ceil_div(count, step) * step)


def extent(scope: Scope, variables: Sequence[Var]) -> LlvmValue:
    """How many points the variables have."""
    return scope.index(indexing.product(variable.size for variable in variables))


def at_point(scope: Scope, variables: Sequence[Var], position: LlvmValue) -> Scope:
    """The scope of the point with this position in row-major order."""
    values = {}
    for variable in reversed(variables[1:]):
        size = scope.index(variable.size)
        values[variable], position = position % size, position // size
    return scope.at(values | dict.fromkeys(variables[:1], position)).hoist()


def nested(scope: Scope, variables: Sequence[Var], body: Body, state: State) -> State:
    """Plain loops over the variables."""
    if not variables:
        return body(scope, state)
    with scope.k.loop(0, scope.index(variables[0].size), 1, state) as loop:
        loop.values = nested(scope.at({variables[0]: loop.index}).hoist(), variables[1:], body, loop.values)
    return loop.values


class Stretch(NamedTuple):
    """Part of one line of the innermost dim. It starts at a multiple of GRAIN, and ends at one or with the line."""

    scope: Scope
    line: LlvmValue
    start: LlvmValue
    stop: LlvmValue


def sweep(
    scope: Scope, outer: Sequence[Var], inner: Var, team: Team, body: Callable[[Stretch, State], State], state: State
) -> State:
    """Go through this thread's part of all lines. Few long lines are cut, so that every thread gets some."""
    k, lines, length = scope.k, extent(scope, outer), scope.index(inner.size)
    many_lines = lines.constant is not None and lines.constant >= 512
    if team.size.constant == 1 or many_lines or (outer and isinstance(inner.size, int) and inner.size <= 4 * GRAIN):
        with k.loop(*team.share(lines), 1, state) as loop:
            whole = Stretch(at_point(scope, outer, loop.index), loop.index, k.constant(0), length)
            loop.values = body(whole, loop.values)
        return loop.values
    grains = ceil_div(length, GRAIN)
    first, last = team.share(lines * grains)
    per_line = k.maximum(grains, 1)
    first_line, last_line = (first // per_line, ceil_div(last, per_line)) if outer else (0, 1)
    with k.loop(first_line, last_line, 1, state) as loop:
        passed = loop.index * grains
        start, stop = k.maximum(first - passed, 0) * GRAIN, k.minimum((last - passed) * GRAIN, length)
        loop.values = body(Stretch(at_point(scope, outer, loop.index), loop.index, start, stop), loop.values)
    return loop.values


class Widths(NamedTuple):
    """Lanes in the main loop, and in the one for what is left. Several registers' worth hide each other's latency."""

    main: int
    rest: int

    @staticmethod
    def choose(target: Target, variable: Var, registers: int, values: Iterable[ops.Scalar] = ()) -> Widths:
        """The main loop gives the widest load among the values about that many registers."""
        rest, size = target.lanes(), variable.size
        widest = max((value.dtype.itemsize for value in values if value.op == "load"), default=4)
        main = min(max(rest, target.lanes(max(widest, 4)) * registers), GRAIN)
        if isinstance(size, int):
            while rest >= 2 * size and rest > 1:
                rest //= 2
            while main > rest and size % main and size < 8 * main:
                main //= 2
        return Widths(main, rest)


def vectors(
    stretch: Stretch,
    variable: Var,
    widths: Widths,
    body: Body,
    state: State,
    between: Callable[[State], State] = lambda state: state,
) -> State:
    """Go through a stretch by vectors. `between` turns the main loop's state into that of the narrower one."""
    scope, _, start, stop = stretch
    k = scope.k
    left_over = scope.index(variable.size % widths.main)
    whole = (
        k.maximum(start, k.minimum(stop, scope.index(variable.size) - left_over)) if left_over.constant != 0 else stop
    )
    if (start < whole).constant != 0:
        with k.loop(start, whole, widths.main, state) as loop:
            loop.values = body(scope.along(variable, loop.index, widths.main), loop.values)
        state = loop.values
    state = between(state)
    if left_over.constant != 0:
        with k.when(whole < stop, state) as tail:
            with k.loop(0, left_over, widths.rest, tail.values) as loop:
                full = variable.size % widths.rest == 0
                mask = None if full else k.first_lanes(left_over - loop.index, widths.rest)
                loop.values = body(scope.along(variable, whole + loop.index, widths.rest, mask), loop.values)
            tail.values = loop.values
        state = tail.values
    return state


def pieces(stretch: Stretch, length: int, body: Callable[[Stretch, State], State], state: State) -> State:
    """Cut a stretch into ones of at most `length`, a multiple of GRAIN."""
    k = stretch.scope.k
    with k.loop(stretch.start, stretch.stop, length, state) as loop:
        piece = stretch._replace(start=loop.index, stop=k.minimum(loop.index + length, stretch.stop))
        loop.values = body(piece, loop.values)
    return loop.values
