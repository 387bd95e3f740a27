"""Methods of the built-in containers that compare, print or copy their items."""

from __future__ import annotations

import operator
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import torch

from framejit.polyfills.registry import UNSET, fail_as, give_up, is_reentered, polyfill, same_or_equal

_KEYS: Any = type({0: 0}.keys())
_VALUES: Any = type({0: 0}.values())
_ITEMS: Any = type({0: 0}.items())
_SET_LIKE = (set, frozenset, _KEYS, _ITEMS)
_SET_UPDATES = {
    "or": "update",
    "and": "intersection_update",
    "sub": "difference_update",
    "xor": "symmetric_difference_update",
}
_SEQUENCES = (list, tuple, torch.Size, deque)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _base(sequence: Any) -> Any:
    return list if isinstance(sequence, list) else tuple if isinstance(sequence, tuple) else deque


def _stored(sequence: Any) -> Any:
    """An iterator over the items themselves, whatever a subclass's `__iter__` does."""
    return _base(sequence).__iter__(sequence)


@polyfill(list.count, tuple.count, deque.count)
def count(self: Any, wanted: Any, /) -> int:
    return operator.countOf(_stored(self), wanted)


@polyfill(list.index, tuple.index, deque.index)
def index(self: Any, wanted: Any, start: Any = 0, stop: Any = sys.maxsize, /) -> int:
    if not all(hasattr(type(bound), "__index__") for bound in (start, stop)):
        fail_as(_base(self).index, _base(self)(), 0, start, stop)
    positions = range(_base(self).__len__(self))[start:stop]
    for position, item in enumerate(_stored(self)):
        if position in positions and same_or_equal(item, wanted):
            return position
    fail_as(_base(self).index, _base(self)(), wanted)


@polyfill(list.remove, deque.remove)
def remove(self: Any, wanted: Any, /) -> None:
    for position, item in enumerate(_stored(self)):
        if same_or_equal(item, wanted):
            _base(self).__delitem__(self, position)
            return
    fail_as(_base(self).remove, _base(self)(), wanted)


def _sequence_comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    is_equality = compare in (operator.eq, operator.ne)

    def compare_sequences(self: Any, other: Any, /) -> Any:
        base = _base(self)
        if not isinstance(other, base):
            return NotImplemented
        if is_equality and base is not tuple and base.__len__(self) != base.__len__(other):
            return compare is operator.ne
        for position, (left, right) in enumerate(zip(_stored(self), _stored(other), strict=False)):
            if not same_or_equal(left, right):
                if base is list and position >= min(list.__len__(self), list.__len__(other)):
                    break  # the comparison has shortened one of them
                return compare is operator.ne if is_equality else compare(left, right)
        return compare(base.__len__(self), base.__len__(other))

    return compare_sequences


def _view_comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def compare_views(self: Any, other: Any, /) -> Any:
        if not isinstance(other, _SET_LIKE):
            return NotImplemented
        if compare is operator.ne:
            return not self == other  # noqa: SIM201
        smaller, larger = (other, self) if compare in (operator.gt, operator.ge) else (self, other)
        return compare(len(self), len(other)) and all(item in larger for item in smaller)

    return compare_views


def _set_of(items: Any) -> set[Any]:
    return set(dict.fromkeys(items) if type(items) is _KEYS else items)  # a set makes room for a dict in one go


def _view_intersection(view: Any, other: Any) -> set[Any]:
    if not isinstance(view, (_KEYS, _ITEMS)):
        view, other = other, view
    if type(other) is set and len(view) <= len(other):
        return other.intersection(view)
    if isinstance(other, (_KEYS, _ITEMS)) and len(other) > len(view):
        view, other = other, view
    return {item for item in other if item in view}


def _different_items(left: Any, right: Any) -> set[Any]:
    """The values that both have need not be hashable."""
    remaining, result = dict(left), set()
    for key, value in right:
        if key in remaining and same_or_equal(remaining[key], value):
            del remaining[key]
        else:
            result.add((key, value))
    result.update(remaining.items())
    return result


def _view_operator(update: str, reflected: bool) -> Callable[[Any, Any], Any]:
    def operate(self: Any, other: Any, /) -> Any:
        left, right = (other, self) if reflected else (self, other)
        if update == "intersection_update":
            return _view_intersection(left, right)
        if update == "symmetric_difference_update" and isinstance(left, _ITEMS) and isinstance(right, _ITEMS):
            return _different_items(left, right)
        result = _set_of(left)
        getattr(result, update)(right)
        return result

    return operate


@polyfill(_KEYS.isdisjoint, _ITEMS.isdisjoint)
def view_is_disjoint(self: Any, other: Any, /) -> bool:
    if self is other:
        return not len(self)
    if (type(other) in (set, frozenset) or isinstance(other, (_KEYS, _ITEMS))) and len(other) > len(self):
        self, other = other, self
    return not any(item in self for item in other)


