"""Keeps the finished program of a graph in the disk cache, so that a warm start neither lowers nor fuses.

Only graphs of static CPU tensors are kept: with symbolic sizes, compiling can add guards.
"""

from __future__ import annotations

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

_FLAGS = ("should_fallback", "fallible", "effect")  # all that the compiler reads of a node's meta, besides "val"
_NAMED_IN_TORCH = (torch.dtype, torch.layout, torch.memory_format)
_RECORDS: dict[str, Any] = {kind.__name__: kind for kind in (Allocator, Snippet, KernelRecord)}


class _NotStorable(Exception):
    pass


class StoredProgram:
    """The cache entry of one graph. Make it before compiling, which edits the graph."""

    def __init__(self, graph: fx.Graph, record: GraphRecord) -> None:
        self._record = record
        self._earlier_kernels, self._earlier_fallbacks = len(record.kernels), record.fallbacks.copy()
        # An entry names a function by its place here, and so calls that of the graph at hand.
        self._functions = list(dict.fromkeys(node.target for node in graph.nodes if node.op == "call_function"))
        self._places = {id(function): place for place, function in enumerate(self._functions)}
        try:
            self._key: str | None = self._describe(graph)
        except _NotStorable:
            self._key = None

    def read(self) -> Blueprint | None:
        if self._key is None or (entry := cache.get("program", self._key)) is None:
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
        if self._key is None:
            return
        code_keys = [[slot, code.key] for slot, code in blueprint.code.items()]
        fallbacks = list((self._record.fallbacks - self._earlier_fallbacks).elements())
        try:
            constants, kernels = self._encode([blueprint.constants, self._record.kernels[self._earlier_kernels :]])
        except _NotStorable:
            return
        entry = [blueprint._replace(code={}, constants=constants), code_keys, kernels, fallbacks]
        cache.put("program", self._key, json.dumps(entry).encode())

    def _describe(self, graph: fx.Graph) -> str:
        lines = [str(current_target()), str(torch.get_default_dtype()), *map(_describe_function, self._functions)]
        for node in graph.nodes:
            flags, place = [*map(node.meta.get, _FLAGS)], self._places.get(id(node.target))
            lines.append(f"{node.name} {place} {node.args} {node.kwargs} {flags} {_describe(node.meta.get('val'))}")
        return "\n".join(lines)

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
        raise _NotStorable

    def _decode(self, tagged: dict[str, Any]) -> Any:
        for tag, content in tagged.items():
            if tag in _RECORDS:
                return _RECORDS[tag](*content)
            if tag == "function":
                return self._functions[content]
            return getattr(torch, content) if tag == "torch" else {"tuple": tuple, "device": torch.device}[tag](content)
        return tagged


def _describe_function(function: Any) -> str:
    """The compiler only calls what is not an operator, so all that matters of it is the name that it reports."""
    return str(function._schema) if isinstance(function, OpOverload) else getattr(function, "__name__", "call")


def _describe(example: Any) -> str:
    if isinstance(example, torch.Tensor):
        if not example.is_cpu or example._has_symbolic_sizes_strides or example.layout is not torch.strided:
            raise _NotStorable
        geometry = tuple(example.shape), example.stride(), example.storage_offset()
        return f"{example.dtype} {geometry} {example.is_conj()} {example.is_neg()}"
    if isinstance(example, Sequence):
        return f"[{', '.join(map(_describe, example))}]"
    if example is None or type(example) in (bool, int, float):
        return repr(example)
    raise _NotStorable
