"""The trackers. A container with a source is read lazily, so that a trace guards only the part that it used."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Hashable
from typing import Any

import torch

from framejit.guards.sources import MISSING, Source


class Value:
    """A value of exact Python type `type`. One that existed before the segment began has a `source`."""

    type: builtins.type[Any]
    source: Source | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.type.__name__} {self.source or ''}>"


class Unread(Value):
    """A value that has only been passed along so far, and so has no guard."""

    source: Source
    read_as: Value | None = None

    def __init__(self, source: Source, real: Any) -> None:
        self.type = type(real)
        self.source = source
        self.real = real


class Constant(Value):
    """An immutable value that is the same on every call."""

    def __init__(self, value: Any) -> None:
        self.type = type(value)
        self.value = value


NONE = Constant(None)
TRUE = Constant(True)
FALSE = Constant(False)
NOT_IMPLEMENTED = Constant(NotImplemented)
ABSENT = Constant(MISSING)  # no such attribute, item or variable
NULL = Constant(MISSING)  # CPython's empty stack slot


class Scalar(Value):
    """An int, float, bool or str that may differ from call to call.

    It is known in one or more of three ways: by a `source` that guards can evaluate, by a symbolic `example`,
    or by a graph `node` alone, when it depends on a tensor's data. Only the last has no `hint`.
    """

    example: Any = None
    node: torch.fx.Node | None = None
    recipe: tuple[Callable[..., Any], tuple[Value, ...]] | None = None  # the call that gave it
    varies = False  # it comes from a symbolic size
    settled = False  # a guard has fixed it at its hint

    def __init__(self, kind: type, hint: Any, source: Source | None = None) -> None:
        self.type = kind
        self.hint = hint
        self.source = source

    @property
    def depends_on_data(self) -> bool:
        return self.hint is None


class Object(Value):
    """An object with an identity. One made while tracing has no `source`, and was `born` at some step."""

    attributes: DictValue | None = None  # its __dict__
    born = 0
    birthplace: tuple[Any, int]  # the code and the instruction
    serial = 0  # its place in the order of creation

    def __init__(self, kind: type, source: Source | None = None, real: Any = MISSING) -> None:
        self.type = kind
        self.source = source
        self.real = real
        self.fields: dict[str, Value] = {}  # what C descriptors expose: slots, `__code__`, `cell_contents`
        self.written_fields: dict[str, Any] = {}  # the descriptor of each field that was assigned or deleted


class ClassValue(Object):
    """A class. For one made while tracing, `real` is an empty model that gives the MRO and the layout."""

    def __init__(self, real: type, source: Source | None) -> None:
        super().__init__(type(real), source, real)
        self.members: dict[str, Value] = {}  # entries of its dict that the trace wrote


class TensorValue(Object):
    """A plain tensor or parameter. An input gets its `node` and `example` when its metadata is first needed."""

    node: torch.fx.Node | None = None
    example: torch.Tensor | None = None


class Address(Object):
    """The `id` of an object that has no address yet. All that is known is that it differs from any other."""

    def __init__(self) -> None:
        super().__init__(int)


class IteratorValue(Object):
    """One of CPython's iterators, made while tracing. `advance` gives the next item, or None at the end."""

    def __init__(self, kind: type, advance: Callable[[], Value | None]) -> None:
        super().__init__(kind)
        self.advance = advance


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
