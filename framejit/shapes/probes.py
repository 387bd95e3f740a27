"""Finds a result's metadata by running the operator on stand-ins for its arguments."""

from __future__ import annotations

import abc
from typing import Any

import torch

from framejit.operators import is_random, traits
from framejit.shapes.contract import CannotInfer, Symbolic
from framejit.shapes.examples import Metadata, as_int, as_ints, storage_key
from framejit.shapes.scope import SymbolScope
from framejit.shapes.signatures import Signature, StoragePlace, TensorResult, TypedConstant
from framejit.support import system
from framejit.support.nested import map_leaves
from framejit.torch_internals.dispatch import only_kernels
from framejit.torch_internals.sym_nodes import SymNode
from framejit.torch_internals.tensors import set_lazy_bits

_CPU = torch.device("cpu")
_MAPPED_BYTES = 1 << 17


class Probe(abc.ABC):
    def __init__(self, shapes: SymbolScope, signature: Signature) -> None:
        self.shapes = shapes
        self.signature = signature
        self.stand_ins: list[torch.Tensor] = []

    @abc.abstractmethod
    def stand_in(self, metadata: Metadata, place: StoragePlace) -> torch.Tensor: ...

    @abc.abstractmethod
    def call(self, args: list[Any], kwargs: dict[str, Any]) -> Any: ...

    def device_of(self, result: torch.Tensor) -> torch.device:
        return result.device

    def result(self) -> Any:
        """The call's result, with a TensorResult for each tensor. Raises what the operator raises."""
        with only_kernels():
            return map_leaves(self._describe, self.call(*self.signature.map(self._thaw)))

    def _thaw(self, value: Any) -> Any:
        if type(value) is Metadata:
            index, places = len(self.stand_ins), self.signature.places
            tensor = self.stand_in(value, places[index] if places else StoragePlace(index, 0))
            set_lazy_bits(tensor, value.conjugate, value.negative)
            self.stand_ins.append(tensor)
            return tensor
        if type(value) is TypedConstant:
            return value.value()
        return self.shapes.solver.intern(value).as_python() if isinstance(value, SymNode) else value

    def _describe(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | Symbolic):
            return value
        if not isinstance(value, torch.Tensor):
            raise CannotInfer(f"{self.signature.op} returns a {type(value).__name__}")
        metadata = self.shapes.metadata(value)._replace(device=self.device_of(value))
        offset = self.shapes.extent(value.storage_offset())
        for index, tensor in enumerate(self.stand_ins):
            if tensor is value:
                return TensorResult(metadata, offset, index, is_base=True)
        bases = (index for index, tensor in enumerate(self.stand_ins) if storage_key(tensor) is storage_key(value))
        return TensorResult(metadata, offset, next(bases, None))


class KernelProbe(Probe):
    """Runs eager's own CPU kernel on zeros, which gives its exact strides and errors, and imports nothing."""

    def stand_in(self, metadata: Metadata, place: StoragePlace) -> torch.Tensor:
        if place.storage < len(self.stand_ins):
            storage = self.stand_ins[place.storage].untyped_storage()
        else:
            storage = _zeros(self._storage_bytes(metadata, place))
        tensor = torch.empty(0, dtype=metadata.dtype, device=_CPU)
        return tensor.set_(storage, as_int(place.offset), as_ints(metadata.sizes), as_ints(metadata.strides))

    def call(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        op = self.signature.op
        if not is_random(op, args, kwargs):
            return op(*args, **kwargs)
        # The private generator keeps the program's random stream untouched.
        position = traits(op).positions.get("generator")
        if position is not None and position < len(args):
            return op(*args[:position], torch.Generator(), *args[position + 1 :], **kwargs)
        if op is torch.ops.aten.native_dropout.default:
            return op(args[0], args[1], False)
        with_generator = op if position is not None else op.overloadpacket
        return with_generator(*args, **{**kwargs, "generator": torch.Generator()})

    def device_of(self, result: torch.Tensor) -> torch.device:
        is_view = traits(self.signature.op).is_view  # views are the same on every device
        return self.signature.args[0].device if is_view else result.device

    def _storage_bytes(self, metadata: Metadata, place: StoragePlace) -> int:
        if not self.signature.places:
            return span_bytes(metadata, 0)
        tensors = zip(tensor_arguments(self.signature), self.signature.places, strict=True)
        return max(span_bytes(other, at.offset) for other, at in tensors if at.storage == place.storage)


class FakeProbe(Probe):
    """Asks FakeTensor, which knows symbolic sizes, every device and custom operators, but is slow and less exact."""

    def stand_in(self, metadata: Metadata, place: StoragePlace) -> torch.Tensor:
        geometry = as_ints(metadata.sizes), as_ints(metadata.strides), as_int(place.offset)
        return self.shapes.solver.environment.fake_tensor(*geometry, metadata.dtype, metadata.device)

    def call(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        rule: Any = traits(self.signature.op).facts.empty_result or self.signature.op
        return self.shapes.solver.environment.call_on_fakes(rule, args, kwargs)


def tensor_arguments(signature: Signature) -> list[Metadata]:
    items: list[Any] = []
    signature.map(items.append)
    return [item for item in items if type(item) is Metadata]


def span_bytes(metadata: Metadata, offset: Any) -> int:
    """How much storage a tensor without symbols needs."""
    sizes, strides = as_ints(metadata.sizes), as_ints(metadata.strides)
    last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return int(offset + (0 if 0 in sizes else last + 1)) * metadata.dtype.itemsize


def _zeros(size: int) -> torch.UntypedStorage:
    if size < _MAPPED_BYTES:
        return torch.zeros(size, dtype=torch.uint8, device=_CPU).untyped_storage()
    return torch.frombuffer(system.fresh_pages(size), dtype=torch.uint8).untyped_storage()
