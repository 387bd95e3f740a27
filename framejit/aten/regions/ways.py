"""Runs the body of a loop, or one way of a branch, on examples, and cuts its values out of the tape."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from framejit.aten.autograd.gates import Gate
from framejit.aten.autograd.partition import choose_saved
from framejit.aten.record import layouts
from framejit.aten.record.eager_gradients import following_eager
from framejit.aten.record.functionalization import Alias
from framejit.aten.record.graphs import RecordedRegion, Way
from framejit.aten.record.recorder import Recorder
from framejit.aten.record.tape import Tape
from framejit.aten.record.values import TapeValue, Unrecordable, ancestry, dependents
from framejit.aten.run.autograd_nodes import graft
from framejit.shapes import Example
from framejit.shapes.contract import Symbolic
from framejit.support.nested import reachable, tensors_in
from framejit.torch_internals import autograd_state

aten = torch.ops.aten


@dataclass
class TapePart:
    """The part of the tape that one run of a subgraph, or of its backward, added."""

    start: int
    values: list[TapeValue] = field(default_factory=list)
    effects: list[TapeValue] = field(default_factory=list)
    reads: set[Alias] = field(default_factory=set)

    def __contains__(self, value: Any) -> bool:
        """As the boundary of an ancestry, it stands for all that came before it."""
        return bool(value.position < self.start)


@contextlib.contextmanager
def apart(recorder: Recorder) -> Iterator[TapePart]:
    """What is recorded inside has its own effects, and may write only to its own tensors."""
    tape, memory = recorder.tape, recorder.memory
    stretch, outer = TapePart(len(tape.values)), (tape.effects, memory.frozen_before, memory.reads)
    tape.effects, memory.frozen_before, memory.reads = stretch.effects, stretch.start, stretch.reads
    recorder.region_depth += 1
    yield stretch
    recorder.region_depth -= 1
    with recorder.own_code():
        tape.numbers.check_assumptions()
    stretch.values = tape.values[stretch.start :]
    tape.effects, memory.frozen_before, memory.reads = outer


def needs_gradient(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.requires_grad and torch.is_grad_enabled()


class Run:
    """A subgraph, run once on stand-ins for `operands`. It may overwrite those at the positions in `state`."""

    def __init__(
        self,
        recorder: Recorder,
        subgraph: Callable[..., Sequence[Any]],
        operands: Sequence[Any],
        state: Sequence[int],
        promotes: bool = False,
    ) -> None:
        """With `promotes`, every state of floats gets a history if any operand has one, as it may on a later trip."""
        memory, has_backward = recorder.memory, any(map(needs_gradient, operands))
        self._recorder, self._promotes = recorder, promotes and has_backward
        read = {at: x for at, x in enumerate(operands) if has_backward and at not in state and type(x) is Example}
        for tensor in read.values():
            memory.own_value(memory.alias(tensor))  # which has to lie outside the region
        with apart(recorder) as self.stretch:
            with recorder.own_code():
                self.given = [self._stand_in(item, at in state, at in read) for at, item in enumerate(operands)]
                self.inputs = [recorder.value_of(self.given[at]) for at in state]
                self.edges = {at: get_gradient_edge(x) for at, x in enumerate(self.given) if needs_gradient(x)}
            self.results = list(subgraph(*self.given))
            if len(tensors_in(self.results)) != len(self.results):
                raise Unrecordable("a subgraph returns a Python number")
            for tensor in self.results:
                recorder.value_of(tensor)  # a view is taken again here, if its base has been written to
        for at in read:
            memory.read_anew(memory.alias(self.given[at]))

    def _stand_in(self, item: Any, is_state: bool, is_read_anew: bool) -> Any:
        recorder = self._recorder
        if is_read_anew:
            tensor, original = item.detach().requires_grad_(needs_gradient(item)), recorder.memory.alias(item)
            recorder.memory.alias(tensor).stands_for = original.stands_for or original
            return tensor
        if not is_state:
            return item.detach().requires_grad_() if needs_gradient(item) else item
        if not layouts.is_dense(item) or layouts.is_lazy(item):
            raise Unrecordable("the state of a loop or a branch has gaps between its elements")
        tensor = recorder.input(recorder.shapes.fresh_like(item))
        has_history = needs_gradient(item) or (self._promotes and item.is_floating_point())
        return graft(recorder.shapes.fresh_like(item).requires_grad_(), tensor) if has_history else tensor

    def backward(self, tangents: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> dict[int, TapeValue]:
        """The gradients of the operands, by position, given one for each of some results. Call it `apart`."""
        pairs = [(result, tangent) for result, tangent in tangents if result.requires_grad]
        roots = [self._edge(result) for result, _ in pairs]
        if not roots:
            return {}
        with (
            following_eager(self._recorder, self.nodes_behind(result for result, _ in pairs)),
            torch.autograd.set_multithreading_enabled(False),
            autograd_state.without_autocast_or_anomaly_checks(),
        ):
            found = autograd_state.run_backward(roots, [tangent for _, tangent in pairs], [*self.edges.values()])
        gradients = zip(self.edges, found, strict=True)
        return {at: self._recorder.value_of(gradient) for at, gradient in gradients if gradient is not None}

    def _edge(self, result: torch.Tensor) -> GradientEdge:
        """`get_gradient_edge` takes a view of an operand, which would count as a read."""
        own = (edge for at, edge in self.edges.items() if self.given[at] is result and result.is_leaf)
        return next(own, None) or GradientEdge(result.grad_fn, result.output_nr)  # type: ignore[arg-type]

    def nodes_behind(self, results: Iterable[torch.Tensor]) -> list[Any]:
        ends = {edge.node for edge in self.edges.values()}
        return autograd_state.nodes_behind(results, lambda node: node not in ends)

    def reads(self, position: int, backward: TapePart) -> bool:
        """Whether its backward reads an operand."""
        given = self.given[position]
        storage = self._recorder.memory.alias(given).storage if isinstance(given, torch.Tensor) else None
        return any(alias.storage is storage for alias in backward.reads)


def cut_way(
    tape: Tape,
    first: TapePart,
    inputs: Sequence[TapeValue],
    outputs: Sequence[TapeValue],
    effects: Sequence[TapeValue],
    own: Iterable[TapeValue] = (),
    substitutes: Mapping[TapeValue, TapeValue] | None = None,
) -> Way:
    """The values that follow from its inputs, its effects and `own`. All others are computed once, outside it."""
    substitutes = substitutes or {}
    seeds = {*inputs, *effects, *substitutes, *(value for value in own if value.constant is None)}
    is_inside = dependents(seeds, tape.values[first.start :])
    is_inside.update(value for value in tape.values[first.start :] if value.target is aten.full.default)

    def reached(roots: Iterable[TapeValue], boundary: Collection[TapeValue]) -> list[TapeValue]:
        found = reachable(roots, lambda value: value.operands if value in is_inside and value not in boundary else ())
        return sorted(found, key=lambda value: value.position)

    late = reached([*outputs, *effects], substitutes)
    substitutes = {value: substitutes[value] for value in late if value in substitutes}
    used = list(dict.fromkeys([*reached(list(substitutes.values()), ()), *late]))
    values = [value for value in used if value in is_inside and value not in inputs]
    if any(value.target is None and value not in substitutes for value in values):
        raise Unrecordable("the backward of a region needs a value that was not saved")
    symbols = tape.numbers.symbols_in([*inputs, *used])
    captured = [value for value in dict.fromkeys([*used, *symbols]) if value not in is_inside]
    return Way(inputs, values, substitutes, outputs, captured)


def add_region(
    tape: Tape, region: RecordedRegion, control: Any, first: Sequence[TapeValue], like: Sequence[TapeValue]
) -> list[TapeValue]:
    """Put a region on the tape. Its state starts as `first`, and is laid out as `like`. Gives the last state."""
    examples = tuple(tape.shapes.fresh_like(value.example) for value in like)
    start = [tape.conform(value, tape.shapes.fresh_like(x)) for value, x in zip(first, examples, strict=True)]
    inside = [value for way in region.ways for value in way.values if value not in way.substitutes]
    value = tape.add(region, (control, *start, *region.captured), {}, examples, any(v.effect for v in inside))
    if not value.effect and any(v.fallible for v in inside):
        value.fallible = True
        tape.effects.append(value)
    return [tape.item(value, position) for position in range(len(examples))]


def new_state(tape: Tape, like: torch.Tensor) -> TapeValue:
    return tape.input(layouts.dense_like(tape.shapes, like))


def as_state(tape: Tape, value: TapeValue, state: TapeValue) -> TapeValue:
    """The next value of a state, laid out like it."""
    return value if value is state else tape.conform(value, tape.shapes.fresh_like(state.example))


def as_tensor(recorder: Recorder, value: TapeValue) -> torch.Tensor:
    example = layouts.dense_like(recorder.shapes, value.example)
    return recorder.memory.allocate(example, recorder.tape.conform(value, example))


def attach(
    recorder: Recorder,
    results: list[torch.Tensor],
    live: Sequence[int],
    sources: Sequence[torch.Tensor],
    read: Sequence[torch.Tensor],
    backward: Callable[[dict[int, torch.Tensor]], list[TapeValue | None]],
    gates: Mapping[int, Gate] | None = None,
) -> list[torch.Tensor]:
    """Give the results at the positions in `live` one autograd node.

    `backward` takes their gradients by position, and gives a value or None for each of `sources`. Autograd checks that
    the tensors which it will `read` are not written to before. `gates` are by position among `sources`.
    """

    def by_position(gradients: Sequence[Any]) -> list[TapeValue | None]:
        return backward({at: gradient for at, gradient in zip(live, gradients, strict=True) if gradient is not None})

    attached = _apply_region((recorder, by_position, [results[at] for at in live], read, gates or {}), *sources)
    return [attached[live.index(at)] if at in live else result for at, result in enumerate(results)]


def draws_or_calls_out(values: Iterable[TapeValue]) -> bool:
    """Whether running these again could give other tensors."""
    return any(
        any(draws_or_calls_out(way.values) for way in value.target.ways)
        if isinstance(value.target, RecordedRegion)
        else tensors_in(value.example)
        for value in values
        if value.effect
    )


def saved_for(
    recorder: Recorder, first: TapePart, own: Collection[TapeValue], backward: TapePart, roots: Sequence[TapeValue]
) -> list[TapeValue]:
    """Which of a way's `own` tensors to save for its backward. That computes numbers again, from what gave them."""
    forward = set(recorder.tape.values[: backward.start])
    numbers = {value for value in own if isinstance(value.example, Symbolic)}
    free = numbers | forward.difference(own)
    is_fused = recorder.consumer.generates_code or (lambda op: True)
    needed = [*(value for value in ancestry(roots, first) if value not in forward), *forward.intersection(roots)]
    while True:
        saved = choose_saved(needed, forward, free, (), is_fused)
        behind = ancestry(saved & numbers, forward - numbers)
        if not (sources := {value for value in behind if value not in free}.difference(needed)):
            return sorted(saved - free, key=lambda value: value.position)
        needed += sources


class _Region(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: tuple[Any, ...], *operands: Any) -> tuple[torch.Tensor, ...]:
        ctx.recorder, ctx.record_backward, results, read, ctx.gates = parts
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*read)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        recorder: Recorder = ctx.recorder
        if torch.is_grad_enabled():
            raise Unrecordable("the backward of a loop or a branch is differentiated")
        recorder.memory.reads.update(recorder.memory.known(ctx.saved_tensors))
        if all(gradient is None for gradient in gradients):
            return (None,) * len(ctx.needs_input_grad)
        values = ctx.record_backward(gradients)
        with recorder.own_code():
            pairs = zip(values, ctx.needs_input_grad[1:], strict=True)
            return None, *(as_tensor(recorder, value) if value and is_needed else None for value, is_needed in pairs)


_apply_region = autograd_state.bare_apply(_Region)
