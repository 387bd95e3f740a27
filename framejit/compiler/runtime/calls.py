"""Writes the steps that call ATen or Python: the launcher builds their arguments and checks their results."""

from __future__ import annotations

import functools
from collections.abc import Container
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.compiler.index import Expr
from framejit.compiler.ops import ScalarArgument
from framejit.compiler.runtime.program import ProgramWriter
from framejit.compiler.schedule import Buffer, Call, View
from framejit.support.nested import leaves, map_leaves
from framejit.torch_internals import bindings, dispatch, profiler

_READ_NUMBER = torch.ops.aten._local_scalar_dense.default


def write_call(writer: ProgramWriter, call: Call, addressed: Container[Buffer]) -> None:
    """`addressed` holds the buffers whose strides something relies on."""
    writer.call(_callee(call), call.args, call.result, call.kwargs)
    for symbol, buffer, part, dim in call.bindings:
        writer.call(bindings.tensor_method(part), (buffer, dim), symbol)
    for buffer in leaves(call.result):
        if isinstance(buffer, Buffer):
            writer.expect(buffer, with_strides=buffer in addressed)


def _callee(call: Call) -> Any:
    function = call.function
    if "@" in call.label:  # for a profile, which needs to know its line
        return functools.partial(profiler.in_range, call.label, function)
    if not isinstance(function, OpOverload) or function.namespace != "aten":
        return function  # a custom operator's error is known by the frame of its call
    if function is _READ_NUMBER and set(call.args[0].sizes) <= {1}:
        return bindings.tensor_method("item")
    with dispatch.only_kernels():
        args, kwargs = map_leaves(_stand_in, (call.args, call.kwargs))
    return bindings.fastest(function, args, kwargs)


def _stand_in(argument: Any) -> Any:
    """Something that torch's parser takes for the same type."""
    if isinstance(argument, View):
        return torch.empty([1] * len(argument.sizes), dtype=argument.buffer.dtype, device="cpu")
    return 1 if isinstance(argument, Expr) else 1.0 if type(argument) is ScalarArgument else argument
