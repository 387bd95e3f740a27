"""Plans a graph that needs gradients: one compiled forward, and a compiled backward for each stage."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection, Sequence

import torch

from framejit.aten import history, layouts
from framejit.aten.backward import record_backward
from framejit.aten.deferred import Deferred
from framejit.aten.memory import Alias, Storage
from framejit.aten.partition import choose_saved
from framejit.aten.programs import Planner
from framejit.aten.recorder import Recorder
from framejit.aten.rerun import Rerun
from framejit.aten.stages import Edge, Node, Stage, split_into_stages
from framejit.aten.values import Origin, Unrecordable, Value, ancestry
from framejit.aten.visible import Visible
from framejit.backends.contract import CompiledGraph


class Training:
    def __init__(
        self, recorder: Recorder, visible: Visible, seen: Collection[Alias], origin_of: Callable[[Node], Origin]
    ) -> None:
        """Record the backward and partition it. `seen` are the inputs and outputs."""
        self._recorder, self._visible = recorder, visible
        self._lock = threading.Lock()
        self._forward = set(recorder.tape.values)
        views = {edge: visible.edges[visible.bases[alias]] for edge, alias in visible.views.items()}
        stages = split_into_stages(visible.roots, visible.inputs, views, origin_of)
        roots = {edge: alias.tensor for edge, alias in visible.roots.items()}
        record_backward(recorder, stages, roots, visible.inputs, views, origin_of)
        self._stages = [stage for stage in stages if stage.tangents]

        # Eager refuses a backward once a tensor that it saved has been written to. So each stage saves those of the
        # user's tensors that eager's nodes would, and no others: of the others it saves copies.
        self._roots = {alias.storage: alias.root for alias in seen}
        self.watched = {storage for stage in self._stages for storage in stage.reads if storage in self._roots}
        self._saved = self._partition()
        self._slots: dict[Edge, int] = {}  # of the real tensors that have these edges
        self._tensors: dict[Alias, int] = {}  # that have their history
        self._reach: dict[Node, dict[Edge, None]] = {}  # the visible edges that a node's gradients first come to

    def prepare(self, planner: Planner, rerun: Rerun) -> None:
        """Add the steps that come before the compiled forward."""
        self._rerun = rerun
        for edge, tensor in self._visible.inputs.items():
            alias, slot = self._recorder.memory.alias(tensor), self._visible.places[edge].position
            if self._visible.edges[alias] == edge:
                self._slots[edge] = self._tensors[alias] = slot
            else:
                (self._slots[edge],) = planner.step(history.before_overwriting, [slot])
        (self._snapshot,) = planner.step(rerun.snapshot, range(len(planner.inputs)))

    def attach(self, planner: Planner) -> None:
        """Add the steps that give the results their history."""
        for stage in self._stages:
            self._attach_stage(planner, stage)

    def tensor(self, planner: Planner, alias: Alias) -> int:
        if alias in self._visible.bases:
            return planner.view(alias, self._tensors)
        return self._tensors[alias] if alias in self._tensors else planner.tensor(alias)

    def _is_early(self, number: Value) -> bool:
        """Whether the forward can compute it."""
        late = [value for value in ancestry([number], self._forward) if value not in self._forward]
        return not any(isinstance(value.example, torch.Tensor) for value in late)

    def _results(self, stage: Stage) -> list[Value]:
        gradients = [gradient for gradient in stage.gradients.values() if gradient is not None]
        return [*map(self._recorder.value_of, gradients), *stage.effects]

    def _partition(self) -> set[Value]:
        results = [value for stage in self._stages for value in self._results(stage)]
        forward = self._forward
        backward = [value for value in ancestry(results, forward) if value not in forward]
        free = {storage.value for storage in self.watched if self._roots[storage].has_own_layout}
        free.update(value for value in forward if value.constant is not None)
        copied = {value for storage in self._roots for value in (storage.initial, storage.value)}
        is_fused = self._recorder.consumer.generates_code or (lambda op: True)
        return choose_saved([*backward, *forward.intersection(results)], forward, free, copied, is_fused)

    def _attach_stage(self, planner: Planner, stage: Stage) -> None:
        visible = self._visible
        entries = sorted(stage.tangents, key=lambda edge: edge not in visible.roots)
        roots = [edge for edge in entries if edge in visible.roots]
        sources = self._sources(stage, is_visible=bool(roots))
        tensors, numbers = self._stage_inputs(stage)
        only_watched, saved = self._saved_slots(planner, stage, tensors)
        places = [visible.places[edge] for edge in roots], [visible.places.get(edge) for edge in sources]
        tangents = [stage.tangents[edge] for edge in entries]
        compiled = history.CompiledStage(
            backward=self._compile_backward(stage, tangents, [*tensors, *numbers], sources),
            eager_backward=functools.partial(self._rerun.backward, *places),
            orders=[layouts.dimension_order(tangent) for tangent in tangents],
            devices=[tangent.device for tangent in tangents],
            visible_count=len(roots),
            source_count=len(sources),
            saved_count=len(only_watched) + len(saved),
            watched_count=len(only_watched),
        )
        reads = [self._snapshot, *(self._source(planner, edge) for edge in sources)]
        reads += [*(self._output(planner, edge, stage) for edge in entries), *only_watched, *saved]
        outputs = planner.step(compiled, [*reads, *map(planner.number, numbers)], len(entries))
        self._slots.update(zip(entries, outputs, strict=True))
        for edge in roots:
            alias = visible.roots[edge]
            if alias.is_input:
                (self._slots[edge],) = planner.step(history.rebase, [planner.tensor(alias), self._slots[edge]])
            self._tensors[alias] = self._slots[edge]

    def _sources(self, stage: Stage, is_visible: bool) -> list[Edge]:
        """Where the stage's node sends gradients."""
        places = self._visible.places
        exits = [edge for edge in stage.gradients if edge in places or edge in self._slots]
        reach: dict[Edge, None] = {}
        for edge in exits:
            reach.update({edge: None} if edge in places else self._reach[edge[0]])
        self._reach.update(dict.fromkeys(stage.nodes, reach))
        if is_visible and not reach:
            raise Unrecordable("an output requires gradients only through a view that was taken without them")
        # A rerun gives the gradients of the visible tensors directly, so it needs edges to them all.
        return list(dict.fromkeys([*exits, *reach])) if is_visible else exits

    def _saved_slots(self, planner: Planner, stage: Stage, values: Sequence[Value]) -> tuple[list[int], list[int]]:
        """Those of the tensors that are saved only to have their versions checked, and those of the values."""
        watched = sorted(stage.reads & self.watched, key=lambda storage: storage.born)
        kept = {storage: self._kept(planner, storage) for storage in watched}
        shared = {storage.value: slot for storage, slot in kept.items() if self._roots[storage].has_own_layout}
        if any(
            value.target is None and value not in shared and not layouts.is_dense(value.example) for value in values
        ):
            raise Unrecordable("the backward needs a copy of an input that has gaps between its elements")
        saved = [shared[value] if value in shared else planner.result(value) for value in values]
        return sorted({*kept.values()} - {*saved}), saved

    def _stage_inputs(self, stage: Stage) -> tuple[list[Value], list[Value]]:
        """The tensors and the numbers that a stage's backward takes from the forward."""
        used = ancestry([*self._results(stage), *map(self._tangent_value, stage.tangents.values())], self._saved)
        saved = [value for value in used if value in self._saved and value.constant is None]
        symbols = self._recorder.tape.numbers.symbols_in(used)
        numbers = [value for value in saved if not isinstance(value.example, torch.Tensor)]
        numbers += [
            symbol for symbol in symbols if symbol in self._forward or (symbol not in used and self._is_early(symbol))
        ]
        return [value for value in saved if isinstance(value.example, torch.Tensor)], list(dict.fromkeys(numbers))

    def _tangent_value(self, tangent: torch.Tensor) -> Value:
        return self._recorder.memory.alias(tangent).storage.initial

    def _kept(self, planner: Planner, storage: Storage) -> int:
        root = self._roots[storage]
        if root.is_input and self._visible.edges.get(root) in self._visible.roots:
            return planner.step(lambda tensor: (tensor.detach(),), [planner.tensor(root)])[0]
        return planner.tensor(root)

    def _source(self, planner: Planner, edge: Edge) -> int:
        views = self._visible.views
        return planner.view(views[edge], self._tensors) if edge in views else self._slots[edge]

    def _output(self, planner: Planner, edge: Edge, stage: Stage) -> int:
        alias, tangent = self._visible.roots.get(edge), stage.tangents[edge]
        if alias is not None and not alias.is_input:
            return planner.tensor(alias)
        make = functools.partial(history.carrier, tangent.dtype, tangent.device)
        return planner.step(make, [planner.number(size) for size in tangent.shape])[0]

    def _compile_backward(
        self, stage: Stage, tangents: Sequence[torch.Tensor], saved: Sequence[Value], sources: Sequence[Edge]
    ) -> CompiledGraph:
        memory, consumer = self._recorder.memory, self._recorder.consumer
        storages = [memory.alias(tangent).storage for tangent in tangents]
        inputs = [*(storage.initial for storage in storages), *saved]
        planner = Planner(memory, inputs, [storage for storage in storages if not storage.is_written])
        aliases = {edge: memory.alias(gradient) for edge, gradient in stage.gradients.items() if gradient is not None}
        planner.take_lone_views(set(aliases.values()))
        nothing = planner.constant(None)

        def slot(alias: Alias) -> int:
            return planner.tensor(alias) if alias.root.has_own_layout else planner.result(memory.read(alias))

        outputs = [slot(aliases[edge]) if edge in aliases else nothing for edge in sources]
        finish = functools.partial(planner.finish, outputs=outputs, effects=stage.effects, writes={})
        # With symbolic sizes the compiler may add guards, and those are collected when the forward is compiled.
        return finish(consumer) if memory.tape.numbers.has_symbols else Deferred(finish, consumer, self._lock)
