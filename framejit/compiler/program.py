"""What lowering produces and fusion consumes: loops with one effect each, templates and calls, in program order."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch

from framejit.compiler.index import Index, Size, Var, hint, product
from framejit.compiler.ir import Store, roots
from framejit.compiler.ops import Scalar, ScalarArgument, in_order
from framejit.compiler.schedule import Buffer, Call, Enter, Schedule, TemplateLaunch, View
from framejit.support.nested import leaves

_LEAST_COSTLY_COPY = 4096  # elements


@dataclass(eq=False)
class Loop:
    """A kernel with one store or one check, whose loads and store name buffers. The dims are in no particular order."""

    parallel: tuple[Var, ...]
    reduced: tuple[Var, ...]
    effect: Store | Scalar  # a value is a check
    device: torch.device
    operators: tuple[str, ...]
    # It only copies this buffer into one with the same layout. If the two can share memory, the loop is dropped.
    copies: Buffer | None = None
    # It updates part of such a copy of this buffer, so a loop that still reads the original should not join it.
    replaces: Buffer | None = None
    is_piece: bool = False  # the other loops that store to its buffer store elsewhere, and may share its kernel
    store: Store | None = field(init=False)
    values: list[Scalar] = field(init=False)

    def __post_init__(self) -> None:
        self.store = self.effect if isinstance(self.effect, Store) else None
        self.values = in_order(roots([self.effect]) if isinstance(self.effect, Store) else [self.effect])

    @property
    def is_costly_copy(self) -> bool:
        """Whether sharing memory instead is worth another kernel."""
        return self.copies is not None and hint(product(self.copies.sizes)) >= _LEAST_COSTLY_COPY

    @cached_property
    def indices(self) -> tuple[Index, ...]:
        """The store's address, then every other index expression."""
        own = [self.store.address] if self.store else []
        return tuple(dict.fromkeys(own + [value.index for value in self.values if value.index is not None]))


class Function(NamedTuple):
    """Scalar code for a template to inline."""

    variables: tuple[Var, ...]
    value: Scalar


@dataclass(eq=False)
class TemplateNode:
    launch: TemplateLaunch  # as yet without functions and epilogue
    functions: tuple[Function, ...]
    # The epilogue starts as this plain store of the first output; fusion adds consumers to it.
    epilogue: Loop | None


@dataclass(eq=False)
class RegionNode:
    """A loop or a branch. The inputs of each of its programs stand for the buffers in `state`."""

    enter: Enter
    state: list[Buffer]
    ways: list[Program]


Node: TypeAlias = Loop | TemplateNode | Call | RegionNode


@dataclass
class Program(Schedule):
    """A schedule in the making. Its only steps so far are arithmetic on the numbers that the inputs give.

    Each buffer gets all its writes before its first read. The inputs hold their old values throughout.
    """

    nodes: list[Node] = field(default_factory=list)
    write_backs: list[Loop | Call] = field(default_factory=list)  # copies into inputs, after all the nodes
    late: set[Size | ScalarArgument] = field(default_factory=set)  # numbers that a call among the nodes binds
    pinned: set[Buffer] = field(default_factory=set)  # a call may have kept or aliased them: never overwritten early


def viewed(tree: Any) -> list[Buffer]:
    return [leaf.buffer for leaf in leaves(tree) if isinstance(leaf, View)]


def reads(node: Node) -> list[Buffer]:
    if isinstance(node, RegionNode):
        return list(node.enter.buffers)
    if isinstance(node, Call):
        return viewed((node.args, node.kwargs))
    if isinstance(node, TemplateNode):
        values = in_order(function.value for function in node.functions)
        return viewed(node.launch.inputs) + [value.detail for value in values if value.op == "load"]
    return [value.detail for value in node.values if value.op == "load"]


def writes(node: Node) -> list[Buffer]:
    if isinstance(node, RegionNode):
        return node.state
    if isinstance(node, Call):
        return [leaf for leaf in leaves(node.result) if isinstance(leaf, Buffer)]
    if isinstance(node, TemplateNode):
        return viewed(node.launch.outputs)
    return [node.store.target] if node.store else []
