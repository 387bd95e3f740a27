"""Methods of dict, OrderedDict and defaultdict, and their views."""

from __future__ import annotations

import pickle
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from framejit.guards.sources import MISSING, Computed
from framejit.support.type_facts import C_METHODS, native_base
from framejit.tracer import constants, scalars
from framejit.tracer.builtin import storage
from framejit.tracer.builtin.keys import is_changing_name
from framejit.tracer.handlers import handles, handles_each, methods
from framejit.tracer.journal import step_unless_own
from framejit.tracer.protocols import attributes, calls, iteration, operators
from framejit.tracer.state import Tracer
from framejit.variables import (
    ABSENT,
    NONE,
    TRUE,
    ClassValue,
    Constant,
    DictValue,
    IteratorValue,
    Object,
    ScalarValue,
    Value,
)

_PARTS = ("keys", "values", "items")
_VIEWS = {(base, part): type(getattr(base(), part)()) for base in (dict, OrderedDict) for part in _PARTS}
_PART_OF_VIEW = {view: part for (_, part), view in _VIEWS.items()}


def pairs(tx: Tracer, mapping: Value) -> Iterator[tuple[Hashable, Value]]:
    """The keys and values of any mapping, as dict_merge reads them."""
    usual = attributes.lookup(tx, dict, "__iter__")
    if isinstance(mapping, DictValue) and attributes.lookup(tx, mapping.type, "__iter__") is usual:
        yield from list(storage.entries(tx, mapping).items())
    else:
        for key in map(tx.realize, iteration.unpack(tx, calls.call_method(tx, mapping, "keys"))):
            yield storage.to_key(tx, key), operators.get_item(tx, mapping, key)


@handles(dict.__new__)
def _new(tx: Tracer, kind: Value, /, *args: Value, **kwargs: Value) -> Value | None:
    if not isinstance(kind, ClassValue) or native_base(kind.real) not in (dict, OrderedDict, defaultdict):
        return None
    created = tx.new_dict({}, kind.real)
    if issubclass(kind.real, defaultdict):
        created.fields["default_factory"] = NONE
    return created


@handles(dict.__init__, dict.update)
def _update(tx: Tracer, self: DictValue, other: Value = ABSENT, /, **kwargs: Value) -> Value:
    if other is not ABSENT and attributes.find_attribute(tx, other, "keys") is not ABSENT:
        for key, value in pairs(tx, other):
            storage.set_entry(tx, self, key, value)
    elif other is not ABSENT:
        seen: list[Value] = []
        for pair in map(tx.realize, iteration.iterate(tx, other)):
            parts = iteration.unpack(tx, pair) if iteration.is_iterable(tx, pair) else None
            seen.append(pair if parts is None else tx.new_tuple([NONE] * len(parts)))
            if parts is None or len(parts) != 2:
                constants.fail_as(tx, dict, tx.new_list(seen))
            storage.set_entry(tx, self, storage.to_key(tx, parts[0]), parts[1])
    for name, value in kwargs.items():
        storage.set_entry(tx, self, name, value)
    return NONE


@step_unless_own
def _look_up(tx: Tracer, mapping: DictValue, key: Value, *, read: bool) -> Value:
    """A name that keeps changing stays open: the guards look it up."""
    key = tx.realize(key)
    if mapping.source is not None and mapping not in tx.changed and is_changing_name(tx, key):
        assert isinstance(key, ScalarValue)
        tx.note_read(mapping, key.hint)
        source = tx.intern(Computed(dict.get, mapping.source, key.source, MISSING, template="{}[{}]"))
        return (tx.read if read else tx.guard_presence)(source, dict.get(mapping.real, key.hint, MISSING))
    return storage.get_entry(tx, mapping, storage.to_dict_key(tx, key), read=read)


@handles(*methods("__getitem__", dict))
def _get_item(tx: Tracer, self: DictValue, key: Value, /) -> Value:
    value = _look_up(tx, self, key, read=True)
    if value is not ABSENT:
        return value
    if (missing := attributes.special(tx, self, "__missing__")) is not ABSENT:
        return calls.call(tx, missing, [key])
    raise constants.raised(tx, KeyError, key)


