"""From a captured graph to a callable: record it, plan around it, and hand the functional graphs to a consumer."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import fx
from torch.autograd.graph import GradientEdge, get_gradient_edge

from framejit.aten import regions
from framejit.aten.autograd import custom_backwards
from framejit.aten.autograd.exposed_tensors import Visible
from framejit.aten.autograd.late import Late
from framejit.aten.autograd.partition import saved_bytes
from framejit.aten.autograd.second_order import Derivatives
from framejit.aten.autograd.training import PlanningContext, Training
from framejit.aten.record import layouts
from framejit.aten.record.captured import CapturedRunner
from framejit.aten.record.collectives import is_under_way
from framejit.aten.record.functionalization import Alias, TapeStorage
from framejit.aten.record.graphs import Consumer, RecordedRegion
from framejit.aten.record.recorder import Recorder
from framejit.aten.record.values import TapeValue, Unrecordable, ancestry
from framejit.aten.run import autograd_nodes
from framejit.aten.run.rerun import Rerun
from framejit.aten.wrapper import Planner
from framejit.shapes import ShapeContext
from framejit.support.backend_contract import CompiledGraph
from framejit.support.nested import leaves, tensors_in
from framejit.torch_internals import autograd_state, switches, transforms, wrappers

# One autograd node in Python costs as much as this many of eager's, with their operators, on small tensors.
MOST_EAGER_OPERATORS = 5
_MOST_EAGER_BYTES = 8 << 10


class TooSmall(Unrecordable):
    """The graph needs gradients, and eager's operators and nodes are the fastest way to run it."""


class GraphPlan(NamedTuple):
    finish: Callable[[], CompiledGraph]  # compiles it
    training: Training | None


def plan_graph(
    module: fx.GraphModule, real_inputs: Sequence[Any], shapes: ShapeContext, consumer: Consumer
) -> GraphPlan:
    """Record a graph. Raises CannotInfer if it cannot be recorded.

    `module.meta["written_inputs"]` is set to the positions of the inputs that the graph writes to.
    """
    try:
        return _Pipeline(module, real_inputs, Recorder(shapes, consumer)).plan()
    except custom_backwards.HiddenResults as hidden:
        extended, count = custom_backwards.with_outputs(module, hidden.results), len(hidden.results)
    return _Pipeline(extended, real_inputs, Recorder(shapes, consumer)).plan(unreturned=count)


