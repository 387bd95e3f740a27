"""Lets ShapeEnv and FakeTensor run without importing Dynamo, which takes longer than most compiles.

They import it only to read a few of its settings, and to hide some functions from it. Should a new torch import it in
another place, that costs time and nothing else.
"""

from __future__ import annotations

import builtins
import functools
import gc
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from framejit.torch_internals.dynamo import LAZILY_DISABLED_CODE

_T = TypeVar("_T")
_SETTINGS = {"_custom_ops_profile", "fake_tensor_cache_enabled", "translation_validation_enabled"}
_HIDING_FILES = ("_prims_common/wrappers.py", "utils/_stats.py")  # the latter wraps FakeTensorMode's dispatch
_DISABLED_VERSION = "__dynamo_disable"  # where torch keeps the hidden version of a function, once it has made one


class _AllOff:
    """Stands for Dynamo's settings, none of which should apply to our symbols."""

    def __getattr__(self, name: str) -> None:
        return None


class _Torch:
    _dynamo = types.SimpleNamespace(config=_AllOff())

    def __getattr__(self, name: str) -> Any:
        found = vars(self)[name] = getattr(torch, name)
        return found


def _import(name: str, scope: Any = None, local: Any = None, names: Any = (), level: int = 0) -> Any:
    if name == "torch.fx.experimental.validator" and names == ("translation_validation_enabled",):
        return types.SimpleNamespace(translation_validation_enabled=bool)
    module = torch if name == "torch._dynamo.config" and not names else __import__(name, scope, local, names, level)
    return _Torch() if module is torch else module


def with_settings_off(subclass: type[_T]) -> type[_T]:
    """Gives a subclass its own copy of each inherited method that reads Dynamo's settings."""
    for name, method in vars(subclass.__bases__[0]).items():
        is_inherited = type(method) is types.FunctionType and name not in vars(subclass)
        if is_inherited and not _SETTINGS.isdisjoint(method.__code__.co_names):
            setattr(subclass, name, _with_stand_ins(method))
    return subclass


def _with_stand_ins(function: types.FunctionType) -> types.FunctionType:
    scope = function.__globals__ | {"torch": _Torch(), "__builtins__": vars(builtins) | {"__import__": _import}}
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def settle_trace_log() -> None:
    """torch's structured log finds out that it is off from its first record. ShapeEnv's records import Dynamo."""
    torch._logging._internal.trace_structured("framejit", expect_trace_id=False, record_logging_overhead=False)


@functools.cache
def defer_hiding() -> None:
    """Until something else imports Dynamo, there is nothing to hide these functions from."""
    if "torch._dynamo" in sys.modules:
        return
    for wrapper in gc.get_referrers(LAZILY_DISABLED_CODE):
        for cell in getattr(wrapper, "__closure__", None) or ():
            function = cell.cell_contents
            if type(function) is types.FunctionType and function.__code__.co_filename.endswith(_HIDING_FILES):
                vars(function)[_DISABLED_VERSION] = functools.partial(_call_unhidden, wrapper, function)


def _call_unhidden(wrapper: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if "torch._dynamo" not in sys.modules:
        return function(*args, **kwargs)
    vars(function).pop(_DISABLED_VERSION, None)
    return wrapper(*args, **kwargs)
