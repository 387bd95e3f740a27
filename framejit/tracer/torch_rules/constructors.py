"""The old ways to make a tensor, and tensors of NumPy's arrays."""

from __future__ import annotations

from typing import Any, cast

import torch

from framejit.torch_internals import accelerators
from framejit.torch_internals.tensors import TensorBase
from framejit.tracer import constants
from framejit.tracer.builtin import numpy_arrays
from framejit.tracer.handlers import handles, handles_each
from framejit.tracer.protocols import calls, iteration
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules.operators import call_operator, is_blank, operate
from framejit.tracer.torch_rules.tensors import shape_of
from framejit.variables import FALSE, ClassValue, Constant, Object, TensorValue, Value

_CPU = torch.device("cpu")
_TYPED = "Float Double Half BFloat16 Long Int Short Char Byte Bool".split()  # noqa: SIM905


@handles(torch.autograd.Variable)
def _variable(tx: Tracer, /, data: Value, requires_grad: Value = FALSE) -> Value | None:
    if not isinstance(data, TensorValue) or requires_grad.type is not bool:
        return None
    leaf = call_operator(tx, torch.Tensor.detach, [data], {})
    return calls.call_method(tx, leaf, "requires_grad_") if constants.unwrap(tx, requires_grad) else leaf


@handles(*(kind.__new__ for kind in torch.return_types.all_return_types))
def _named_results(tx: Tracer, kind: ClassValue, results: Value, /) -> Value | None:
    items = iteration.unpack(tx, results)
    return tx.new_tuple(items, kind.real) if len(items) == len(kind.real.__match_args__) else None


@handles(TensorBase.resize_)
def _resize(tx: Tracer, tensor: Value, /, *sizes: Value) -> Value | None:
    """As in `x.new().resize_(2, 3)`."""
    if not (isinstance(tensor, TensorValue) and sizes and is_blank(tx, tensor)):
        return None
    tx.write_to(tensor)
    return tx.graph.replace(tensor, operate(tx, torch.Tensor.new_empty, tensor, *sizes))


@handles(TensorBase.resize_as_)
def _resize_as(tx: Tracer, tensor: Value, model: Value, /) -> Value | None:
    return _resize(tx, tensor, shape_of(tx, model)) if isinstance(model, TensorValue) else None


@handles_each(torch.Tensor, *(getattr(torch, f"{name}Tensor") for name in _TYPED))
def _typed_tensor(kind: Any, tx: Tracer, /, *args: Value) -> Value | None:
    """`torch.FloatTensor` and the like take sizes, data or a tensor. They ignore the default device."""
    dtype = None if kind is torch.Tensor else kind.dtype
    if dtype is None and torch.Tensor().device != _CPU:
        return None
    options = {"dtype": Constant(dtype or torch.get_default_dtype()), "device": Constant(_CPU)}
    if all(arg.type is int for arg in args) or (len(args) == 1 and args[0].type is torch.Size):
        sizes = args[0] if args and args[0].type is torch.Size else tx.new_tuple(list(args) or [Constant(0)])
        return call_operator(tx, torch.empty, [sizes], options)
    if len(args) > 1:
        return None
    if isinstance(data := args[0], TensorValue):
        example = tx.graph.example(data)
        fits = example.device == _CPU and (dtype is None or example.dtype == dtype)
        return call_operator(tx, torch.ops.aten.alias.default, [data], {}) if fits else None
    if numpy_arrays.is_any_array(data):
        return _convert(torch.as_tensor, tx, data, **options)
    data = tx.new_list(iteration.unpack(tx, data)) if data.type is range else data
    is_numbers = all(_is_number(tx, leaf, options["dtype"].value) for leaf in constants.leaves_of(tx, data))
    return call_operator(tx, torch.tensor, [data], options) if data.type in (list, tuple) and is_numbers else None


def _is_number(tx: Tracer, value: Value, dtype: torch.dtype) -> bool:
    if not isinstance(value, TensorValue):
        return value.type in (bool, int, float)
    example = tx.graph.example(value)
    return example.dim() == 0 and example.dtype == dtype


@handles(vars(type(torch.FloatTensor))["__instancecheck__"])
def _is_typed_tensor(tx: Tracer, kind: ClassValue, value: Value, /) -> Value | None:
    if not isinstance(value, TensorValue):
        return None if issubclass(value.type, torch.Tensor) else FALSE
    example, typed = tx.graph.example(value), cast(Any, kind.real)
    is_there = example.device.type == accelerators.device_of_tensor_type(typed)
    return constants.boolean(is_there and example.dtype is typed.dtype and example.layout is typed.layout)


def _tensor_on(array: Any) -> torch.Tensor | None:
    """None where `torch.from_numpy` would warn or raise."""
    try:
        return torch.from_numpy(array) if array.flags.writeable else None
    except (TypeError, ValueError):
        return None


def _from_outside_array(tx: Tracer, array: Object, *, shares: bool) -> Value | None:
    """The guards make a tensor on its memory, which is an input of the graph."""
    if tx.graph.modes.inference != tx.graph.entry_modes.inference:
        return None
    if not isinstance(tensor := tx.query(_tensor_on, array, template="{}"), TensorValue):
        return None
    return call_operator(tx, torch.Tensor.detach if shares else torch.Tensor.clone, [tensor], {})


def _from_array(tx: Tracer, value: Value, *, shares: bool) -> Value | None:
    if isinstance(value, Object) and value.source is not None:
        return _from_outside_array(tx, value, shares=shares)
    array = numpy_arrays.array_of(tx, value)
    if not (array.flags.writeable and array.dtype.isnative and array.size and min(array.strides, default=1) > 0):
        return None
    model: Any = constants.attempt(tx, torch.from_numpy, array)
    if model.stride() != torch.empty(model.shape).stride():
        return None
    tx.lent_arrays += [array] * shares
    options = {"dtype": Constant(model.dtype), "device": Constant(_CPU)}
    return call_operator(tx, torch.tensor, [Constant(array.tolist())], options)


@handles(torch.from_numpy)
def _from_numpy(tx: Tracer, array: Value, /) -> Value | None:
    return _from_array(tx, array, shares=True) if numpy_arrays.is_any_array(array) else None


@handles_each(torch.tensor, torch.as_tensor)
def _convert(function: Any, tx: Tracer, data: Value, /, **options: Value) -> Value | None:
    if not numpy_arrays.is_any_array(data) or not options.keys() <= {"dtype", "device"}:
        return None
    tensor = _from_array(tx, data, shares=function is not torch.tensor)
    return tensor and call_operator(tx, torch.as_tensor, [tensor], options)
