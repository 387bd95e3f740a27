"""The values of a functional program. They are lighter than FX nodes, which are made only for those that are used."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Container, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch._ops import OpOverload

from framejit.operators import Cost, traits
from framejit.shapes import CannotInfer
from framejit.support.nested import reachable
from framejit.support.records import Location


class Unrecordable(CannotInfer):
    """The graph is legitimate, but has no functional form here. It runs as it was captured."""


class NodeContext(NamedTuple):
    """What holds for all the operators that one captured node runs, forward and backward."""

    location: Location | None = None
    should_fallback: bool = False
    checkpoint: frozenset[Any] | None = None  # inside a checkpointed block: the aliases of its operands


@dataclass(eq=False, slots=True)
class TapeValue:
    """The result of one call, or with no target an input."""

    target: Callable[..., Any] | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    example: Any
    position: int
    origin: NodeContext
    operands: list[TapeValue] = field(default_factory=list)
    fallible: bool = False
    effect: bool = False  # it must run, once and in its turn, even if nothing uses it
    constant: Any = None  # the real tensor of an input that is part of the program

    @property
    def is_view(self) -> bool:
        return isinstance(self.target, OpOverload) and traits(self.target).is_view

    @property
    def is_heavy(self) -> bool:
        """Whether it is a matrix product or the like, which reads its operands from memory, many times."""
        return isinstance(self.target, OpOverload) and traits(self.target).facts.cost is Cost.HEAVY

    @property
    def is_item(self) -> bool:
        """Whether it is one of several results of a call."""
        return self.target is operator.getitem

    @property
    def base(self) -> TapeValue:
        """The value whose memory it shows."""
        value = self
        while value.is_view:
            value = value.args[0]
        return value

    def __repr__(self) -> str:
        return f"TapeValue({self.position}, {self.target or 'input'})"


def ancestry(values: Iterable[TapeValue], boundary: Container[TapeValue] = ()) -> list[TapeValue]:
    """The values and all that they are computed from, as far back as the boundary, in program order."""
    found = reachable(values, lambda value: () if value in boundary else value.operands)
    return sorted(found, key=lambda value: value.position)


def dependents(seeds: Collection[TapeValue], values: Iterable[TapeValue]) -> set[TapeValue]:
    """The seeds, and those of the values, which are in program order, that are computed from them."""
    found = set(seeds)
    for value in values:
        if not found.isdisjoint(value.operands):
            found.add(value)
    return found
