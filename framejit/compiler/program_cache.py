"""Keeps finished programs in the disk cache, so that a warm start neither lowers nor fuses.

A program is found by the text of its functional graph. It is also found, with the programs of its backward, by the
text of the captured graph, which then need not be recorded. With symbolic sizes, the key also holds all that is known
of the symbols, and the entry holds the guards that compiling added. Only graphs of CPU tensors are kept.
"""

from __future__ import annotations

import functools
import json
import operator
import pkgutil
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload, OpOverloadPacket

from framejit.compiler.cpu import library
from framejit.compiler.cpu.target import current_target
from framejit.compiler.runtime.blueprint import Allocator, Blueprint, Prediction
from framejit.shapes import ShapeContext
from framejit.shapes.contract import Symbolic
from framejit.shapes.examples import Example
from framejit.shapes.helpers import number_function
from framejit.support import cache
from framejit.support.floats import is_negative_nan
from framejit.support.nested import leaves
from framejit.support.records import GraphRecord, KernelRecord
from framejit.support.regions import Region, graphs_in
from framejit.torch_internals.bindings import NativeFunction
from framejit.torch_internals.functions import HIDDEN_OPERATORS
from framejit.torch_internals.switches import fills_empty_tensors
from framejit.torch_internals.tensors import has_symbolic_sizes

