"""What a graph's guards say of sizes that are divided, as by a stride or into windows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from framejit.compiler.index import Apply, Atom, Index, hint, product, terms
from framejit.shapes.helpers import division_depth

_MOST_TRIED = 1024


def guards_of(shape_env: Any) -> list[Any]:
    """Those that divide. torch itself draws the conclusions from the others."""
    guards = (shape_env.replace(guard.expr) for guard in shape_env.guards if division_depth(guard.expr))
    return [guard for guard in guards if guard.is_Relational and all(side.is_integer for side in guard.args)]


def least_value(symbol: Any, lower: int, guards: Iterable[Any]) -> int:
    """The first from `lower` on that passes its guards: 16, if `n // 8 > 1` is one."""
    from framejit.shapes.spelling import as_function

    tests = [as_function(guard, [symbol]) for guard in guards if guard.free_symbols == {symbol}]
    for value in range(lower, lower + _MOST_TRIED):
        try:
            if all(test(value) for test in tests):
                return value
        except ArithmeticError:  # a guard that raises has failed
            continue
    return lower


def solved(zeros: Iterable[Index]) -> dict[Atom, Index]:
    """Values for some of the atoms in polynomials that are zero. `n - 8 * (n // 8)` gives one for `n`."""
    values: dict[Atom, Index] = {}
    for given in zeros:
        parts = terms(zero := with_values(given, values))
        uses = Counter(atom for monomial, _ in parts for atom in monomial)
        lone = {factors[0]: sign for factors, sign in parts if len(factors) == abs(sign) == 1 == uses[factors[0]]}
        if lone and len(uses) > 1:
            found = dict([max(((atom, atom - zero * sign) for atom, sign in lone.items()), key=_merit)])
            values = {other: with_values(value, found) for other, value in values.items()} | found
    return values


def _merit(solution: tuple[Atom, Index]) -> tuple[object, ...]:
    """A size should keep its lower bound, which a difference would hide."""
    atom, value = solution
    return all(factor > 0 for _, factor in terms(value)), isinstance(atom, Apply), hint(atom), str(atom)


def with_values(index: Index, values: Mapping[Atom, Index]) -> Index:
    """Unlike `substitute`, it leaves the insides of divisions alone, where a value may mention its own atom."""
    return sum(product(values.get(atom, atom) for atom in monomial) * factor for monomial, factor in terms(index))
