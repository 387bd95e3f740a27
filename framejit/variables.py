"""Variable trackers: what the tracer knows about each value. They hold data; behaviour lives in the tracer.

A container with a source is read lazily, so that a trace guards only the part that it used.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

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


class ScalarValue(Value):
    """An int, float, bool or str that may differ from call to call.

    It is known in one or more of three ways: by a `source` that guards can evaluate, by a symbolic `example`,
    or by a graph `node` alone, when it depends on a tensor's data. Only the last has no `hint`.
    """

    example: Any = None
    node: torch.fx.Node | None = None
    recipe: tuple[Callable[..., Any], tuple[Value, ...]] | None = None  # the call that gave it
    varies = False  # it comes from a symbolic size
    is_key = False  # it has been an OpenKey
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
    contents: Any = None  # of an outside container: its items, as the trace first found them
    born = 0
    birthplace: tuple[Any, int]  # the code and the instruction
    serial = 0  # its place in the order of creation
    peeks: tuple[tuple[Callable[..., Any], Any], ...] = ()  # each `method(self, key)` that read a part of a list or set
    reached_through: Access | None = None  # the entry or cell from which it was taken just before each write to it

    def __init__(self, kind: type, source: Source | None = None, real: Any = MISSING) -> None:
        self.type = kind
        self.source = source
        self.real = real
        self.fields: dict[str, Value] = {}  # what C descriptors expose: slots, `__code__`, `cell_contents`
        self.written_fields: dict[str, Any] = {}  # the descriptor of each field that was assigned or deleted
        self.accesses: dict[Any, Access] = {}  # of an outside object: the latest for each key, descriptor or CONTENTS


CONTENTS: Any = object()  # the key of an access to a container as a whole


class Access:
    """The reads and writes of one part of an outside object, between two operators. With both it is an update."""

    reads = writes = False
    is_field = False  # the key is a descriptor
    takes = False  # it removes something that other threads may have put there
    replaced: Value | None = None
    # Of an update:
    place: tuple[str, int]  # the file and line
    is_users = is_in_loop = is_in_optimizer = False

    def __init__(self, target: Object, key: Any, operators: int, step: int, earlier: Access | None) -> None:
        self.target, self.key = target, key
        self.operators = operators  # in the graph by then
        self.first_step = self.last_step = step
        self.is_first = earlier is None or not earlier.was_read
        self._follows_write = earlier is not None and earlier.was_written

    @property
    def was_read(self) -> bool:
        return self.reads or not self.is_first

    @property
    def was_written(self) -> bool:
        return self.writes or self._follows_write


class ClassValue(Object):
    """A class. For one made while tracing, `real` is an empty model that gives the MRO and the layout."""

    def __init__(self, real: type, source: Source | None) -> None:
        super().__init__(type(real), source, real)
        self.members: dict[str, Value] = {}  # entries of its dict that the trace wrote


class TensorValue(Object):
    """A plain tensor or parameter. An input gets its `node` and `example` when its metadata is first needed."""

    node: torch.fx.Node | None = None
    example: torch.Tensor | None = None
    shown_as: SubclassValue | None = None
    new_data: TensorValue | None = None  # of an input: what its `data` becomes once the graph has run


class SubclassValue(Object):
    """An instance of a subclass of Tensor. `plain` has its data.

    For a wrapper it has only the metadata, until an operator of the graph takes the wrapper. Then it is that.
    """

    plain: TensorValue | None = None
    recipe: tuple[Callable[..., Any], tuple[Value, ...], dict[str, Value]]  # the call that makes a new one
    parts: dict[str, Value] | None = None  # of a wrapper that an operator has made: the tensors inside it


class Address(Object):
    """The `id` of an object that has no address yet, or a hash that depends on it. It differs from any other int."""

    def __init__(self, stand_in: int = 0) -> None:
        super().__init__(int)
        self.stand_in = stand_in  # for a hash, in the trace's own dicts and sets


class IteratorValue(Object):
    """One of CPython's iterators, made while tracing. `advance` gives the next item, or None at the end."""

    def __init__(
        self, kind: type, advance: Callable[[], Value | None], remaining: Callable[[], int] | None = None
    ) -> None:
        super().__init__(kind)
        self.advance = advance
        self.remaining = remaining


class TupleValue(Object):
    def __init__(self, kind: type, items: list[Value] | None, source: Source | None = None, real: Any = MISSING):
        super().__init__(kind, source, real)
        self.items = items  # None until the length is read


class ListValue(Object):
    """A list or a deque."""

    edits = 0
    popped = (0, 0)  # how many items have gone from each end, while `items` is None

    def __init__(self, kind: type, items: list[Value] | None, source: Source | None = None, real: Any = MISSING):
        super().__init__(kind, source, real)
        self.items = items  # None until the length is read
        self.appended: list[Value] = []  # while `items` is None
        self.operations: list[tuple[str, tuple[Any, ...]]] = []  # the calls of methods that changed an outside one


class DictValue(Object):
    """A dict. `entries` is the whole of it, in order, once `complete`; until then, the keys touched so far."""

    rewritten = False  # changed in a way that `changes` cannot describe
    edits = 0  # how often a key has come or gone
    has_open_keys = False
    owner: Object | None = None  # the object made while tracing whose `__dict__` this is

    def __init__(self, kind: type, source: Source | None = None, real: Any = MISSING) -> None:
        super().__init__(kind, source, real)
        self.entries: dict[Hashable, Value] = {}
        self.complete = source is None
        self.changes: dict[Hashable, bool] = {}  # each written key, in order, and whether it was ever deleted


class SetStep(NamedTuple):
    """The latest of the calls that made a set. Its order of iteration depends on them all."""

    earlier: SetStep | None
    method: (
        str  # at the start "set" or "frozenset" for a constructor, or "constant" or "outside" for the operand itself
    )
    operands: tuple[Any, ...]  # each a list or dict of keys, a frozenset of constants, an outside set or a SetStep
    size: int  # of all the steps and their operands
    is_exact: bool  # repeating the calls is sure to give the same order


class SetValue(Object):
    """A set or a frozenset."""

    original: tuple[Hashable, ...] = ()  # the keys at its source, in order
    history: SetStep | None = None
    names: tuple[ScalarValue, ...] | None = None  # what was added to a new set, while all of it is strings from outside
    was_walked = False
    edits = 0

    def __init__(self, kind: type, keys: set[Hashable] | None, source: Source | None = None, real: Any = MISSING):
        super().__init__(kind, source, real)
        self.keys = keys  # None until read
        self.changes: dict[Hashable, bool] = {}  # while `keys` is None: whether each key was added or removed


class OpenKey(int):
    """An int among a dict's keys that may differ from call to call. Only which other keys it equals is guarded."""

    scalar: ScalarValue


class ObjectKey:
    """Stands for a tracked object among the keys of a real dict or set. Constants stand for themselves."""

    def __init__(
        self, value: Value, hashed: int, runs_python: bool, equals: Callable[[object], bool] | None = None
    ) -> None:
        self.value = value
        self.hashed = hashed
        self.runs_python = runs_python  # to hash or compare the real object
        self.equals = equals  # None for objects that compare by identity
        self.is_steady = equals is not None  # the hash is the same on every call

    def __hash__(self) -> int:
        return self.hashed

    def __eq__(self, other: object) -> bool:
        if isinstance(other, ObjectKey) and other.value is self.value:
            return True
        return NotImplemented if self.equals is None else self.equals(other)
