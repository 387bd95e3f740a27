"""Methods of list, tuple, deque, range and slice. The work is done by a real list that holds trackers."""

from __future__ import annotations

import functools
import heapq
import itertools
import numbers
import operator
from collections import deque
from typing import Any

import torch

from framejit.polyfills import heaps
from framejit.polyfills import protocols as polyfills
from framejit.support.type_facts import is_python_class, native_base
from framejit.tracer import breaks, constants, interpreter, scalars
from framejit.tracer.builtin import storage
from framejit.tracer.handlers import handles, handles_each, methods
from framejit.tracer.journal import step_unless_own
from framejit.tracer.protocols import attributes, calls, iteration, operators
from framejit.tracer.state import Tracer
from framejit.variables import (
    ABSENT,
    FALSE,
    NONE,
    ClassValue,
    Constant,
    IteratorValue,
    ListValue,
    Object,
    ScalarValue,
    TupleValue,
    Value,
)

Sequence = TupleValue | ListValue

_ITERATOR_TYPES: dict[Any, type] = {base: type(iter(base())) for base in (list, tuple, deque)}

_FEW_ITEMS = 16  # so that each index can have a version of its own

# Calls that take an item off one end, and whether that is the start.
_UNREAD_POPS: dict[Any, bool] = {
    (list, "pop"): False,
    (deque, "pop"): False,
    (list, "pop", 0): True,
    (deque, "popleft"): True,
}


def _family(value: Value) -> Any:
    return next(base for base in (list, torch.Size, tuple, deque) if issubclass(value.type, base))


def _like(tx: Tracer, model: Value, items: list[Value]) -> Value:
    family = _family(model)
    if family is list:
        return tx.new_list(items)
    if isinstance(model, TupleValue) and model.type is tuple and items == model.items:
        return model
    is_size = family is torch.Size and all(issubclass(tx.realize(item).type, numbers.Integral) for item in items)
    return tx.new_tuple(items, torch.Size if is_size else tuple)


def _subscript(tx: Tracer, sequence: Sequence, key: Value) -> int | slice | None:
    parts = storage.bounds(tx, key) if key.type is slice else [key]
    if sequence.source is not None and any(map(scalars.is_known, parts)):
        scalars.require_few_values(tx, *parts if len(storage.items(tx, sequence)) > _FEW_ITEMS else ())
    if key.type is slice:
        return slice(*(None if bound is NONE else operators.as_int(tx, bound) for bound in parts))
    return operators.as_int(tx, key) if attributes.defines(tx, key, "__index__") else None


def _on_real(tx: Tracer, sequence: Value, items: list[Value], method: str, *args: Any) -> Any:
    """Run a method of the real type on the trackers themselves, for its result and its errors."""
    family = _family(sequence)
    if family is list:
        return constants.attempt(tx, getattr(items, method), *args)
    real = deque(items) if family is deque else tuple(items)
    result = constants.attempt(tx, getattr(real, method), *args)
    items[:] = real
    return result


def _edit(tx: Tracer, sequence: ListValue, method: str, *args: Any) -> Any:
    result = _on_real(tx, sequence, storage.items(tx, sequence), method, *args)
    storage.log(tx, sequence, method, *args)
    return result


@handles(list.__new__, deque.__new__)
def _new_mutable(tx: Tracer, kind: ClassValue, /, *args: Value, **kwargs: Value) -> Value | None:
    if not isinstance(kind, ClassValue) or native_base(kind.real) not in (list, deque):
        return None
    created = tx.new_list([], kind.real)
    if issubclass(kind.real, deque):
        created.fields["maxlen"] = NONE
    return created


@handles(tuple.__new__, torch.Size.__new__)
def _new_tuple(tx: Tracer, kind: ClassValue, iterable: Value = ABSENT, /) -> Value | None:
    if not isinstance(kind, ClassValue) or native_base(kind.real) not in (tuple, torch.Size):
        return None
    if iterable.type is tuple and kind.real is tuple:
        return iterable
    items = [] if iterable is ABSENT else iteration.unpack(tx, iterable)
    if kind.real is torch.Size:
        if not all(attributes.defines(tx, tx.realize(item), "__index__") for item in items):
            constants.fail_as(tx, torch.Size, tx.new_list(items))
        items = [operators.index(tx, tx.realize(item)) for item in items]
    return tx.new_tuple(items, kind.real)


