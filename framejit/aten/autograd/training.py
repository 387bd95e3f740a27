"""Plans a graph that needs gradients: one compiled forward, and a compiled backward for each stage."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection, Sequence

import torch

from framejit.aten.autograd.backward import record_backward
from framejit.aten.autograd.exposed_tensors import Visible
from framejit.aten.autograd.partial_backward import Paths, Routes, Saved
from framejit.aten.autograd.partition import choose_saved
from framejit.aten.autograd.stages import Edge, Node, Stage, require_zeros_for_none, split_into_stages
from framejit.aten.record import layouts
from framejit.aten.record.functionalization import Alias, Storage
from framejit.aten.record.recorder import Recorder
from framejit.aten.record.values import NodeContext, TapeValue, Unrecordable, ancestry
from framejit.aten.run import autograd_nodes
from framejit.aten.run.rerun import Rerun, Snapshot
from framejit.aten.wrapper import Planner
from framejit.torch_internals import autograd_state


class Training:
    def __init__(
        self, recorder: Recorder, visible: Visible, seen: Collection[Alias], origin_of: Callable[[Node], NodeContext]
    ) -> None:
        """Record the backward and partition it. `seen` are the inputs and outputs."""
        self._recorder, self._visible = recorder, visible
        self._lock = threading.Lock()
        self._forward = set(recorder.tape.values)
        views = {edge: visible.edges[visible.bases[alias]] for edge, alias in visible.views.items()}
        stages = split_into_stages(visible.roots, visible.inputs, views, origin_of)
        roots = {edge: alias.tensor for edge, alias in visible.roots.items()}
        record_backward(recorder, stages, roots, visible.inputs, views, origin_of)
        for stage in stages:
            require_zeros_for_none(stage)
        self._stages = [stage for stage in stages if stage.tangents]
        self._paths = Paths(self._stages, visible.places)
        self._reads = {storage for stage in self._stages for storage in stage.reads_of(stage.nodes)}
        self._effects = [value for value in recorder.tape.effects if value.effect]

        # Eager refuses a backward once a tensor that it saved has been written to. So each stage saves those of the
        # user's tensors that eager's nodes would, and no others: of the others it saves copies.
        self._roots = {alias.storage: alias.root for alias in seen}
        self.watched = self._reads & self._roots.keys()
        self._saved = self._partition()
        self._slots: dict[Edge, int] = {}  # of the real tensors that have these edges
        self._tensors: dict[Alias, int] = {}  # that have their history
        self._reach: dict[Node, dict[Edge, None]] = {}  # the visible edges that a node's gradients first come to

    def behind_gradients(self, reads: Collection[Storage] | None = None) -> set[TapeValue]:
        """The values of the forward that gradients depend on, if eager's nodes read those storages."""
        values = [storage.value for storage in (self._reads if reads is None else reads)]
        return set(ancestry([*values, *self._effects]))

    def prepare(self, planner: Planner, rerun: Rerun) -> None:
        """Add the steps that come before the compiled forward."""
        self._rerun, self._inputs = rerun, planner.inputs
        for edge, tensor in self._visible.inputs.items():
            alias, slot = self._recorder.memory.alias(tensor), self._visible.places[edge].position
            if self._visible.edges[alias] == edge:
                self._slots[edge] = self._tensors[alias] = slot
            else:
                (self._slots[edge],) = planner.step(autograd_nodes.before_overwriting, [slot])
        (self._snapshot,) = planner.step(rerun.snapshot, range(len(planner.inputs)))

    def attach(self, planner: Planner) -> None:
        """Add the steps that give the results their history."""
        for stage in self._stages:
            self._attach_stage(planner, stage)

    def tensor(self, planner: Planner, alias: Alias) -> int:
        if alias in self._visible.bases:
            return self._view(planner, alias)
        return self._tensors[alias] if alias in self._tensors else planner.tensor(alias)

    def _view(self, planner: Planner, alias: Alias) -> int:
        """A view that is returned, taken from the nearest tensor that its gradient passes through in eager."""
        if alias not in self._tensors:
            parent = self._visible.gradient_parent(alias)
            self._tensors[alias] = planner.view(alias, {parent: self.tensor(planner, parent)})
        return self._tensors[alias]

    def _is_early(self, number: TapeValue) -> bool:
        """Whether the forward can compute it."""
        late = [value for value in ancestry([number], self._forward) if value not in self._forward]
        return not any(isinstance(value.example, torch.Tensor) for value in late)

    def _results(self, stage: Stage) -> list[TapeValue]:
        gradients = [gradient for gradient in stage.gradients.values() if gradient is not None]
        return [*map(self._recorder.value_of, gradients), *stage.effects_of(stage.nodes)]

    def _partition(self) -> set[TapeValue]:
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
        slots, saved = self._saved_slots(planner, stage)
        tangents = [stage.tangents[edge] for edge in entries]
        routes = Routes(self._recorder, self._paths, stage, (tangents, sources), saved, self._lock)
        compiled = autograd_nodes.CompiledStage(
            whole=routes.whole,
            route_towards=routes.towards,
            eager_backward=functools.partial(self._eager_backward, stage, roots, sources),
            bits=[self._paths.bits.get(edge, 0) for edge in sources],
            spends=routes.spends,
            spent=routes.spent,
            orders=[layouts.dimension_order(tangent) for tangent in tangents],
            devices=[tangent.device for tangent in tangents],
            visible_count=len(roots),
            saved_count=len(slots),
        )
        reads = [self._source(planner, edge) for edge in sources]
        reads += [
            *(self._output(planner, edge, stage) for edge in entries),
            *slots,
            *map(planner.number, saved.numbers),
        ]
        outputs = planner.step(compiled, [*reads, self._snapshot if roots else planner.constant(None)], len(entries))
        self._slots.update(zip(entries, outputs, strict=True))
        for edge in roots:
            alias = visible.roots[edge]
            if alias.is_input:
                (self._slots[edge],) = planner.step(autograd_nodes.rebase, [planner.tensor(alias), self._slots[edge]])
            elif (restriction := autograd_state.view_restriction(alias.tensor)) is not None:
                restrict = functools.partial(autograd_nodes.restricted, restriction)
                (self._slots[edge],) = planner.step(restrict, [self._slots[edge]])
            self._tensors[alias] = self._slots[edge]

    def _eager_backward(
        self,
        stage: Stage,
        roots: Sequence[Edge],
        sources: Sequence[Edge],
        wanted: int,
        snapshot: Snapshot | None,
        tangents: autograd_nodes.Gradients,
    ) -> autograd_nodes.Gradients:
        places, bits = self._visible.places, self._paths.bits
        targets = [places[edge] if bits.get(edge, 0) & wanted else None for edge in sources]

        def needed() -> set[int]:
            behind = self.behind_gradients(self._paths.reads(stage, wanted))
            return {position for value, position in self._inputs.items() if value in behind}

        return self._rerun.backward([places[edge] for edge in roots], targets, needed, snapshot, tangents)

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

    def _saved_slots(self, planner: Planner, stage: Stage) -> tuple[list[int], Saved]:
        """The tensors that a stage saves, some only to have their versions checked, and what they stand for."""
        values, numbers = self._stage_inputs(stage)
        watched = sorted(stage.reads_of(stage.nodes) & self.watched, key=lambda storage: storage.born)
        kept = {storage: self._kept(planner, storage) for storage in watched}
        shared = {storage.value: slot for storage, slot in kept.items() if self._roots[storage].has_own_layout}
        if any(
            value.target is None and value not in shared and not layouts.is_dense(value.example) for value in values
        ):
            raise Unrecordable("the backward needs a copy of an input that has gaps between its elements")
        taken = {value: shared[value] if value in shared else planner.result(value) for value in values}
        positions = {slot: at for at, slot in enumerate(dict.fromkeys([*kept.values(), *taken.values()]))}
        return list(positions), Saved(
            {value: positions[slot] for value, slot in taken.items()},
            {storage: positions[slot] for storage, slot in kept.items()},
            numbers,
        )

    def _stage_inputs(self, stage: Stage) -> tuple[list[TapeValue], list[TapeValue]]:
        """The tensors and the numbers that a stage's backward takes from the forward."""
        used = ancestry([*self._results(stage), *map(self._tangent_value, stage.tangents.values())], self._saved)
        saved = [value for value in used if value in self._saved and value.constant is None]
        symbols = self._recorder.tape.numbers.symbols_in(used)
        numbers = [value for value in saved if not isinstance(value.example, torch.Tensor)]
        numbers += [
            symbol for symbol in symbols if symbol in self._forward or (symbol not in used and self._is_early(symbol))
        ]
        return [value for value in saved if isinstance(value.example, torch.Tensor)], list(dict.fromkeys(numbers))

    def _tangent_value(self, tangent: torch.Tensor) -> TapeValue:
        return self._recorder.memory.alias(tangent).storage.initial

    def _kept(self, planner: Planner, storage: Storage) -> int:
        root = self._roots[storage]
        if root.is_input and self._visible.edges.get(root) in self._visible.roots:
            return planner.step(lambda tensor: (tensor.detach(),), [planner.tensor(root)])[0]
        return planner.tensor(root)

    def _source(self, planner: Planner, edge: Edge) -> int:
        views = self._visible.views
        return self._view(planner, views[edge]) if edge in views else self._slots[edge]

    def _output(self, planner: Planner, edge: Edge, stage: Stage) -> int:
        alias, tangent = self._visible.roots.get(edge), stage.tangents[edge]
        if alias is not None and not alias.is_input:
            return planner.tensor(alias)
        make = functools.partial(autograd_nodes.carrier, tangent.dtype, tangent.device)
        return planner.step(make, [planner.number(size) for size in tangent.shape])[0]