for _name in _COMPARISONS:
    _compare = getattr(operator, _name)
    polyfill(*(getattr(kind, f"__{_name}__") for kind in _SEQUENCES))(_sequence_comparison(_compare))
    polyfill(*(vars(kind)[f"__{_name}__"] for kind in (_KEYS, _ITEMS)))(_view_comparison(_compare))
for _name, _update in _SET_UPDATES.items():
    for _side in ("", "r"):
        polyfill(*(vars(kind)[f"__{_side}{_name}__"] for kind in (_KEYS, _ITEMS)))(_view_operator(_update, bool(_side)))


@polyfill(list.__repr__)
def list_repr(self: list[Any], /) -> str:
    return "[...]" if is_reentered() else "[" + ", ".join([repr(item) for item in _stored(self)]) + "]"


@polyfill(tuple.__repr__)
def tuple_repr(self: tuple[Any, ...], /) -> str:
    if is_reentered():
        return "(...)"
    parts = [repr(item) for item in _stored(self)]
    return "(" + ", ".join(parts) + (",)" if len(parts) == 1 else ")")


@polyfill(dict.__repr__)
def dict_repr(self: dict[Any, Any], /) -> str:
    if is_reentered():
        return "{...}"
    return "{" + ", ".join([f"{key!r}: {value!r}" for key, value in dict.items(self)]) + "}"


@polyfill(set.__repr__, frozenset.__repr__)
def set_repr(self: Any, /) -> str:
    name = type(self).__name__
    if is_reentered():
        return f"{name}(...)"
    if not (set if isinstance(self, set) else frozenset).__len__(self):
        return f"{name}()"
    members = "{" + repr(list(self))[1:-1] + "}"
    return members if type(self) is set else f"{name}({members})"


@polyfill(*(vars(kind)["__repr__"] for kind in (_KEYS, _VALUES, _ITEMS)))
def view_repr(self: Any, /) -> str:
    return "..." if is_reentered() else f"{type(self).__name__}({list(self)!r})"


@polyfill(deque.extendleft)
def extend_left(self: deque[Any], items: Iterable[Any], /) -> None:
    for item in list(items) if items is self else items:
        deque.appendleft(self, item)


@polyfill(deque.copy, deque.__copy__)
def deque_copy(self: deque[Any], /) -> deque[Any]:
    return type(self)(self) if self.maxlen is None else type(self)(self, self.maxlen)


@polyfill(dict.__eq__)
def dict_equal(self: dict[Any, Any], other: Any, /) -> Any:
    if not isinstance(other, dict):
        return NotImplemented
    if dict.__len__(self) != dict.__len__(other):
        return False
    for key, value in dict.items(self):
        found = dict.get(other, key, UNSET)
        if found is UNSET or not same_or_equal(value, found):
            return False
    return True


@polyfill(OrderedDict.__eq__)
def ordered_equal(self: OrderedDict[Any, Any], other: Any, /) -> Any:
    equal = dict_equal(self, other)
    if equal is True and isinstance(other, OrderedDict):
        return list(OrderedDict.keys(self)) == list(OrderedDict.keys(other))
    return equal


@polyfill(dict.__ne__, OrderedDict.__ne__)
def dict_unequal(self: dict[Any, Any], other: Any, /) -> Any:
    equal = ordered_equal(self, other) if isinstance(self, OrderedDict) else dict_equal(self, other)
    return equal if equal is NotImplemented else not equal


@polyfill(*(vars(kind)[f"__{name}__"] for kind in (dict, OrderedDict) for name in _COMPARISONS[2:]))
def dict_order(self: dict[Any, Any], other: Any, /) -> Any:
    return NotImplemented


def _union(self: Any, left: Any, right: Any) -> Any:
    if not isinstance(left, dict) or not isinstance(right, dict):
        return NotImplemented
    if isinstance(self, OrderedDict):
        result = type(self)(left)
        OrderedDict.update(result, right)
        return result
    merged = type(self)(self.default_factory, left) if isinstance(self, defaultdict) else dict.copy(left)
    dict.update(merged, right)
    return merged


@polyfill(dict.__or__, OrderedDict.__or__, defaultdict.__or__)
def dict_or(self: Any, other: Any, /) -> Any:
    return _union(self, self, other)


@polyfill(dict.__ror__, OrderedDict.__ror__, defaultdict.__ror__)
def dict_reflected_or(self: Any, other: Any, /) -> Any:
    return _union(self, other, self)


@polyfill(dict.__ior__, OrderedDict.__ior__)
def dict_or_in_place(self: Any, other: Any, /) -> Any:
    (OrderedDict.update if isinstance(self, OrderedDict) else dict.update)(self, other)
    return self


