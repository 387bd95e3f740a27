"""Functionalisation: which value each tensor holds, as views are taken and written through.

A storage holds one value, that of the tensor that allocated it. A write to a view is scattered back into that value,
and other views are taken again when they are next read.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.aten.record import layouts
from framejit.aten.record.tape import Tape, options_of
from framejit.aten.record.values import TapeValue, Unrecordable
from framejit.shapes import Example
from framejit.support.nested import map_leaves
from framejit.torch_internals import wrappers
from framejit.torch_internals.transforms import is_wrapper

aten = torch.ops.aten

# Views that show the same elements in the same way.
IDENTITIES = (aten.alias.default, aten.detach.default, aten.lift_fresh.default)
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}
# No value is lazily conjugated or negated: these views are computed. Each is its own inverse.
_LAZY = {aten._conj.default: aten._conj_physical.default, aten._neg_view.default: aten.neg.default}
_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze"}


@dataclass(eq=False)
class TapeStorage:
    initial: TapeValue
    value: TapeValue
    born: int  # the tape's last position when it was allocated
    is_input: bool
    written_if: torch.Tensor | bool = True  # False asks to be told whether a call really writes to it

    @property
    def is_written(self) -> bool:
        return self.value is not self.initial


@dataclass(eq=False)
class Alias:
    """A tensor: the root that allocated a storage, or `op(parent, *args)`."""

    tensor: torch.Tensor
    storage: TapeStorage
    parent: Alias | None = None
    op: Any = None
    args: Sequence[Any] = ()
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    is_data: bool = False  # taken by `.data`, so it has a version counter of its own
    value: TapeValue | None = None
    value_from: TapeValue | None = None  # what the storage held when `value` was taken
    stands_for: Alias | None = None  # the tensor that eager has in its place, if it is an operand of a region
    parts: Sequence[Alias] = ()  # of a wrapper subclass, whose own storage holds nothing: the plain tensors inside it

    def lineage(self, is_known: Callable[[Alias], bool] = lambda alias: False) -> list[Alias]:
        """The root, or the nearest known ancestor, and then the views that lead from it to this alias."""
        chain = [self]
        while chain[-1].parent is not None and not is_known(chain[-1]):
            chain.append(chain[-1].parent)
        return chain[::-1]

    @property
    def is_input(self) -> bool:
        return self.parent is None and self.storage.is_input

    @property
    def has_own_layout(self) -> bool:
        """Whether a root's value is laid out like it. Once a root with gaps is written to, its value is dense."""
        return layouts.same_layout(self.storage.value.example, self.tensor)

    @property
    def root(self) -> Alias:
        return self.lineage()[0]

    @property
    def counter(self) -> Alias:
        """The tensor whose version counter it shares."""
        return self.lineage(lambda alias: alias.is_data or alias.op is aten._unsafe_view.default)[0]