@handles(list.__init__)
def _list_init(tx: Tracer, self: ListValue, iterable: Value = ABSENT, /) -> Value:
    _clear(tx, self)
    return NONE if iterable is ABSENT else _extend(tx, self, iterable)


@handles(deque.__init__)
def _deque_init(tx: Tracer, self: ListValue, /, iterable: Value = ABSENT, maxlen: Value = NONE) -> Value | None:
    if self.source is not None:
        return None
    self.fields["maxlen"] = constants.wrap(tx, constants.attempt(tx, deque, (), constants.unwrap(tx, maxlen)).maxlen)
    return _list_init(tx, self, iterable)


@handles(*methods("__len__", list, tuple, deque, dict, set, frozenset))
def _length(tx: Tracer, self: Object, /) -> Value:
    return storage.length(tx, self)


@handles(*methods("__getitem__", list, tuple, deque, torch.Size))
def _get_item(tx: Tracer, self: Sequence, key: Value, /) -> Value:
    return _item(tx, self, key)


@step_unless_own
def _item(tx: Tracer, self: Sequence, key: Value) -> Value:
    if key.type is int and (item := storage.peek(tx, self, key)) is not None:
        return item
    subscript = _subscript(tx, self, key)
    if subscript is None:
        constants.fail_as(tx, operator.getitem, _like(tx, self, []), key)
    found = _on_real(tx, self, storage.items(tx, self), "__getitem__", subscript)
    if not isinstance(subscript, slice):
        return tx.realize(found)
    return _like(tx, self, found if _family(self) is list else list(found))


@handles(*methods("__delitem__", list, deque))
def _delete_item(tx: Tracer, self: ListValue, key: Value, /) -> Value | None:
    return _set_item(tx, self, key, ABSENT)


@handles(*methods("__setitem__", list, deque))
def _set_item(tx: Tracer, self: ListValue, key: Value, value: Value, /) -> Value:
    subscript = _subscript(tx, self, key)
    if subscript is None:
        constants.fail_as(tx, operator.setitem, self, key, NONE)
    if value is ABSENT:
        _edit(tx, self, "__delitem__", subscript)
    elif not isinstance(subscript, slice):
        _edit(tx, self, "__setitem__", subscript, value)
    elif iteration.is_iterable(tx, value):
        _edit(tx, self, "__setitem__", subscript, iteration.unpack(tx, value))
    else:
        constants.fail_as(tx, operator.setitem, self, key, value)
    return NONE


@handles(*methods("__iter__", list, tuple, deque, torch.Size))
def _iterate(tx: Tracer, self: Sequence, /) -> Value:
    return _walk(tx, self, _ITERATOR_TYPES.get(_family(self), _ITERATOR_TYPES[tuple]), itertools.count())


@handles(*methods("__contains__", list, tuple, deque))
def _contains(tx: Tracer, self: Sequence, wanted: Value, /) -> Value:
    return constants.boolean(operators.search(tx, _iterate(tx, self), wanted))


@handles(list.__reversed__, deque.__reversed__)
def _iterate_backwards(tx: Tracer, self: Sequence, /) -> Value:
    kind = type(reversed(_family(self)()))
    return _walk(tx, self, kind, iter(range(len(storage.items(tx, self)) - 1, -1, -1)))


def _walk(tx: Tracer, sequence: Sequence, kind: type, positions: Any) -> Value:
    edits = sequence.edits if isinstance(sequence, ListValue) else 0

    def advance() -> Value | None:
        nonlocal positions
        items = storage.items(tx, sequence)
        if isinstance(sequence, ListValue) and sequence.edits != edits and _family(sequence) is deque:
            raise breaks.OPAQUE_OBJECT("a deque that changes during a loop over it")  # only some changes are errors
        position: int = next(positions, len(items))
        if position < len(items):
            return items[position]
        positions = iter(())
        return None

    return tx.new(IteratorValue(kind, advance))


