"""Example tensors: real to the dispatcher and to autograd, but with no data."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import torch
from torch._ops import OpOverload

from framejit.shapes.contract import CannotInfer
from framejit.support.nested import tensors_in
from framejit.torch_internals import tensors, wrappers
from framejit.torch_internals.autograd_state import inference_mode

if TYPE_CHECKING:
    from framejit.shapes.numbers import Number

# A size, stride or offset. Unlike a SymInt, a Number can be hashed and compared without adding a guard.
Extent: TypeAlias = "int | Number"


class Owner(Protocol):
    def run_operator(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...


class Metadata(NamedTuple):
    """All that an operator's result can depend on in a tensor, but for its data and its place in its storage."""

    dtype: torch.dtype
    device: torch.device
    sizes: tuple[Extent, ...]
    strides: tuple[Extent, ...]
    conjugate: bool = False
    negative: bool = False

    @property
    def is_symbolic(self) -> bool:
        return not all(type(extent) is int for extent in self.sizes + self.strides)


class Example(tensors.Wrapper):
    """Stands for a tensor while tracing. An operator called on it gives an example of its result.

    Go through the ShapeContext where compile time matters: outside a dispatch mode, the first operator on any tensor
    subclass makes torch import DTensor and sympy.
    """

    _shapes: Owner
    _metadata: Metadata
    _offset: Extent
    _usual_elements = 0  # until it is asked for

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(map(wrappers.is_wrapper_class, types)):
            return NotImplemented
        kwargs = kwargs or {}
        first = next(tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, Example))
        return first._shapes.run_operator(op, args, kwargs)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"Example({self.dtype}, {self.device}, size={tuple(self.shape)}, stride={self.stride()})"


def passed_on(op: OpOverload, types: Any, args: Any, kwargs: Any) -> Any:
    """What a dispatch mode answers if `is_for_others`. A wrapper subclass then calls operators on its parts."""
    return op(*args, **kwargs or {}) if wrappers.is_planning(types) else NotImplemented


def is_for_others(types: Any) -> bool:
    return any(kind is not Example and wrappers.is_wrapper_class(kind) for kind in types) or wrappers.is_planning(types)


def make_example(shapes: Owner, metadata: Metadata, offset: Extent = 0, base: torch.Tensor | None = None) -> Example:
    """A new example, on the storage of `base` or on its own."""
    if base is not None and base.is_inference() != torch.is_inference_mode_enabled():
        with inference_mode(base.is_inference()):  # a view is an inference tensor only if its base is
            return make_example(shapes, metadata, offset, base)
    geometry = as_ints(metadata.sizes), as_ints(metadata.strides), as_int(offset)
    example: Example = tensors.make_wrapper(Example, *geometry, metadata.dtype, metadata.device)
    if base is not None:
        tensors.share_storage(example, base)
    if metadata.conjugate or metadata.negative:
        tensors.set_lazy_bits(example, metadata.conjugate, metadata.negative)
    example._shapes, example._metadata, example._offset = shapes, metadata, offset
    return example


def reshape_example(example: Example, metadata: Metadata, offset: Extent) -> None:
    """Change an example's sizes and strides in place."""
    tensors.set_geometry(example, as_ints(metadata.sizes), as_ints(metadata.strides), as_int(offset))
    example._metadata, example._offset = metadata, offset


def storage_key(example: torch.Tensor) -> Hashable:
    """Equal for examples that share memory."""
    return example.untyped_storage()


def usual_elements(tensor: torch.Tensor) -> int:
    """How many it has in this call, with 1 for each size that depends on data."""
    if type(tensor) is Example:
        tensor._usual_elements = count = tensor._usual_elements or _product_of_hints(tensor._metadata.sizes)
        return count
    sizes: Any = tensor.shape
    return _product_of_hints([size if type(size) is int else size.node for size in sizes])


def _product_of_hints(sizes: Sequence[Any]) -> int:
    return math.prod([size if type(size) is int else getattr(size, "hint", None) or 1 for size in sizes])


def require_strided(tensor: torch.Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise CannotInfer("sparse, nested and quantised tensors are not traced")


def as_int(extent: Extent) -> Any:
    return extent if type(extent) is int else extent.as_python()  # type: ignore[union-attr]


def as_ints(extents: Sequence[Extent]) -> list[Any]:
    return [extent if type(extent) is int else extent.as_python() for extent in extents]  # type: ignore[union-attr]


def stride_sources(sizes: Sequence[int], strides: Sequence[int]) -> dict[int, int | None]:
    """For each dimension, innermost first: the dimension whose size times stride gives its stride, if any."""
    sources: dict[int, int | None] = {}
    for dim in sorted(range(len(sizes)), key=lambda dim: (strides[dim], sizes[dim] != 1, -dim)):
        spans = (inner for inner in reversed(sources) if sizes[inner] * strides[inner] == strides[dim] != 0)
        sources[dim] = next(spans, None)
    return sources


def without_floors(stride: Any) -> Any:
    """A sympy expression without the `max(1, size)` that eager writes in strides. Only empty tensors need it."""
    return stride.replace(
        lambda part: type(part).__name__ == "Max" and len(part.args) == 2 and part.args[0] == 1,
        lambda part: part.args[1],
    )
