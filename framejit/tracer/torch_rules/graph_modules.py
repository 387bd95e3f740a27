"""A captured graph as a module and as text, without FX's code generator, which is slow and seldom needed."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx
from torch.fx.graph import magic_methods

from framejit.support.nodes import with_exact_numbers
from framejit.torch_internals.functions import HIDDEN_OPERATORS, qualified_name
from framejit.torch_internals.modules import GRAPH_MODULE_CODE


class CapturedModule(fx.GraphModule):
    """It generates its code when that is first asked for."""

    _defers = False

    def __init__(self, root: dict[str, Any], graph: fx.Graph) -> None:
        self._defers = True
        super().__init__(root, graph)
        del self._defers

    def recompile(self) -> Any:
        if self._defers:
            return None
        with with_exact_numbers(self.graph):
            return super().recompile()

    def __getattr__(self, name: str) -> Any:
        if name == GRAPH_MODULE_CODE and not self._defers:
            return self.recompile().src
        return super().__getattr__(name)

    @property
    def forward(self) -> Any:  # type: ignore[override]
        """FX gives each module a class of its own, where it puts the generated `forward`."""
        self.recompile()
        return self.forward


def nameable(function: Any) -> Any:
    """Generated code finds torch's functions by name, and the names of some lead nowhere, or to a wrapper."""
    module = getattr(function, "__module__", "")
    if module is None:
        return getattr(torch.ops.aten, function.__name__)
    is_shadowed = module == "torch" and getattr(torch, function.__name__, None) is not function
    return _hidden(function) if is_shadowed else function


@functools.cache
def _hidden(function: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__module__, call.__name__ = HIDDEN_OPERATORS, function.__name__
    vars(call)["function"] = function
    return call


def listing(graph: fx.Graph) -> str:
    lines = [f"def forward({', '.join(node.name for node in graph.find_nodes(op='placeholder'))}):"]
    lines += [f"{node.name} = {_spell(node)}" for node in graph.nodes if node.op not in ("placeholder", "output")]
    return "\n    ".join([*lines, f"return {graph.output_node().args[0]}"])


def _spell(node: fx.Node) -> str:
    arguments = [*map(repr, node.args), *(f"{name}={value!r}" for name, value in node.kwargs.items())]
    if node.op == "call_method":
        return f"{arguments[0]}.{node.target}({', '.join(arguments[1:])})"
    if node.op == "get_attr":
        return str(node.target)
    name = _name_of(node.target)
    template = name.startswith("_operator.") and magic_methods.get(name.removeprefix("_operator."))
    return template.format(*arguments) if template else f"{name.removeprefix('_')}({', '.join(arguments)})"


_name_of = functools.lru_cache(maxsize=1024)(qualified_name)
