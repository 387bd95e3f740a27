"""Trackers for the built-in containers and their subclasses.

A container with a source is read lazily, so that a trace guards only the part that it used.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from framejit.guards.sources import MISSING, Source
from framejit.variables.values import Object, Value


class TupleValue(Object):
    def __init__(self, kind: type, items: list[Value] | None, source: Source | None = None, real: Any = MISSING):
        super().__init__(kind, source, real)
        self.items = items  # None until the length is read


class ListValue(Object):
    """A list or a deque."""

    rewritten = False  # changed other than by appending
    edits = 0

    def __init__(self, kind: type, items: list[Value] | None, source: Source | None = None, real: Any = MISSING):
        super().__init__(kind, source, real)
        self.items = items  # None until the length is read
        self.appended: list[Value] = []


class DictValue(Object):
    """A dict. `entries` is the whole of it, in order, once `complete`; until then, the keys touched so far."""

    rewritten = False  # changed in a way that `changes` cannot describe
    owner: Object | None = None  # the object made while tracing whose `__dict__` this is

    def __init__(self, kind: type, source: Source | None = None, real: Any = MISSING) -> None:
        super().__init__(kind, source, real)
        self.entries: dict[Hashable, Value] = {}
        self.complete = source is None
        self.changes: dict[Hashable, bool] = {}  # each written key, in order, and whether it was ever deleted


class SetValue(Object):
    """A set or a frozenset."""

    original: tuple[Hashable, ...] = ()  # the keys at its source, in order
    edits = 0

    def __init__(self, kind: type, keys: set[Hashable] | None, source: Source | None = None, real: Any = MISSING):
        super().__init__(kind, source, real)
        self.keys = keys  # None until read


class ObjectKey:
    """Stands for a tracked object among the keys of a real dict or set. Constants stand for themselves."""

    def __init__(self, value: Value, hashed: int, equals: Callable[[object], bool] | None = None) -> None:
        self.value = value
        self.hashed = hashed
        self.equals = equals  # None for objects that compare by identity

    def __hash__(self) -> int:
        return self.hashed

    def __eq__(self, other: object) -> bool:
        if isinstance(other, ObjectKey) and other.value is self.value:
            return True
        return NotImplemented if self.equals is None else self.equals(other)