@handles(list.append, deque.append)
def _append(tx: Tracer, self: ListValue, item: Value, /) -> Value:
    storage.append(tx, self, item)
    return NONE


@handles(deque.appendleft)
def _append_left(tx: Tracer, self: ListValue, item: Value, /) -> Value:
    items = storage.items(tx, self)
    items[:] = [item, *items][: storage.limit(tx, self)]
    storage.log(tx, self, "appendleft", item)
    return NONE


@handles(list.clear, deque.clear)
def _clear(tx: Tracer, self: ListValue, /) -> Value:
    self.items = [] if self.items is None else self.items
    self.items.clear()
    storage.log(tx, self, "clear")
    return NONE


@handles(list.extend, deque.extend)
def _extend(tx: Tracer, self: ListValue, iterable: Value, /) -> Value:
    if type(iterable) is Object and is_python_class(iterable.type):
        calls.call_polyfill(tx, polyfills.ask_length_hint, iterable)
    whole = iterable is self or iterable.type in (list, tuple)
    for item in iteration.unpack(tx, iterable) if whole else iteration.iterate(tx, iterable):
        _append(tx, self, item)
    return NONE


@handles(list.__iadd__, deque.__iadd__)
def _extend_in_place(tx: Tracer, self: ListValue, iterable: Value, /) -> Value:
    _extend(tx, self, iterable)
    return self


@handles_each(*(m for name in ("pop", "popleft", "insert", "reverse", "rotate") for m in methods(name, list, deque)))
def _rearrange(method: Any, tx: Tracer, self: ListValue, /, *args: Value) -> Value | None:
    name = method.__name__
    if name == "insert" and storage.limit(tx, self) is not None:
        return None
    takes_int = args and name in ("pop", "insert", "rotate")
    reals = [operators.as_int(tx, args[0]), *args[1:]] if takes_int else args
    from_start = _UNREAD_POPS.get((_family(self), name, *reals)) if "pop" in name else None
    if from_start is not None and (item := storage.pop_unread(tx, self, from_start=from_start)) is not None:
        return item
    result = _edit(tx, self, name, *reals)
    return NONE if result is None else tx.realize(result)


@handles(list.copy)
def _copy(tx: Tracer, self: ListValue, /) -> Value:
    return tx.new_list(list(storage.items(tx, self)))


@handles(*methods("__add__", list, tuple, torch.Size))
def _concatenate(tx: Tracer, self: Sequence, other: Value, /) -> Value:
    if not isinstance(other, Sequence) or not issubclass(other.type, list if isinstance(self, ListValue) else tuple):
        constants.fail_as(tx, operator.add, _like(tx, self, []), other)
    model = other if other.type is torch.Size and hasattr(torch.Size, "__radd__") else self
    return _like(tx, model, storage.items(tx, self) + storage.items(tx, other))


@handles(*methods("__radd__", torch.Size))
def _concatenate_reflected(tx: Tracer, self: Sequence, other: Value, /) -> Value:
    return _concatenate(tx, other, self) if isinstance(other, TupleValue) else Constant(NotImplemented)


@handles(*methods("__mul__", list, tuple, torch.Size), *methods("__rmul__", list, tuple, torch.Size))
def _repeat(tx: Tracer, self: Sequence, count: Value, /) -> Value:
    if not attributes.defines(tx, count, "__index__"):
        constants.fail_as(tx, operator.mul, _like(tx, self, []), count)
    items, times = storage.items(tx, self), operators.as_int(tx, count)
    if len(items) * times > storage.MAX_LENGTH:
        raise breaks.LIMIT(f"the result has more than {storage.MAX_LENGTH:,} items")
    return _like(tx, self, constants.attempt(tx, operator.mul, items, times))


@handles(list.__imul__)
def _repeat_in_place(tx: Tracer, self: ListValue, count: Value, /) -> Value:
    repeated = iteration.unpack(tx, _repeat(tx, self, count))
    _edit(tx, self, "__setitem__", slice(len(storage.items(tx, self))), repeated)
    return self