@handles(dict.get)
def _get(tx: Tracer, self: DictValue, key: Value, default: Value = NONE, /) -> Value:
    value = _look_up(tx, self, key, read=True)
    return default if value is ABSENT else value


@handles(dict.__contains__)
def _contains(tx: Tracer, self: DictValue, key: Value, /) -> Value:
    return constants.boolean(_look_up(tx, self, key, read=False) is not ABSENT)


@handles(*methods("__setitem__", dict, OrderedDict))
def _set_item(tx: Tracer, self: DictValue, key: Value, value: Value, /) -> Value:
    is_name = self.source is not None and key.type is str and scalars.is_known(key)
    if is_name and not dict.__contains__(self.real, scalars.hint_of(key)):
        scalars.require_few_values(tx, key)
    storage.set_entry(tx, self, storage.to_dict_key(tx, key), value)
    return NONE


@handles(dict.pop)
def _pop(tx: Tracer, self: DictValue, key: Value, default: Value = ABSENT, /) -> Value:
    stored = storage.to_dict_key(tx, key)
    value = storage.get_entry(tx, self, stored)
    if value is not ABSENT:
        storage.set_entry(tx, self, stored, ABSENT)
        return tx.realize(value)
    if default is ABSENT:
        raise constants.raised(tx, KeyError, key)
    return default


@handles(OrderedDict.pop)
def _pop_ordered(tx: Tracer, self: DictValue, /, key: Value, default: Value = ABSENT) -> Value:
    return _pop(tx, self, key, default)


@handles(*methods("__delitem__", dict, OrderedDict))
def _delete_item(tx: Tracer, self: DictValue, key: Value, /) -> Value:
    _pop(tx, self, key)
    return NONE


@handles(dict.setdefault)
def _set_default(tx: Tracer, self: DictValue, key: Value, default: Value = NONE, /) -> Value:
    stored = storage.to_dict_key(tx, key)
    if storage.get_entry(tx, self, stored) is ABSENT:
        storage.set_entry(tx, self, stored, default)
    return storage.get_entry(tx, self, stored, read=True)


@handles(OrderedDict.popitem)
def _pop_item(tx: Tracer, self: DictValue, /, last: Value = TRUE) -> Value:
    entries = storage.entries(tx, self)
    if not entries:
        constants.attempt(tx, native_base(self.type)().popitem)
    key = next(reversed(entries) if operators.truth(tx, last) else iter(entries))
    item = tx.new_tuple([storage.from_key(tx, key), entries[key]])
    storage.set_entry(tx, self, key, ABSENT)
    return item


@handles(dict.popitem)
def _pop_last_item(tx: Tracer, self: DictValue, /) -> Value:
    return _pop_item(tx, self)


@handles(OrderedDict.move_to_end)
def _move_to_end(tx: Tracer, self: DictValue, /, key: Value, last: Value = TRUE) -> Value:
    stored = storage.to_key(tx, key)
    if type(stored) is not str:  # keep the key that is there, not its equal
        stored = next((other for other in storage.entries(tx, self) if {other} == {stored}), stored)
    value = _pop(tx, self, key)
    if operators.truth(tx, last):
        storage.set_entry(tx, self, stored, value)
    else:
        storage.replace_entries(tx, self, {stored: value, **storage.entries(tx, self)})
    return NONE


@handles(dict.clear, OrderedDict.clear)
def _clear(tx: Tracer, self: DictValue, /) -> Value:
    storage.replace_entries(tx, self, {})
    return NONE


@handles(dict.copy)
def _copy(tx: Tracer, self: DictValue, /) -> Value:
    return tx.new_dict(dict(pairs(tx, self)))


@handles_each(*(getattr(base, part) for base, part in _VIEWS))
def _new_view(method: Any, tx: Tracer, self: DictValue, /) -> Value:
    return tx.new_object(_VIEWS[method.__objclass__, method.__name__], viewed=self)


