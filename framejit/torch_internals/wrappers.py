"""Wrapper subclasses that can be taken apart into plain tensors, and torch's own: DTensor and jagged nested tensors.

Nothing here imports those two. Where one of their instances exists, its module is loaded.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from framejit.torch_internals.tensors import Wrapper

_C: Any = torch._C
JAGGED_MODULE = "torch.nested._internal.nested_tensor"
_DTENSOR = "torch.distributed.tensor"
_IN_FLIGHT = "torch.distributed._functional_collectives"
_PLANNERS = ("propagate_op_sharding_non_cached", "local_shard_size_and_offset")

DTENSOR_MODULE = "torch.distributed.tensor._api"
JAGGED_PARTS = ("_values", "_offsets")
has_math_attention: Any = torch.backends.cuda.math_sdp_enabled  # which also holds for the CPU
without_overrides = _C.DisableTorchFunctionSubclass


def is_wrapper_class(kind: Any) -> bool:
    can_flatten = hasattr(kind, "__tensor_flatten__") and hasattr(kind, "__tensor_unflatten__")
    return can_flatten and kind.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl


def has_parts(item: Any) -> bool:
    return issubclass(type(item), torch.Tensor) and is_wrapper_class(type(item))


def is_torchs_own(kind: type) -> bool:
    return kind.__module__ in (JAGGED_MODULE, _DTENSOR)


def is_jagged(kind: type) -> bool:
    return kind.__module__ == JAGGED_MODULE


def is_mesh(kind: type) -> bool:
    return kind.__module__ == "torch.distributed.device_mesh"


def is_in_flight(kind: type) -> bool:
    """Whether it is the result of a collective, which stands for a plain tensor and waits for it when first used."""
    return kind.__module__ == _IN_FLIGHT


def arrived(item: Any) -> Any:
    return item.trigger_wait() if is_in_flight(type(item)) else item


@dataclass(frozen=True)
class Structure:
    """All of a wrapper but its plain tensors."""

    kind: Any
    sizes: Sequence[int]  # like the strides, empty for a jagged tensor, which takes them from its parts
    strides: Sequence[int]
    context: Any = field(hash=False)
    parts: dict[str, Any] = field(hash=False)  # each is `torch.Tensor`, a Structure, or an object such as a device mesh

    def around(self, tensors: Iterator[torch.Tensor]) -> torch.Tensor:
        """A wrapper with no history, around as many of the tensors as it takes."""
        parts = {
            name: next(tensors) if part is torch.Tensor else part.around(tensors) if type(part) is Structure else part
            for name, part in self.parts.items()
        }
        wrapper: torch.Tensor = self.kind.__tensor_unflatten__(parts, self.context, self.sizes, self.strides)
        return wrapper.requires_grad_(False) if wrapper.requires_grad else wrapper

    def __call__(self, *tensors: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.around(iter(tensors)),)


def take_apart(wrapper: Any) -> tuple[Structure, list[torch.Tensor]]:
    names, context = wrapper.__tensor_flatten__()
    parts, tensors = {name: arrived(getattr(wrapper, name)) for name in names}, []
    for name, part in parts.items():
        if has_parts(part):
            parts[name], inner = take_apart(part)
            tensors += inner
        elif isinstance(part, torch.Tensor):
            parts[name] = torch.Tensor
            tensors.append(part)
    sizes, strides = ((), ()) if is_jagged(type(wrapper)) else (wrapper.shape, wrapper.stride())
    return Structure(type(wrapper), sizes, strides, context, parts), tensors


def layout_of(wrapper: Any) -> Any:
    """Its structure, but for the `requires_grad` that torch's own classes keep there."""
    if is_torchs_own(type(wrapper)):
        return wrapper._ragged_idx if is_jagged(type(wrapper)) else wrapper._spec
    return take_apart(wrapper)[0]


