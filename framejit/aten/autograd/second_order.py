"""Plans a backward under `create_graph=True`: it is the forward of another graph, with a backward of its own.

That graph is cut from the same tape. It starts from what the stages have saved, so the forward does not run again. Its
backward passes through the examples' autograd nodes, old and new, as far as the tensors that the user can see.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch

from framejit.aten.autograd.exposed_tensors import Visible
from framejit.aten.autograd.late import Guarded
from framejit.aten.autograd.stages import Edge, Node, Stage
from framejit.aten.autograd.training import Training
from framejit.aten.record.functionalization import Alias
from framejit.aten.record.values import NodeContext, TapeValue, ancestry
from framejit.aten.run.rerun import GradientRequest, Rerun
from framejit.aten.run.stage_node import Derivative, Forms
from framejit.aten.wrapper import Planner
from framejit.support.nested import reachable, tensors_in
from framejit.torch_internals import switches

# Past this many for one stage, as in a loop over the parameters, the graph runs again eagerly instead.
_MOST_DERIVATIVES = 8


class Derivatives:
    """Those of one stage's outputs, each planned when it is first needed."""

    def __init__(self, parent: Training, stage: Stage) -> None:
        self._parent, self._stage = parent, stage
        self._planned: dict[tuple[Any, ...], Guarded[Derivative]] = {}

    def __call__(
        self, wanted: int, forms: Forms, needs: tuple[bool, ...], numbers: Sequence[Any], can_rerun: bool
    ) -> Derivative | None:
        key, parent, stage = (wanted, forms, needs), self._parent, self._stage
        if can_rerun and key not in self._planned and len(self._planned) >= _MOST_DERIVATIVES:
            return None
        symbols = parent.attached[stage].routes.saved.numbers
        planned = parent.context.late.find(self._planned, key, lambda: _Plan(parent, stage, *key).finish(), symbols)
        if planned.made is None or planned.holds is not None:
            parent.rerun.expect()
        return planned.given(numbers)


