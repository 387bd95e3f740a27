"""Parts of CPython's own protocols and statements that are simplest to say in Python."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from framejit.polyfills.registry import UNSET, fail_as, give_up, same_or_equal
from framejit.polyfills.statements import special_method

_ADDS_NOTES = sys.version_info >= (3, 12)
_MATCHES_ITSELF = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


def ask_length_hint(items: Any, /) -> None:
    """A list asks how much room to make, which an object can observe."""
    for name in ("__len__", "__length_hint__"):
        if any(name in vars(base) for base in type(items).__mro__):
            try:
                len(items) if name == "__len__" else special_method(items, name)()
                return
            except TypeError:
                pass


def iterate_by_index(sequence: Any) -> Iterator[Any]:
    position = 0
    while True:
        try:
            item = sequence[position]
        except (IndexError, StopIteration):
            return
        yield item
        position += 1


def iterate_until(function: Callable[[], Any], sentinel: Any) -> Iterator[Any]:
    while not same_or_equal(sentinel, item := function()):
        yield item


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    values = []
    for position, key in enumerate(keys):
        if key in keys[:position]:
            raise ValueError(f"mapping pattern checks duplicate key ({key!r})")
        value = subject.get(key, UNSET)
        if value is UNSET:
            return None
        values.append(value)
    return tuple(values)


def match_class(subject: Any, kind: Any, keywords: tuple[str, ...], positional: int) -> tuple[Any, ...] | None:
    if not isinstance(kind, type):
        give_up("a class pattern that names no class")
    if not isinstance(subject, kind):
        return None
    values = []
    names = getattr(kind, "__match_args__", UNSET) if positional else ()
    if names is UNSET and positional == 1 and issubclass(kind, _MATCHES_ITSELF):
        values, names, positional = [subject], (), 0
    if names is UNSET:
        names = ("",) * issubclass(kind, _MATCHES_ITSELF)
    if type(names) is not tuple:
        raise TypeError(f"{kind.__name__}.__match_args__ must be a tuple (got {type(names).__name__})")
    if len(names) < positional:
        patterns = f"{len(names)} positional sub-pattern{'' if len(names) == 1 else 's'}"
        raise TypeError(f"{kind.__name__}() accepts {patterns} ({positional} given)")
    names = names[:positional] + keywords
    for position, name in enumerate(names):
        if type(name) is not str:
            raise TypeError(f"__match_args__ elements must be strings (got {type(name).__name__})")
        if name in names[:position]:
            raise TypeError(f"{kind.__name__}() got multiple sub-patterns for attribute {name!r}")
        value = getattr(subject, name, UNSET)
        if value is UNSET:
            return None
        values.append(value)
    return tuple(values)


def _bases(kind: Any) -> tuple[Any, ...] | None:
    """CPython takes anything that has a tuple of these for a class."""
    return bases if isinstance(bases := getattr(kind, "__bases__", None), tuple) else None


def _derives(derived: Any, kind: Any) -> bool:
    return derived is kind or any(_derives(base, kind) for base in _bases(derived) or ())


def is_instance_by_bases(kind: Any, value: Any) -> bool:
    if _bases(kind) is None:
        fail_as(isinstance, None, None)
    return _derives(getattr(value, "__class__", None), kind)


def is_subclass_by_bases(kind: Any, derived: Any) -> bool:
    if _bases(derived) is None:
        fail_as(issubclass, None, object)
    if _bases(kind) is None:
        fail_as(issubclass, object, None)
    return _derives(derived, kind)


def any_is_abstract(*functions: Any) -> bool:
    return any(getattr(function, "__isabstractmethod__", False) for function in functions)


def abstract_methods(kind: type) -> frozenset[str]:
    names = {name for name, member in vars(kind).items() if any_is_abstract(member)}
    for base in kind.__bases__:
        names.update(n for n in getattr(base, "__abstractmethods__", ()) if any_is_abstract(getattr(kind, n, None)))
    return frozenset(names)


def set_name(method: Any, member: Any, kind: type, name: str) -> None:
    try:
        method(kind, name)
    except BaseException as error:
        note = f"Error calling __set_name__ on '{type(member).__name__}' instance {name!r} in '{kind.__name__}'"
        if not _ADDS_NOTES:
            raise RuntimeError(note) from error
        BaseException.add_note(error, note)
        raise
