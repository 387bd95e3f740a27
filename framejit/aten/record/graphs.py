"""Cuts a functional ATen graph out of the tape, and compiles it. docs/backends.md describes the graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload

from framejit.aten.record.collectives import overlap_collectives
from framejit.aten.record.recomputation import recomputed_late
from framejit.aten.record.tape import Tape
from framejit.aten.record.values import TapeValue, ancestry
from framejit.operators import traits
from framejit.support.backend_contract import CompiledGraph
from framejit.support.nested import map_leaves
from framejit.support.nodes import add_call
from framejit.support.regions import Region

aten = torch.ops.aten


@dataclass(frozen=True)
class Consumer:
    """What takes the functional graphs, and what it wants of them."""

    compile: Callable[[fx.Graph], CompiledGraph]
    generates_code: Callable[[OpOverload], bool] | None = None  # None if it calls ATen for everything
    fallbacks: frozenset[str] = frozenset()  # names of operators that must call ATen
    defers: bool = True  # a backward graph is compiled only when it first runs
    fuses_attention_on: frozenset[str] = frozenset()  # the device types on which it takes `fused_attention`'s nodes


class Way(NamedTuple):
    """The values of a loop's body, or of one way of a branch."""

    inputs: Sequence[TapeValue]
    values: Sequence[TapeValue]  # each after those that it needs
    substitutes: Mapping[TapeValue, TapeValue]  # some of them are not computed, and others stand for them
    outputs: Sequence[TapeValue]
    captured: Sequence[TapeValue]


class RecordedRegion:
    """A loop or a branch on the tape. Each graph that holds it gets a `Region` of its own."""

    def __init__(self, ways: Sequence[Way], flag: int | None = None, is_reversed: bool = False) -> None:
        self.ways, self._flag, self._is_reversed = ways, flag, is_reversed
        self.captured = list(dict.fromkeys(value for way in ways for value in way.captured))

    def __call__(self, fallbacks: Collection[str]) -> Region:
        graphs = [self._graph(way, fallbacks) for way in self.ways]
        return Region(graphs, len(self.ways[0].outputs), self._flag, self._is_reversed)

    def _graph(self, way: Way, fallbacks: Collection[str]) -> fx.Graph:
        graph, nodes = _new_graph([*way.inputs, *self.captured])
        for value in way.values:
            other = way.substitutes.get(value)
            nodes[value] = _add_value(graph, value, nodes, fallbacks) if other is None else nodes[other]
        graph.output(tuple(nodes[value] for value in way.outputs))
        return graph


def _new_graph(inputs: Sequence[TapeValue]) -> tuple[fx.Graph, dict[TapeValue, fx.Node]]:
    graph, nodes = fx.Graph(), {}
    for index, value in enumerate(inputs):
        node = nodes[value] = graph.placeholder(f"input_{index}")
        node.meta["val"] = value.example
    return graph, nodes


def compile_values(
    tape: Tape,
    consumer: Consumer,
    inputs: Sequence[TapeValue],
    outputs: Sequence[TapeValue],
    effects: Collection[TapeValue],
    writes: Mapping[TapeValue, TapeValue] | None = None,
) -> CompiledGraph:
    """A callable from the inputs to the outputs, each in memory of its own, which also overwrites some inputs."""
    writes = writes or {}
    owned = _with_own_memory(tape, [*writes.values(), *outputs], inputs)
    boundary = set(inputs)
    body = [value for value in ancestry([*owned, *effects], boundary) if value not in boundary]
    constants = [value for value in body if value.target is None]
    assert all(value.constant is not None for value in constants), "the graph uses an input that it does not take"

    graph, nodes = _new_graph([*constants, *inputs])
    for value in overlap_collectives(tape, recomputed_late([x for x in body if x.target is not None], inputs)):
        nodes[value] = _add_value(graph, value, nodes, consumer.fallbacks)
    for target, source in zip(writes, owned, strict=False):
        graph.call_function(aten.copy_.default, (nodes[target], nodes[source])).meta["val"] = target.example
    graph.output(tuple(nodes[value] for value in owned[len(writes) :]))
    _skip_unused_vectors(graph)
    compiled = consumer.compile(graph)
    return functools.partial(compiled, *(value.constant for value in constants)) if constants else compiled


def _with_own_memory(tape: Tape, values: Sequence[TapeValue], inputs: Sequence[TapeValue]) -> list[TapeValue]:
    taken, owned = {*inputs}, []
    for value in values:
        if isinstance(value.example, torch.Tensor):
            shown = value
            while shown.is_view and shown not in taken:
                shown = shown.args[0]
            if shown in taken or shown.target is None:
                value = shown = tape.copy(value)
            taken.add(shown)
        owned.append(value)
    return owned


def _add_value(
    graph: fx.Graph, value: TapeValue, nodes: Mapping[TapeValue, fx.Node], fallbacks: Collection[str]
) -> fx.Node:
    def node_of(item: Any) -> Any:
        return nodes[item] if type(item) is TapeValue else item

    target: Any = value.target(fallbacks) if isinstance(value.target, RecordedRegion) else value.target
    is_operator = isinstance(target, OpOverload)
    name = target._opname if is_operator else getattr(target, "__name__", "call")
    args, kwargs = map_leaves(node_of, value.args), map_leaves(node_of, value.kwargs)
    node = add_call(graph, "call_function", target, args, kwargs, f"{name}_{len(nodes)}")
    node.meta.update(val=value.example, fallible=value.fallible, effect=value.fallible)
    if value.origin.location is not None:
        node.meta["location"] = value.origin.location
    if is_operator and not value.is_view and (value.origin.should_fallback or name in fallbacks):
        node.meta["should_fallback"] = True
    return node


def _skip_unused_vectors(graph: fx.Graph) -> None:
    """For a tensor subclass, `svdvals` and `eigvalsh` also compute the vectors, which takes most of the time."""
    for node in graph.nodes:
        if isinstance(node.target, OpOverload) and (flag := traits(node.target).facts.vectors_flag) is not None:
            name, kept = flag
            if all(user.args[1] == kept for user in node.users):
                if (position := traits(node.target).positions[name]) < len(node.args):
                    node.update_arg(position, False)
                else:
                    node.update_kwarg(name, False)