class _Pipeline:
    def __init__(self, module: fx.GraphModule, real_inputs: Sequence[Any], recorder: Recorder) -> None:
        self._module, self._real_inputs, self._recorder = module, real_inputs, recorder
        self._runner = CapturedRunner(recorder, regions.RECORDERS)
        self._inputs: list[Any] = []  # examples
        self._aliases: dict[int, Alias] = {}  # of the tensors among them, by position
        self._histories: dict[int, GradientEdge] = {}

    def plan(self, unreturned: int = 0) -> GraphPlan:
        """The last outputs, which are not returned, are there only for their places in autograd's graph."""
        recorder, memory = self._recorder, self._recorder.memory
        with self._runner.modes():
            placeholders = self._module.graph.find_nodes(op="placeholder")
            values = [*map(self._add_input, placeholders)]
            self._add_wrappers([node.meta.get("example_value") for node in placeholders])
            with recorder.recording():
                outputs = transforms.unwinding_after(self._runner.run)(self._module, *self._inputs)
            results, writes = self._results(outputs), self._writes()
            visible = Visible(recorder, self._inputs, self._histories, outputs)
            made = {visible.bases.get(alias, alias): None for alias in results}
            seen = [*self._aliases.values(), *made]
            training = self._training(visible, seen) if visible.roots else None
        if training and not unreturned:
            custom_backwards.require_visible(self._runner.custom_calls, visible, self._module)

        planner = Planner(memory, values, [alias.storage for alias in self._aliases.values()])
        for position, alias in self._aliases.items():
            if alias.parts:
                planner.give(alias, position)
        planner.take_lone_views(made, training.shared if training else ())
        if training:
            training.prepare(planner, self._rerun(training), range(len(values)))
        planner.run_graph_here()
        self._plan_late_writes(planner)
        if training:
            training.attach(planner)
        tensor_slot = functools.partial(training.tensor, planner) if training else planner.tensor
        slots = [
            tensor_slot(memory.alias(item)) if isinstance(item, torch.Tensor) else planner.number(item)
            for item in outputs[: len(outputs) - unreturned]
        ]
        needs_grad_mode = training is not None and not torch.is_grad_enabled()

        def finish() -> CompiledGraph:
            compiled = planner.finish(recorder.consumer, slots, recorder.tape.effects, writes)
            return torch.enable_grad()(compiled) if needs_grad_mode else compiled

        return GraphPlan(finish, training)

    def _add_input(self, node: fx.Node) -> TapeValue | None:
        recorder, position = self._recorder, len(self._inputs)
        real = self._real_inputs[position]
        example = node.meta.get("example_value", real)
        self._inputs.append(example)
        if not isinstance(example, torch.Tensor):
            return recorder.tape.input(example)
        if wrappers.has_parts(example):
            return None
        self._add_tensor(position, lambda: recorder.shapes.fresh_like(example), recorder.input)
        return self._aliases[position].storage.initial

    def _add_tensor(self, position: int, make: Callable[[], torch.Tensor], register: Callable[..., Any]) -> None:
        recorder, real = self._recorder, self._real_inputs[position]
        register(tensor := make())
        if real.requires_grad and real.is_leaf:
            tensor.requires_grad_().grad_dtype = real.grad_dtype
        elif real.requires_grad:
            earlier = make().requires_grad_()
            with recorder.recording(), torch.enable_grad():
                autograd_nodes.graft(earlier, tensor)
                self._histories[position] = get_gradient_edge(tensor)
        self._inputs[position], self._aliases[position] = tensor, recorder.memory.alias(tensor)
        self._aliases[position].storage.written_if = False

    def _add_wrappers(self, examples: Sequence[Any]) -> None:
        """The plain tensors inside a wrapper subclass are inputs too. The compiled graph takes only those."""
        self._recorder.has_wrappers = self._module.meta.get("has_wrappers", False)
        successors = dict(zip(map(id, examples), self._inputs, strict=True))
        for position, example in enumerate(examples):
            if wrappers.has_parts(example):
                structure, parts = wrappers.take_apart(example)
                if not successors.keys() >= {*map(id, parts)}:
                    raise Unrecordable("the tensors inside a subclass are not among the inputs")
                make = functools.partial(_around, structure, [successors[id(part)] for part in parts])
                self._add_tensor(position, make, functools.partial(self._recorder.memory.wrapper, is_input=True))

    def _results(self, outputs: Sequence[Any]) -> list[Alias]:
        results = [self._recorder.memory.alias(output) for output in outputs if isinstance(output, torch.Tensor)]
        if self._recorder.has_wrappers:
            _require_unrelated(tensors_in(self._inputs), tensors_in(outputs))
            results += [part for alias in results for part in alias.parts]
        if any(is_under_way(alias.storage.value) for alias in results):
            raise Unrecordable("a collective is still under way when the graph ends")
        for copy in self._recorder.uncertain_copies:
            visible = {alias.storage for alias in (*results, *self._aliases.values())}
            copy.require_unobservable(self._recorder.tape, visible)
        return results

    def _writes(self) -> dict[TapeValue, TapeValue]:
        written = {position: alias.storage for position, alias in self._aliases.items() if alias.storage.is_written}
        is_frozen = any(self._real_inputs[position].is_inference() for position in written)
        if is_frozen and not self._runner.is_inference_mode:
            raise Unrecordable("an inference tensor is written to outside inference mode")
        self._module.meta["written_inputs"] = list(written)
        return {storage.initial: storage.value for storage in written.values() if not _is_uncertain(storage)}

    def _plan_late_writes(self, planner: Planner) -> None:
        """Version counters move after the graph has run. Then too come the writes that only some calls make."""
        bumps: list[int] = []
        for position, alias in self._aliases.items():
            storage, count = alias.storage, autograd_state.version(alias.tensor)
            if _is_uncertain(storage):
                condition = self._recorder.value_of(cast(torch.Tensor, storage.written_if))
                results = map(planner.result, (condition, storage.value))
                planner.step(functools.partial(_write_if, bool(count)), [*results, position], 0)
            else:
                bumps += [position] * count
        if bumps:
            planner.step(_bump_versions, bumps, 0)

    def _training(self, visible: Visible, seen: Sequence[Alias]) -> Training:
        if self._recorder.has_wrappers and any(alias.is_input for alias in visible.roots.values()):
            raise Unrecordable("an input gets a history in a graph with tensor subclasses")
        recorder = self._recorder
        bucket_bytes = self._module.meta.get("bucket_bytes", autograd_state.gradient_bucket_bytes())
        context = PlanningContext(recorder, Late(recorder.tape), self._runner.origin_of, Derivatives, bucket_bytes)
        training = Training(context, visible, seen)
        saved = [self._real_inputs[at] for at, alias in self._aliases.items() if alias in training.checked]
        if any(tensor.is_inference() for tensor in saved):
            raise Unrecordable("autograd refuses to save an inference tensor")
        if self._is_too_small(training):
            raise TooSmall("eager is faster for so few small operators with gradients")
        return training

    def _is_too_small(self, training: Training) -> bool:
        tape = self._recorder.tape
        if self._recorder.consumer.generates_code is None or self._module.meta.get("needs_transaction"):
            return False
        if self._recorder.has_wrappers:
            return False
        calls = [node for node in self._module.graph.nodes if node.op not in ("placeholder", "output")]
        count = max(len(calls), sum(len(stage.nodes) for stage in training.stages))
        if count > MOST_EAGER_OPERATORS or tape.numbers.has_symbols or self._recorder.spent:
            return False
        if any(isinstance(value.target, RecordedRegion) for value in tape.values):
            return False
        tensors = tensors_in([value.example for value in tape.values])
        return all(layouts.estimate_bytes(tensor.shape, tensor.dtype) <= _MOST_EAGER_BYTES for tensor in tensors)

    def _rerun(self, training: Training) -> Rerun:
        tape = self._recorder.tape
        storages = {position: alias.storage for position, alias in self._aliases.items()}
        written = [position for position, storage in storages.items() if storage.is_written]
        unwritten = [position for position, storage in storages.items() if not storage.is_written]
        needed = training.behind_gradients()
        inside = {part for alias in self._aliases.values() for part in alias.parts}
        if any(part.storage.is_written for part in inside):
            raise Unrecordable("a tensor subclass is written to in a graph with gradients")
        checked = set(ancestry(tape.effects)) if written else set()  # other data could make these fail
        overwritten = [at for at in written if storages[at].initial in needed or storages[at].initial in checked]
        unchecked = [at for at in unwritten if self._aliases[at] not in training.checked]
        unsaved = [at for at in unchecked if storages[at].initial in needed and self._aliases[at] not in inside]
        drawn = [item for value in tape.effects if value.effect for item in leaves(value.example)]
        return Rerun(
            as_rerun(self._module),
            torch.is_grad_enabled(),
            switches.read(switches.WRITABLE),
            [at for at in self._aliases if self._real_inputs[at].requires_grad],
            unwritten,
            written,
            [*overwritten, *(at for at in unsaved if not layouts.may_overlap_itself(self._aliases[at].tensor))],
            # A memory bank of which one row is written would cost far more to copy than the graph does to run.
            [at for at in overwritten if saved_bytes(storages[at].initial) <= 4 * training.saved_bytes],
            list({item.device for item in drawn if isinstance(item, torch.Tensor)}),
        )


