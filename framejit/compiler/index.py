"""Sizes and addresses: integer polynomials over loop variables, size symbols and values loaded from memory.

An `Index` is a plain int or an `Expr`. Expressions are interned, so equal ones are the same object, and `==` is
identity. Division and remainder round down, as Python's do; divisors are positive. `str()` gives Python source.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import threading
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

Index: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"  # a product; the empty one is 1
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"

_T = TypeVar("_T")
_interned: dict[Hashable, weakref.KeyedRef[Hashable, Any]] = {}
# Thousands die at once, at any point of the user's code. A callback in Python would swallow a signal's exception.
_dead: list[weakref.KeyedRef[Hashable, Any]] = []
_intern_lock = threading.Lock()
_serials = itertools.count()
_NO_ATOMS: frozenset[Atom] = frozenset()
_by_serial = operator.attrgetter("serial")

# Equal layers repeat the same index arithmetic.
memoised = functools.lru_cache(maxsize=4096)


def intern(make: Callable[..., _T], *fields: Hashable) -> _T:
    """The one live `make(*fields)`."""
    key = (make, *fields)
    found: _T | None = _live(key)
    if found is None:
        made = make(*fields)
        with _intern_lock:
            while _dead:
                if _interned.get((dead := _dead.pop()).key) is dead:
                    del _interned[dead.key]
            if (found := _live(key)) is None:
                found, _interned[key] = made, weakref.KeyedRef(made, _dead.append, key)
    return found


def _live(key: Hashable) -> Any:
    return None if (reference := _interned.get(key)) is None else reference()


class Expr:
    """A sum of `coefficient * monomial`. Build one with the arithmetic operators."""

    __slots__ = ("__weakref__", "atoms", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        # Every atom that it mentions, also inside a division, but not those inside an `Indirect`'s value.
        self.atoms: frozenset[Atom] = frozenset().union(*(atom.atoms for monomial, _ in terms for atom in monomial))

    def __add__(self, other: Index) -> Index:
        return self if other == 0 else _add(self, other)

    def __mul__(self, other: Index) -> Index:
        return self if other == 1 else _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Index) -> Index:
        return _floordiv(other, self)

    def __mod__(self, other: Index) -> Index:
        return _mod(self, other)

    def __rmod__(self, other: Index) -> Index:
        return _mod(other, self)

    def __repr__(self) -> str:
        return text(self)


class Atom(Expr):
    """A factor of a monomial. It is also the expression that consists of it alone."""

    __slots__ = ("serial",)

    def __init__(self, *parts: Index) -> None:
        self.serial = next(_serials)
        self.terms = (((self,), 1),)
        self.atoms = frozenset((self,)).union(*map(atoms, parts))


class Var(Atom):
    """A loop variable in `range(size)`. Make one with `var`."""

    __slots__ = ("name", "size")

    def __init__(self, name: str, size: Index) -> None:
        super().__init__()
        self.name, self.size = name, size


class Size(Atom):
    """An int that is known only at run time. `hint` is a typical value, for heuristics. Make one with `symbol`.

    The counter of a loop around kernels is one too. It stays below `trips`, if the loop has that limit.
    """

    __slots__ = ("hint", "lower", "name", "trips")

    def __init__(self, name: str, lower: int | None, hint: int, trips: Index | None) -> None:
        super().__init__()
        self.name, self.lower, self.hint, self.trips = name, lower, hint, trips


class Apply(Atom):
    """`left // right`, `left % right`, `min(left, right)` or `max(left, right)`, where it did not simplify."""

    __slots__ = ("left", "op", "right")

    def __init__(self, op: str, left: Index, right: Index) -> None:
        super().__init__(left, right)
        self.op, self.left, self.right = op, left, right


class Indirect(Atom):
    """An int64 value of the loop IR that is certain to lie in `range(size)`. Make one with `ops.indirect`."""

    __slots__ = ("size", "value")

    def __init__(self, value: Any, size: Index) -> None:
        super().__init__()
        self.value, self.size = value, size


def var(name: str, size: Index) -> Var:
    return intern(Var, name, size)


def symbol(name: str, lower: int | None, hint: int, trips: Index | None = None) -> Size:
    return intern(Size, name, lower, hint, trips)


def terms(index: Index) -> Terms:
    if isinstance(index, int):
        return (((), index),) if index else ()
    return index.terms


def atoms(index: Index) -> frozenset[Atom]:
    return _NO_ATOMS if isinstance(index, int) else index.atoms


def varies(index: Index) -> bool:
    """Whether it can differ between the iterations of a kernel."""
    return any(isinstance(atom, (Var, Indirect)) for atom in atoms(index))


def _polynomial(summands: Iterable[tuple[Monomial, int]]) -> Index:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in summands:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = [term for term in totals.items() if term[1]]
    if not kept:
        return 0
    if len(kept) == 1:
        monomial, coefficient = kept[0]
        if not monomial:
            return coefficient
        if len(monomial) == 1 and coefficient == 1:
            return monomial[0]
    kept.sort(key=lambda term: [atom.serial for atom in term[0]])
    return intern(Expr, tuple(kept))


@memoised
def _add(left: Index, right: Index) -> Index:
    return _rejoin(_polynomial(terms(left) + terms(right)))


@memoised
def _multiply(left: Index, right: Index) -> Index:
    return _polynomial((tuple(sorted(a + b, key=_by_serial)), x * y) for a, x in terms(left) for b, y in terms(right))


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _rejoin(index: Index) -> Index:
    """Rewrite `x // d * d + x % d` as `x`, which undoes a reshape that a later one reverses."""
    for monomial, coefficient in terms(index):
        for atom in monomial:
            if isinstance(atom, Apply) and atom.op == "%" and varies(atom):
                scale = _polynomial([(_without(monomial, (atom,)) or (), coefficient)])
                high = terms(scale * atom.right * (atom.left // atom.right))
                if high and all(term in terms(index) for term in high):
                    rest = [term for term in terms(index) if term not in high and term[0] != monomial]
                    return _polynomial(rest) + scale * atom.left
    return index


def _split(index: Index, divisor: Index) -> tuple[Index, Index]:
    """`quotient, rest` with `index == quotient * divisor + rest`, moving whole terms into the quotient."""
    (lead, lead_coefficient), *_ = sorted(terms(divisor), key=lambda term: -len(term[0]))
    quotient: Index = 0
    for _ in terms(index):
        for monomial, coefficient in terms(index):
            factors = _without(monomial, lead)
            if factors is not None and coefficient % lead_coefficient == 0:
                part = _polynomial([(factors, coefficient // lead_coefficient)])
                rest = index - part * divisor
                if len(terms(rest)) < len(terms(index)):
                    quotient, index = quotient + part, rest
                    break
    return quotient, index


def exact_quotient(index: Index, divisor: Index) -> Index | None:
    """`index / divisor`, if that is certain to be whole."""
    if divisor == 0:
        return None
    if isinstance(index, int) and isinstance(divisor, int):
        return None if index % divisor else index // divisor
    quotient, rest = _split(index, divisor)
    return quotient if rest == 0 else None


def _reduce(index: Index, divisor: Index) -> tuple[Index, Index]:
    """As `_split`, with the constant term made small too."""
    quotient, rest = _split(index, divisor)
    if isinstance(divisor, int):
        low = bounds(rest)[0]
        carried = low // divisor if isinstance(low, int) else 0
        return quotient + carried, rest - carried * divisor
    return quotient, rest


def _common_factor(index: Index, divisor: Index) -> tuple[Index, Index, Index] | None:
    """`factor, high, low` with `index == factor * high + low`, `0 <= low < factor`, and `factor` dividing `divisor`."""
    if len(terms(divisor)) != 1:
        return None
    ((symbols, number),) = terms(divisor)
    for monomial, coefficient in sorted(terms(index), key=lambda term: -abs(term[1])):
        factor = _polynomial([(tuple(atom for atom in symbols if atom in monomial), math.gcd(coefficient, number))])
        if factor not in (1, divisor):
            high, low = _reduce(index, factor)
            if within(low, factor):
                return factor, high, low
    return None


@memoised
def _floordiv(index: Index, divisor: Index) -> Index:
    if isinstance(index, int) and isinstance(divisor, int):
        return index // divisor
    quotient, rest = _reduce(index, divisor)
    if rest == 0 or within(rest, divisor):
        return quotient
    if found := _common_factor(rest, divisor):
        factor, high, _ = found
        return quotient + high // (divisor // factor)
    if isinstance(rest, Apply) and rest.op == "//":
        return quotient + rest.left // (rest.right * divisor)
    if isinstance(rest, Apply) and rest.op == "%" and (period := exact_quotient(rest.right, divisor)):
        return quotient + rest.left // divisor % period
    return quotient + intern(Apply, "//", rest, divisor)


@memoised
def _mod(index: Index, divisor: Index) -> Index:
    if isinstance(index, int) and isinstance(divisor, int):
        return index % divisor
    _, rest = _reduce(index, divisor)
    if rest == 0 or within(rest, divisor):
        return rest
    if found := _common_factor(rest, divisor):
        factor, high, low = found
        return high % (divisor // factor) * factor + low
    if isinstance(rest, Apply) and rest.op == "%" and exact_quotient(rest.right, divisor):
        return rest.left % divisor
    return intern(Apply, "%", rest, divisor)


def minimum(left: Index, right: Index) -> Index:
    if at_most(left, right):
        return left
    return right if at_most(right, left) else intern(Apply, "min", left, right)


def maximum(left: Index, right: Index) -> Index:
    if at_most(left, right):
        return right
    return left if at_most(right, left) else intern(Apply, "max", left, right)


APPLY: Mapping[str, Callable[[Index, Index], Index]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": minimum,
    "max": maximum,
}


def _atom_bounds(atom: Atom) -> tuple[Index | None, Index | None]:
    if isinstance(atom, (Var, Indirect)):
        return 0, atom.size - 1
    if not isinstance(atom, Apply) or not varies(atom):
        return atom, atom
    if atom.op == "%":
        return 0, atom.right - 1
    combine = APPLY[atom.op]
    ends = zip(bounds(atom.left), bounds(atom.right), strict=True)
    low, high = (None if left is None or right is None else combine(left, right) for left, right in ends)
    return low, high


@memoised
def bounds(index: Index) -> tuple[Index | None, Index | None]:
    """The least and greatest value over all iterations, in terms of size symbols; None where unknown."""
    least: Index = 0
    greatest: Index = 0
    for monomial, coefficient in terms(index):
        low: Index = coefficient
        high: Index = coefficient
        for atom in monomial:
            atom_low, atom_high = _atom_bounds(atom)
            if atom_low is None or atom_high is None or (len(monomial) > 1 and not _is_nonnegative(atom_low)):
                return (None, None) if varies(index) else (index, index)
            low, high = low * atom_low, high * atom_high
        least, greatest = (least + low, greatest + high) if coefficient > 0 else (least + high, greatest + low)
    return least, greatest


def floor_of(atom: Atom) -> int | None:
    """A number that an atom over size symbols is never below."""
    if isinstance(atom, Size):
        return atom.lower
    assert isinstance(atom, Apply)
    if atom.op == "%":
        return 0
    left, right = _floor(atom.left), _floor(atom.right)
    if atom.op == "max":
        return max((side for side in (left, right) if side is not None), default=None)
    if left is None or right is None:
        return None
    if atom.op == "min":
        return min(left, right)
    return left // atom.right if isinstance(atom.right, int) else min(left, 0)


@memoised
def _floor(index: Index) -> int | None:
    """Write each atom as its least value plus a nonnegative excess; if no excess counts down, the constant is least."""
    shifted: list[tuple[Monomial, int]] = []
    for monomial, coefficient in terms(index):
        product: Index = coefficient
        for atom in monomial:
            floor = floor_of(atom)
            if floor is None:
                return None
            product = product * (atom + floor)
        shifted += terms(product)
    total = dict(terms(_polynomial(shifted)))
    constant = total.pop((), 0)
    return constant if all(coefficient > 0 for coefficient in total.values()) else None


def _is_nonnegative(size: Index) -> bool:
    floor = size if isinstance(size, int) else _floor(size)
    return (floor is not None and floor >= 0) or _is_nonnegative_on_all_trips(size)


def _is_nonnegative_on_all_trips(size: Index) -> bool:
    """What is linear in a loop's counter is least on the first trip or on the last."""
    counters = [atom for atom in atoms(size) if isinstance(atom, Size) and atom.trips is not None]
    if not counters:
        return False
    counter = max(counters, key=_by_serial)  # the innermost, whose trips may depend on the others
    assert counter.trips is not None
    factors = ([atom for atom in monomial if counter in atom.atoms] for monomial, _ in terms(size))
    if not all(found in ([], [counter]) for found in factors):
        return False
    first, second, last = (substitute(size, {counter: trip}) for trip in (0, 1, counter.trips - 1))
    ends = [last] if _is_nonnegative(first - second) else [first] if _is_nonnegative(second - first) else [first, last]
    return all(map(_is_nonnegative, ends))


