"""The private side of `__torch_function__` and `__torch_dispatch__`, and probes of how torch would dispatch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch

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
        return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad


def answers_for_its_sizes(tensor: torch.Tensor) -> bool:
    """Whether asking for the metadata of a wrapper would call its `__torch_dispatch__`."""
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
