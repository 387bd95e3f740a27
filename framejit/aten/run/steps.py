"""Runs the steps around a compiled graph, and describes them as data for the disk cache."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from framejit.operators import traits
from framejit.support.backend_contract import CompiledGraph
from framejit.support.nested import map_leaves
from framejit.torch_internals import autograd_state


class Step(NamedTuple):
    function: Callable[..., Sequence[Any]]
    reads: Sequence[int]
    writes: Sequence[int]


def join_steps(
    input_count: int, constants: Mapping[int, Any], steps: Sequence[Step], outputs: Sequence[int]
) -> CompiledGraph:
    """A function with a variable for each slot and a line for each step."""

    def variables(slots: Iterable[int]) -> str:
        return "".join(f"slot_{slot}, " for slot in slots)

    lines = [f"def run({variables(range(input_count))}):"]
    lines += [f"    [{variables(step.writes)}] = step_{at}({variables(step.reads)})" for at, step in enumerate(steps)]
    lines.append(f"    return ({variables(outputs)})")
    namespace = {f"slot_{slot}": constant for slot, constant in constants.items()}
    namespace.update({f"step_{at}": step.function for at, step in enumerate(steps)})
    exec(compile("\n".join(lines), "<framejit program>", "exec"), namespace)
    program: CompiledGraph = namespace.pop("run")
    vars(program)["parts"] = input_count, constants, steps, outputs
    return program


def describe_steps(program: CompiledGraph, graph: CompiledGraph) -> list[Any] | None:
    """What `program` does around `graph`, for `restore_steps`. It is plain data unless a step concerns autograd."""
    if program is graph:
        return []
    if not hasattr(program, "parts") or hasattr(program, "__wrapped__"):
        return None
    input_count, constants, steps, outputs = program.parts
    rows = [
        [None if step is graph else step.fields if isinstance(step, ViewStep) else step, list(reads), list(writes)]
        for step, reads, writes in steps
    ]
    return [input_count, list(constants.items()), rows, list(outputs)]


def restore_steps(description: list[Any], graph: CompiledGraph) -> CompiledGraph:
    if not description:
        return graph
    input_count, constants, rows, outputs = description
    steps = [
        Step(graph if step is None else ViewStep(*step) if type(step) is tuple else step, *slots)
        for step, *slots in rows
    ]
    return join_steps(input_count, dict(constants), steps, outputs)


HOLE = ...  # where a view's arguments take a number at run time


class ViewStep:
    def __init__(self, op: Any, is_data: bool, args: tuple[Any, ...], grad_enabled: bool, restriction: Any) -> None:
        self.fields = op, is_data, args, grad_enabled, restriction
        method = getattr(torch.Tensor, traits(op).name, op)  # twice as fast to call as the operator
        self._op = operator.attrgetter("data") if is_data else method
        self._args, self._grad_enabled, self._restriction = args, grad_enabled, restriction

    def __call__(self, parent: torch.Tensor, *numbers: int) -> tuple[torch.Tensor]:
        args = self._args
        if numbers:
            remaining = iter(numbers)
            args = map_leaves(lambda item: next(remaining) if item is HOLE else item, args)
        if self._grad_enabled == torch.is_grad_enabled():
            view = self._op(parent, *args)
        else:
            with torch.set_grad_enabled(self._grad_enabled):
                view = self._op(parent, *args)
        return (view if self._restriction is None else autograd_state.restrict_view(view, self._restriction),)
