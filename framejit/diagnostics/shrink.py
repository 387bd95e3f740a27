"""Finds a small part of a graph that a backend still gets wrong, or still cannot compile."""

from __future__ import annotations

import bisect
import dataclasses
import re
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from framejit.diagnostics import compare
from framejit.frames import hook
from framejit.frames.options import Request
from framejit.frames.runner import Runner
from framejit.support import higher_order, marks
from framejit.support.backend_contract import Backend, CompiledGraph
from framejit.support.records import Record


@dataclass(frozen=True)
class Case:
    """Some of a graph's operators as a function of their own, with values for the inputs."""

    source: str  # it defines `graph`
    inputs: dict[str, Any]
    dynamic_dims: dict[str, tuple[int, ...]]
    has_symbolic_numbers: bool
    tolerance: float


def _function(source: str) -> Callable[..., Any]:
    namespace: dict[str, Any] = {}
    exec(compile(source, "<part of a graph>", "exec"), namespace)
    function: Callable[..., Any] = namespace["graph"]
    return function


class _Unrecorded(Record):
    def count(self, counter: str, amount: float = 1) -> None:
        """Trials are no part of the process's statistics."""


class _TrialRunner(Runner):
    def after_first_call(self) -> None:
        pass


def find_fault(case: Case, backend: Backend) -> str | None:
    """Jit the case as a user would, so that the backend gets a graph that keeps its contract."""
    errors: list[Exception] = []

    def noting_errors(function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            errors.append(error)
            raise

    def compile_fn(graph_module: fx.GraphModule, example_inputs: list[Any]) -> CompiledGraph:
        try:
            compiled = noting_errors(backend.compile_fn, graph_module, example_inputs)
        except Exception:
            return graph_module.forward
        return lambda *inputs: noting_errors(compiled, *inputs)  # else the front end's replay would hide the error

    def run(*inputs: Any) -> Any:
        for name, value in zip(case.inputs, inputs, strict=True):
            if name in case.dynamic_dims:
                vars(value)[marks.DYNAMIC_DIMS] = case.dynamic_dims[name]
        return entry(*inputs)

    function = _function(case.source)
    options = Request(dataclasses.replace(backend, compile_fn=compile_fn), dynamic=case.has_symbolic_numbers or None)
    entry = hook.Entry(_TrialRunner(options, _Unrecorded("trial")), function)
    try:
        found = compare.difference(function, run, list(case.inputs.values()), case.tolerance)
    except compare.EagerRaised:
        return None
    return f"it raises {type(errors[0]).__name__}: {errors[0]}" if errors else found


class Shrinker:
    def __init__(self, graph_module: fx.GraphModule, inputs: Sequence[Any], backend: Backend) -> None:
        self._module, self._backend = graph_module, backend
        nodes = list(graph_module.graph.nodes)
        self._inputs = dict(zip((node for node in nodes if node.op == "placeholder"), inputs, strict=True))
        self._nodes = [node for node in nodes if node.op in ("call_function", "call_method")]
        # Wrong values flow on to the outputs, so once a prefix fails, the longer ones do too.
        lengths = range(1, len(self._nodes) + 1)
        self._end = 1 + bisect.bisect(lengths, False, key=lambda length: self._fails(0, self._nodes[:length]))

    @property
    def culprit(self) -> fx.Node | None:
        """The first operator at which the graph goes wrong; None if no part of it does when it is cut out."""
        return self._nodes[self._end - 1] if self._end <= len(self._nodes) else None

    def smallest_case(self) -> Case:
        """The shortest failing run of operators that ends in the culprit, without those that don't lead to it."""
        if self.culprit is None:
            return self._case(0, self._nodes)
        start, length = self._end - 1, 1
        while start > 0 and not self._fails(start, self._nodes[start : self._end]):
            start, length = max(0, start - length), 2 * length
        nodes, needed = self._nodes[start : self._end], {self.culprit}
        for node in reversed(nodes):
            needed.update(node.all_input_nodes if node in needed else ())
        leading = [node for node in nodes if node in needed]
        return self._case(start, leading if len(leading) < len(nodes) and self._fails(start, leading) else nodes)

    def _fails(self, start: int, nodes: list[fx.Node]) -> bool:
        return find_fault(self._case(start, nodes), self._backend) is not None

    def _case(self, start: int, nodes: list[fx.Node]) -> Case:
        """`nodes` on the values that eager has before the operator at `start`."""
        inputs, inside = _needs(nodes), set(nodes)
        outputs = [node for node in nodes if not node.users or not inside.issuperset(node.users)]
        examples = {node.name: node.meta.get("example_value") for node in inputs}
        dims = {name: _symbolic_dims(value) for name, value in examples.items()}
        return Case(
            _source(self._module, inputs, nodes, outputs),
            dict(zip(examples, self._values_before(start, inputs), strict=True)),
            {name: symbolic for name, symbolic in dims.items() if symbolic},
            any(isinstance(value, torch.SymInt | torch.SymFloat) for value in examples.values()),
            compare.tolerance_of([*inputs, *nodes]),
        )

    def _values_before(self, start: int, wanted: list[fx.Node]) -> list[Any]:
        if start == 0:
            return [self._inputs[node] for node in wanted]
        prefix = _function(_source(self._module, list(self._inputs), self._nodes[:start], wanted))
        inputs = list(self._inputs.values())
        with compare.leaving_no_trace(inputs):
            return list(prefix(*compare.stand_ins(inputs, compare.copies(inputs))))


def _symbolic_dims(example: object) -> tuple[int, ...]:
    shape = example.shape if isinstance(example, torch.Tensor) else ()
    return tuple(dim for dim, size in enumerate(shape) if not isinstance(size, int))


def _needs(nodes: list[fx.Node]) -> list[fx.Node]:
    inside = set(nodes)
    used = dict.fromkeys(argument for node in nodes for argument in node.all_input_nodes)
    return [node for node in used if node not in inside and node.op != "get_attr"]


def _source(module: fx.GraphModule, inputs: list[fx.Node], nodes: list[fx.Node], outputs: list[fx.Node]) -> str:
    graph = fx.Graph()
    copied = {node: graph.placeholder(node.name) for node in inputs}
    for node in nodes:
        copied[node] = graph.node_copy(node, lambda used: copied[used] if used in copied else graph.node_copy(used))
    graph.output(tuple(copied[node] for node in outputs))
    imports: dict[str, None] = {"import torch": None}
    functions = _define("graph", graph, module, imports)
    return "\n\n\n".join(["\n".join(sorted(imports)), *functions]) + "\n"


def _define(name: str, graph: fx.Graph, module: fx.GraphModule, imports: dict[str, None]) -> list[str]:
    """The graph as a plain function, after the subgraphs that it names. Adds what they need to `imports`."""
    code, functions = graph.python_code("self"), []
    text = code.src.strip().replace("def forward(self, ", f"def {name}(").replace("def forward(self)", f"def {name}()")
    for target in dict.fromkeys(str(node.target) for node in graph.find_nodes(op="get_attr")):
        subgraph: Any = module.get_submodule(target)
        functions += _define(f"{name}_{target}", subgraph.graph, subgraph, imports)
        text = text.replace(f"self.{target}", f"{name}_{target}")
    words = set(re.findall(r"(?<![.\w])\w+", text))
    imports.update(dict.fromkeys(_import(alias, value) for alias, value in code.globals.items() if alias in words))
    return [*functions, re.sub(r";  (\w+ = )+None$", "", text, flags=re.MULTILINE)]


def _import(alias: str, value: Any) -> str:
    if isinstance(value, float):
        return f"from math import {alias}"
    if value is higher_order.cond:  # the tracer makes this node only from torch's function
        return f"from torch import cond as {alias}"
    origin = "" if isinstance(value, types.ModuleType) else f"from {value.__module__} "
    return f"{origin}import {value.__name__}" + ("" if alias == value.__name__ else f" as {alias}")
