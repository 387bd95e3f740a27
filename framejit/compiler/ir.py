"""The typed loop IR: what a kernel computes, with no word on vectors, tiles or threads. Its values are in `ops`."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from framejit.compiler.index import Index, Size, Var, atoms, text
from framejit.compiler.ops import Rewriter, Scalar, ScalarArgument, in_order, indirect_values
from framejit.support.dtypes import dtype_name
from framejit.support.floats import exact_repr


class Argument(NamedTuple):
    """A pointer that a kernel takes. Before fusion is done, loads and stores name a `schedule.Buffer` instead."""

    position: int
    dtype: torch.dtype


class Mode(enum.Enum):
    # No two iterations write one element. If the index has no reduced variable, it is written once per row.
    SET = "="
    # Iterations that differ in the parallel dims never collide. Others may, and then take effect in order.
    SCATTER = "<-"
    SCATTER_ADD = "+="
    SCATTER_MAX = "max="  # these two only on the CPU
    SCATTER_MIN = "min="
    # The element, indexed by reduced variables only, is set to the sum over the parallel dims. Float32 or float64.
    COLUMN_SUM = "= column sum of"

    @property
    def combiner(self) -> str | None:
        """The operation by which a scatter joins the old element and the new."""
        return {Mode.SCATTER_ADD: "add", Mode.SCATTER_MAX: "maximum", Mode.SCATTER_MIN: "minimum"}.get(self)

    @property
    def scatters(self) -> bool:
        return self is Mode.SCATTER or self.combiner is not None


class Store(NamedTuple):
    target: Any  # an `Argument`, of the value's dtype
    address: Index
    value: Scalar
    mode: Mode = Mode.SET

    def rewritten(self, rewriter: Rewriter) -> Store:
        return self._replace(address=rewriter.index(self.address), value=rewriter.value(self.value))


@dataclass(frozen=True)
class Kernel:
    """For each point of the `parallel` dims (a row), passes over the `reduced` dims.

    Both lists have the dim with the largest stride first, and either may be empty. Every value may be computed in
    every iteration: an unmasked load is always in bounds. A kernel never loads what it stores, except that one without
    reduced dims may replace the very element that it loads: an iteration does all its loads before any of its stores.
    Symbolic dims may be 0 at run time.
    """

    arguments: tuple[Argument, ...]
    sizes: tuple[Size, ...]
    scalars: tuple[ScalarArgument, ...]
    parallel: tuple[Var, ...]
    reduced: tuple[Var, ...]
    stores: tuple[Store, ...]
    checks: tuple[Scalar, ...] = ()  # bools; the kernel fails if one is false in any iteration
    result: Scalar | None = None  # of a function that a template inlines
    name: str = field(default="kernel", compare=False)

    @cached_property
    def values(self) -> list[Scalar]:
        """Every value, each after its inputs."""
        return in_order(roots(self.stores, self.checks, self.result))

    @property
    def indices(self) -> list[Index]:
        return [value.index for value in self.values if value.index is not None] + [s.address for s in self.stores]

    def rewritten(self, replacements: Mapping[Var, Index], **changes: Any) -> Kernel:
        """The same kernel over other variables, which `changes` declare."""
        rewriter = Rewriter(replacements)
        rewriter.values(self.values)
        stores = tuple(store.rewritten(rewriter) for store in self.stores)
        return replace(self, stores=stores, checks=tuple(map(rewriter.value, self.checks)), **changes)

    @cached_property
    def variables(self) -> dict[Scalar, frozenset[Var]]:
        """The loop variables that each value depends on."""
        found: dict[Scalar, frozenset[Var]] = {}
        for value in self.values:
            own = frozenset(atom for atom in atoms(value.index or 0) if isinstance(atom, Var))
            own = own.union(*(found[source] for source in value.inputs))
            if value.op == "reduce":
                own = own.difference(self.reduced)
            elif value.op in ("scan", "parameter"):
                own = own.union(self.reduced if value.op == "scan" else self.parallel)
            found[value] = own
        return found

    @cached_property
    def stages(self) -> dict[Scalar, int]:
        """How many passes over the row must be complete before each value is known."""
        found: dict[Scalar, int] = {}
        for value in self.values:
            found[value] = max((found[source] for source in value.inputs), default=0) + (value.op == "reduce")
        return found

    def variables_of(self, index: Index) -> frozenset[Var]:
        """The loop variables that an index depends on, also through its indirect values."""
        own = frozenset(atom for atom in atoms(index) if isinstance(atom, Var))
        return own.union(*(self.variables[value] for value in indirect_values(index)))

    @cached_property
    def text(self) -> str:
        """A listing that holds everything but the name and size hints: the same text means the same code."""
        return "\n".join(_lines(self))


def roots(stores: Iterable[Store], checks: Iterable[Scalar] = (), result: Scalar | None = None) -> list[Scalar]:
    stored = [value for store in stores for value in (*indirect_values(store.address), store.value)]
    return [*stored, *checks, *([result] if result else [])]


def _lines(kernel: Kernel) -> Iterator[str]:
    names = {value: f"v{number}" for number, value in enumerate(kernel.values)}

    def element(argument: Argument, index: Index) -> str:
        return f"a{argument.position}[{text(index, names.__getitem__)}]"

    parameters = [f"a{argument.position}: {dtype_name(argument.dtype)}*" for argument in kernel.arguments]
    parameters += [size.name if size.lower is None else f"{size.name} >= {size.lower}" for size in kernel.sizes]
    yield f"kernel({', '.join(parameters + [scalar.name for scalar in kernel.scalars])})"
    for role, variables in (("parallel", kernel.parallel), ("reduced", kernel.reduced)):
        if variables:
            yield f"{role} " + ", ".join(f"{variable} < {variable.size}" for variable in variables)
    for value, name in names.items():
        parts = [names[arg] for arg in value.args]
        if value.index is not None:
            place = element(value.detail, value.index) if value.detail else text(value.index, names.__getitem__)
            parts.insert(0, place)
        elif value.detail is not None:
            parts.insert(0, value.detail.name if value.op == "scalar" else exact_repr(value.detail))
        yield f"  {name}: {dtype_name(value.dtype)} = {value.op}({', '.join(parts)})"
    for store in kernel.stores:
        yield f"  {element(store.target, store.address)} {store.mode.value} {names[store.value]}"
    yield from (f"  check {names[check]}" for check in kernel.checks)
    if kernel.result:
        yield f"  return {names[kernel.result]}"
