"""Records `cond` and `while_loop`: each subgraph is compiled by itself, and a plain call chooses between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from framejit.aten.record import layouts
from framejit.aten.record.graphs import compile_values
from framejit.aten.record.recorder import Recorder
from framejit.aten.record.values import TapeValue, Unrecordable, ancestry
from framejit.support import higher_order
from framejit.support.backend_contract import CompiledGraph
from framejit.support.higher_order import Subgraph
from framejit.support.nested import tensors_in


@dataclass
class _Recorded:
    inputs: list[TapeValue]
    outputs: list[TapeValue]
    effects: list[TapeValue]
    numbers: list[TapeValue]  # from outside it, that it uses


def record_cond(
    recorder: Recorder, predicate: Any, if_true: Subgraph, if_false: Subgraph, operands: Sequence[Any]
) -> tuple[Any, ...]:
    branches = [_record_subgraph(recorder, branch, operands) for branch in (if_true, if_false)]
    with recorder.own_code():
        results = _results_like(recorder, branches[0].outputs)
        for branch in branches:
            _require_layouts(branch.outputs, results)
        (true, false), numbers = _compile(recorder, branches)

        def cond(predicate: Any, *operands: Any) -> tuple[Any, ...]:
            return higher_order.cond(predicate, true, false, operands)

        return _add_call(recorder, cond, [predicate, *tensors_in(operands), *numbers], results)


def record_while_loop(
    recorder: Recorder, condition: Subgraph, body: Subgraph, carried: Sequence[Any], extra: Sequence[Any]
) -> tuple[Any, ...]:
    test, step = (_record_subgraph(recorder, subgraph, [*carried, *extra]) for subgraph in (condition, body))
    with recorder.own_code():
        count = len(carried)
        if len(tensors_in(carried)) != count:
            raise Unrecordable("a loop carries a Python number")
        results = _results_like(recorder, step.inputs[:count])
        _require_layouts(step.inputs[:count], results)
        _require_layouts(step.outputs, results)
        (compiled_test, compiled_step), numbers = _compile(recorder, [test, step])

        def while_loop(*operands: Any) -> tuple[Any, ...]:
            first = [tensor.clone() for tensor in operands[:count]]  # the result, if the body never runs
            return higher_order.while_loop(compiled_test, compiled_step, first, operands[count:])

        return _add_call(recorder, while_loop, [*carried, *tensors_in(extra), *numbers], results)


def _record_subgraph(recorder: Recorder, subgraph: Subgraph, operands: Sequence[Any]) -> _Recorded:
    tape, memory = recorder.tape, recorder.memory
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(operands)):
        raise Unrecordable("control flow needs gradients")
    start, outer = len(tape.values), (tape.effects, memory.frozen_before)
    with recorder.own_code():
        arguments = [
            recorder.input(recorder.shapes.fresh_like(recorder.value_of(item).example))
            if isinstance(item, torch.Tensor)
            else item
            for item in operands
        ]
        inputs = [recorder.value_of(tensor) for tensor in tensors_in(arguments)]
    tape.effects, memory.frozen_before = [], len(tape.values)
    results = subgraph(*arguments)
    with recorder.own_code():
        if len(tensors_in(results)) != len(results):
            raise Unrecordable("a subgraph returns a Python number")
        outputs, effects = [recorder.value_of(result) for result in results], tape.effects
        tape.effects, memory.frozen_before = outer
        used = ancestry([*inputs, *outputs, *effects], set(tape.values[:start]))
        numbers = [value for value in (*used, *tape.numbers.symbols_in(used)) if value.position < start]
        return _Recorded(inputs, outputs, effects, numbers)


def _results_like(recorder: Recorder, values: Sequence[TapeValue]) -> list[torch.Tensor]:
    return [layouts.dense_like(recorder.shapes, value.example) for value in values]


def _require_layouts(values: Sequence[TapeValue], examples: Sequence[torch.Tensor]) -> None:
    for value, example in zip(values, examples, strict=True):
        is_unknown = any(isinstance(size, torch.SymInt) and size.node.hint is None for size in example.shape)
        if is_unknown or not layouts.same_layout(value.example, example):
            raise Unrecordable("the sizes or strides of a result of control flow depend on data")


def _compile(recorder: Recorder, subgraphs: Sequence[_Recorded]) -> tuple[list[CompiledGraph], list[TapeValue]]:
    """Callables that take the tensor operands and then the numbers."""
    numbers = list(dict.fromkeys(number for subgraph in subgraphs for number in subgraph.numbers))
    with recorder.paused():
        return [
            compile_values(recorder.tape, recorder.consumer, [*part.inputs, *numbers], part.outputs, part.effects)
            for part in subgraphs
        ], numbers


def _add_call(
    recorder: Recorder, function: Callable[..., Any], arguments: Sequence[Any], results: Sequence[torch.Tensor]
) -> tuple[Any, ...]:
    value = recorder.tape.add(function, [recorder.value_of(item) for item in arguments], {}, tuple(results), True)
    return tuple(recorder.allocate_results(value))
