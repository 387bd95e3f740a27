"""The iteration space of a reduction: some dims of a tensor are kept, and the others make up its rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch

from framejit.compiler import ops
from framejit.compiler.index import Index, dot, hint, product
from framejit.compiler.layout import Layout, Sizes, dim_order, positions
from framejit.compiler.lowering.context import Context, Position, require, variables
from framejit.compiler.lowering.elements import maximum, minimum, wrap_dim
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.ops import Scalar

_UNROLLED = 3  # elements


class Rows:
    """Build values over `index`, `reduce` them (in as many stages as needed), and `keep` what each row comes to."""

    def __init__(
        self,
        cx: Context,
        sizes: Sizes,
        dims: Sequence[int],
        order: Sequence[int] | None = None,
        unroll: int = _UNROLLED,
    ) -> None:
        # A guard may have made such a size 1 in the result, where it then has no variable.
        require(all(size == 1 or hint(size) != 1 for size in sizes))
        self._cx, self._order = cx, order
        self._dims = [dim for dim in sorted(dims) if dim < len(sizes)]
        self._kept_sizes = tuple(1 if dim in dims else size for dim, size in enumerate(sizes))
        self.index = positions(sizes)
        self.reduced = variables(self.index[dim] for dim in self._dims)
        self.parallel = variables(positions(self._kept_sizes))
        self.count = product(variable.size for variable in self.reduced)
        self._is_unrolled = isinstance(self.count, int) and self.count <= unroll

    @staticmethod
    def of(cx: Context, x: Operand, dims: Sequence[int] | int | None) -> Rows:
        """Along the given dims of a tensor; none means all."""
        given = [dims] if isinstance(dims, int) else dims or range(x.rank)
        wrapped = {wrap_dim(dim, x.rank) for dim in given}
        require(len(wrapped) == len(given))
        return Rows(cx, x.sizes, sorted(wrapped), dim_order(x.strides))

    @property
    def position(self) -> Index:
        """The number of an element within its row, in row-major order."""
        sizes = [variable.size for variable in self.reduced]
        return dot(self.reduced, Layout.dense(sizes, torch.int64).strides)

    def reduce(self, combiner: str, value: Scalar) -> Scalar:
        if not self._is_unrolled:
            return ops.reduce(combiner, value)
        total = ops.identity(combiner, value.dtype) if combiner == "add" else None  # so that -0.0 sums to 0.0
        for point in itertools.product(*(range(int(variable.size)) for variable in self.reduced)):  # type: ignore[arg-type]
            term = ops.Rewriter(dict(zip(self.reduced, point, strict=True))).value(value)
            total = term if total is None else ops.apply(combiner, total, term)
        assert total
        return total

    def mean(self, value: Scalar) -> Scalar:
        return self.reduce("add", value) / ops.cast(ops.index(self.count), value.dtype)

    def moments(self, value: Scalar) -> tuple[Scalar, Scalar]:
        """The mean and the biased variance. A second pass measures and removes the rounding error of the first mean."""
        estimate = self.mean(value)
        deviation = value - estimate
        error = self.mean(deviation)
        excess = minimum(error * error, torch.finfo(value.dtype).max)  # a variance that overflows stays infinite
        return estimate + error, maximum(self.mean(deviation * deviation) - excess, 0)

    def keep(self, value: Scalar) -> Operand:
        """One value per row, as a tensor whose reduced dims have size 1."""
        cx = self._cx
        layout = Layout.dense(self._kept_sizes, value.dtype, self._order)
        if self._is_unrolled:
            return cx.pointwise(lambda _: value, layout)
        address = dot(positions(layout.sizes), layout.strides)
        return cx.stored(cx.compute(layout, self.parallel, self.reduced, address, value))

    def shared(self, value: Scalar) -> Scalar:
        """One value per row, for a formula on the row's elements to use."""
        kept = self.keep(value)
        return (kept if self.count == 1 else self._cx.reused(kept)).load(self.index)

    def result(
        self, value: Scalar, layout: Layout | None = None, then: Callable[[Scalar], Scalar] = lambda value: value
    ) -> Operand:
        """One value per row, as a result of the operator, with or without its dims of size 1."""
        kept = self.keep(value)

        def element(index: Position) -> Scalar:
            given = iter(variables(index))
            return then(kept.load([0 if size == 1 else next(given) for size in kept.sizes]))

        return self._cx.pointwise(element, layout)
