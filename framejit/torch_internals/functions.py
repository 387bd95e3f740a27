"""Recognises torch's own functions, and names the private ones that its Python code calls."""

from __future__ import annotations

import re
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx.node import _get_qualified_name

_C: Any = torch._C
_OPERATOR_MODULES = ("torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special")
_PYTHON_REGISTRATION = re.compile(r"^(?!Meta|Auto)(\w+)\S*: registered at (.*):\d+ :: \(none\)", re.MULTILINE)

HIDDEN_OPERATORS = "torch._VF"  # the module that has every operator, also one whose name in `torch` is a wrapper's
# Tensor methods whose answers or effects concern a tensor's identity or memory.
PRIVATE_METHODS = ("_is_view", "_make_subclass", "_make_wrapper_subclass", "_view_func", "_is_zerotensor")
# Questions about the thread's modes and torch's switches.
STATE_QUESTIONS = (
    *(_C._is_any_autocast_enabled, _C._get_tracing_state, _C._is_tracing, _C._len_torch_dispatch_stack),
    _C._get_deterministic_algorithms,
)
# Their answers hold for the life of the process.
FIXED_QUESTIONS = (
    *(_C._is_autocast_available, _C._get_privateuse1_backend_name, _C._log_api_usage_once),
    torch._jit_internal.is_scripting,
)

# By module and name, because importing them is slow.
ASSOCIATIVE_SCAN = ("torch._higher_order_ops.associative_scan", "associative_scan")
SCAN, MAP = ("torch._higher_order_ops.scan", "scan"), ("torch._higher_order_ops.map", "map")
_COLLECTIVES, _GROUPS = "torch.distributed._functional_collectives", "torch.distributed.distributed_c10d"
GROUP_QUESTIONS = {
    *((_COLLECTIVES, name) for name in ("_resolve_group", "_resolve_group_name", "_group_or_group_name")),
    *((_GROUPS, name) for name in ("_get_group_size_by_name", "get_rank", "get_world_size", "is_initialized")),
}
COLLECTIVES = "_c10d_functional"  # the start of their namespaces
COLLECTIVES_FILE = "_functional_collectives.py"

sparse_mm = _C._sparse._sparse_mm
PACK_SEQUENCES = torch._pack_padded_sequence
PAD_SEQUENCES = torch._pad_packed_sequence
CROSS_ENTROPY, NLL_LOSS = _C._nn.cross_entropy_loss, _C._nn.nll_loss_nd  # what `torch.nn.functional` calls
STFT = _C._VariableFunctions.stft
group_tensors = _C._group_tensors_by_device_and_dtype
qualified_name = _get_qualified_name


def is_operator_function(function: types.BuiltinFunctionType) -> bool:
    is_method = function.__qualname__.startswith(("_VariableFunctionsClass.", "TensorBase."))
    return is_method or function.__module__ in _OPERATOR_MODULES


def is_native_module(name: str) -> bool:
    return name == "torch" or name.startswith("torch._C")


def registered_operator(value: Any) -> OpOverload | OpOverloadPacket[..., Any] | None:
    """What a member of `torch.ops`, or a function under `torch.library.custom_op`, calls."""
    if issubclass(type(value), CustomOpDef):
        value = value._opoverload
    return value if issubclass(type(value), (OpOverload, OpOverloadPacket)) else None


def operator_name(op: Any) -> str:
    """As in `mylib::scale`, for any of its overloads."""
    return str(getattr(op, "overloadpacket", op)._qualified_op_name)


class PythonKernel(NamedTuple):
    filename: str  # of its body or its registration, which may be a file of torch's that registers for others
    is_composite: bool  # its body runs on examples too


def python_kernel(op: Any) -> PythonKernel | None:
    """The operator's implementation, if that is written in Python."""
    name, packet = operator_name(op), getattr(op, "overloadpacket", op)
    if name.startswith(("aten::", "prims::")):
        return None
    if code := getattr(getattr(OPDEFS.get(name), "_init_fn", None), "__code__", None):
        return PythonKernel(code.co_filename, is_composite=False)
    table = "".join(_C._dispatch_dump(getattr(packet, overload).name()) for overload in packet.overloads())
    found = _PYTHON_REGISTRATION.search(table)
    return found and PythonKernel(found[2], found[1] == "CompositeImplicitAutograd")


def operator_called_in(frame: types.FrameType) -> str | None:
    """The operator's name, if this is the frame of a call through `torch.ops`."""
    is_call = frame.f_code in (OpOverload.__call__.__code__, OpOverloadPacket.__call__.__code__)
    return operator_name(frame.f_locals["self"]) if is_call else None


def borrowed_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    return torch._decomp.decomposition_table.get(op)


def network_function(name: str) -> Any:
    """The function in C behind one of `torch.nn.functional`, or None if this release has none of that name."""
    return getattr(_C._nn, name, None)


def is_custom_operator(function: Any) -> bool:
    """Whether it is a member of `torch.ops` that is not ATen's."""
    home = str(getattr(function, "__module__", None))
    return home.startswith("torch._ops.") and home != "torch._ops.aten"
