"""Sources: where a value that the tracer read can be read again on a later call.

A source is hashable data, and equal sources are read once per call. Reading runs no user code.
An absent item, attribute or cell reads as MISSING; any other failure to read fails the guards.
`str(source)` is the value's name as the user would write it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from framejit.torch_internals.modules import MEMBER_TABLES


class _Missing:
    def __repr__(self) -> str:
        return "<missing>"


MISSING: Any = _Missing()


class Source:
    """Equal by `key`. The hash is kept, since a source's chain of bases can be long."""

    __slots__ = ("_hash", "key", "label")

    def __init__(self, *key: Hashable, label: str | None = None) -> None:
        self.key = (type(self), *key)
        self._hash = hash(self.key)
        self.label = label

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Source) and self._hash == other._hash and self.key == other.key)

    def __str__(self) -> str:
        return self.label if self.label is not None else self.spell()

    def spell(self) -> str:
        raise NotImplementedError


class Slot(Source):
    """One of the values that a segment is entered with."""

    __slots__ = ("index",)

    def __init__(self, index: int, label: str) -> None:
        super().__init__(index, label=label)
        self.index = index


class Pinned(Source):
    """One particular object. A guard program holds it weakly if it can, and fails once it is gone."""

    __slots__ = ("target",)

    def __init__(self, target: object, label: str) -> None:
        super().__init__(id(target), label=label)
        self.target = target


class Item(Source):
    """`base[index]` of a dict, list or tuple (or a subclass, whose overrides are ignored), with a constant index."""

    __slots__ = ("base", "index")

    def __init__(self, base: Source, index: Hashable, label: str | None = None) -> None:
        super().__init__(base, index, label=label)
        self.base, self.index = base, index

    def spell(self) -> str:
        if isinstance(self.base, InstanceDict):
            return f"{self.base.base}.{self.index}"
        return spell_item(str(self.base), self.index, repr(self.index))


def spell_item(base: str, index: object, spelled_index: str) -> str:
    """A module's children, parameters and buffers go by the names that users write, not by the dicts that hold them."""
    owner, _, attribute = base.rpartition(".")
    if attribute in MEMBER_TABLES and type(index) is str:
        return f"{owner}[{index}]" if index.isdecimal() else f"{owner}.{index}"
    return f"{base}[{spelled_index}]"


class InstanceDict(Source):
    """The dict that holds an object's attributes."""

    __slots__ = ("base",)

    def __init__(self, base: Source) -> None:
        super().__init__(base)
        self.base = base

    def spell(self) -> str:
        return f"{self.base}.__dict__"


class Member(Source):
    """What a descriptor written in C gives for `base`: a slot, `__code__`, `cell_contents`, `grad`.

    AttributeError, and the ValueError of an empty cell, read as MISSING. The type of `base` is guarded first.
    """

    __slots__ = ("base", "descriptor")

    def __init__(self, base: Source, descriptor: Any, label: str | None = None) -> None:
        super().__init__(base, id(descriptor), label=label)
        self.base, self.descriptor = base, descriptor

    def spell(self) -> str:
        return f"{self.base}.{self.descriptor.__name__}"


class ClassAttribute(Source):
    """The first entry called `name` in the dicts along the MRO of the class `base`, unbound."""

    __slots__ = ("base", "name")

    def __init__(self, base: Source, name: str) -> None:
        super().__init__(base, name)
        self.base, self.name = base, name

    def spell(self) -> str:
        return f"{self.base}.{self.name}"


class Computed(Source):
    """`function(*arguments)`, for a function of ours or of CPython's that has no effects.

    An argument is a source or an immutable constant. `template` spells it, with `{}` for each argument.
    """

    __slots__ = ("arguments", "function", "template")

    def __init__(self, function: Callable[..., Any], *arguments: Any, template: str | None = None) -> None:
        # repr tells 1 from 1.0 and 0.0 from -0.0, which compare equal.
        super().__init__(function, *(a if isinstance(a, Source) else (a, repr(a)) for a in arguments))
        self.function, self.arguments, self.template = function, arguments, template

    def spell(self) -> str:
        spelled = [str(a) if isinstance(a, Source) else repr(a) for a in self.arguments]
        if self.template is not None:
            return self.template.format(*spelled)
        return f"{self.function.__name__}({', '.join(spelled)})"