def is_like(original: Any, rebuilt: Any) -> bool:
    """Whether a wrapper that was put together from another's structure has lost nothing that can be seen."""
    if type(rebuilt) is not type(original) or rebuilt.dtype is not original.dtype:
        return False
    if is_torchs_own(type(original)):  # the gradient of a jagged tensor with holes need not have the same holes
        return not is_jagged(type(original)) or original.lengths() is None
    named = {name for name in vars(original) if not name.startswith("_")}
    return named <= vars(rebuilt).keys() and bool(layout_of(original) == layout_of(rebuilt))


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    return take_apart(tensor)[1] if has_parts(tensor) else [tensor]


def below_overrides(graph: Callable[..., Any]) -> Callable[..., Any]:
    """The `__torch_function__` of a graph's wrappers has been traced already."""

    def run(*inputs: Any) -> Any:
        with without_overrides():
            return graph(*inputs)

    return run


class _History(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, hidden: list[torch.Tensor]) -> torch.Tensor:
        return hidden[0]


def give_history(wrapper: torch.Tensor) -> None:
    """A history that must never run. No operator is called, so the wrapper keeps its parts."""
    _History.apply(torch.empty((), device="meta", requires_grad=True), [wrapper])  # type: ignore[no-untyped-call]


def has_mask(wrapper: Any) -> bool:
    """Whether it is a DTensor that keeps a tensor in its placement, as after a lookup in a sharded table."""
    return type(wrapper).__module__ == _DTENSOR and any(hasattr(one, "mask_buffer") for one in wrapper.placements)


def keep_masks_apart(wrapper: Any) -> None:
    """torch uses such a placement again for later calls, so an example's mask must not stay in it."""
    placements: list[Any] = list(wrapper.placements)
    for at, shared in enumerate(placements):
        if (buffer := getattr(shared, "mask_buffer", None)) is not None and isinstance(buffer.data, Wrapper):
            own = dataclasses.replace(buffer, refcount=1)
            placements[at] = type(shared)(shared.reduce_op, own, shared.offset_shape, shared.offset_dim)
            buffer.release_mask()
    wrapper._spec = dataclasses.replace(wrapper._spec, placements=tuple(placements))


def is_planning(types: Sequence[type]) -> bool:
    """Whether DTensor calls an operator only to work out shapes and offsets, on fake tensors or on real ones."""
    if _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None:
        return True
    if types or _DTENSOR not in sys.modules:
        return False
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(frame.f_code.co_name.lstrip("_") in _PLANNERS for frame in frames)


def values_of(tensor: Any) -> torch.Tensor:
    """The dense tensor that holds a jagged one's elements, with no history. Any other tensor is given back."""
    return tensor._values if is_jagged(type(tensor)) else tensor  # type: ignore[no-any-return]


def jagged_like(tensor: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """What puts other values into the same rows. Tensors have the same ragged size only if they share their offsets."""
    options = {"offsets": tensor._offsets, "_ragged_idx": tensor._ragged_idx, "_metadata_cache": tensor._metadata_cache}
    return functools.partial(sys.modules[JAGGED_MODULE].NestedTensor, **options)


def ragged_dim(tensor: Any) -> int:
    return tensor._ragged_idx  # type: ignore[no-any-return]


def ragged_size(offsets: torch.Tensor) -> torch.SymInt:
    return sys.modules[JAGGED_MODULE].get_tensor_symint(offsets)  # type: ignore[no-any-return]


def jagged_view(values: torch.Tensor, like: Any) -> Any:
    """Values with their ragged dimension first, in the rows of another tensor. It keeps their history."""
    extremes = {"min_seqlen": like._maybe_min_seqlen, "max_seqlen": like._maybe_max_seqlen}
    return sys.modules[JAGGED_MODULE].nested_view_from_values_offsets(values, like.offsets(), **extremes)


def prepare_jagged() -> None:
    """torch makes one tensor for all its jagged views when it is first needed. That must not be an example."""
    __import__(JAGGED_MODULE)
    sys.modules[JAGGED_MODULE]._nt_view_dummy()
