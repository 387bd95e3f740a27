"""`pickle.loads(pickle.dumps(value))`, as a way to copy. The pickle is a tree of steps, whose bytes nothing can see.

A step is a function that makes one object, and its arguments. An object that occurs twice has one step.
"""

from __future__ import annotations

import _compat_pickle
import copyreg
import pickle
import sys
import types
from typing import Any

from framejit.polyfills.registry import UNSET, give_up, polyfill, seal, unseal

_ATOMS = (types.NoneType, bool, int, float, str, bytes)
_BATCH = 1000  # items that the original adds in one call


@polyfill(pickle.dumps)
def dumps(obj: Any, protocol: Any = None) -> Any:
    if protocol is not None and (type(protocol) is not int or protocol > pickle.HIGHEST_PROTOCOL):
        give_up("this protocol of `pickle`")
    protocol = pickle.DEFAULT_PROTOCOL if protocol is None else pickle.HIGHEST_PROTOCOL if protocol < 0 else protocol
    return seal(_save(obj, {}, protocol))


@polyfill(pickle.loads)
def loads(data: Any, /) -> Any:
    return _load(unseal(data), {})


def _save(value: Any, memo: dict[int, Any], protocol: int) -> Any:
    kind = type(value)
    if kind in _ATOMS:
        if (kind is float and value != value) or (kind is int and protocol < 2 and value.bit_length() > 64):
            give_up("a pickle of this number")
        return None, value
    if id(value) in memo:
        return memo[id(value)][0]
    if kind in (types.FunctionType, types.BuiltinFunctionType) or issubclass(kind, type):
        return _save_name(value, value.__qualname__, protocol)
    if kind in (tuple, frozenset):
        reduced: Any = (kind, (list(value),))
    elif kind in (list, dict):
        reduced = (kind, (), None, value if kind is list else None, value.items() if kind is dict else None)
    else:
        reducer = copyreg.dispatch_table.get(kind)
        reduced = value.__reduce_ex__(protocol) if reducer is None else reducer(value)
    return _save_name(value, reduced, protocol) if type(reduced) is str else _save_call(value, reduced, memo, protocol)


def _save_name(value: Any, name: str, protocol: int) -> Any:
    place: Any = getattr(value, "__module__", None), name
    renamed = _compat_pickle.REVERSE_NAME_MAPPING.get(place) if protocol < 3 else None
    is_kept = name.isascii() and (renamed is None or _compat_pickle.NAME_MAPPING.get(renamed) == place)
    if not is_kept or type(value) in copyreg.dispatch_table or _find(None, None, *place) is not value:
        give_up("a pickle of an object that cannot be found by its name")
    return (_find, *place)


def _save_call(value: Any, reduced: Any, memo: dict[int, Any], protocol: int) -> Any:
    args: Any
    if type(reduced) is not tuple or not 2 <= len(reduced) <= 5 or type(reduced[1]) is not tuple:
        give_up("this result of `__reduce__`")
    maker, args, state, items, entries = (*reduced, None, None, None)[:5]
    is_new = getattr(maker, "__name__", "") in ("__newobj__", "__newobj_ex__")
    if not callable(maker) or (is_new and not (maker is vars(copyreg)["__newobj__"] and args[0] is value.__class__)):
        give_up("this result of `__reduce__`")
    call = [_save(part, memo, protocol) for part in (maker, *args)]
    if id(value) in memo:
        give_up("a pickle of an object that is needed to make itself")
    if items is not None and not hasattr(value, "extend"):
        give_up("a pickle of items for an object without `extend`")
    step: list[Any] = [_make, call, protocol]
    memo[id(value)] = step, value
    step.append([_save(item, memo, protocol) for item in (() if items is None else items)])
    step.append([(_save(k, memo, protocol), _save(v, memo, protocol)) for k, v in (() if entries is None else entries)])
    step.append(None if state is None else _save(state, memo, protocol))
    return step


def _load(step: Any, made: dict[int, Any]) -> Any:
    if step[0] is None:
        return step[1]
    return made[id(step)] if id(step) in made else step[0](step, made, *step[1:])


def _find(step: Any, made: Any, module: Any, name: str) -> Any:
    found = sys.modules.get(module, UNSET)
    for part in name.split("."):
        found = getattr(found, part, UNSET)
    if found is UNSET:
        give_up("a pickle of an object that cannot be found by its name")
    return found


def _make(step: Any, made: dict[int, Any], call: Any, protocol: int, items: Any, entries: Any, state: Any) -> Any:
    maker, *args = [_load(part, made) for part in call]
    value = made[id(step)] = maker(*args)
    size = _BATCH if protocol else 1
    for start in range(0, len(items), size):
        value.extend([_load(item, made) for item in items[start : start + size]])
    for start in range(0, len(entries), size):
        for key, item in [(_load(k, made), _load(v, made)) for k, v in entries[start : start + size]]:
            value[key] = item
    if state is not None:
        _set_state(value, _load(state, made))
    return value


def _set_state(value: Any, state: Any) -> None:
    if (setter := getattr(value, "__setstate__", UNSET)) is not UNSET:
        setter(state)
        return
    attributes, slots = state if type(state) is tuple and len(state) == 2 else (state, {})
    if type(slots) is not dict or not (attributes is None or type(attributes) is dict):
        give_up("a pickle with this state")
    for name, item in (attributes or {}).items():
        value.__dict__[name] = item
    for name, item in slots.items():
        setattr(value, name, item)
