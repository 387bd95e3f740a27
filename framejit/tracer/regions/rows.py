"""Lists that a rolled loop adds a tensor to on each trip. Those tensors are the rows of one, which can be stacked."""

from __future__ import annotations

from collections import UserList
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from framejit.tracer import breaks, constants
from framejit.tracer.handlers import handles
from framejit.tracer.regions.ledger import Site
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules.operators import call_operator, operate
from framejit.variables import Constant, ListValue, TensorValue, Value

_ZERO = Constant(0)


@dataclass(eq=False)
class StackedItems(Value):
    """Stands among a list's items for all those that a loop added."""

    tx: Tracer
    site: Site
    stack: TensorValue
    is_reversed: bool
    latest: Value | None  # the item that was added last, if the loop has carried it
    type = torch.Tensor

    def refuse(self) -> NoReturn:
        reason = "a list that it adds to is used for more than `torch.stack` and `torch.cat`"
        raise self.tx.graph.regions.refuse(self.site, reason)

    def count(self) -> int:
        count = self.tx.graph.example(self.stack).shape[0]
        return count if isinstance(count, int) else self.refuse()

    def end(self) -> Value:
        """A row of the stack would not do: its gradient gives the other trips zeros, and `0 * inf` is NaN."""
        if self.latest is not None:
            return self.latest
        if self.site in self.tx.policy.latest_items:
            self.refuse()
        self.tx.policy.latest_items.add(self.site)
        raise breaks.Retrace

    def in_order(self) -> TensorValue:
        return operate(self.tx, torch.flip, self.stack, (0,)) if self.is_reversed else self.stack


class _Partial(UserList[Value]):
    """Stands in for a list's items. All but a few uses of it need `data`, and so refuse the loop."""

    def __init__(self, parts: list[Value]) -> None:
        self.parts = parts

    def append(self, item: Value) -> None:
        self.parts.append(item)

    def insert(self, position: Any, item: Value) -> None:
        (self.parts if position == 0 else self.data).insert(position, item)


class _Rolled(_Partial):
    @property
    def data(self) -> NoReturn:  # type: ignore[override]
        next(part for part in self.parts if isinstance(part, StackedItems)).refuse()

    def __len__(self) -> int:
        return sum(part.count() if isinstance(part, StackedItems) else 1 for part in self.parts)

    def reverse(self) -> None:
        self.parts = [
            replace(x, is_reversed=not x.is_reversed) if isinstance(x, StackedItems) else x for x in self.parts[::-1]
        ]

    def __getitem__(self, key: Any) -> Any:
        if key == slice(None, None, -1):
            copy = _Rolled(self.parts)
            copy.reverse()
            return copy
        part = (self.parts if key in (0, -1) else self.data)[key]
        return part.end() if isinstance(part, StackedItems) else part


class Growing(_Partial):
    """The items inside the loop: `earlier`, which stands for those of all earlier trips, and this trip's."""

    def __init__(self, tx: Tracer, site: Site, end: int, latest: Value) -> None:
        """`end` is 0 or -1, and `latest` is the item there."""
        self.earlier = Constant(None)
        super().__init__([self.earlier])
        self._tx, self._site, self._end, self._latest = tx, site, end, latest
        self.reads_latest = site in tx.policy.latest_items

    @property
    def data(self) -> NoReturn:  # type: ignore[override]
        raise self._tx.graph.regions.refuse(self._site, "it reads a list that it adds to")

    def __getitem__(self, key: Any) -> Any:
        item = (self.parts if key == self._end else self.data)[key]
        self.reads_latest |= item is self.earlier
        return self._latest if item is self.earlier else item


def parts_of(sequence: ListValue) -> list[Value]:
    items: Any = sequence.items
    return list(items.parts if isinstance(items, _Partial) else items or ())


def set_parts(sequence: ListValue, parts: list[Value]) -> None:
    rolled: Any = _Rolled(parts)
    sequence.items = rolled if any(isinstance(part, StackedItems) for part in parts) else parts


def is_rolled(value: Value) -> bool:
    return isinstance(value, ListValue) and isinstance(value.items, _Rolled)


def _joined(tx: Tracer, tensors: Value, dim: Value, is_stack: bool) -> Value | None:
    if not isinstance(tensors, ListValue) or not is_rolled(tensors) or dim.type is not int:
        return None
    parts = parts_of(tensors)
    rank = next(tx.graph.example(part.stack).dim() for part in parts if isinstance(part, StackedItems)) - (not is_stack)
    if not -rank <= (at := constants.unwrap(tx, dim)) < rank:
        return None
    at %= rank
    pieces: list[Value] = []
    for part in parts:
        if isinstance(part, StackedItems):
            moved = operate(tx, torch.movedim, part.in_order(), 0, at)
            pieces.append(moved if is_stack else operate(tx, torch.flatten, moved, at, at + 1))
        elif isinstance(part := tx.realize(part), TensorValue):
            pieces.append(operate(tx, torch.unsqueeze, part, at) if is_stack else part)
        else:
            return None
    if any(tx.graph.example(piece).dim() != rank for piece in pieces):  # type: ignore[arg-type]
        return None
    joined: Value = operate(tx, torch.cat, tx.new_list(pieces), at)
    return call_operator(tx, torch.Tensor.contiguous, [joined], {})


@handles(torch.stack)
def _stack(tx: Tracer, /, tensors: Value, dim: Value = _ZERO) -> Value | None:
    return _joined(tx, tensors, dim, is_stack=True)


@handles(torch.cat, torch.concat)
def _cat(tx: Tracer, /, tensors: Value, dim: Value = _ZERO) -> Value | None:
    return _joined(tx, tensors, dim, is_stack=False)