# torch.Size has comparisons of its own from Python 3.14 on.
@handles_each(*methods("__eq__", tuple, torch.Size), *methods("__ne__", tuple, torch.Size))
def _compare_shapes(method: Any, tx: Tracer, self: TupleValue, other: Value, /) -> Value | None:
    """Shapes that depend on data compare without a decision on each size: the answer is one more graph value."""
    if not isinstance(other, TupleValue) or len(storage.items(tx, self)) != len(storage.items(tx, other)):
        return None
    sizes = [*storage.items(tx, self), *storage.items(tx, other)]
    if any(size.type is not int for size in sizes) or not any(getattr(s, "depends_on_data", False) for s in sizes):
        return None
    name, combine = ("eq", operator.and_) if method.__name__ == "__eq__" else ("ne", operator.or_)
    pairs = zip(storage.items(tx, self), storage.items(tx, other), strict=True)
    answers = [operators.compare(tx, name, *map(tx.realize, pair)) for pair in pairs]
    return functools.reduce(functools.partial(scalars.compute, tx, combine), answers)


@handles(list.sort)
def _sort(tx: Tracer, self: ListValue, /, *, key: Value = NONE, reverse: Value = FALSE) -> Value | None:
    """The real sort drives the comparisons, so they come in CPython's order."""
    if reverse.type not in (bool, int):
        return None
    stored = storage.items(tx, self)
    items, stored[:] = list(stored), []

    def compare(left: Value, right: Value) -> int:
        return -operators.truth(tx, operators.compare(tx, "lt", left, right))

    def sort_key(item: Value) -> Any:
        return functools.cmp_to_key(compare)(tx.realize(item) if key is NONE else calls.call(tx, key, [item]))

    try:
        items.sort(key=sort_key, reverse=operators.truth(tx, reverse))
    finally:
        modified, stored[:] = bool(stored), items
        storage.log(tx, self, "__setitem__", slice(None if modified else len(items)), items)
    if modified:
        raise constants.raised(tx, ValueError, "list modified during sort")
    return NONE


@handles_each(heapq.heappush, heapq.heappop, heapq.heapreplace, heapq.heappushpop, heapq.heapify)
def _use_heap(function: Any, tx: Tracer, heap: Value, /, *args: Value) -> Value | None:
    """One from outside would be read whole, and is likely to have another length on each call."""
    polyfill = getattr(heaps, function.__name__)
    is_own = heap.type is list and heap.source is None and len(args) + 1 == polyfill.__code__.co_argcount
    return calls.call_polyfill(tx, polyfill, heap, *args) if is_own else None


@handles(slice)
def _slice(tx: Tracer, first: Value, stop: Value = ABSENT, step: Value = NONE, /) -> Value:
    return storage.new_slice(tx, NONE, first) if stop is ABSENT else storage.new_slice(tx, first, stop, step)


@handles(range)
def _range(tx: Tracer, first: Value, stop: Value = ABSENT, step: Value = ABSENT, /) -> Value:
    start, stop = (Constant(0), first) if stop is ABSENT else (first, stop)
    start, stop = operators.index(tx, start), operators.index(tx, stop)
    step = Constant(1 if step is ABSENT else operators.as_int(tx, step))
    if step.value and (scalars.is_open(start) or scalars.is_open(stop)):
        return tx.new_object(range, start=start, stop=stop, step=step)
    return constants.fold(tx, range, [start, stop, step])


@handles(range.__iter__)
def _iterate_range(tx: Tracer, self: Value, /) -> Value | None:
    if not isinstance(self, Object):
        return None
    start, stop, step = storage.bounds(tx, self)
    span, stride = operators.binary(tx, "sub", stop, start), constants.unwrap(tx, step)
    if isinstance(span, ScalarValue) and not tx.policy.fullgraph and not span.depends_on_data:
        variety = tx.history.variety(scalars.source_of(tx, span), "trips", span.hint)
        if variety > interpreter.UNROLLED_TRIP_COUNTS and not tx.nesting:
            raise breaks.Cut(tx.step, runs_instruction=True)
    # Only the number of trips is fixed: the items stay as open as `start` is.
    offsets = iter(range(0, constants.unwrap(tx, span), stride))
    items = (operators.binary(tx, "add", start, Constant(offset)) for offset in offsets)
    return tx.new(IteratorValue(type(offsets), lambda: next(items, None)))
