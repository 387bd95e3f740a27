"""Keeps the finished program of a graph in the disk cache, so that a warm start neither lowers nor fuses.

Only graphs of static CPU tensors are kept: with symbolic sizes, compiling can add guards.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from framejit.compiler.cpu import library
from framejit.compiler.cpu.target import current_target
from framejit.compiler.runtime.blueprint import Allocator, Blueprint, Snippet
from framejit.support import cache
from framejit.support.records import GraphRecord, KernelRecord
from framejit.torch_internals.tensors import has_symbolic_sizes

_FLAGS = ("should_fallback", "fallible", "effect")  # all that the compiler reads of a node's meta, besides "val"
_NAMED_IN_TORCH = (torch.dtype, torch.layout, torch.memory_format)
_RECORDS: dict[str, Any] = {kind.__name__: kind for kind in (Allocator, Snippet, KernelRecord)}


class NotStorable(Exception):
    pass


class StoredProgram:
    """The cache entry of one graph."""

    def __init__(self, key: str, functions: Sequence[Any], record: GraphRecord) -> None:
        """An entry names a function by its place in `functions`, and so calls that of the graph at hand."""
        self.key, self.functions, self._record = key, functions, record
        self._earlier_kernels, self._earlier_fallbacks = len(record.kernels), record.fallbacks.copy()
        self._places = {id(function): place for place, function in enumerate(functions)}

    @staticmethod
    def of(graph: fx.Graph, record: GraphRecord) -> StoredProgram | None:
        """Ask before compiling, which edits the graph."""
        functions = list(dict.fromkeys(node.target for node in graph.nodes if node.op == "call_function"))
        try:
            return StoredProgram(hashlib.sha256(_describe(graph, functions).encode()).hexdigest(), functions, record)
        except NotStorable:
            return None

    def read(self) -> Blueprint | None:
        if (entry := cache.get("program", self.key)) is None:
            return None
        fields, code_keys, kernels, fallbacks = json.loads(entry, object_hook=self._decode)
        code = {slot: found for slot, key in code_keys if (found := library.find_kernel(key, current_target()))}
        if len(code) < len(code_keys):
            return None
        for kernel in kernels:
            self._record.add_kernel(kernel)
        for operator in fallbacks:
            self._record.add_fallback(operator)
        return Blueprint(*fields)._replace(code=code)

    def write(self, blueprint: Blueprint) -> None:
        code_keys = [[slot, code.key] for slot, code in blueprint.code.items()]
        fallbacks = list((self._record.fallbacks - self._earlier_fallbacks).elements())
        try:
            constants, kernels = self._encode([blueprint.constants, self._record.kernels[self._earlier_kernels :]])
        except NotStorable:
            return
        entry = [blueprint._replace(code={}, constants=constants), code_keys, kernels, fallbacks]
        cache.put("program", self.key, json.dumps(entry).encode())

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
        if id(value) in self._places:
            return {"function": self._places[id(value)]}
        raise NotStorable

    def _decode(self, tagged: dict[str, Any]) -> Any:
        for tag, content in tagged.items():
            if tag in _RECORDS:
                return _RECORDS[tag](*content)
            if tag == "function":
                return self.functions[content]
            return getattr(torch, content) if tag == "torch" else {"tuple": tuple, "device": torch.device}[tag](content)
        return tagged


def describe_machine() -> str:
    """What decides the code that is generated, and the kernels that ATen picks."""
    return f"{current_target()} {torch.backends.cpu.get_cpu_capability()} {torch.get_num_threads() > 1}"


def _describe(graph: fx.Graph, functions: Sequence[Any]) -> str:
    places = {id(function): place for place, function in enumerate(functions)}
    lines = [str(current_target()), str(torch.get_default_dtype()), *map(_describe_function, functions)]
    for node in graph.nodes:
        flags, place = [*map(node.meta.get, _FLAGS)], places.get(id(node.target))
        lines.append(f"{node.name} {place} {node.args} {node.kwargs} {flags} {describe_example(node.meta.get('val'))}")
    return "\n".join(lines)


def _describe_function(function: Any) -> str:
    """The compiler only calls what is not an operator, so all that matters of it is the name that it reports."""
    return str(function._schema) if isinstance(function, OpOverload) else getattr(function, "__name__", "call")


def describe_example(example: Any) -> str:
    if isinstance(example, torch.Tensor):
        if not example.is_cpu or has_symbolic_sizes(example) or example.layout is not torch.strided:
            raise NotStorable
        geometry = tuple(example.shape), example.stride(), example.storage_offset()
        return f"{example.dtype} {geometry} {example.is_conj()} {example.is_neg()}"
    if isinstance(example, Sequence):
        return f"[{', '.join(map(describe_example, example))}]"
    if example is None or type(example) in (bool, int, float):
        return repr(example)
    raise NotStorable