_EXACT_IN_REPR = frozenset(
    {fx.Node, bool, int, float, complex, str, types.NoneType, types.EllipsisType}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_HOMES = ("torch", "_operator", "math", "builtins")
_FLAGS = ("should_fallback", "fallible", "effect")  # all that the compiler reads of a node's meta, besides "val"
_NAMED_IN_TORCH = (torch.dtype, torch.layout, torch.memory_format)
_RECORDS: dict[str, Any] = {kind.__name__: kind for kind in (Allocator, Prediction, NativeFunction, KernelRecord)}


class NotStorable(Exception):
    pass


class CachedProgram:
    """The cache entry of one graph. Make it before compiling, which edits the graph and adds to its record."""

    def __init__(
        self, describe: Callable[[], str], record: GraphRecord, shapes: ShapeContext, functions: Sequence[Any] = ()
    ) -> None:
        """An entry names a function that is not ATen's by its place in `functions`, those of the graph at hand."""
        self._functions, self._record, self._shapes = functions, record, shapes
        self._earlier_kernels, self._earlier_fallbacks = len(record.kernels), record.fallbacks.copy()
        self._places = {id(function): place for place, function in enumerate(functions)}
        try:
            is_storable = record.owner.labelled_lines is None and (shapes.owns_symbols or not shapes.has_solver)
            self._key: str | None = describe() if is_storable else None
        except NotStorable:
            self._key = None
        if self._key is not None and shapes.has_solver:
            self._key += shapes.solver.knowledge()
        self._earlier_guards = set(self._guards())

    def _guards(self) -> list[str]:
        return self._shapes.solver.guards() if self._key is not None and self._shapes.has_solver else []

    @staticmethod
    def of_functional(graph: fx.Graph, record: GraphRecord, shapes: ShapeContext) -> CachedProgram:
        functions = list(dict.fromkeys(node.target for node in _all_nodes(graph) if node.op == "call_function"))
        return CachedProgram(lambda: _describe_functional(graph, functions), record, shapes, functions)

    @staticmethod
    def of_captured(module: fx.GraphModule, inputs: Sequence[Any], options: str, record: GraphRecord) -> CachedProgram:
        return CachedProgram(lambda: f"{options}\n{_describe_captured(module, inputs)}", record, module.meta["shapes"])

    def read(self) -> tuple[list[Blueprint], Any] | None:
        """What `write` was given."""
        if self._key is None or (entry := cache.get("program", self._key)) is None:
            return None
        programs, kernels, fallbacks, guards, around = json.loads(entry, object_hook=self._decode)
        blueprints = []
        for fields, code_keys in programs:
            code = {slot: found for slot, key in code_keys if (found := library.find_kernel(key, current_target()))}
            if len(code) < len(code_keys):
                return None
            blueprints.append(Blueprint(*fields)._replace(code=code))
        if guards and not self._shapes.solver.adopt(guards):
            return None
        for kernel in kernels:
            self._record.add_kernel(kernel)
        for name in fallbacks:
            self._record.add_fallback(name)
        return blueprints, around

    def write(self, blueprints: Sequence[Blueprint], around: Any = None) -> None:
        """`around` describes what else runs with the programs."""
        if self._key is None:
            return
        fallbacks = list((self._record.fallbacks - self._earlier_fallbacks).elements())
        try:
            kernels, around = self._encode([self._record.kernels[self._earlier_kernels :], around])
            programs = [
                [x._replace(code={}, constants=self._encode(x.constants)), [[at, c.key] for at, c in x.code.items()]]
                for x in blueprints
            ]
        except NotStorable:
            return
        guards = [guard for guard in self._guards() if guard not in self._earlier_guards]
        cache.put("program", self._key, json.dumps([programs, kernels, fallbacks, guards, around]).encode())

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if isinstance(value, list):
            return [*map(self._encode, value)]
        if kind is tuple or kind in _RECORDS.values():
            return {kind.__name__: [*map(self._encode, value)]}
        if kind in _NAMED_IN_TORCH or kind is torch.device:
            return {"device" if kind is torch.device else "torch": str(value).removeprefix("torch.")}
        if _is_aten(value):
            return {"operator": str(value)}
        if id(value) in self._places:
            return {"function": self._places[id(value)]}
        if kind is types.FunctionType and hasattr(value, "number_source"):
            return {"number": value.number_source}
        if (name := _lasting_name(kind)) is not None and hasattr(value, "stored_arguments"):
            return {"instance": [{"name": name}, *map(self._encode, value.stored_arguments)]}
        if (name := _lasting_name(value)) is not None:
            return {"name": name}
        raise NotStorable

    def _decode(self, tagged: dict[str, Any]) -> Any:
        for tag, content in tagged.items():
            if tag in _RECORDS:
                return _RECORDS[tag](*content)
            if tag == "instance":
                return content[0](*content[1:])
            if tag == "function":
                return self._functions[content]
            if tag in ("number", "name"):
                return number_function(content) if tag == "number" else pkgutil.resolve_name(content)
            if tag == "operator":
                return operator.attrgetter(content)(torch.ops)
            return getattr(torch, content) if tag == "torch" else {"tuple": tuple, "device": torch.device}[tag](content)
        return tagged


def _lasting_name(value: Any) -> str | None:
    """A name for a function of Python's or of ours, which means the same in another process."""
    if value is ...:
        return "builtins:Ellipsis"
    if type(value) not in (types.FunctionType, types.BuiltinFunctionType, type):
        return None
    home, name = str(value.__module__), value.__qualname__
    is_lasting = home in ("_operator", "math", "builtins") or home.startswith("framejit.")
    return f"{home}:{name}" if is_lasting and getattr(sys.modules[home], name, None) is value else None


def _machine() -> str:
    """ATen's instruction set decides some of its choices and packed layouts."""
    return f"{current_target()} {torch.backends.cpu.get_cpu_capability()}"


def _all_nodes(graph: fx.Graph) -> list[fx.Node]:
    return [node for part in graphs_in(graph) for node in part.nodes]


def _describe_functional(graph: fx.Graph, functions: Sequence[Any]) -> str:
    places = {id(function): place for place, function in enumerate(functions)}
    lines = [f"{_machine()} {torch.get_default_dtype()} {fills_empty_tensors()}"]
    lines += map(_describe_function, functions)
    for node in _all_nodes(graph):
        if any(map(is_negative_nan, leaves((node.args, node.kwargs)))):
            raise NotStorable
        flags, place = [*map(node.meta.get, _FLAGS)], places.get(id(node.target))
        lines.append(f"{node.name} {place} {node.args} {node.kwargs} {flags} {_describe_example(node.meta.get('val'))}")
    return "\n".join(lines)


def _describe_function(function: Any) -> str:
    """The compiler only calls what is not an operator, so all that matters of it is the name that it reports."""
    if isinstance(function, Region):
        return f"{function.__name__} {function.state_count} {function.flag} {function.is_reversed}"
    return str(function._schema) if isinstance(function, OpOverload) else getattr(function, "__name__", "call")


def _describe_example(example: Any) -> str:
    if type(example) is Example and example.is_cpu:  # its own fields are much quicker to read than its sizes
        dtype, _, sizes, strides, *bits = example._metadata
        extents = (n if isinstance(n, int) else _expression_text(n.expr) for n in (*sizes, *strides, example._offset))
        return f"{dtype} {[*map(str, extents)]} {bits}"
    if isinstance(example, torch.Tensor):
        if not example.is_cpu or example.layout is not torch.strided:
            raise NotStorable
        geometry: Any = tuple(example.shape), example.stride(), example.storage_offset()
        geometry = _describe_example(geometry) if has_symbolic_sizes(example) else geometry
        return f"{example.dtype} {geometry} {example.is_conj()} {example.is_neg()}"
    if isinstance(example, Sequence):
        return f"[{', '.join(map(_describe_example, example))}]"
    if example is None or type(example) in (bool, int, float):
        return repr(example)
    if isinstance(example, Symbolic):
        return f"{example.node.pytype.__name__} {_expression_text(example.node.expr)}"
    raise NotStorable


_expression_text = functools.lru_cache(maxsize=4096)(str)  # sympy is slow to print


def _is_aten(function: Any) -> bool:
    return isinstance(function, (OpOverload, OpOverloadPacket)) and str(function).startswith("aten.")


def _describe_captured(module: fx.GraphModule, inputs: Sequence[Any]) -> str:
    """All that recording depends on, which is what the guards of a segment check."""
    if "settings" not in module.meta or module.meta.get("has_wrappers"):  # their code may have changed
        raise NotStorable
    lines = [f"{_machine()} {torch.get_num_threads() > 1}", module.meta["settings"]]
    for node, real in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        example = _describe_example(node.meta.get("example_value", real))
        flags = (real.requires_grad, real.is_leaf, real.is_inference()) if isinstance(real, torch.Tensor) else ()
        lines.append(f"{example} {flags}")
    for node in module.graph.nodes:
        fx.node.map_aggregate((node.args, node.kwargs), _require_exact_repr)
        lines.append(f"{node.name} {_target(node)} {node.args} {node.kwargs} {node.meta.get('should_fallback')}")
    return "\n".join(lines)


def _require_exact_repr(leaf: Any) -> None:
    if type(leaf) not in _EXACT_IN_REPR or is_negative_nan(leaf):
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
