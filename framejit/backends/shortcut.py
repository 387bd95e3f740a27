"""Leads from a captured graph straight to its stored program, so that a warm start need not record it again.

That can be done for a graph of torch's own functions whose program is all that runs: one with no gradients to
record, no writes to its inputs and no views among its results.
"""

from __future__ import annotations

import json
import operator
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload, OpOverloadPacket

from framejit.compiler.stored import NotStorable, StoredProgram, describe_example, describe_machine
from framejit.support import cache
from framejit.support.backend_contract import CompiledGraph
from framejit.torch_internals.functions import HIDDEN_OPERATORS

_EXACT_IN_REPR = frozenset(
    {fx.Node, bool, int, float, complex, str, types.NoneType, types.EllipsisType}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_HOMES = ("torch", "_operator", "math", "builtins")


class Shortcut:
    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], fallbacks: frozenset[str]) -> None:
        self._meta = module.meta
        try:
            self._key: str | None = f"{sorted(fallbacks)}\n{_describe(module, inputs)}"
        except NotStorable:
            self._key = None

    def follow(self) -> CompiledGraph | None:
        if self._key is None or (entry := cache.get("shortcut", self._key)) is None:
            return None
        key, names = json.loads(entry)
        functions = [operator.attrgetter(name)(torch.ops) if name else operator.getitem for name in names]
        record = self._meta["record"]
        with record.owner.phase("load"):
            blueprint = StoredProgram(key, functions, record).read()
            return None if blueprint is None else blueprint.link()

    def lead_to(self, program: StoredProgram) -> None:
        if self._key is not None and all(_is_aten(f) or f is operator.getitem for f in program.functions):
            names = [str(function) if _is_aten(function) else "" for function in program.functions]
            cache.put("shortcut", self._key, json.dumps([program.key, names]).encode())


def _is_aten(function: Any) -> bool:
    return isinstance(function, (OpOverload, OpOverloadPacket)) and str(function).startswith("aten.")


def _describe(module: fx.GraphModule, inputs: Sequence[Any]) -> str:
    """All that recording depends on, which is what the guards of a segment check."""
    if "settings" not in module.meta or not all(isinstance(real, torch.Tensor) for real in inputs):
        raise NotStorable
    lines = [describe_machine(), module.meta["settings"]]
    for node, real in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        example = describe_example(node.meta.get("example_value", real))
        lines.append(f"{example} {real.requires_grad} {real.is_leaf} {real.is_inference()}")
    for node in module.graph.nodes:
        fx.node.map_aggregate((node.args, node.kwargs), _require_exact_repr)
        lines.append(f"{node.name} {_target(node)} {node.args} {node.kwargs} {node.meta.get('should_fallback')}")
    return "\n".join(lines)


def _require_exact_repr(leaf: Any) -> None:
    if type(leaf) not in _EXACT_IN_REPR:
        raise NotStorable


def _target(node: fx.Node) -> str:
    """A function that a user can edit, such as a custom operator, has no name that stays true."""
    target: Any = node.target
    if node.op in ("placeholder", "call_method", "output") or _is_aten(target):
        return f"{node.op} {target}"
    home = str(getattr(target, "__module__", None))
    if (type(target) is types.BuiltinFunctionType or home == HIDDEN_OPERATORS) and home.split(".")[0] in _HOMES:
        return f"{home} {target.__qualname__} {target.__name__}"
    raise NotStorable
