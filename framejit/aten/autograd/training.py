"""Plans a graph that needs gradients: one compiled forward, and a compiled backward for each stage."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from framejit.aten.autograd.backward import Backward
from framejit.aten.autograd.exposed_tensors import Visible
from framejit.aten.autograd.gates import Gating
from framejit.aten.autograd.late import Late
from framejit.aten.autograd.partial_backward import Paths, Routes, Saved
from framejit.aten.autograd.partition import choose_saved, saved_bytes
from framejit.aten.autograd.stages import Edge, Node, Stage, reorders_effects, split_into_stages
from framejit.aten.record import layouts, wrapped_forms
from framejit.aten.record.functionalization import Alias, TapeStorage
from framejit.aten.record.graphs import RecordedRegion
from framejit.aten.record.recorder import Recorder
from framejit.aten.record.values import NodeContext, TapeValue, Unrecordable, ancestry
from framejit.aten.run import autograd_nodes
from framejit.aten.run.rerun import CallSnapshot, GradientRequest, Gradients, Place, Rerun
from framejit.aten.run.stage_node import CompiledStage, Forms, Route
from framejit.aten.wrapper import Planner
from framejit.shapes import Example
from framejit.torch_internals import autograd_state, wrappers

_MOST_STORED_ROUTES = 8  # for each stage


class PlanningContext(NamedTuple):
    """What a graph is planned in. The last two are for a derivative of another graph."""

    recorder: Recorder
    late: Late
    origin_of: Callable[[Node], NodeContext]
    derivatives: Callable[[Training, Stage], Any]  # gives `CompiledStage.derivative`
    bucket_bytes: int | None  # DistributedDataParallel's, if the graph runs inside it
    given: Collection[TapeValue] = ()  # the values that the other graph has saved
    custom_nodes: Collection[Node] = ()


class Attached(NamedTuple):
    compiled: CompiledStage
    routes: Routes
    stand_ins: Sequence[Edge]  # the visible tensors, other than inputs, whose history its node can pass on


class Training:
    def __init__(self, context: PlanningContext, visible: Visible, seen: Collection[Alias]) -> None:
        """Record the backward and partition it. `seen` are the inputs and outputs."""
        self.context, self.visible = context, visible
        self._recorder = recorder = context.recorder
        # If a node saves one of the user's tensors itself, it sees data that is assigned later. A view keeps the old.
        followed = [alias for alias in (*seen, *visible.bases) if type(alias.tensor) is Example]
        self._own_values = {alias: recorder.memory.read_anew(alias) for alias in followed}
        self._forward = set(recorder.tape.values)
        self.backward = Backward(recorder, visible, context.origin_of, context.custom_nodes)
        self.stages = [stage for stage in self._recorded_stages() if stage.tangents]
        self.paths = Paths(self.stages, visible.places)
        self._reads = {storage for stage in self.stages for storage in stage.reads_of(stage.nodes)}
        self._effects = [value for value in recorder.tape.effects if value.effect]

        # Eager's backward reads the user's tensors as they are by then, and refuses if one that it saved has been
        # written to. So each stage keeps those of them that eager's nodes would, and of the others it saves copies.
        self._roots = {alias.storage: alias.root for alias in seen}
        self._uses = Counter(alias.storage for alias in seen)
        counters = {alias.counter for alias in seen}
        self.checked = counters & {counter for stage in self.stages for counter in stage.checks_of(stage.nodes)}
        self.shared = (self._reads & self._roots.keys()) | {counter.storage for counter in self.checked}
        self._saved = self._partition()
        self.saved_bytes = sum(map(saved_bytes, self._saved))
        self._gating = Gating()
        self.attached: dict[Stage, Attached] = {}
        self._slots: dict[Edge, int] = {}  # of the real tensors that have these edges
        self._stand_ins: dict[Edge, int] = {}
        self._tensors: dict[Alias, int] = {}  # that have their history
        self._reach: dict[Node, dict[Edge, None]] = {}  # the visible edges that a node's gradients first come to

    def behind_gradients(self, reads: Collection[TapeStorage] | None = None) -> set[TapeValue]:
        """The values of the forward that gradients depend on, if eager's nodes read those storages."""
        values = [storage.value for storage in (self._reads if reads is None else reads)]
        return set(ancestry([*values, *self._effects]))

    def needed_inputs(self, reads: Collection[TapeStorage] | None = None) -> set[int]:
        behind = self.behind_gradients(reads)
        needed = {position for value, position in self._inputs.items() if value in behind}
        if self._recorder.has_wrappers:
            needed |= {*range(self.input_count)}.difference(self._inputs.values())
        return needed

    def prepare(self, planner: Planner, rerun: Rerun, held: Sequence[int]) -> None:
        """Add the steps that come before the compiled forward. A snapshot is taken of the `held` slots."""
        self.rerun, self._inputs, self.input_count = rerun, planner.inputs, len(held)
        if any(isinstance(value.target, RecordedRegion) for value in self._forward):
            rerun.expect(self.saved_bytes)
        places = self.visible.places
        if written := [place.position for place in places.values() if place.kind == "written input"]:
            planner.step(autograd_nodes.require_writable, written, 0)
        for edge, tensor in self.visible.inputs.items():
            alias, (kind, slot) = self._recorder.memory.alias(tensor), places[edge]
            if kind == "earlier":
                self._slots[edge] = slot
            elif self.visible.edges[alias] == edge:
                self._slots[edge] = self._tensors[alias] = slot
            else:  # `rebase` is going to replace its history
                (self._slots[edge],) = planner.step(autograd_nodes.stand_in, [slot])
        (self._snapshot,) = planner.step(rerun.snapshot, held)

    def attach(self, planner: Planner) -> None:
        """Add the steps that give the results their history."""
        for stage in self.stages:
            self._attach_stage(planner, stage)

    def places(self, edges: Sequence[Edge], wanted: int) -> list[Place | None]:
        return [self.visible.places[edge] if self.paths.bits.get(edge, 0) & wanted else None for edge in edges]

    def tensor(self, planner: Planner, alias: Alias) -> int:
        if alias in self.visible.bases:
            return self._view(planner, alias)
        return self._tensors[alias] if alias in self._tensors else planner.tensor(alias)

    def _view(self, planner: Planner, alias: Alias) -> int:
        """A view that is returned, taken from the nearest tensor that its gradient passes through in eager."""
        if alias not in self._tensors:
            parent = self.visible.gradient_parent(alias)
            self._tensors[alias] = planner.view(alias, {parent: self.tensor(planner, parent)})
        return self._tensors[alias]

    def _recorded_stages(self) -> list[Stage]:
        visible = self.visible
        views = {edge: visible.edges[visible.bases[alias]] for edge, alias in visible.views.items()}
        origin_of, bucket_bytes = self.context.origin_of, self.context.bucket_bytes
        split = functools.partial(split_into_stages, visible.roots, visible.inputs, views, origin_of, bucket_bytes)
        self.backward.record(stages := split())
        if reorders_effects(stages):
            self.backward.record(stages := split(keeps_order=True))
        return stages

    def _is_early(self, number: TapeValue) -> bool:
        """Whether the forward can compute it."""
        late = [value for value in ancestry([number], self._forward) if value not in self._forward]
        return not any(isinstance(value.example, torch.Tensor) for value in late)

    def _results(self, stage: Stage) -> list[TapeValue]:
        gradients = [gradient for gradient in stage.gradients.values() if gradient is not None]
        parts = [part for gradient in gradients for part in wrapped_forms.parts_of(gradient)]
        return [*map(self._recorder.value_of, parts), *stage.effects_of(stage.nodes)]

    def _partition(self) -> set[TapeValue]:
        results = [value for stage in self.stages for value in self._results(stage)]
        forward = self._forward
        backward = [value for value in ancestry(results, forward) if value not in forward]
        free = {storage.value for storage in self._reads & self.shared if self._roots[storage].has_own_layout}
        free.update([value for alias, value in self._own_values.items() if alias.storage.value in free])
        copied = {value for storage in self._roots for value in (storage.initial, storage.value)}
        is_fused = self._recorder.consumer.generates_code or (lambda op: True)
        needed = [*backward, *forward.intersection(results)]
        return choose_saved(needed, forward, free, copied, is_fused, self.context.given)

    def _attach_stage(self, planner: Planner, stage: Stage) -> None:
        visible = self.visible
        entries = sorted(stage.tangents, key=lambda edge: edge not in visible.roots)
        roots = [edge for edge in entries if edge in visible.roots]
        sources = self._sources(stage, is_visible=bool(roots))
        slots, saved = self._saved_slots(planner, stage)
        routes = Routes(self._recorder, self.backward, self.paths, stage, (entries, sources), saved, self.context.late)
        compiled = self._compiled_stage(stage, routes, roots)
        exits = {edge: edge in visible.places for edge in sources if edge in stage.gradients}
        reads = self._gating.kept(planner, stage.nodes, exits, {edge: self._source(planner, edge) for edge in sources})
        reads += [*(self._output(planner, edge, stage) for edge in entries), *slots]
        reads += map(planner.number, saved.numbers)
        stand_ins = [edge for edge in sources if roots and edge in visible.places and edge not in visible.inputs]
        reads += [self._snapshot, *(self._stand_in(planner, edge) for edge in stand_ins)] if roots else []
        self.attached[stage] = Attached(compiled, routes, [*stand_ins, *(roots[at] for at in compiled.saved_outputs)])
        self._slots.update(zip(entries, planner.step(compiled, reads, len(entries)), strict=True))
        for edge in roots:
            alias = visible.roots[edge]
            if alias.is_input:
                (self._slots[edge],) = planner.step(autograd_nodes.rebase, [planner.tensor(alias), self._slots[edge]])
            elif (restriction := autograd_state.view_restriction(alias.tensor)) is not None:
                restrict = functools.partial(autograd_nodes.restricted, restriction)
                (self._slots[edge],) = planner.step(restrict, [self._slots[edge]])
            self._tensors[alias] = self._slots[edge]

    def _compiled_stage(self, stage: Stage, routes: Routes, roots: Sequence[Edge]) -> CompiledStage:
        def eager_backward(wanted: int, snapshot: CallSnapshot | None, tangents: Gradients) -> Gradients:
            starts, targets = [self.visible.places[edge] for edge in roots], self.places(routes.sources, wanted)
            request = GradientRequest(starts, targets, lambda: self.needed_inputs(self.paths.reads(stage, wanted)))
            return self.rerun.backward(request, snapshot, tangents)

        def route_towards(wanted: int, forms: Forms | None, numbers: Sequence[Any]) -> Route:
            route = routes.towards(wanted, forms, numbers)
            if len(asked) < _MOST_STORED_ROUTES and not self._recorder.tape.numbers.has_symbols:
                asked[wanted, forms] = route
            return route

        saved, asked = routes.saved, dict[tuple[int, Forms | None], Route]()
        is_read = [self.visible.roots[edge].storage in stage.reads_of([edge[0]]) for edge in roots]
        return CompiledStage(
            whole=routes.whole,
            route_towards=route_towards,
            derivative=self.context.derivatives(self, stage),
            eager_backward=eager_backward,
            asked=asked,
            bits=[self.paths.bits.get(edge, 0) for edge in routes.sources],
            spends=sorted(routes.spends),
            spent=routes.spent,
            forms=routes.forms,
            devices=[stage.tangents[edge].device for edge in routes.entries],
            visible_count=len(roots),
            owns_outputs=all(self._is_alone(self.visible.roots[edge]) for edge in roots),
            saved_outputs=[position for position, flag in enumerate(is_read) if flag],
            shared=sorted({*saved.shared.values()}),
            live=saved.live,
            counts=(saved.count, len(saved.numbers)),
            has_wrappers=self._recorder.has_wrappers,
            has_custom_function=any(map(autograd_state.is_custom, stage.nodes)),
            contents=[(value.position, at) for value, at in saved.tensors.items()]
            + sorted((*_age(alias), at) for alias, at in saved.shared.items())
            + [(value.position,) for value in saved.numbers],
        )

    def _is_alone(self, alias: Alias) -> bool:
        """Whether nothing else is taken from the tensor that the graph gives for an output."""
        is_unshared_root = alias.parent is None and alias.storage not in self.shared
        return alias.is_input or (is_unshared_root and self._uses[alias.storage] == 1)

    def _sources(self, stage: Stage, is_visible: bool) -> list[Edge]:
        """Where the stage's node sends gradients."""
        places = self.visible.places
        exits = [edge for edge in stage.gradients if edge in places or edge in self._slots]
        reach: dict[Edge, None] = {}
        for edge in exits:
            reach.update({edge: None} if edge in places else self._reach[edge[0]])
        self._reach.update(dict.fromkeys(stage.nodes, reach))
        if is_visible and not reach:
            raise Unrecordable("an output requires gradients only through a view that was taken without them")
        # A rerun gives the gradients of the visible tensors directly, so it needs edges to them all.
        return list(dict.fromkeys([*exits, *reach])) if is_visible else exits

    def _saved_slots(self, planner: Planner, stage: Stage) -> tuple[list[int], Saved]:
        """The tensors that a stage saves, some only to have their versions checked, and what they stand for."""
        values, numbers = self._stage_inputs(stage)
        roots = {self._roots[storage] for storage in stage.reads_of(stage.nodes) & self.shared}
        recomputed = {alias for node in stage.nodes for alias in self.context.origin_of(node).checkpoint or ()} & roots
        live = [alias for alias, own in self._own_values.items() if alias in recomputed or own in values]
        aliases = sorted(roots | (stage.checks_of(stage.nodes) & self.checked), key=_age)
        kept = {alias: self._kept(planner, alias, alias in live) for alias in dict.fromkeys([*aliases, *live])}
        slots = {root.storage.value: kept[root] for root in aliases if root in roots and root.has_own_layout}
        for alias in live:
            slots[self._own_values[alias]] = kept[alias]
            if alias in roots - recomputed and alias.storage.value in values:
                (slots[alias.storage.value],) = planner.step(_detached, [kept[alias]])
        taken = {value: slots[value] if value in slots else self._copy(planner, value) for value in values}
        positions = {slot: at for at, slot in enumerate(dict.fromkeys([*kept.values(), *taken.values()]))}
        return list(positions), Saved(
            {value: positions[slot] for value, slot in taken.items()},
            {alias: positions[slot] for alias, slot in kept.items()},
            [positions[kept[alias]] for alias in live],
            len(positions),
            numbers,
        )

    def _copy(self, planner: Planner, value: TapeValue) -> int:
        """The value, in memory that the user cannot reach."""
        if value in self.context.given and not any(value is storage.value for storage in self._roots):
            return planner.inputs[value]
        if value.target is None and not layouts.is_dense(value.example):
            raise Unrecordable("the backward needs a copy of an input that has gaps between its elements")
        return planner.result(value)

    def _stage_inputs(self, stage: Stage) -> tuple[list[TapeValue], list[TapeValue]]:
        """The tensors and the numbers that a stage's backward takes from the forward."""
        tangents = [part for tangent in stage.tangents.values() for part in wrapped_forms.parts_of(tangent)]
        used = ancestry([*self._results(stage), *map(self._tangent_value, tangents)], self._saved)
        saved = [value for value in used if value in self._saved and value.constant is None]
        # A route that is recorded later may add guards on any symbol.
        symbols = [*self._recorder.tape.numbers.symbols_in(used), *self._recorder.tape.numbers.input_symbols().values()]
        numbers = [value for value in saved if not isinstance(value.example, torch.Tensor)]
        numbers += [
            symbol for symbol in symbols if symbol in self._forward or (symbol not in used and self._is_early(symbol))
        ]
        return [value for value in saved if isinstance(value.example, torch.Tensor)], list(dict.fromkeys(numbers))

    def _tangent_value(self, tangent: torch.Tensor) -> TapeValue:
        return self._recorder.memory.alias(tangent).storage.initial

    def _stand_in(self, planner: Planner, edge: Edge) -> int:
        if edge not in self._stand_ins:
            (self._stand_ins[edge],) = planner.step(autograd_nodes.stand_in, [self._source(planner, edge)])
        return self._stand_ins[edge]

    def _kept(self, planner: Planner, alias: Alias, is_live: bool) -> int:
        """A stage must not hold a tensor whose history leads to it."""
        base = self.visible.bases.get(alias, alias)
        is_made = self.visible.edges.get(base) in self.visible.roots
        if is_live and (base in self._tensors or not is_made):
            return self.tensor(planner, alias)
        slot = planner.tensor(alias)
        return planner.step(_detached, [slot])[0] if is_made and alias.storage.is_input else slot

    def _source(self, planner: Planner, edge: Edge) -> int:
        views = self.visible.views
        return self._view(planner, views[edge]) if edge in views else self._slots[edge]

    def _output(self, planner: Planner, edge: Edge, stage: Stage) -> int:
        alias, tangent = self.visible.roots.get(edge), stage.tangents[edge]
        if alias is not None and not alias.is_input:
            return planner.tensor(alias)
        make = functools.partial(autograd_nodes.carrier, tangent.dtype, tangent.device)
        (carrier,) = planner.step(make, [planner.number(size) for size in wrappers.values_of(tangent).shape])
        if wrappers.is_jagged(type(tangent)):
            structure, (_, *rows) = wrappers.take_apart(tangent)
            (carrier,) = planner.step(structure, [carrier, *(planner.tensor(planner.memory.alias(t)) for t in rows)])
        return carrier


def _detached(tensor: torch.Tensor) -> tuple[torch.Tensor]:
    return (tensor.detach(),)


def _age(alias: Alias) -> tuple[int, int]:
    return alias.storage.born, len(alias.lineage())
