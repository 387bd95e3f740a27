"""Writes the body of one Triton function: the positions in a tile, and values, stores and checks on them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch

from framejit.compiler import ops
from framejit.compiler.gpu import spelling
from framejit.compiler.gpu.space import Space
from framejit.compiler.gpu.tiling import Tiling
from framejit.compiler.index import Index, Var, fixed_part, terms
from framejit.compiler.ir import Kernel, Mode, Store
from framejit.compiler.ops import Scalar, indirect_values

Effect = Store | Scalar  # a value is a check


def needs_of(effect: Effect) -> tuple[Scalar, ...]:
    return (*indirect_values(effect.address), effect.value) if isinstance(effect, Store) else (effect,)


class Formulas:
    """A value keeps only the axes that it varies along, and Triton broadcasts it."""

    def __init__(self, kernel: Kernel, is_wide: bool) -> None:
        self.kernel = kernel
        self.names = {value: f"v{number}" for number, value in enumerate(kernel.values)}
        self.known: set[Scalar] = set()
        self.index_type = "tl.int64" if is_wide else "tl.int32"
        self.lines: list[str] = []
        self._depth = 1

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def masks(self, variables: Iterable[Var]) -> list[str]:
        """The conditions for these variables being in range."""
        return []

    def index(self, index: Index) -> str:
        return spelling.index(index, lambda value: f"{self.names[value]}.to({self.index_type})")

    def define(self, value: Scalar, source: str) -> None:
        self.line(f"{self.names[value]} = {source}")
        self.known.add(value)

    def missing(self, wanted: Iterable[Scalar]) -> list[Scalar]:
        """What has yet to be computed for these values, in order."""
        needed = set(wanted) - self.known
        for value in reversed(self.kernel.values):
            if value in needed:
                needed.update(source for source in value.inputs if source not in self.known)
        return [value for value in self.kernel.values if value in needed]

    def compute(self, wanted: Iterable[Scalar]) -> None:
        for value in self.missing(wanted):
            self.define(value, self._source(value))

    def _source(self, value: Scalar) -> str:
        operands = [self.names[arg] for arg in value.args]
        match value.op:
            case "constant":
                return spelling.constant(value)
            case "scalar":
                return str(value.detail.name)
            case "parameter":
                return f"p{value.detail}"
            case "index":
                return f"({self.index(value.index or 0)}).to(tl.int64)"
            case "nonnegative":
                return self._nonnegative(value.index or 0)
            case "load":
                return self._load(value, operands)
            case "cast":
                return spelling.cast(operands[0], value.args[0].dtype, value.dtype)
        return spelling.operation(value.op, value.dtype, *operands)

    def _nonnegative(self, index: Index) -> str:
        """Triton keeps a masked load vectorised only if the mask compares a rising position with a fixed number."""
        fixed = fixed_part(index)
        if all(scale < 0 for _, scale in terms(index - fixed)) and index != fixed:
            return f"{self.index(fixed - index)} < {self.index(fixed + 1)}"
        return f"{self.index(index - fixed)} >= {self.index(-fixed)}" if index != fixed else f"{self.index(index)} >= 0"

    def _load(self, value: Scalar, condition: list[str]) -> str:
        address = f"a{value.detail.position} + ({self.index(value.index or 0)})"
        if condition and not self.kernel.variables_of(value.index or 0):
            address = f"tl.broadcast({address}, {condition[0]})[0]"
        masks = self.masks(self.kernel.variables[value]) + condition
        return f"tl.load({address}{masked(masks)}{', other=0' * bool(condition)})"


class TileFunction(Formulas):
    """Formulas on a tile of a kernel's table, with its reductions, stores and checks."""

    def __init__(self, space: Space, tiling: Tiling) -> None:
        super().__init__(space.kernel, tiling.is_wide)
        self.space, self.tiling = space, tiling
        self.tile = f"({tiling.rows}, {tiling.columns})" if space.column else f"({tiling.rows},)"
        self.combiners: dict[str, str] = {}

    @contextlib.contextmanager
    def loop(self, variable: Var, start: str, step: str) -> Iterator[None]:
        """Moves the tile along an axis. What the body computes is unknown after it."""
        self.line(f"for start in range({start}, {self.index(variable.size)}, {step}):")
        known, self._depth = set(self.known), self._depth + 1
        self.position(variable, "start")
        yield
        self.known, self._depth = known, self._depth - 1

    def position(self, variable: Var, start: str) -> None:
        axis = "" if self.space.column is None else "[:, None]" if variable is self.space.row else "[None, :]"
        self.line(f"{variable} = {start} + tl.arange(0, {self._block(variable)}).to({self.index_type}){axis}")
        if self.masks([variable]):
            self.line(f"in_{variable} = {variable} < {self.index(variable.size)}")

    def _block(self, variable: Var) -> int:
        return self.tiling.rows if variable is self.space.row else self.tiling.columns

    def masks(self, variables: Iterable[Var]) -> list[str]:
        """The conditions for being inside the table, along those axes where a tile may hang over its edge."""
        ragged = (v for v in variables if not isinstance(v.size, int) or v.size % self._block(v) or not v.size)
        return sorted(f"in_{variable}" for variable in ragged)

    def _source(self, value: Scalar) -> str:
        if value.op == "reduce":
            return self.reduced(self.terms(value), value.detail, value.dtype)
        return self._scan(value) if value.op == "scan" else super()._source(value)

    def terms(self, value: Scalar) -> str:
        """A whole tile of what a reduction or scan combines, with its identity beyond the end of the row."""
        source = self.names[value.args[0]]
        if self.masks(self.kernel.reduced):
            source = f"tl.where(in_column, {source}, {spelling.constant(ops.identity(value.detail, value.dtype))})"
        return f"tl.broadcast_to({source}, {self.tile})"

    def reduced(self, tile: str, combiner: str, dtype: torch.dtype, axis: int = 1) -> str:
        return f"tl.reduce({tile}, {axis}, {self._combiner(combiner, dtype)}, keep_dims=True)"

    def _combiner(self, op: str, dtype: torch.dtype) -> str:
        name = f"{op}_{'floats' if dtype.is_floating_point else 'integers'}"
        self.combiners[name] = f"def {name}(a, b):\n    return {spelling.operation(op, dtype, 'a', 'b')}"
        return name

    def _scan(self, value: Scalar) -> str:
        """In a loop, `<name>_carry` holds what the earlier tiles came to."""
        name, op, terms = self.names[value], value.detail, self.terms(value)
        scanned = f"tl.associative_scan({terms}, 1, {self._combiner(op, value.dtype)})"
        if not self.tiling.loops:
            return scanned
        self.line(f"{name}_before = {name}_carry")
        total = self.reduced(terms, op, value.dtype)
        self.line(f"{name}_carry = {spelling.operation(op, value.dtype, f'{name}_before', total)}")
        return spelling.operation(op, value.dtype, f"{name}_before", scanned)

    def is_per_row(self, effect: Effect) -> bool:
        if isinstance(effect, Store) and (
            effect.mode is not Mode.SET or self.space.column in self.kernel.variables_of(effect.address)
        ):
            return False
        return all(self.space.column not in self.kernel.variables[value] for value in needs_of(effect))

    def perform(self, effects: Iterable[Effect]) -> None:
        """Stores and checks, after every load that they need."""
        effects = list(effects)
        self.compute(value for effect in effects for value in needs_of(effect))
        stored = {effect.target for effect in effects if isinstance(effect, Store)}
        if any(value.op == "load" and value.detail in stored for value in self.known):
            self.line("tl.debug_barrier()")  # Triton may have another thread load an element than stores it
        for effect in effects:
            per_row = self.space.column is None or self.is_per_row(effect)
            masks = self.masks(self.kernel.parallel if per_row else self.kernel.parallel + self.kernel.reduced)
            if isinstance(effect, Store):
                self._store(effect, f"({self.tiling.rows}, 1)" if per_row and self.space.column else self.tile, masks)
            else:
                message = "index out of range, or another value that the operator cannot take"
                self.line(f'tl.device_assert({self.names[effect]}, "{message}"{masked(masks)})')

    def _store(self, store: Store, shape: str, masks: list[str]) -> None:
        address = f"tl.broadcast_to(a{store.target.position} + ({self.index(store.address)}), {shape})"
        arguments = f"{address}, {self.names[store.value]}{masked(masks)}"
        is_sum = store.mode is Mode.SCATTER_ADD
        self.line(f'tl.atomic_add({arguments}, sem="relaxed")' if is_sum else f"tl.store({arguments})")


def masked(conditions: list[str]) -> str:
    return f", mask={' & '.join(conditions)}" if conditions else ""
