"""What a stage's backward does when only some gradients are wanted or given. Like eager's, it skips the other paths."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from framejit.aten.autograd.backward import Backward
from framejit.aten.autograd.late import Guarded, Late
from framejit.aten.autograd.stages import Edge, Node, Stage
from framejit.aten.record import wrapped_forms
from framejit.aten.record.functionalization import Alias, TapeStorage
from framejit.aten.record.graphs import Consumer
from framejit.aten.record.recorder import Recorder
from framejit.aten.record.values import TapeValue, ancestry
from framejit.aten.run.deferred import Deferred, WithEagersErrors
from framejit.aten.run.interpreter import interpret
from framejit.aten.run.stage_node import Forms, Route
from framejit.aten.wrapper import Planner
from framejit.operators import facts_of_node
from framejit.support.backend_contract import CompiledGraph
from framejit.torch_internals import autograd_state
from framejit.torch_internals.wrappers import values_of

# A loop over `autograd.grad(loss, parameter)` asks for a new route each time, and runs each just once.
_MOST_COMPILED_ROUTES = {"partial": 3, "variant": 6}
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

    def reads(self, first: Stage, wanted: int) -> set[TapeStorage]:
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


def _plain(gradients: Mapping[Edge, Alias]) -> list[Alias]:
    return [part for alias in gradients.values() for part in alias.parts or [alias]]


@dataclass(frozen=True)
class Saved:
    """What a stage takes from the forward."""

    tensors: Mapping[TapeValue, int]  # their positions
    shared: Mapping[Alias, int]  # the positions of those that the user could write to
    live: Sequence[int]  # of those whose `.data` eager would read anew in the backward
    count: int
    numbers: Sequence[TapeValue]


class Routes:
    """A stage's whole route, and the others that backward passes turn out to need.

    A partial route is a slice of the whole one. A variant is recorded anew, for tangents that are missing or are laid
    out in another way: zeros for a missing one could turn into NaN, or give a gradient where eager gives None.
    """

    def __init__(
        self,
        recorder: Recorder,
        backward: Backward,
        paths: Paths,
        stage: Stage,
        ends: tuple[Sequence[Edge], Sequence[Edge]],
        saved: Saved,
        late: Late,
    ) -> None:
        """`ends` are the stage's entries and sources."""
        self._recorder, self._backward, self._paths, self._late = recorder, backward, paths, late
        self._stage, self.saved = stage, saved
        self.entries, self.sources = ends
        self._exits = tuple(edge for edge in self.sources if edge in stage.gradients)
        self._saving = self._bits(autograd_state.saves_tensors)
        self.spent = self._bits(recorder.spent.__contains__)
        using = self._saving | self._bits(lambda node: bool(stage.reads[node]))
        self.spends = {path & self._saving for edge in self._exits if (path := paths.above(stage, edge)) & using}
        self.forms = tuple(wrapped_forms.form_of(stage.tangents[edge]) for edge in self.entries)
        self._routes: dict[tuple[tuple[Edge, ...], Forms | None], Guarded[Route]] = {}
        self._exits_towards = functools.lru_cache(_MOST_KEPT_ROUTES)(self._find_exits)
        self._counts: Counter[str] = Counter()
        self.whole = self._route(stage, self._exits, self.forms, recorder.consumer)

    def towards(self, wanted: int, forms: Forms | None, numbers: Sequence[Any]) -> Route:
        """The route to some visible edges, for tangents of these forms, or else of the usual ones."""
        exits = self._exits_towards(wanted)
        if forms is not None:
            usual = self.towards(wanted, None, numbers)
            forms = forms if self._recorder.has_wrappers else self._with_harmless_zeros(forms)
            return usual if forms == usual.forms else self._find(exits, forms).given(numbers) or usual
        if len(exits) == len(self._exits):
            return self.whole
        return self._find(exits, None).given(numbers) or self._with_checks(self.whole, exits)

    def _find_exits(self, wanted: int) -> tuple[Edge, ...]:
        return tuple(edge for edge in self._exits if self._paths.reach(edge) & wanted)

    def _bits(self, condition: Callable[[Node], bool]) -> int:
        return union(1 << bit for bit, node in enumerate(self._stage.nodes) if condition(node))

    def _with_harmless_zeros(self, forms: Forms) -> Forms:
        """Eager itself takes zeros for the unused results of `split`, say."""
        present = {node for (node, _), form in zip(self.entries, forms, strict=True) if form is not None}
        takes_zeros = {node for node in present if facts_of_node(node).takes_zeros}
        entries = zip(self.entries, forms, self.forms, strict=True)
        return tuple(usual if form is None and node in takes_zeros else form for (node, _), form, usual in entries)

    def _find(self, exits: tuple[Edge, ...], forms: Forms | None) -> Guarded[Route]:
        kind = "partial" if forms is None else "variant"

        def make() -> Route:
            consumer = self._recorder.consumer
            self._counts[kind] += 1
            if self._counts[kind] > _MOST_COMPILED_ROUTES[kind]:
                consumer = dataclasses.replace(consumer, compile=interpret)
            return self._new_route(exits, forms, consumer)

        is_kept = forms is not None or self._counts[kind] < _MOST_KEPT_ROUTES or (exits, forms) in self._routes
        return self._late.find(self._routes if is_kept else {}, (exits, forms), make, self.saved.numbers)

    def _new_route(self, exits: Collection[Edge], forms: Forms | None, consumer: Consumer) -> Route:
        stage = self._stage
        if forms is None:
            nodes = set(self._paths.nodes(stage, exits))
            forms = tuple(form if at[0] in nodes else None for at, form in zip(self.entries, self.forms, strict=True))
            return self._route(stage, exits, forms, consumer)
        first_new = len(self._recorder.tape.values)
        present = [(edge, form) for edge, form in zip(self.entries, forms, strict=True) if form is not None]
        tangents = {edge: self._backward.tangent(stage.tangents[edge], form) for edge, form in present}
        variant = self._backward.record_part(stage.nodes, tangents)
        results = [*map(self._recorder.memory.read, _plain(self._gradients(variant, exits)))]
        given = {*self.saved.tensors, *self.saved.numbers}
        self._late.require_computable([*results, *variant.effects_of(stage.nodes)], given, first_new)
        return self._route(variant, exits, forms, consumer)

    def _gradients(self, stage: Stage, exits: Collection[Edge]) -> dict[Edge, Alias]:
        alias = self._recorder.memory.alias
        return {edge: alias(values_of(tensor)) for edge in exits if (tensor := stage.gradients.get(edge)) is not None}

    def _nodes(self, exits: Collection[Edge]) -> list[Node]:
        return self._stage.nodes if len(exits) == len(self._exits) else self._paths.nodes(self._stage, exits)

    def _route(self, stage: Stage, exits: Collection[Edge], forms: Forms, consumer: Consumer) -> Route:
        saved, memory = self.saved, self._recorder.memory
        gradients, effects = self._gradients(stage, exits), stage.effects_of(self._nodes(exits))
        used = ancestry([*map(memory.read, _plain(gradients)), *effects], {*saved.tensors, *saved.numbers})
        tensors = [value for value in used if value in saved.tensors]
        taken = [edge for edge, form in zip(self.entries, forms, strict=True) if form is not None]
        parts = [part for edge in taken for part in wrapped_forms.parts_of(stage.tangents[edge])]
        tangents = [memory.alias(part).storage for part in parts]
        finish = self._plan(tangents, gradients, [*tensors, *saved.numbers], effects)
        # With symbolic sizes the compiler may add guards, and those have to be known now.
        has_symbols = self._recorder.tape.numbers.has_symbols
        backward = finish(consumer) if has_symbols else Deferred(finish, consumer, self._late.lock)
        if effects and not any(value.effect for value in effects):  # it can fail, and can run twice
            interpreter = dataclasses.replace(consumer, compile=interpret)
            backward = WithEagersErrors(backward, Deferred(finish, interpreter, self._late.lock))
        transparent = dataclasses.replace(consumer, compile=functools.partial(interpret, is_transformed=True))
        takes = [saved.tensors[value] for value in tensors]
        return self._with_checks(Route(backward, Deferred(finish, transparent, self._late.lock), forms, takes), exits)

    def _with_checks(self, route: Route, exits: Collection[Edge]) -> Route:
        """An output's own node also runs if only that output's `.grad` is asked for."""
        nodes = [*self._nodes(exits), *(edge[0] for edge in self.entries if edge in self._paths.bits)]
        shared = self.saved.shared
        watches = [shared[counter] for counter in self._stage.checks_of(nodes) if counter in shared]
        spends = self._saving & self._bits(set(nodes).__contains__)
        freeing = frozenset(node for bit, node in enumerate(self._stage.nodes) if spends >> bit & 1)
        return route._replace(watches=watches, spends=spends, freeing=freeing)

    def _plan(
        self,
        tangents: Sequence[TapeStorage],
        gradients: Mapping[Edge, Alias],
        saved: Sequence[TapeValue],
        effects: Collection[TapeValue],
    ) -> Callable[[Consumer], CompiledGraph]:
        memory = self._recorder.memory
        inputs = [*(storage.initial for storage in tangents), *saved]
        planner = Planner(memory, inputs, [storage for storage in tangents if not storage.is_written])
        planner.take_lone_views(dict.fromkeys(_plain(gradients)))
        nothing = planner.constant(None)

        def slot(alias: Alias) -> int:
            if alias.parts:
                return planner.tensor(alias)
            return planner.tensor(alias) if alias.root.has_own_layout else planner.result(memory.read(alias))

        outputs = [slot(gradients[edge]) if edge in gradients else nothing for edge in self.sources]
        return functools.partial(planner.finish, outputs=outputs, effects=effects, writes={})