@memoised
def at_most(left: Index, right: Index) -> bool:
    """Whether `left <= right` is certain. False means false or unknown."""
    difference = right - left
    low = difference if isinstance(difference, int) else bounds(difference)[0]
    return low is not None and _is_nonnegative(low)


def within(index: Index, size: Index) -> bool:
    """Whether `0 <= index < size` is certain."""
    return at_most(0, index) and at_most(index, size - 1)


def rewrite(index: Index, leaf: Callable[[Atom], Index], whole: Container[Atom] = ()) -> Index:
    """Replace each variable, symbol and indirect value by `leaf(atom)`, and simplify. So are the atoms in `whole`."""
    if isinstance(index, int):
        return index
    total: Index = 0
    for monomial, coefficient in index.terms:
        product: Index = coefficient
        for atom in monomial:
            if isinstance(atom, Apply) and atom not in whole:
                product = product * APPLY[atom.op](rewrite(atom.left, leaf, whole), rewrite(atom.right, leaf, whole))
            else:
                product = product * leaf(atom)
        total = total + product
    return total


def substitute(index: Index, replacements: Mapping[Any, Index]) -> Index:
    """Replace the given atoms, all at once."""
    if isinstance(index, int):
        return index
    relevant = tuple((atom, new) for atom in index.atoms if (new := replacements.get(atom, atom)) is not atom)
    return _substitute(index, relevant) if relevant else index


