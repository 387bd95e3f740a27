"""The typed loop IR: what a kernel computes, with no word on vectors, tiles or threads. `ops` builds its values."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from framejit.compiler.index import Index, Indirect, Size, Var, atoms, memoised, terms, text

HALVES = frozenset({torch.float16, torch.bfloat16})
FLOATS = frozenset({torch.float32, torch.float64})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
BOOLS = frozenset({torch.bool})
NUMBERS = FLOATS | INTEGERS
DTYPES = HALVES | NUMBERS | BOOLS

# Functions of the C library, with its results for special values. `round` takes halves to even.
MATH = frozenset(
    "sqrt floor ceil trunc round exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan "  # noqa: SIM905
    "sinh cosh tanh asinh acosh atanh erf erfc".split()
)
COMPARISONS = frozenset({"eq", "ne", "lt", "le"})  # they give bool; with a NaN, only `ne` is true

# Operations whose arguments all have one dtype: how many they take, and which dtypes. None takes half precision,
# which is only loaded, stored, cast and selected. Integers wrap around.
OPERATIONS: dict[str, tuple[int, frozenset[torch.dtype]]] = {
    **dict.fromkeys(MATH, (1, FLOATS)),
    **dict.fromkeys(COMPARISONS, (2, NUMBERS)),
    **dict.fromkeys(("neg", "abs"), (1, NUMBERS)),
    **dict.fromkeys(("add", "sub", "mul"), (2, NUMBERS)),
    **dict.fromkeys(("maximum", "minimum"), (2, NUMBERS)),  # NaN if either is
    **dict.fromkeys(("div", "pow", "atan2", "fmod", "copysign"), (2, FLOATS)),
    "fma": (3, FLOATS),  # a * b + c, rounded once
    **dict.fromkeys(("quotient", "remainder"), (2, INTEGERS)),  # towards zero; the divisor is never 0 or -1
    **dict.fromkeys(("shift_left", "shift_right"), (2, INTEGERS)),  # by less than the width; signed ones keep the sign
    **dict.fromkeys(("and", "or", "xor"), (2, INTEGERS | BOOLS)),
    "not": (1, INTEGERS | BOOLS),
}
REDUCTIONS = frozenset({"add", "mul", "maximum", "minimum", "and", "or"})


def _operator(op: str, swapped: bool = False) -> Callable[..., Scalar]:
    def method(*operands: Any) -> Scalar:
        from framejit.compiler import ops

        return ops.apply(op, *(operands[::-1] if swapped else operands))

    return method


class Scalar:
    """One scalar in each iteration. Values are interned, so common subexpressions are the same object.

    Python's operators build values, except `==` and `!=`, which compare identity.

    Besides `OPERATIONS`, `op` is one of:

        constant     `detail`, a Python number that the dtype holds exactly
        scalar       `detail`, a `ScalarArgument`; float64
        parameter    what a template passes to its epilogue or inlined function, at position `detail`
        index        `index`, as int64
        nonnegative  `index >= 0`
        load         element `index` of `detail`, an `Argument`; 0, and no access, where a mask in `args` is false
        where        `args[1] if args[0] else args[2]`
        cast         as C casts; to bool is `!= 0`; only float32 is cast to or from half precision
        bitcast      the same bits, in a dtype of the same width
        reduce       `args[0]` combined over all the reduced dims by `detail`, one of `REDUCTIONS`, in any order.
                     Float sums must stay accurate however long they are.
        scan         `args[0]` combined by `detail` along the one reduced dim, up to and including this iteration
    """

    __slots__ = ("__weakref__", "args", "detail", "dtype", "index", "inputs", "op")

    def __init__(self, op: str, dtype: torch.dtype, args: tuple[Scalar, ...], detail: Any, index: Index | None) -> None:
        self.op, self.dtype, self.args, self.index = op, dtype, args, index
        # Floats are interned by their text, since 0.0 == -0.0 and nan != nan.
        self.detail: Any = float.fromhex(detail) if op == "constant" and isinstance(detail, str) else detail
        self.inputs = args if index is None else args + indirect_values(index)  # all the values that it needs

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __neg__, __invert__ = _operator("neg"), _operator("not")

    def __repr__(self) -> str:
        return f"<{self.op}: {dtype_name(self.dtype)}>"


class Argument(NamedTuple):
    """A pointer that a kernel takes. Before fusion is done, loads and stores name a `schedule.Buffer` instead."""

    position: int
    dtype: torch.dtype


class ScalarArgument(NamedTuple):
    """A Python float or bool that is known only at run time. Kernels take it as a float64."""

    name: str


class Mode(enum.Enum):
    # No two iterations write one element. If the index has no reduced variable, it is written once per row.
    SET = "="
    # Iterations that differ in the parallel dims never collide. Others may, and then take effect in order.
    SCATTER = "<-"
    SCATTER_ADD = "+="
    # The element, indexed by reduced variables only, is set to the sum over the parallel dims. Float32 or float64.
    COLUMN_SUM = "= column sum of"


class Store(NamedTuple):
    target: Any  # an `Argument`, of the value's dtype
    address: Index
    value: Scalar
    mode: Mode = Mode.SET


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


@memoised
def indirect_values(index: Index) -> tuple[Scalar, ...]:
    """In the order of their strides, which is the same in every process."""
    by_stride = sorted(terms(index), key=lambda term: (len(term[0]), term[1]))
    inside = (atom for monomial, _ in by_stride for factor in monomial for atom in factor.atoms)
    return tuple(dict.fromkeys(atom.value for atom in inside if isinstance(atom, Indirect)))


def roots(stores: Iterable[Store], checks: Iterable[Scalar] = (), result: Scalar | None = None) -> list[Scalar]:
    stored = [value for store in stores for value in (*indirect_values(store.address), store.value)]
    return [*stored, *checks, *([result] if result else [])]


def in_order(wanted: Iterable[Scalar]) -> list[Scalar]:
    """The given values and all that they need, each after its inputs."""
    done: dict[Scalar, None] = {}
    stack = list(wanted)[::-1]
    while stack:
        value = stack[-1]
        for source in value.inputs:
            if source not in done:
                stack.append(source)
                break
        else:
            done[stack.pop()] = None
    return list(done)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
            parts.insert(
                0, element(value.detail, value.index) if value.detail else text(value.index, names.__getitem__)
            )
        elif value.detail is not None:
            parts.insert(0, value.detail.name if value.op == "scalar" else str(value.detail))
        yield f"  {name}: {dtype_name(value.dtype)} = {value.op}({', '.join(parts)})"
    for store in kernel.stores:
        yield f"  {element(store.target, store.address)} {store.mode.value} {names[store.value]}"
    yield from (f"  check {names[check]}" for check in kernel.checks)
    if kernel.result:
        yield f"  return {names[kernel.result]}"
