"""An operator call reduced to what its result's metadata depends on, and that result in a form that can be reused."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.fx.node import map_aggregate

from framejit.operators import traits
from framejit.shapes.contract import CannotInfer
from framejit.shapes.examples import Example, Extent, Metadata, storage_key
from framejit.shapes.scope import SymbolScope
from framejit.torch_internals.switches import kernel_codes
from framejit.torch_internals.sym_nodes import SymNode

_PLAIN_TYPES = frozenset({int, str, type(None), torch.dtype, torch.layout, torch.memory_format})
_ANY_NUMBER = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}


class TypedConstant(NamedTuple):
    """Keeps 1, 1.0 and True apart in a key, and lets NaN equal itself."""

    kind: type[bool | float | complex | torch.Generator]
    text: str

    def value(self) -> Any:
        if self.kind is torch.Generator:
            return torch.Generator()
        return self.text == "True" if self.kind is bool else self.kind(self.text)


class StoragePlace(NamedTuple):
    """Where a tensor argument lies."""

    storage: int  # the first tensor argument that has the same storage
    offset: Extent


class Signature(NamedTuple):
    """In `args` and `kwargs`, a tensor is its Metadata and a list is a tuple."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    places: tuple[StoragePlace, ...]  # of each tensor argument; empty where they make no difference
    switches: bytes

    def map(self, convert: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments as lists and a dict, with `convert` applied to each item in order."""

        def visit(value: Any) -> Any:
            return [visit(item) for item in value] if type(value) is tuple else convert(value)

        return visit(self.args), {name: visit(value) for name, value in self.kwargs}


@dataclass(frozen=True, slots=True)
class TensorResult:
    metadata: Metadata
    offset: Extent
    base: int | None = None  # the tensor argument whose storage it shares
    is_base: bool = False  # it is that argument itself


class SignedCall:
    """One call's signature, and the tensors that it leaves out."""

    def __init__(self, shapes: SymbolScope, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._shapes = shapes
        self.tensors: list[torch.Tensor] = []
        known = traits(op)
        frozen_args = tuple([self._freeze(value, index in known.scalars) for index, value in enumerate(args)])
        frozen_kwargs = tuple(
            [(name, self._freeze(value, known.positions[name] in known.scalars)) for name, value in kwargs.items()]
        )
        # Overlap decides whether a write is allowed.
        overlaps = known.written and len({storage_key(tensor) for tensor in self.tensors}) < len(self.tensors)
        places = self._places() if known.reads_offset or overlaps else ()
        self.signature = Signature(op, frozen_args, frozen_kwargs, places, kernel_codes())

    def _freeze(self, value: Any, is_scalar: bool) -> Any:
        kind = type(value)
        if kind is Example:
            self.tensors.append(value)
            return value._metadata
        if kind in _PLAIN_TYPES:
            return value
        if kind is float or kind is bool or kind is complex:
            return TypedConstant(kind, repr(value))
        if isinstance(value, list | tuple):
            return tuple([self._freeze(item, is_scalar) for item in value])
        if kind in _ANY_NUMBER:
            if is_scalar:
                return self._freeze(_ANY_NUMBER[kind], is_scalar)
            if kind is torch.SymInt:
                return self._shapes.extent(value)
            return self._freeze(self._shapes.decide(value), is_scalar)
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return self._shapes.metadata(value)
        if kind is torch.device:
            return _with_index(value)
        if kind is torch.Generator:
            return TypedConstant(kind, "")
        raise CannotInfer(f"an operator's argument is a {kind.__name__}")

    def _places(self) -> tuple[StoragePlace, ...]:
        first: dict[object, int] = {}
        return tuple(
            StoragePlace(first.setdefault(storage_key(tensor), index), tensor._offset if type(tensor) is Example else 0)
            for index, tensor in enumerate(self.tensors)
        )


def _with_index(device: torch.device) -> torch.device:
    """A device with no index means the current GPU, which is another one in each process of a job."""
    if device.index is None and device.type != "cpu":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is not None and accelerator.type == device.type:
            return torch.device(device.type, torch.accelerator.current_device_index())
    return device


def map_numbers(value: Any, convert: Callable[[SymNode], object]) -> Any:
    return map_aggregate(value, lambda item: convert(item) if isinstance(item, SymNode) else item)


def disk_key(signature: object) -> str:
    return f"{signature!r} {torch.backends.cpu.get_cpu_capability()}"


def dump_result(result: Any, dump_number: Callable[[Any], Any] = int) -> str:
    """As JSON. `dump_number` takes what is symbolic."""

    def encode(value: Any) -> Any:
        if isinstance(value, TensorResult):
            dtype, device, *rest = value.metadata
            fields = str(dtype).removeprefix("torch."), str(device), rest, value.offset, value.base, value.is_base
            return {"tensor": fields}
        if isinstance(value, list | tuple):
            return {type(value).__name__: [encode(item) for item in value]}
        return value

    return json.dumps(encode(result), default=lambda number: {"number": dump_number(number)})


def load_result(data: str | bytes, load_number: Callable[[Any], Any] = int) -> Any:
    def decode(tagged: dict[str, Any]) -> Any:
        ((tag, fields),) = tagged.items()
        if tag == "number":
            return fields if type(fields) is int else load_number(fields)
        if tag != "tensor":
            return tuple(fields) if tag == "tuple" else fields
        dtype, device, (sizes, strides, *bits), *place = fields
        metadata = Metadata(getattr(torch, dtype), torch.device(device), tuple(sizes), tuple(strides), *bits)
        return TensorResult(metadata, *place)

    return json.loads(data, object_hook=decode)