@polyfill(vars(dict)["fromkeys"])
def from_keys(kind: Any, keys: Iterable[Any], value: Any = None, /) -> Any:
    result = kind()
    for key in keys:
        result[key] = value
    return result


@polyfill(vars(OrderedDict)["fromkeys"])
def ordered_from_keys(kind: Any, /, iterable: Iterable[Any], value: Any = None) -> Any:
    return from_keys(kind, iterable, value)


@polyfill(OrderedDict.__init__, OrderedDict.update)
def ordered_update(self: Any, other: Any = (), /, **kwargs: Any) -> None:
    if type(other) is dict:
        pairs: Iterable[Any] = list(other.items())
    elif hasattr(other, "keys"):
        pairs = ((key, other[key]) for key in other.keys())  # noqa: SIM118
    else:
        pairs = other.items() if hasattr(other, "items") else other
    for pair in pairs:
        parts = list(pair)
        if len(parts) != 2:
            fail_as(OrderedDict, [[None] * len(parts)])
        self[parts[0]] = parts[1]
    for name, value in kwargs.items():
        self[name] = value


@polyfill(OrderedDict.setdefault)
def ordered_set_default(self: Any, /, key: Any, default: Any = None) -> Any:
    if key in self:
        return self[key]
    self[key] = default
    return default


@polyfill(OrderedDict.copy)
def ordered_copy(self: Any, /) -> Any:
    result = type(self)()
    for key in OrderedDict.keys(self):
        result[key] = self[key]
    return result


@polyfill(defaultdict.__init__)
def default_init(self: Any, factory: Any = None, /, *args: Any, **kwargs: Any) -> None:
    if factory is not None and not callable(factory):
        fail_as(defaultdict, factory)
    if type(self).default_factory is not defaultdict.default_factory:  # type: ignore[misc]
        give_up("a defaultdict that overrides `default_factory`")
    object.__setattr__(self, "default_factory", factory)
    dict.__init__(self, *args, **kwargs)


@polyfill(defaultdict.__missing__)
def default_missing(self: Any, key: Any, /) -> Any:
    if self.default_factory is None:
        raise KeyError(key)
    value = self[key] = self.default_factory()
    return value


@polyfill(defaultdict.copy, defaultdict.__copy__)
def default_copy(self: Any, /) -> Any:
    return type(self)(self.default_factory, self)


@polyfill(sys.modules["collections"]._count_elements)
def count_elements(counts: Any, items: Iterable[Any], /) -> None:
    for item in items:
        counts[item] = counts.get(item, 0) + 1


@polyfill(deque.__add__)
def deque_add(self: deque[Any], other: Any, /) -> deque[Any]:
    if not isinstance(other, deque):
        fail_as(operator.add, deque(), other)
    result = deque_copy(self)
    deque.extend(result, other)
    return result


@polyfill(deque.__imul__)
def deque_repeat_in_place(self: deque[Any], count: Any, /) -> deque[Any]:
    items = list(_stored(self)) * count
    deque.clear(self)
    deque.extend(self, items)
    return self


@polyfill(deque.__mul__, deque.__rmul__)
def deque_repeat(self: deque[Any], count: Any, /) -> deque[Any]:
    return deque_repeat_in_place(deque_copy(self), count)


@polyfill(deque.__repr__)
def deque_repr(self: deque[Any], /) -> str:
    limit = "" if self.maxlen is None else f", maxlen={self.maxlen}"
    return "[...]" if is_reentered() else f"{type(self).__name__}({list(self)!r}{limit})"


@polyfill(defaultdict.__repr__)
def default_repr(self: defaultdict[Any, Any], /) -> str:
    return f"{type(self).__name__}({self.default_factory!r}, {dict_repr(self)})"


@polyfill(OrderedDict.__repr__)
def ordered_repr(self: OrderedDict[Any, Any], /) -> str:
    if is_reentered():
        return "..."
    contents = dict(self) if sys.version_info >= (3, 12) else list(self.items())
    return f"{type(self).__name__}({repr(contents) if contents else ''})"


@polyfill(deque.__reduce__)
def deque_reduce(self: deque[Any], /) -> Any:
    return type(self), () if self.maxlen is None else ((), self.maxlen), self.__getstate__(), iter(self)


@polyfill(range.__contains__)
def range_contains(self: range, wanted: Any, /) -> bool:
    """For an int that changes from call to call, only the answer is guarded."""
    if type(wanted) not in (int, bool):
        return wanted in iter(self)
    is_inside = self.start <= wanted < self.stop if self.step > 0 else self.stop < wanted <= self.start
    return bool(is_inside and (wanted - self.start) % self.step == 0)