def as_rerun(module: fx.GraphModule) -> Callable[..., Any]:
    return lambda *inputs: (module.forward(*inputs), {})


def _around(structure: wrappers.Structure, parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return structure.around(iter(parts))


def _require_unrelated(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
    """An output is put together from its parts, so autograd would not know it for a view of another tensor."""
    bases = Counter(id(autograd_state.view_base(tensor)) for tensor in (*inputs, *outputs))
    for output in outputs:
        if wrappers.has_mask(output):
            raise Unrecordable("a DTensor keeps a tensor of the graph in its placement")
        base = autograd_state.view_base(output)
        if base.requires_grad and bases[id(base)] > 1 and (wrappers.has_parts(base) or wrappers.has_parts(output)):
            raise Unrecordable("a tensor subclass with a history shares it with a view")


def _is_uncertain(storage: TapeStorage) -> bool:
    return isinstance(storage.written_if, torch.Tensor)


def _write_if(is_counted: bool, flag: torch.Tensor, value: torch.Tensor, tensor: torch.Tensor) -> tuple[()]:
    if flag:
        (tensor.detach() if is_counted else tensor.data).copy_(value)
    return ()


def _bump_versions(*tensors: torch.Tensor) -> tuple[()]:
    autograd_state.bump_versions(tensors)
    return ()
