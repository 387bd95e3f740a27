"""What a stage's backward does when only some gradients are wanted: like eager's, it leaves the other paths alone."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from framejit.aten.autograd.stages import Edge, Node, Stage
from framejit.aten.record.functionalization import Alias, Storage
from framejit.aten.record.graphs import Consumer
from framejit.aten.record.recorder import Recorder
from framejit.aten.record.values import TapeValue, ancestry
from framejit.aten.run.autograd_nodes import EVERYTHING, Route
from framejit.aten.run.deferred import Deferred
from framejit.aten.run.interpreter import interpret
from framejit.aten.wrapper import Planner
from framejit.support.backend_contract import CompiledGraph
from framejit.torch_internals import autograd_state

# A loop over `autograd.grad(loss, parameter)` asks for a new route each time, and runs each just once.
_MOST_COMPILED_ROUTES = 3
_MOST_KEPT_ROUTES = 64


class Paths:
    """Which of eager's nodes lead to which gradients. Sets of nodes, and of visible edges, are held as bits."""

    def __init__(self, stages: Sequence[Stage], visible: Iterable[Edge]) -> None:
        self.bits = {edge: 1 << bit for bit, edge in enumerate(visible)}
        self._stages = stages
        self._reach: dict[Node, int] = {}
        self._above: dict[Stage, defaultdict[Edge, int]] = {}
        for stage in stages:
            for node in reversed(stage.nodes):
                self._reach[node] = union(map(self.reach, node.next_functions))
            above_node: defaultdict[Node, int] = defaultdict(int)
            above = self._above[stage] = defaultdict(int)
            for bit, node in enumerate(stage.nodes):
                path = above_node.pop(node, 0) | 1 << bit
                for edge in node.next_functions:
                    if edge in stage.gradients:
                        above[edge] |= path
                    else:
                        above_node[edge[0]] |= path

    def reach(self, edge: Edge) -> int:
        """The visible edges that an edge's gradient first comes to."""
        return self.bits.get(edge) or self._reach.get(edge[0], 0)

    def above(self, stage: Stage, edge: Edge) -> int:
        """The nodes of a stage that lead to one of its exits."""
        return self._above[stage].get(edge, 0)

    def nodes(self, stage: Stage, exits: Iterable[Edge]) -> list[Node]:
        path = union(self.above(stage, edge) for edge in exits)
        return [node for bit, node in enumerate(stage.nodes) if path >> bit & 1]

    def reads(self, first: Stage, wanted: int) -> set[Storage]:
        """What eager's nodes read on the way from a stage to some visible edges."""
        entered, reads = {*first.nodes}, set()
        for stage in reversed(self._stages):
            if not entered.isdisjoint(stage.nodes):
                exits = [edge for edge in stage.gradients if self.reach(edge) & wanted]
                entered.update(edge[0] for edge in exits if edge not in self.bits)
                reads |= stage.reads_of(self.nodes(stage, exits))
        return reads


def union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


@dataclass(frozen=True)
class Saved:
    """What a stage takes from the forward."""

    tensors: Mapping[TapeValue, int]  # their positions
    watched: Mapping[Storage, int]  # the positions of those that the user could write to
    numbers: Sequence[TapeValue]


class Routes:
    def __init__(
        self,
        recorder: Recorder,
        paths: Paths,
        stage: Stage,
        ends: tuple[Sequence[torch.Tensor], Sequence[Edge]],
        saved: Saved,
        lock: AbstractContextManager[Any],
    ) -> None:
        """`ends` are the stage's tangents and sources. Stages that are cut from one tape share a lock."""
        self._recorder, self._paths, self._stage, self._saved, self._lock = recorder, paths, stage, saved, lock
        self._tangents, self._sources = ends
        self._saving = union(
            1 << bit
            for bit, node in enumerate(stage.nodes)
            if stage.reads_of([node]) or autograd_state.saves_tensors(node)
        )
        self.spent = union(1 << bit for bit, node in enumerate(stage.nodes) if node in recorder.spent)
        self.spends = [paths.above(stage, edge) & self._saving for edge in self._sources]
        self._exits = tuple(edge for edge in self._sources if edge in stage.gradients)
        self._partial: dict[tuple[Edge, ...], Route] = {}
        # With symbolic sizes the compiler may add guards, and those are collected when the forward is compiled.
        self._has_symbols = recorder.tape.numbers.has_symbols
        self.whole = self._route(self._exits, recorder.consumer, is_deferred=not self._has_symbols)

    def towards(self, wanted: int) -> Route:
        """The route to some visible edges."""
        exits = tuple(edge for edge in self._exits if self._paths.reach(edge) & wanted)
        if len(exits) == len(self._exits):
            return self.whole
        with self._lock:
            if (route := self._partial.get(exits)) is None:
                consumer = self._recorder.consumer
                if self._has_symbols or len(self._partial) >= _MOST_COMPILED_ROUTES:
                    consumer = dataclasses.replace(consumer, compile=interpret)
                route = self._route(exits, consumer, is_deferred=True)
                if len(self._partial) < _MOST_KEPT_ROUTES:
                    self._partial[exits] = route
            return route

    def _route(self, exits: Collection[Edge], consumer: Consumer, is_deferred: bool) -> Route:
        stage, saved, memory = self._stage, self._saved, self._recorder.memory
        is_whole = len(exits) == len(self._exits)
        nodes = stage.nodes if is_whole else self._paths.nodes(stage, exits)
        aliases = {edge: memory.alias(tensor) for edge in exits if (tensor := stage.gradients[edge]) is not None}
        effects = stage.effects_of(nodes)
        used = ancestry([*map(memory.read, aliases.values()), *effects], {*saved.tensors, *saved.numbers})
        tensors = [value for value in used if value in saved.tensors]
        finish = self._plan(aliases, [*tensors, *saved.numbers], effects)
        return Route(
            Deferred(finish, consumer, self._lock) if is_deferred else finish(consumer),
            [saved.tensors[value] for value in tensors],
            [saved.watched[storage] for storage in stage.reads_of(nodes) if storage in saved.watched],
            self._saving & (EVERYTHING if is_whole else union(self._paths.above(stage, edge) for edge in exits)),
        )

    def _plan(
        self, gradients: Mapping[Edge, Alias], saved: Sequence[TapeValue], effects: Collection[TapeValue]
    ) -> Callable[[Consumer], CompiledGraph]:
        memory = self._recorder.memory
        storages = [memory.alias(tangent).storage for tangent in self._tangents]
        inputs = [*(storage.initial for storage in storages), *saved]
        planner = Planner(memory, inputs, [storage for storage in storages if not storage.is_written])
        planner.take_lone_views(dict.fromkeys(gradients.values()))
        nothing = planner.constant(None)

        def slot(alias: Alias) -> int:
            return planner.tensor(alias) if alias.root.has_own_layout else planner.result(memory.read(alias))

        outputs = [slot(gradients[edge]) if edge in gradients else nothing for edge in self._sources]
        return functools.partial(planner.finish, outputs=outputs, effects=effects, writes={})
