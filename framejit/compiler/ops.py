"""The values of the loop IR, and how to build and rewrite them. Every builder checks its dtypes."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from framejit.compiler import index as indexing
from framejit.compiler.index import Atom, Index, Indirect, Size, at_most, intern, memoised, terms
from framejit.support.dtypes import BOOLS, FLOATS, HALVES, INTEGERS, NUMBERS, dtype_name

Number = bool | int | float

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
        return apply(op, *(operands[::-1] if swapped else operands))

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
        # Floats are interned by their bits, since 0.0 == -0.0 and nan != nan.
        self.detail: Any = struct.unpack("d", detail)[0] if isinstance(detail, bytes) else detail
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


class ScalarArgument(NamedTuple):
    """A Python float or bool that is known only at run time. Kernels take it as a float64."""

    name: str


@memoised
def indirect_values(index: Index) -> tuple[Scalar, ...]:
    """In the order of their strides, which is the same in every process."""
    by_stride = sorted(terms(index), key=lambda term: (len(term[0]), term[1]))
    inside = (atom for monomial, _ in by_stride for factor in monomial for atom in factor.atoms)
    return tuple(dict.fromkeys(atom.value for atom in inside if isinstance(atom, Indirect)))


def in_order(wanted: Iterable[Scalar], known: Container[Scalar] = ()) -> list[Scalar]:
    """The given values and all that they need besides the known ones, each after its inputs."""
    done: dict[Scalar, None] = {}
    stack = [value for value in wanted if value not in known][::-1]
    while stack:
        value = stack[-1]
        for source in value.inputs:
            if source not in done and source not in known:
                stack.append(source)
                break
        else:
            done[stack.pop()] = None
    return list(done)


class IllTyped(TypeError):
    """A value of the loop IR would break its typing rules."""


def _make(
    op: str, dtype: torch.dtype, args: tuple[Scalar, ...] = (), detail: Any = None, index: Index | None = None
) -> Scalar:
    return intern(Scalar, op, dtype, args, detail, index)


def _rounded(number: float, dtype: torch.dtype) -> float:
    if dtype == torch.float64 or not math.isfinite(number):
        return number
    if dtype == torch.float32 and abs(number) < 3e38:
        return float(struct.unpack("f", struct.pack("f", number))[0])
    return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


def constant(number: Number, dtype: torch.dtype) -> Scalar:
    """The number as a C cast would give it."""
    if dtype.is_floating_point:
        return _make("constant", dtype, (), struct.pack("d", _rounded(float(number), dtype)))
    if dtype == torch.bool:
        return _make("constant", dtype, (), bool(number))
    bits = 8 * dtype.itemsize
    lowest = -(1 << bits - 1) if dtype.is_signed else 0
    return _make("constant", dtype, (), (int(number) - lowest) % (1 << bits) + lowest)


TRUE, FALSE = constant(True, torch.bool), constant(False, torch.bool)


def scalar(name: ScalarArgument) -> Scalar:
    return _make("scalar", torch.float64, (), name)


def parameter(position: int, dtype: torch.dtype) -> Scalar:
    return _make("parameter", dtype, (), position)


def index(expression: Index) -> Scalar:
    if isinstance(expression, int):
        return constant(expression, torch.int64)
    return _make("index", torch.int64, index=expression)


def nonnegative(expression: Index) -> Scalar:
    if at_most(0, expression):
        return TRUE
    return FALSE if at_most(expression, -1) else _make("nonnegative", torch.bool, index=expression)


def in_range(position: Index, size: Index) -> Scalar:
    return apply("and", nonnegative(position), nonnegative(size - 1 - position))


def indirect(value: Scalar, size: Index) -> Index:
    """A position from data, forced into `range(size)` so that it is safe to use even before it has been checked."""
    if size == 1:
        return 0
    if value.op == "index" and value.index is not None and indexing.within(value.index, size):
        return value.index
    if value.op == "constant" and indexing.within(value.detail, size):
        return int(value.detail)
    last = index(size - 1)
    # Twice as many fit a vector, and AVX2 has no minimum of int64.
    if value.dtype == torch.int32 or indexing.at_most(size, (1 << 31) - 1):
        last = cast(index(indexing.minimum(size - 1, (1 << 31) - 1)), torch.int32)
    clamped = apply("minimum", apply("maximum", cast(value, last.dtype), 0), last)
    return intern(Indirect, cast(clamped, torch.int64), size)


def load(source: Any, address: Index, mask: Scalar = TRUE) -> Scalar:
    """The addresses of complex memory count its floats."""
    dtype = source.dtype.to_real()
    if mask is FALSE:
        return constant(0, dtype)
    return _make("load", dtype, () if mask is TRUE else (mask,), source, address)


def _as_values(operands: Sequence[Scalar | Number]) -> tuple[Scalar, ...]:
    """Numbers take the dtype of the values beside them."""
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Scalar)}
    if len(dtypes) != 1:
        raise IllTyped(f"mixed dtypes in {operands}")
    (dtype,) = dtypes
    return tuple([operand if isinstance(operand, Scalar) else constant(operand, dtype) for operand in operands])


def apply(op: str, *operands: Scalar | Number) -> Scalar:
    """One of `OPERATIONS`."""
    args = _as_values(operands)
    dtype = args[0].dtype
    count, dtypes = OPERATIONS[op]
    if len(args) != count or dtype not in dtypes:
        raise IllTyped(f"{op} of {args}")
    if (simpler := _simplify(op, args)) is not None:
        return simpler
    return _make(op, torch.bool if op in COMPARISONS else dtype, args)


def _as_small_index(value: Scalar) -> Index | None:
    """Small constants, positions and sizes, whose sums cannot wrap around."""
    if value.op == "constant":
        return value.detail if abs(value.detail) < 1 << 31 else None
    if value.op != "index" or value.index is None or abs(indexing.hint(value.index)) >= 1 << 31:
        return None
    symbols = [atom for atom in indexing.atoms(value.index) if isinstance(atom, Size)]
    return value.index if all(size.lower is not None for size in symbols) else None


def _simplify(op: str, args: tuple[Scalar, ...]) -> Scalar | None:
    """Only rewrites that keep every bit, of NaNs and signed zeros too."""
    left, right = args[0], args[-1]
    if left.dtype == torch.bool:
        if op == "not":
            return {TRUE: FALSE, FALSE: TRUE}.get(left)
        if op != "xor":
            neutral, absorbing = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
            if left is neutral or left is right or right is absorbing:
                return right
            return left if right is neutral or left is absorbing else None
    elif op in ("mul", "div") and right.op == "constant" and right.detail == 1:
        return left
    elif op in ("add", "sub", "lt", "le") and left.dtype == torch.int64:
        # Masks made from `arange` become conditions on loop variables.
        a, b = _as_small_index(left), _as_small_index(right)
        if a is not None and b is not None:
            if op in COMPARISONS:
                return nonnegative(b - a - (op == "lt"))
            return index(a + b if op == "add" else a - b)
    return None


def where(condition: Scalar, chosen: Scalar | Number, otherwise: Scalar | Number) -> Scalar:
    chosen, otherwise = _as_values((chosen, otherwise))
    if condition.dtype != torch.bool:
        raise IllTyped(f"where on {condition}")
    if condition is TRUE or chosen is otherwise:
        return chosen
    return otherwise if condition is FALSE else _make("where", chosen.dtype, (condition, chosen, otherwise))


def cast(value: Scalar, dtype: torch.dtype) -> Scalar:
    if value.dtype == dtype:
        return value
    if value.op == "constant" and (dtype.is_floating_point or abs(value.detail) < 1 << 31):
        return constant(value.detail, dtype)
    if torch.float32 not in (value.dtype, dtype) and (value.dtype in HALVES or dtype in HALVES):
        return cast(cast(value, torch.float32), dtype)
    if value.op == "cast" and value.args[0].dtype == dtype and dtype in HALVES:
        return value.args[0]
    return _make("cast", dtype, (value,))


def bitcast(value: Scalar, dtype: torch.dtype) -> Scalar:
    if value.dtype.itemsize != dtype.itemsize or torch.bool in (value.dtype, dtype):
        raise IllTyped(f"bitcast of {value} to {dtype}")
    return value if value.dtype == dtype else _make("bitcast", dtype, (value,))


def _combine(op: str, combiner: str, value: Scalar) -> Scalar:
    if combiner not in REDUCTIONS or value.dtype not in OPERATIONS[combiner][1]:
        raise IllTyped(f"{op} of {value} by {combiner}")
    return _make(op, value.dtype, (value,), combiner)


def reduce(combiner: str, value: Scalar) -> Scalar:
    return _combine("reduce", combiner, value)


def scan(combiner: str, value: Scalar) -> Scalar:
    return _combine("scan", combiner, value)


def identity(combiner: str, dtype: torch.dtype) -> Scalar:
    """What a reduction starts from."""
    if combiner not in ("maximum", "minimum"):
        return constant({"add": 0, "or": 0, "mul": 1, "and": -1}[combiner], dtype)
    if dtype.is_floating_point:
        return constant(-math.inf if combiner == "maximum" else math.inf, dtype)
    return constant(torch.iinfo(dtype).min if combiner == "maximum" else torch.iinfo(dtype).max, dtype)


class Rewriter:
    """Copies values with atoms replaced. `on_load(source, address, mask)` and `on_scalar` may replace those too."""

    def __init__(
        self,
        replacements: Mapping[Any, Index],
        on_load: Callable[[Any, Index, Scalar], Scalar] = load,
        on_scalar: Callable[[ScalarArgument], Scalar] = scalar,
    ) -> None:
        self._replacements: dict[Atom, Index] = dict(replacements)
        self._on_load, self._on_scalar = on_load, on_scalar
        self._copies: dict[Scalar, Scalar] = {}

    def value(self, root: Scalar) -> Scalar:
        if root not in self._copies:
            self.values(in_order([root]))
        return self._copies[root]

    def values(self, ordered: Iterable[Scalar]) -> None:
        """Copy these ahead of need; each comes after its inputs."""
        copies = self._copies
        for value in ordered:
            if value not in copies:
                copies[value] = self._copy(value)

    def index(self, expression: Index) -> Index:
        if indirect_values(expression):
            for atom in indexing.atoms(expression):
                if isinstance(atom, Indirect) and atom not in self._replacements:
                    size = indexing.substitute(atom.size, self._replacements)
                    self._replacements[atom] = intern(Indirect, self.value(atom.value), size)
        return indexing.substitute(expression, self._replacements)

    def _copy(self, value: Scalar) -> Scalar:
        op = value.op
        args = tuple([self._copies[arg] for arg in value.args])
        if value.index is not None:
            expression = self.index(value.index)
            if op == "load":
                return self._on_load(value.detail, expression, args[0] if args else TRUE)
            return index(expression) if op == "index" else nonnegative(expression)
        if op == "scalar":
            return self._on_scalar(value.detail)
        if args == value.args:
            return value
        if op == "where":
            return where(*args)
        if op == "cast":
            return cast(args[0], value.dtype)
        if op in OPERATIONS and (simpler := _simplify(op, args)) is not None:
            return simpler
        return _make(op, value.dtype, args, value.detail)