class Memory:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.reads: set[Alias] = set()  # where tensors that are read are listed
        self.frozen_before = 0  # storages born before this position on the tape may not be written
        self._aliases: dict[int, Alias] = {}
        self._own_values: dict[tuple[Alias, TapeValue], TapeValue] = {}  # by what the storage held
        self._wrappers: dict[TapeStorage, list[Alias]] = {}  # by the storage of their first part

    def alias(self, tensor: torch.Tensor) -> Alias:
        if (alias := self._aliases.get(id(tensor))) is not None:
            return alias
        if wrappers.has_parts(tensor):
            return self.wrapper(tensor)
        if isinstance(tensor, Example) or is_wrapper(tensor):
            raise Unrecordable("a tensor was made without an operator")
        return self._constant(tensor)

    def known(self, tensors: Collection[torch.Tensor]) -> list[Alias]:
        """A wrapper counts as each that is known and shares its memory, since it may be a view of those."""
        inside = [self.alias(wrappers.plain_parts(tensor)[0]) for tensor in tensors if wrappers.has_parts(tensor)]
        related = [wrapper for part in inside for wrapper in self._wrappers.get(part.storage, ())]
        return related + [self._aliases[id(tensor)] for tensor in tensors if id(tensor) in self._aliases]

    def wrapper(self, tensor: torch.Tensor, is_input: bool = False) -> Alias:
        nothing, parts = self.tape.add(None, (), {}, None), [*map(self.alias, wrappers.plain_parts(tensor))]
        storage = TapeStorage(nothing, nothing, nothing.position, is_input)
        alias = self._aliases[id(tensor)] = Alias(tensor, storage, parts=parts)
        self._wrappers.setdefault(parts[0].storage, []).append(alias)
        return alias

    def allocate(self, tensor: torch.Tensor, value: TapeValue, is_input: bool = False) -> torch.Tensor:
        """Make a tensor the root of a new storage."""
        if layouts.is_lazy(tensor):
            raise Unrecordable("a new tensor is lazily conjugated or negated")
        self._aliases[id(tensor)] = Alias(tensor, TapeStorage(value, value, len(self.tape.values) - 1, is_input))
        return tensor

    def view(self, tensor: torch.Tensor, parent: Alias, op: OpOverload, args: Sequence[Any]) -> torch.Tensor:
        if op is aten.as_strided.default:
            self._require_addressable(parent, args)
        alias = self._aliases[id(tensor)] = Alias(tensor, parent.storage, parent, op, args)
        self._refresh(alias, self.read(parent))
        return tensor

    def retire(self, tensor: torch.Tensor) -> Alias:
        """Hand a tensor's part to a twin, because its sizes or strides are about to change."""
        alias = self.alias(tensor)
        if alias.is_input:
            raise Unrecordable("an input's sizes or strides change")
        twin = alias.tensor = self.tape.shapes.run_operator(aten.alias.default, (tensor,), {})
        self._aliases[id(twin)] = alias
        first = alias.storage.initial
        for value in self.tape.values[(first.args[0] if first.is_item else first).position :]:
            if isinstance(value.example, list | tuple) or value.example is tensor:
                value.example = map_leaves(lambda item: twin if item is tensor else item, value.example)
        return alias

    def own_value(self, alias: Alias) -> TapeValue:
        """For reads of this very tensor and not of its earlier views, which differ once its `.data` is assigned."""
        alias = alias.stands_for or alias
        if (key := (alias, alias.storage.value)) not in self._own_values:
            value = self._value(alias)
            self._own_values[key] = self.tape.add(aten.alias.default, (value,), {}, value.example)
        return self._own_values[key]

    def read_anew(self, alias: Alias) -> TapeValue:
        """From now on the tensor is read through its own value."""
        alias.value, alias.value_from = self.own_value(alias), alias.storage.value
        return alias.value

    def as_computed(self, alias: Alias) -> TapeValue:
        """What the tensor held before `read_anew`."""
        value = self.read(alias)
        return value.args[0] if value is self._own_values.get((alias, alias.storage.value)) else value

    def read(self, alias: Alias) -> TapeValue:
        self.reads.add(alias)
        return self._value(alias)

    def _value(self, alias: Alias) -> TapeValue:
        storage = alias.storage
        if alias.parent is None:
            return alias.value or storage.value
        if alias.value_from is not storage.value:
            first, *views = alias.lineage(lambda ancestor: ancestor.value_from is storage.value)
            value = self._value(first)
            for view in views:
                value = self._refresh(view, value)
        assert alias.value is not None
        return alias.value

    def write(self, alias: Alias, value: TapeValue) -> None:
        """`alias.copy_(value)`."""
        tape, tensor = self.tape, alias.tensor
        if alias.storage.born < self.frozen_before:
            raise Unrecordable("a backward or a subgraph writes to a tensor from outside it")
        root, example = alias.root.tensor, value.example
        if _is_expanded(tensor) or layouts.may_overlap_itself(root):
            raise Unrecordable("a tensor whose elements share memory is written to")
        if options_of(example) != options_of(tensor) or not layouts.same(example.shape, tensor.shape):
            value = tape.conform(value, layouts.dense(tape.shapes, tensor, layouts.dimension_order(tensor)))
        while alias.parent is not None:
            alias, value = self._scatter(alias, alias.parent, value)
        alias.storage.value = tape.conform(value, layouts.dense_like(tape.shapes, alias.tensor))
        alias.storage.written_if = True

    def _constant(self, real: torch.Tensor) -> Alias:
        """A tensor with data, such as `torch.tensor` makes. Each call gets a copy, which it may write to."""
        tape, example = self.tape, self.tape.shapes.fresh_like(real)
        if real.numel() == 0:
            value = tape.empty(example)
        elif real.numel() == 1 and not real.is_complex():
            value = tape.full(example, real.item())
        else:
            constant = tape.input(tape.shapes.fresh_like(real))
            constant.constant = real
            value = tape.copy(constant, example)
        return self.alias(self.allocate(example, value))

    def _require_addressable(self, alias: Alias, args: Sequence[Any]) -> None:
        root, has_offset = alias.root, len(args) > 2 and args[2] is not None
        if layouts.is_lazy(alias.tensor) or not layouts.is_dense(root.tensor) or (has_offset and root.storage.is_input):
            raise Unrecordable("as_strided addresses memory whose layout is not fixed")

    def _refresh(self, alias: Alias, parent_value: TapeValue) -> TapeValue:
        assert alias.parent is not None
        if alias.op in IDENTITIES:
            value = parent_value
        elif alias.op in _LAZY:
            value = self.tape.call(_LAZY[alias.op], parent_value)
        elif alias.op is aten.as_strided.default:
            value = self._strided_view(alias)
        elif layouts.same_layout(parent_value.example, alias.parent.tensor):
            value = self.tape.record(alias.op, (parent_value, *alias.args), {}, alias.tensor)
        else:
            value = self.tape.call(alias.op, parent_value, *alias.args)
        alias.value, alias.value_from = value, alias.storage.value
        return value

    def _strided_view(self, alias: Alias) -> TapeValue:
        tape, tensor, root, whole = self.tape, alias.tensor, alias.root.tensor, alias.storage.value
        if covers(tensor, root):  # the backward of a write through a view takes many of these
            order = layouts.dimension_order(tensor)
            flat = tape.call(aten.permute.default, whole, layouts.dimension_order(root))
            shaped = tape.reshape(flat, [tensor.shape[dim] for dim in order])
            return tape.call(aten.permute.default, shaped, _inverse(order))
        if tensor.dtype is not root.dtype or not _fits(tensor, root):
            raise Unrecordable("as_strided reaches outside the tensor that it was given")
        return tape.record(aten.as_strided.default, (self._addressable(whole), *_address(tensor)), {}, tensor)

    def _addressable(self, whole: TapeValue) -> TapeValue:
        """A storage's value, certain to start at offset zero."""
        return self.tape.copy(whole) if whole.is_view or whole.target is None else whole

    def _scatter(self, alias: Alias, parent: Alias, value: TapeValue) -> tuple[Alias, TapeValue]:
        """An ancestor of the alias, and what it holds once the alias holds `value`."""
        tape, op = self.tape, alias.op
        may_be_whole = op in (aten.slice.Tensor, aten.expand.default)
        if op in IDENTITIES or (may_be_whole and layouts.same_layout(alias.tensor, parent.tensor)):
            return parent, value
        if op in _SCATTERS:
            old = self.read(parent)
            example = layouts.dense_like(tape.shapes, old.example)
            return parent, tape.add(_SCATTERS[op], (old, value, *alias.args), {}, example)
        if op in (aten.t.default, aten.transpose.int):
            return parent, tape.call(op, value, *alias.args)
        if op in _LAZY:
            return parent, tape.call(_LAZY[op], value)
        if op is aten.permute.default:
            return parent, tape.call(op, value, _inverse([dim % value.example.dim() for dim in alias.args[0]]))
        if op is aten.view.dtype:
            contiguous = tape.reshape(value, value.example.shape)
            return parent, tape.call(op, contiguous, parent.tensor.dtype)
        if op.overloadpacket.__name__ in _RESHAPES:
            return parent, tape.reshape(value, parent.tensor.shape)
        return self._scatter_strided(alias, value)

    def _scatter_strided(self, alias: Alias, value: TapeValue) -> tuple[Alias, TapeValue]:
        tape, tensor, root = self.tape, alias.tensor, alias.root
        self._require_addressable(alias, ())
        if covers(tensor, root.tensor):
            order = layouts.dimension_order(root.tensor)
            flat = tape.call(aten.permute.default, value, layouts.dimension_order(tensor))
            shaped = tape.reshape(flat, [root.tensor.shape[dim] for dim in order])
            return root, tape.call(aten.permute.default, shaped, _inverse(order))
        if tensor.dtype is not root.tensor.dtype or layouts.may_overlap_itself(tensor):
            raise Unrecordable(f"a write through {alias.op}")
        arguments = (self._addressable(alias.storage.value), value, *_address(tensor))
        return root, tape.add(aten.as_strided_scatter.default, arguments, {}, tape.shapes.fresh_like(root.tensor))


def covers(view: torch.Tensor, root: torch.Tensor) -> bool:
    """Whether a view shows every element of its root, once."""
    return (
        view.dtype is root.dtype
        and not layouts.is_lazy(view)
        and layouts.same([view.numel(), view.storage_offset()], [root.numel(), 0])
        and layouts.is_dense(view)
        and layouts.is_dense(root)
    )


def _address(tensor: torch.Tensor) -> tuple[Any, ...]:
    return list(tensor.shape), list(tensor.stride()), tensor.storage_offset()


def _fits(view: torch.Tensor, root: torch.Tensor) -> bool:
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return bool(view.numel() == 0 or view.storage_offset() + last < root.numel())


def _is_expanded(tensor: torch.Tensor) -> bool:
    return any(layouts.same([tensor.stride(dim)], [0]) and size > 1 for dim, size in enumerate(tensor.shape))


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
