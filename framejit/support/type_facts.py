"""Facts about real classes that need no guard."""

from __future__ import annotations

import ctypes
import functools
import re
import threading
import types
from typing import Any

import torch

SCALARS = frozenset({int, float, bool, str})

# Constants that guards compare by value.
_VALUE_CONSTANTS = SCALARS | {complex, bytes, types.NoneType, torch.device, torch.finfo, torch.iinfo}
NATIVE_ENUMS = (torch.nn.attention.SDPBackend, torch.nn.functional.ScalingType, torch.nn.functional.SwizzleType)
_VALUE_CONSTANTS |= set(NATIVE_ENUMS)
# Constants that guards compare by identity.
IDENTITY_CONSTANTS = frozenset(
    {
        types.NoneType,
        types.EllipsisType,
        types.NotImplementedType,
        types.CodeType,
        types.GenericAlias,
        types.UnionType,
        re.Pattern,
        torch.dtype,
        torch.layout,
        torch.memory_format,
        torch.FunctionSchema,
    }
)
LOCKS: tuple[Any, Any] = (type(threading.Lock()), type(threading.RLock()))
C_METHODS = frozenset({types.MethodDescriptorType, types.WrapperDescriptorType})
C_FIELDS = frozenset({types.MemberDescriptorType, types.GetSetDescriptorType})
C_CALLABLES = C_METHODS | C_FIELDS | {types.BuiltinFunctionType, types.ClassMethodDescriptorType}

_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_TP_GETATTRO, _TP_SETATTRO = 58, 69  # slot numbers of the stable ABI


def is_value_constant(real: Any) -> bool:
    return type(real) in _VALUE_CONSTANTS or is_placement(type(real))


def is_constant(real: Any) -> bool:
    return is_value_constant(real) or type(real) in IDENTITY_CONSTANTS or type(real) in C_CALLABLES


def is_placement(kind: type) -> bool:
    """Whether it is `Shard`, `Replicate` or `Partial`, which say how a DTensor lies on its mesh."""
    return kind.__name__ in ("Shard", "Replicate", "Partial") and kind.__module__.startswith("torch.distributed.tensor")


def is_immutable_class(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE)


def is_python_class(kind: type) -> bool:
    """Whether a `class` statement made it. Classes made in C, as pybind11's are, have their own `__new__`."""
    return bool(kind.__flags__ & _HEAP_TYPE) and not is_immutable_class(kind) and not _has_c_constructor(kind)


def _has_c_constructor(kind: type) -> bool:
    return type(vars(kind).get("__new__")) is types.BuiltinFunctionType


def name_in_errors(kind: type) -> str:
    """Its `tp_name`, which for a class written in C includes the module."""
    is_bare = is_python_class(kind) or kind.__module__ == "builtins"
    return kind.__name__ if is_bare else f"{kind.__module__}.{kind.__name__}"


def native_base(kind: type) -> type:
    """The class written in C that lays out instances of `kind`."""
    while is_python_class(kind):
        assert kind.__base__ is not None
        kind = kind.__base__
    return kind


def find_in_mro(classes: tuple[type, ...], name: str, default: Any) -> Any:
    for base in classes:
        members = class_dict(base)
        if name in members:
            return members[name]
    return default


class_dict = vars(type)["__dict__"].__get__
_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))


@functools.cache
def has_generic_attributes(native: type, *, for_writing: bool) -> bool:
    """Whether a class written in C uses `object`'s algorithm, although it lists a `__getattribute__` of its own."""
    slot = _TP_SETATTRO if for_writing else _TP_GETATTRO
    return bool(_get_slot(native, slot) == _get_slot(object, slot))