def _viewed(tx: Tracer, value: Object) -> DictValue | None:
    if value.source is not None and value.type in _PART_OF_VIEW:
        value = tx.query(attributes.mapping_behind, value, template="{}.mapping")  # type: ignore[assignment]
    viewed = value if isinstance(value, DictValue) else value.fields.get("viewed")
    return viewed if isinstance(viewed, DictValue) else None


@handles_each(*(m for name in ("__iter__", "__reversed__") for m in methods(name, dict, OrderedDict, *_PART_OF_VIEW)))
def _iterate(method: Any, tx: Tracer, self: Object, /) -> Value | None:
    mapping, part = _viewed(tx, self), _PART_OF_VIEW.get(self.type, "keys")
    if mapping is None:
        return None
    direction: Any = iter if method.__name__ == "__iter__" else reversed
    entries, base = storage.entries(tx, mapping), storage.base_of(mapping)
    walk, edits, size = direction(entries.items()), mapping.edits, len(entries)

    def advance() -> Value | None:
        # What the loop then sees depends on the real dict's history. A new size is always an error.
        if mapping.entries is not entries or (mapping.edits != edits and (base is OrderedDict or len(entries) == size)):
            raise attributes.unknown_object(mapping, "a dict that changes while it is iterated")
        key, value = constants.attempt(tx, next, walk, (None, None))
        if value is None or part == "values":
            return value  # type: ignore[no-any-return]
        return storage.from_key(tx, key) if part == "keys" else tx.new_tuple([storage.from_key(tx, key), value])

    return tx.new(IteratorValue(type(direction(getattr(base(), part)())), advance))


@handles(*methods("__len__", *_PART_OF_VIEW))
def _view_length(tx: Tracer, self: Object, /) -> Value | None:
    mapping = _viewed(tx, self)
    return mapping and storage.length(tx, mapping)


@handles(*methods("__contains__", *_PART_OF_VIEW))
def _view_contains(tx: Tracer, self: Object, item: Value, /) -> Value | None:
    mapping = _viewed(tx, self)
    if mapping is None or _PART_OF_VIEW[self.type] == "keys":
        return mapping and _contains(tx, mapping, item)
    pair = iteration.unpack(tx, item) if issubclass(item.type, tuple) else []
    value = storage.get_entry(tx, mapping, storage.to_key(tx, pair[0])) if len(pair) == 2 else ABSENT
    return constants.boolean(value is not ABSENT and operators.equal(tx, value, pair[1]))


@handles(types.MappingProxyType)
def _new_proxy(tx: Tracer, mapping: Value, /) -> Value | None:
    return tx.new_object(types.MappingProxyType, mapping=mapping) if isinstance(mapping, DictValue) else None


def _forwarder(name: str) -> Callable[..., Value]:
    if (comparison := name.strip("_")) in operators.MIRRORED:
        return lambda tx, self, other, /: operators.compare(tx, comparison, attributes.proxied_mapping(tx, self), other)
    return lambda tx, self, /, *args: calls.call_method(tx, attributes.proxied_mapping(tx, self), name, *args)


for _name, _method in vars(types.MappingProxyType).items():
    if type(_method) in C_METHODS and _name not in ("__getattribute__", "__repr__", "__ior__"):
        handles(_method)(_forwarder(_name))


@handles(types.MappingProxyType.__repr__)
def _proxy_repr(tx: Tracer, self: Object, /) -> Value:
    text = calls.call(tx, Constant(repr), [attributes.proxied_mapping(tx, self)])
    return Constant(f"mappingproxy({constants.unwrap(tx, text)})")


@handles(pickle.dumps)
def _pickle_options(tx: Tracer, options: Value, /) -> Value | None:
    """Caches use a pickle of a call's keyword arguments as a key. Nested data may share parts, which a copy loses."""
    if options.type is not dict or not isinstance(options, DictValue) or not constants.is_plain(tx, options):
        return None
    is_flat = all(
        isinstance(tx.realize(item), (Constant, ScalarValue)) for item in storage.entries(tx, options).values()
    )
    return constants.fold(tx, pickle.dumps, [options]) if is_flat else None
