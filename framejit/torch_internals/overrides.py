"""The private side of `__torch_function__` and `__torch_dispatch__`, and probes of how torch would dispatch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch

from framejit.torch_internals import wrappers
from framejit.torch_internals.tensor_layout import is_plain_tensor

_C: Any = torch._C

# What is switched off, in rising order.
NOTHING, SUBCLASSES, EVERYTHING = range(3)
SWITCHES = {_C.DisableTorchFunctionSubclass: SUBCLASSES, _C.DisableTorchFunction: EVERYTHING}
NO_FUNCTION_OVERRIDE, NO_DISPATCH_OVERRIDE = _C._disabled_torch_function_impl, _C._disabled_torch_dispatch_impl
push_mode, pop_mode = _C._push_on_torch_function_stack, _C._pop_torch_function_stack
subclasses_apply, nothing_applies = _C._is_torch_function_enabled, _C._is_torch_function_all_disabled
make_subclass, make_wrapper_subclass = torch.Tensor._make_subclass, torch.Tensor._make_wrapper_subclass
correct_aliasing = _python_dispatch.return_and_correct_aliasing


def switched_off() -> int:
    return NOTHING if subclasses_apply() else EVERYTHING if nothing_applies() else SUBCLASSES


def outline_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The metadata of a subclass's instance, read without running its code."""
    with _C.DisableTorchFunction():
        sizes, strides = ((), ()) if wrappers.is_jagged(type(tensor)) else (tuple(tensor.shape), tensor.stride())
        return sizes, strides, tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_inference()


def has_override(kind: Any) -> bool:
    return kind.__torch_function__ is not NO_FUNCTION_OVERRIDE


def has_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not NO_DISPATCH_OVERRIDE


def has_own_data(tensor: Any) -> bool:
    return is_plain_tensor(wrappers.arrived(tensor))


def answers_for_its_sizes(tensor: torch.Tensor) -> bool:
    """Whether asking for the metadata of a wrapper would call its `__torch_dispatch__`."""
    if wrappers.is_jagged(type(tensor)):
        return False
    asked = _Recorder()
    with _C.DisableTorchFunction(), asked.refusing():
        try:
            outline_of(tensor)
        except (_Intercepted, RuntimeError):
            return True
        return tensor.layout != torch.strided or tensor.is_nested


def recast(tensor: torch.Tensor, kind: type[torch.Tensor]) -> torch.Tensor:
    """`as_subclass`, which keeps the tensor's history whatever the modes are."""
    if torch.is_grad_enabled():
        return torch.Tensor.as_subclass(tensor, kind)
    with _C.DisableTorchFunction():
        if not tensor.requires_grad:
            return torch.Tensor.as_subclass(tensor, kind)
        with torch.inference_mode(False), torch.enable_grad():
            return torch.Tensor.as_subclass(tensor, kind)


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    return recast(tensor, torch.Tensor)


class _Arrived(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> Any:
        return wrappers.arrived(tensor).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient


def arrived(tensor: torch.Tensor) -> Any:
    """The same for the result of a collective."""
    if not tensor.requires_grad:
        return wrappers.arrived(tensor).detach()
    with torch.inference_mode(False), torch.enable_grad():
        return _Arrived.apply(tensor)  # type: ignore[no-untyped-call]


class Overriding(torch.Tensor):
    """Stands for any argument that has a `__torch_function__`."""


class _Intercepted(BaseException):
    pass


class _FunctionProbe(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Intercepted(func, Overriding in types, torch.Tensor in types, kwargs is not None)


class Interception(NamedTuple):
    function: Any  # as an override gets it: `Tensor.add` for `Tensor.__add__`
    reaches_arguments: bool
    lists_receiver: bool  # among the types, although it is a plain tensor
    passes_keywords: bool  # also if there are none


def interception(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Interception | None:
    """How overrides would see this call on stand-ins. None if they would not, and then it has really run."""
    try:
        with _C._EnableTorchFunction(), _FunctionProbe():
            _ = function(*args, **kwargs) if kwargs else function(*args)
    except _Intercepted as seen:
        return Interception(*seen.args)
    return None


class _Recorder(_python_dispatch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[tuple[Any, Any, Any, Any]] = []
        self._refuses = False

    def refusing(self) -> _Recorder:
        self._refuses = True
        return self

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._refuses:
            raise _Intercepted
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, result))
        return result


def dispatched_calls(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """The result on meta tensors, and each ATen operator with its arguments and result, as a subclass would see it."""
    with _Recorder() as recorder:
        return function(*args, **kwargs), recorder.calls


def writes(op: Any) -> bool:
    return bool(op._schema.is_mutable)
