"""Arranges one loop's dims: split where that removes a division, ordered by stride, merged where contiguous."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from framejit.compiler import ops
from framejit.compiler.index import (
    Apply,
    Index,
    Var,
    atoms,
    exact_quotient,
    fixed_part,
    hint,
    memoised,
    product,
    stride,
    substitute,
    var,
)
from framejit.compiler.ir import Mode, Store
from framejit.compiler.ops import indirect_values
from framejit.compiler.program import Loop
from framejit.support.dtypes import FLOATS

# Wider sums down columns keep their accumulators in registers instead, a few columns at a time.
_COLUMN_SUM_WIDTHS = range(13, 16385)  # a narrower row would leave most of a vector unused
_MIN_COLUMN_SUM_ROWS = 16
_LONGEST_SHIFTED_PERIOD = 4  # up to this, `(v + c) // d` is split too, as in the gradient of a padded window


class Dim(NamedTuple):
    """A run of a loop's variables that count as one. The innermost runs on over the whole size; the rest stay 0."""

    variable: Var | None  # None where the loop does not vary
    size: Index


class Pattern(NamedTuple):
    """An address as a function of the iteration's number. Equal patterns touch the same element at the same time."""

    steps: tuple[tuple[Index, Index], ...]  # size and stride, outermost first
    offset: Index


def split_dims(loop: Loop) -> Loop:
    """Replace a variable that appears as `v // d` or `v % d` by two, so that addresses become affine."""
    while found := _divided_variable(loop.indices):
        variable, outer_size, inner_size = found
        if variable in loop.reduced and any(value.op == "scan" for value in loop.values):
            break
        parts = (var(f"{variable.name}h", outer_size), var(f"{variable.name}l", inner_size))
        rewriter = ops.Rewriter({variable: parts[0] * inner_size + parts[1]})
        rewriter.values(loop.values)
        effect = loop.effect.rewritten(rewriter) if isinstance(loop.effect, Store) else rewriter.value(loop.effect)
        parallel, reduced = (
            tuple(part for old in dims for part in (parts if old is variable else (old,)))
            for dims in (loop.parallel, loop.reduced)
        )
        loop = replace(loop, parallel=parallel, reduced=reduced, effect=effect)
    return loop


@memoised
def _divided_variable(indices: tuple[Index, ...]) -> tuple[Var, Index, Index] | None:
    for index in indices:
        for atom in sorted(atoms(index), key=str):
            if isinstance(atom, Apply) and atom.op in ("//", "%"):
                is_short = isinstance(atom.right, int) and atom.right <= _LONGEST_SHIFTED_PERIOD
                variable = atom.left - fixed_part(atom.left) if is_short else atom.left
                if isinstance(variable, Var) and (outer := exact_quotient(variable.size, atom.right)) not in (None, 1):
                    return variable, outer, atom.right
    return None


def _guide(loop: Loop) -> Index:
    """The address that decides the order: the store's if it is full size, else the one with the most variables."""
    variables = {*loop.parallel, *loop.reduced}
    addresses = [loop.store.address] if loop.store else []
    addresses += [value.index for value in loop.values if value.op == "load" and value.index is not None]
    return max(addresses, key=lambda address: len(variables & atoms(address)), default=0)


@memoised
def _pace(address: Index, variable: Var) -> float:
    return abs(hint(stride(address, variable) or 0)) or math.inf


def ordered(loop: Loop) -> tuple[tuple[Var, ...], tuple[Var, ...]]:
    """The parallel and the reduced variables, each with the largest stride first."""
    guide = _guide(loop)
    parallel = tuple(sorted(loop.parallel, key=lambda variable: -_pace(guide, variable)))
    if loop.store and loop.store.mode.scatters:
        return parallel, loop.reduced  # the last of several writes to one element must stay last
    return parallel, tuple(sorted(loop.reduced, key=lambda variable: -_pace(guide, variable)))


def as_column_sum(loop: Loop) -> Loop:
    """Turn a sum over the outer dims into one that walks memory in order, and so can share a pass with row kernels."""
    store = loop.store
    if store is None or not loop.parallel or store.mode is not Mode.SET:
        return loop
    total = store.value
    if total.op != "reduce" or total.detail != "add" or total.dtype not in FLOATS:
        return loop
    guide = _guide(loop)
    if (
        sum(value.op == "reduce" for value in loop.values) > 1
        or max(_pace(guide, v) for v in loop.parallel) >= min(_pace(guide, v) for v in loop.reduced)
        or hint(product(v.size for v in loop.parallel)) not in _COLUMN_SUM_WIDTHS
        or hint(product(v.size for v in loop.reduced)) < _MIN_COLUMN_SUM_ROWS
    ):
        return loop
    effect = Store(store.target, store.address, total.args[0], Mode.COLUMN_SUM)
    return replace(loop, parallel=loop.reduced, reduced=loop.parallel, effect=effect)


@memoised
def merged(variables: tuple[Var, ...], indices: tuple[Index, ...]) -> tuple[Dim, ...]:
    """Join neighbouring variables wherever no index can tell them from one longer variable."""
    dims: list[Dim] = []
    for variable in reversed(variables):
        if dims and (inner := dims[-1].variable):
            joined = {variable: 0, inner: variable * dims[-1].size + inner}
            if all(substitute(index, joined) == index for index in indices):
                dims[-1] = Dim(inner, dims[-1].size * variable.size)
                continue
        dims.append(Dim(variable, variable.size))
    return tuple(reversed(dims))


@memoised
def pattern_of(address: Index, dims: tuple[Dim, ...]) -> Pattern | None:
    """None unless the address is affine."""
    if indirect_values(address):
        return None
    steps: list[tuple[Index, Index]] = []
    for variable, size in reversed(dims):
        step = 0 if variable is None else stride(address, variable)
        if step is None:
            return None
        if steps and step == steps[-1][0] * steps[-1][1]:
            steps[-1] = (steps[-1][0] * size, steps[-1][1])
        elif size != 1:
            steps.append((size, step))
    return Pattern(tuple(reversed(steps)), fixed_part(address))


def following(variables: Sequence[Var], address: Index, wanted: Pattern) -> tuple[Var, ...]:
    """The order of the variables that is likeliest to make the address follow a pattern."""

    def place(variable: Var) -> tuple[int, int]:
        step = hint(stride(address, variable) or 0)
        for number, (size, start) in enumerate(wanted.steps):
            if hint(start) <= step < max(hint(start * size), 1):
                return number, -step
        return 0, 0

    return tuple(sorted(variables, key=place))


@memoised
def common_cuts(left: tuple[Index, ...], right: tuple[Index, ...]) -> tuple[Index, ...] | None:
    """The coarsest list of sizes from which both lists arise by joining neighbours, if there is one."""
    first, second = list(left), list(right)
    cuts = []
    while first and second:
        if hint(first[-1]) > hint(second[-1]):
            first, second = second, first
        rest = exact_quotient(second.pop(), first[-1])
        if rest is None:
            return None
        cuts.append(first.pop())
        if rest != 1:
            second.append(rest)
    return None if first or second else tuple(reversed(cuts))
