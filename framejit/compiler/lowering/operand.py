"""Tensors during lowering: strided windows on storages that are either in memory or still only a formula."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from framejit.compiler import ops
from framejit.compiler.index import Index, atoms, dot, fixed_part, hint, minimum, product, substitute
from framejit.compiler.ir import Mode
from framejit.compiler.layout import Layout, Sizes, affine_strides, positions, unravel
from framejit.compiler.ops import Scalar, in_order, indirect_values
from framejit.compiler.schedule import Buffer, View

# Operations that cost about as much as the load that would replace them.
_FREE = frozenset({"constant", "scalar", "index", "nonnegative", "load", "cast", "bitcast"})
_CHEAP = _FREE | {"where", "and", "or", "not", "eq", "ne", "lt", "le", "add", "sub", "mul", "neg"}
_LARGE = 1 << 16  # elements: past this, storing a tensor pushes others out of the cache


class Patch(NamedTuple):
    """A copy of `base` in which, for each position among `sizes`, an element of `source` is written at `address`."""

    base: Operand
    source: Operand
    sizes: Sizes
    address: Index
    mode: Mode = Mode.SET
    colliding: range = range(0)  # the dims along which addresses can repeat


@dataclass(eq=False)
class Storage:
    """The result of one operator, laid out as eager would lay it out, since views are given in those terms."""

    layout: Layout
    device: torch.device
    buffer: Buffer | None = None
    formula: Scalar | None = None  # the element at `positions(layout.sizes)`; readers inline it until there is a buffer
    operators: tuple[str, ...] = ()  # those that make up the formula
    patch: Patch | None = None
    is_undefined: bool = False  # as from `torch.empty`: any contents will do
    parts: tuple[Storage, ...] = ()  # real and imaginary; a complex storage has these instead of a formula

    @cached_property
    def values(self) -> list[Scalar]:
        return in_order([self.formula] if self.formula else [])

    @property
    def is_free_to_repeat(self) -> bool:
        """Whether computing an element again for each reader costs no more than loading it."""
        if self.buffer or self.is_outer_product:
            return True
        loads = sum(value.op == "load" for value in self.values)
        allowed, limit = (_FREE, 4) if loads else (_CHEAP, 12)
        return loads <= 1 and len(self.values) <= limit and all(value.op in allowed for value in self.values)

    @property
    def is_outer_product(self) -> bool:
        """Whether it is a large product of two tensors that are each far smaller, as a gradient for each sample is."""
        loads = [value for value in self.values if value.op == "load"]
        if self.buffer or len(loads) != 2 or len(self.values) > 4 or self.values[-1].op not in ("mul", "fma"):
            return False
        size = hint(product(self.layout.sizes))
        return size >= _LARGE and all(8 * hint(product(load.detail.sizes)) <= size for load in loads)

    @property
    def is_cheap(self) -> bool:
        """Whether it is a little arithmetic on one tensor of its size, so that storing it would only add traffic."""
        if self.buffer or len(self.values) > 8 or any(value.op not in _CHEAP for value in self.values):
            return False
        everywhere = {at for at in positions(self.layout.sizes) if at != 0}
        return sum(value.op == "load" and everywhere <= atoms(value.index or 0) for value in self.values) <= 1

    def read_from(self, buffer: Buffer) -> None:
        """Take the elements from a buffer that holds them with other strides."""
        self.formula, self.operators = ops.load(buffer, dot(positions(buffer.sizes), buffer.strides)), ()
        self.values = [self.formula]

    @property
    def whole(self) -> Operand:
        return Operand(self, self.layout.sizes, self.layout.strides)


@dataclass(frozen=True, eq=False)
class Operand:
    storage: Storage
    sizes: Sizes
    strides: Sizes
    offset: Index = 0

    @property
    def dtype(self) -> torch.dtype:
        return self.storage.layout.dtype

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def numel(self) -> Index:
        return product(self.sizes)

    @property
    def layout(self) -> Layout:
        return Layout(self.sizes, self.strides, self.dtype)

    @property
    def transposed(self) -> Operand:
        return self.permute((*range(self.rank - 2), -1, -2))

    def permute(self, dims: Sequence[int]) -> Operand:
        return replace(self, sizes=tuple(self.sizes[d] for d in dims), strides=tuple(self.strides[d] for d in dims))

    def unsqueeze(self, dim: int) -> Operand:
        sizes, strides = self.sizes, self.strides
        return replace(self, sizes=(*sizes[:dim], 1, *sizes[dim:]), strides=(*strides[:dim], 1, *strides[dim:]))

    def load(self, index: Sequence[Index], mask: Scalar = ops.TRUE) -> Scalar:
        """The element at an index, broadcasting from the right.

        Where `mask` is false, the index may be out of range: no memory is touched, and the value means nothing.
        """
        storage = self.storage
        own = positions(self.sizes)
        index = tuple(index[len(index) - len(own) :])
        if index != own:
            index = tuple(map(_broadcast, index, self.sizes))
        if storage.buffer:
            return ops.load(storage.buffer, dot(index, self.strides) + self.offset, mask)
        assert storage.formula
        sizes, strides, _ = storage.layout
        if (self.sizes, self.strides, self.offset) != (sizes, strides, 0):
            # Unravel first and substitute after, while the ranges of the variables still simplify it.
            given = dict(zip(own, index, strict=True))
            index = tuple(substitute(at, given) for at in unravel(dot(own, self.strides) + self.offset, sizes, strides))
        if index == positions(sizes) and mask is ops.TRUE:
            return storage.formula

        def masked(source: Any, address: Index, inner: Scalar) -> Scalar:
            return ops.load(source, address, ops.apply("and", inner, mask))

        rewriter = ops.Rewriter(dict(zip(positions(sizes), index, strict=True)), masked)
        rewriter.values(storage.values)
        return rewriter.value(storage.formula)

    def strides_read(self, defaults: Sizes) -> list[tuple[Buffer, Sizes]]:
        """The buffers that it reads by strides and without broadcasting, and how. See `affine_strides`."""
        own = positions(self.sizes)
        loads = (value for value in in_order([self.load(own)]) if value.op == "load")
        found = ((load.detail, affine_strides(load.index or 0, own, defaults)) for load in loads)
        return [(buffer, strides) for buffer, strides in found if strides and 0 not in strides]

    def as_view(self) -> View | None:
        """Its elements where they already lie, if strides can describe that: a copy of a view is just that view."""
        if self.storage.buffer:
            return View(self.storage.buffer, self.sizes, self.strides, self.offset)
        if len(self.storage.values) != 1 or 0 in self.sizes:
            return None
        own = positions(self.sizes)
        value = self.load(own)
        is_plain_load = value.op == "load" and value.detail.dtype == value.dtype
        if not is_plain_load or value.index is None or indirect_values(value.index):
            return None
        strides = affine_strides(value.index, own, self.strides)
        return None if strides is None else View(value.detail, self.sizes, strides, fixed_part(value.index))


def _broadcast(at: Index, size: Index) -> Index:
    """An expression such as `n // 3` may be 1 only because a guard says so."""
    return 0 if size == 1 else minimum(at, size - 1) if hint(size) == 1 else at
