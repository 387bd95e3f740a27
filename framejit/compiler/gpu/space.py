"""Sees every kernel as a table: its parallel dims run down the rows, and its reduced dims along the columns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from framejit.compiler import index as indexing
from framejit.compiler.index import Apply, Atom, Index, Indirect, Size, Var, hint, product, stride, var
from framejit.compiler.ir import Kernel, Mode
from framejit.compiler.ops import Scalar

_SHORTEST_TRANSPOSED_DIM = 8


class Space:
    """`kernel` is the given one over the variables `row` and, unless it is plain pointwise, `column`."""

    def __init__(self, kernel: Kernel) -> None:
        rows, columns = kernel.parallel, kernel.reduced
        self.needs_whole_rows = any(value.op in ("reduce", "scan") for value in kernel.values)
        self.has_scan = any(value.op == "scan" for value in kernel.values)
        is_pointwise = not (columns or self.needs_whole_rows or any(s.mode is Mode.COLUMN_SUM for s in kernel.stores))
        across = _transposed_dim(kernel) if is_pointwise else None
        if across is not None:
            rows, columns = (*(dim for dim in rows[:-1] if dim is not across), across), rows[-1:]
        self.is_transposing = across is not None
        self.runs_down_rows = bool(rows and columns) and _runs_along(kernel, rows[-1], columns)
        self.row = var("row", product(dim.size for dim in rows))
        self.column = var("column", product(dim.size for dim in columns)) if columns or not is_pointwise else None
        flat = _unravelled(self.row, rows) | _unravelled(self.column or 0, columns)
        self.kernel = kernel.rewritten(flat, parallel=(self.row,), reduced=(self.column,) if self.column else ())
        self.column_sums = [store for store in self.kernel.stores if store.mode is Mode.COLUMN_SUM]

    @cached_property
    def last_stage(self) -> int:
        return max(self.kernel.stages.values(), default=0)

    @cached_property
    def softmax_sums(self) -> dict[Scalar, Scalar]:
        """Each sum of `exp(x - peak)` where `peak` is the row's largest `x`, with that peak."""
        found = {}
        for total in self.kernel.values:
            if _is_reduction(total, "add") and total.args[0].op == "exp" and total.args[0].args[0].op == "sub":
                x, peak = total.args[0].args[0].args
                if _is_reduction(peak, "maximum") and peak.args[0] is x:
                    found[total] = peak
        return found

    @cached_property
    def measure(self) -> Callable[..., tuple[int, int, int]]:
        """From the kernel's sizes to the number of rows, of columns, and a bound on all its index arithmetic."""
        rows, columns = self.row.size, self.column.size if self.column else 1
        return _of_sizes(self.kernel, f"({rows}, {columns}, {_reach(self.kernel, rows, columns, rows * columns)})")


def _is_reduction(value: Scalar, combiner: str) -> bool:
    return value.op == "reduce" and value.detail == combiner


def measurer(kernel: Kernel) -> Callable[..., int]:
    """From the kernel's sizes to a bound on all its index arithmetic."""
    return _of_sizes(kernel, _reach(kernel, 0))


def _of_sizes(kernel: Kernel, expression: str) -> Callable[..., Any]:
    return eval(f"lambda {', '.join(size.name for size in kernel.sizes)}: {expression}")  # type: ignore[no-any-return]


def _reach(kernel: Kernel, *others: Index) -> str:
    parts = [part for index in (*kernel.indices, *others) for part in _with_operands(index)]
    return f"max(0, {', '.join(dict.fromkeys(map(_magnitude, parts)))})"


def _unravelled(counter: Index, dims: Sequence[Var]) -> dict[Var, Index]:
    found: dict[Var, Index] = {}
    for dim in reversed(dims):
        if dim is dims[0] or dim.size == 0:
            found[dim] = counter
        else:
            counter, found[dim] = counter // dim.size, counter % dim.size
    return found


def _addresses(kernel: Kernel) -> list[Index]:
    loaded = [value.index for value in kernel.values if value.op == "load" and value.index is not None]
    return loaded + [store.address for store in kernel.stores]


def _transposed_dim(kernel: Kernel) -> Var | None:
    """An outer dim along which some access is contiguous, although it jumps along the innermost one."""
    long_dims = [dim for dim in kernel.parallel if hint(dim.size) >= _SHORTEST_TRANSPOSED_DIM]
    if long_dims and long_dims[-1] is kernel.parallel[-1]:
        for address in _addresses(kernel):
            if stride(address, long_dims[-1]) not in (0, 1, -1):
                for dim in long_dims[:-1]:
                    if stride(address, dim) == 1:
                        return dim
    return None


def _runs_along(kernel: Kernel, dim: Var, columns: Sequence[Var]) -> bool:
    """Whether the accesses that cover the whole table are mostly contiguous along this dim, and not along a row."""
    full = [at for at in _addresses(kernel) if dim in indexing.atoms(at) and not indexing.atoms(at).isdisjoint(columns)]
    return sum((stride(at, dim) == 1) - (stride(at, columns[-1]) == 1) for at in full) > 0


def _with_operands(index: Index) -> Iterator[Index]:
    yield index
    for atom in indexing.atoms(index):
        if isinstance(atom, Apply):
            yield from (atom.left, atom.right)


def _magnitude(index: Index) -> str:
    """Python source for a number that no partial sum or product of the index exceeds."""
    products = ("*".join([str(abs(scale)), *map(_atom_magnitude, atoms)]) for atoms, scale in indexing.terms(index))
    return f"({' + '.join(products) or 0})"


def _atom_magnitude(atom: Atom) -> str:
    if isinstance(atom, Size):
        return f"max(abs({atom.name}), 1)"
    if isinstance(atom, (Var, Indirect)):
        return f"max({atom.size}, 1)"
    assert isinstance(atom, Apply)
    if atom.op == "//" and not indexing.varies(atom.right):
        return f"({_magnitude(atom.left)} // max({atom.right}, 1) + 1)"
    return _magnitude(atom.right) if atom.op == "%" else f"max({_magnitude(atom.left)}, {_magnitude(atom.right)})"
