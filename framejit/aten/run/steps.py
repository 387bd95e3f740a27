"""Runs the steps around a compiled graph, and describes them as data for the disk cache."""

from __future__ import annotations

import copy
import functools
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
    vars(program)["joined"] = input_count, constants, steps, outputs
    return program


class StepCodec:
    """Turns a program of steps into tuples, lists and functions, and back. Its compiled graphs are given by number."""

    _numbers: dict[int, int]
    _is_partial: bool

    def __init__(self, graphs: Sequence[CompiledGraph]) -> None:
        self._graphs = graphs

    def describe_whole(self, program: Any) -> tuple[Any, list[int], bool]:
        """Also gives the positions of the graphs that the description numbers, and whether some are yet to compile."""
        writer = copy.copy(self)  # backward passes in several threads may end at once
        writer._numbers, writer._is_partial = dict[int, int](), False
        return writer.describe(program), list(writer._numbers), writer._is_partial

    def describe(self, step: Any) -> tuple[Any, ...]:
        if (number := next((at for at, graph in enumerate(self._graphs) if graph is step), None)) is not None:
            return "graph", self._numbers.setdefault(number, len(self._numbers))
        if isinstance(step, ViewStep):
            return "view", *step.fields
        if type(step) is functools.partial and not step.keywords:
            return "partial", self.describe(step.func), *step.args
        if not hasattr(step, "joined") or hasattr(step, "__wrapped__"):
            return "function", step
        input_count, constants, steps, outputs = step.joined
        rows = [(self.describe(function), list(reads), list(writes)) for function, reads, writes in steps]
        return "steps", input_count, list(constants.items()), rows, list(outputs)

    def restore(self, description: Sequence[Any]) -> Callable[..., Any]:
        match description:
            case "graph", number:
                return self._graphs[number]  # type: ignore[no-any-return]
            case "view", *fields:
                return ViewStep(*fields)
            case "partial", function, *args:
                return functools.partial(self.restore(function), *args)
            case "steps", input_count, constants, rows, outputs:
                steps = [Step(self.restore(function), *slots) for function, *slots in rows]
                return join_steps(input_count, dict(constants), steps, outputs)
        return description[1]  # type: ignore[no-any-return]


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