class _Plan:
    def __init__(self, parent: Training, stage: Stage, wanted: int, forms: Forms, needs: Sequence[bool]) -> None:
        self._parent, self._stage, self._wanted = parent, stage, wanted
        self._recorder, self._routes = parent.context.recorder, parent.attached[stage].routes
        self._first_new = len(self._recorder.tape.values)
        self._tangents = {
            edge: parent.backward.tangent(stage.tangents[edge], form).requires_grad_(need)
            for edge, form, need in zip(self._routes.entries, forms, needs, strict=False)
            if form is not None
        }
        self._stages = _stages_behind(parent, stage)
        # The slots that `stage_node` fills: tangents, saved tensors and numbers, stand-ins, and the parent's snapshot.
        self._slots: list[TapeValue | None] = [*map(self._recorder.value_of, self._tangents.values())]
        self._shared: dict[Alias, int] = {}
        self._add_saved()
        self._earlier = self._add_stand_ins()
        self._slots.append(None)

    def finish(self) -> Derivative:
        recorder, parent, memory = self._recorder, self._parent, self._recorder.memory
        gradients, effects = self._record()
        reads_saved = self._keep_saved_if_read([*map(recorder.value_of, tensors_in(gradients)), *effects])
        tangents = [*map(memory.alias, self._tangents.values())]
        planner = Planner(memory, self._slots, [tangent.storage for tangent in tangents])
        for alias, slot in self._shared.items():
            planner.give(alias, slot)
        visible = Visible(recorder, [*self._tangents.values()], {}, gradients)
        made = dict.fromkeys(memory.alias(gradient) for gradient in gradients if gradient is not None)
        training = self._training(visible, [*tangents, *self._shared, *made], planner) if visible.roots else None
        planner.take_lone_views(made, training.shared if training else ())
        nothing = planner.constant(None)
        if training:
            held = {*range(len(tangents)), *self._earlier.values(), len(self._slots) - 1}
            training.prepare(planner, self._rerun(), [at if at in held else nothing for at in range(len(self._slots))])
        planner.run_graph_here()
        if training:
            training.attach(planner)
        slot_of = functools.partial(training.tensor, planner) if training else planner.tensor
        outputs = [nothing if gradient is None else slot_of(memory.alias(gradient)) for gradient in gradients]
        parent.context.late.require_computable([*planner.results, *effects], planner.inputs, self._first_new)
        run = planner.finish(recorder.consumer, outputs, effects, {})
        stand_in_count = parent.input_count + len(parent.attached[self._stage].stand_ins)
        return Derivative(run, [parent.attached[stage].compiled for stage in self._stages], reads_saved, stand_in_count)

    def _keep_saved_if_read(self, results: Sequence[TapeValue]) -> bool:
        """The gradient of a sum, say, depends on its tangent alone."""
        saved = {value for stage in self._stages for value in self._parent.attached[stage].routes.saved.tensors}
        if not saved.isdisjoint(ancestry(results, {value for value in self._slots if value is not None})):
            return True
        self._slots = [None if value in saved else value for value in self._slots]
        self._shared, self._earlier = {}, {}
        return False

    def _add_saved(self) -> None:
        for stage in self._stages:
            saved, first = self._parent.attached[stage].routes.saved, len(self._slots)
            values = {position: value for value, position in saved.tensors.items()}
            self._slots += [*map(values.get, range(saved.count)), *saved.numbers]
            self._shared.update({alias: first + position for alias, position in saved.shared.items()})

    def _add_stand_ins(self) -> dict[Edge, int]:
        """The slots of tensors with the history of the parent's visible ones. The snapshot has those of its inputs."""
        parent, first = self._parent, len(self._slots)
        slots = {edge: first + parent.visible.places[edge].position for edge in parent.visible.inputs}
        others = parent.attached[self._stage].stand_ins
        self._slots += [None] * (parent.input_count + len(others))
        slots = {edge: slots[edge] for edge in self._routes.sources if edge in slots}
        return slots | {edge: first + parent.input_count + at for at, edge in enumerate(others)}

    def _record(self) -> tuple[list[torch.Tensor | None], list[TapeValue]]:
        """A gradient for each of the stage's sources, and the effects on the way."""
        parent, sources = self._parent, self._routes.sources
        nodes = _nodes_behind(self._tangents, parent.visible.places)
        wanted = [edge for edge in sources if parent.paths.bits.get(edge, 0) & self._wanted]
        part = parent.backward.record_part(nodes, self._tangents, wanted)
        gradients = {edge: tensor for edge in wanted if (tensor := part.gradients.get(edge)) is not None}
        aliases = dict.fromkeys(map(self._recorder.memory.alias, gradients.values()))
        sharing = Counter(alias.storage for alias in aliases)

        def alone(alias: Alias) -> torch.Tensor:
            """Gradients that are views of one tensor, or of an earlier one, would need a common history."""
            is_shared = alias.parent is not None and sharing[alias.storage] > 1 and not alias.storage.is_input
            is_old = alias.storage.born < self._first_new
            return alias.tensor.clone() if is_shared or is_old or not alias.root.has_own_layout else alias.tensor

        with self._recorder.recording(), torch.enable_grad():
            own = {id(alias.tensor): alone(alias) for alias in aliases}
        return [own[id(gradients[edge])] if edge in gradients else None for edge in sources], part.effects_of(nodes)

    def _training(self, visible: Visible, seen: Collection[Alias], planner: Planner) -> Training:
        parent = self._parent
        for edge, slot in self._earlier.items():
            visible.add_earlier(edge, parent.visible.example(edge), slot)
        old_nodes = {node for stage in self._stages for node in stage.nodes}
        context = parent.context._replace(
            origin_of=lambda node: parent.context.origin_of(node) if node in old_nodes else NodeContext(),
            given=planner.inputs,
            custom_nodes=parent.backward.custom_nodes,
        )
        return Training(context, visible, seen)

    def _rerun(self) -> Rerun:
        parent, places = self._parent, self._parent.visible.places
        roots, targets = [places[edge] for edge in self._tangents], parent.places(self._routes.sources, self._wanted)
        request = GradientRequest(roots, targets, parent.needed_inputs)
        earlier = {slot: places[edge] for edge, slot in self._earlier.items()}
        forward = functools.partial(parent.rerun.of_gradients, request, earlier)
        tangents = list(self._tangents.values())
        differentiable = [position for position, tangent in enumerate(tangents) if tangent.requires_grad]
        positions = list(range(len(tangents)))
        return Rerun(forward, True, switches.read(switches.WRITABLE), differentiable, positions, [], [], [], [])


def _stages_behind(parent: Training, first: Stage) -> list[Stage]:
    """The stage, and those that its gradients pass through on their way to the visible tensors."""
    entered, found = {*first.nodes}, []
    for stage in reversed(parent.stages):
        if not entered.isdisjoint(stage.nodes):
            found.append(stage)
            sources = parent.attached[stage].routes.sources
            entered.update(edge[0] for edge in sources if edge not in parent.visible.places)
    return found


def _nodes_behind(roots: Collection[Edge], ends: Collection[Edge]) -> list[Node]:
    def following(node: Node) -> list[Node]:
        return [edge[0] for edge in node.next_functions if edge[0] is not None and edge not in ends]

    return list(reachable((node for node, _ in roots), following))