@memoised
def _substitute(index: Index, pairs: tuple[tuple[Atom, Index], ...]) -> Index:
    replacements = dict(pairs)
    return rewrite(index, lambda atom: replacements.get(atom, atom), replacements)


@memoised
def hint(index: Index) -> int:
    """A typical value, with loop variables at 0. For heuristics only."""
    try:
        value = rewrite(index, lambda atom: atom.hint if isinstance(atom, Size) else 0)
    except ZeroDivisionError:  # the example was empty
        return 0
    assert isinstance(value, int)
    return value


@memoised
def stride(index: Index, variable: Var) -> Index | None:
    """Its growth with each step of the variable, or None if that is not constant. Indirect atoms count as fixed."""
    summands = []
    for monomial, coefficient in terms(index):
        if any(variable in atom.atoms for atom in monomial):
            rest = _without(monomial, (variable,))
            if rest is None or any(varies(atom) for atom in rest):
                return None
            summands.append((rest, coefficient))
    return _polynomial(summands)


@memoised
def fixed_part(index: Index) -> Index:
    """The terms that are the same in every iteration."""
    return _polynomial(term for term in terms(index) if not any(map(varies, term[0])))


def product(sizes: Iterable[Index]) -> Index:
    return math.prod(sizes)


def dot(indices: Sequence[Index], strides: Sequence[Index]) -> Index:
    return _dot(tuple(indices), tuple(strides))


@memoised
def _dot(indices: tuple[Index, ...], strides: tuple[Index, ...]) -> Index:
    return functools.reduce(operator.add, (i * step for i, step in zip(indices, strides, strict=True)), 0)


def text(index: Index, name_of: Callable[[Any], str] = lambda value: "?") -> str:
    """Python source, the same in every process."""

    def factor(atom: Atom) -> str:
        if isinstance(atom, Apply):
            left, right = text(atom.left, name_of), text(atom.right, name_of)
            return f"{atom.op}({left}, {right})" if atom.op.isalpha() else f"(({left}) {atom.op} ({right}))"
        if isinstance(atom, Indirect):
            return name_of(atom.value)
        assert isinstance(atom, (Var, Size))
        return atom.name

    summands = sorted((sorted(map(factor, monomial)), coefficient) for monomial, coefficient in terms(index))
    products = ("*".join(names if scale == 1 and names else [*names, str(scale)]) for names, scale in summands)
    return " + ".join(products) or "0"
