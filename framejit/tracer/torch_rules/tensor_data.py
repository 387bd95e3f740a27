"""Python's ways to a tensor's data: assigning `data`, `deepcopy`, comparing `data_ptr()`, and `math`."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch

from framejit.shapes import storage_key
from framejit.support.strides import has_no_gaps
from framejit.torch_internals.tensors import TensorBase
from framejit.tracer import constants, scalars
from framejit.tracer.builtin import storage
from framejit.tracer.handlers import handles, handles_each
from framejit.tracer.protocols import attributes, calls
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules.operators import call_operator, operate
from framejit.tracer.torch_rules.subgraphs import layout
from framejit.variables import NONE, Address, Constant, DictValue, TensorValue, Value

_SET_DATA = vars(TensorBase)["data"].__set__
_MATH = "sqrt exp log log2 log10 log1p pow sin cos tan tanh atan2 fabs isnan isinf isfinite"


def _place(example: torch.Tensor) -> tuple[Any, ...]:
    return storage_key(example), str(example.storage_offset())


def set_data(tx: Tracer, tensor: TensorValue, value: Value) -> bool:
    """`tensor.data = value`, if that leaves its metadata as it is."""
    graph = tx.graph
    if not isinstance(value, TensorValue) or graph.derivatives.levels.kinds:
        return False
    old, new = graph.example(tensor.new_data or tensor), graph.example(value.new_data or value)
    if layout(old) != layout(new) or old.is_inference() != new.is_inference():
        return False
    if _place(old) == _place(new):  # as after `tensor.data *= mask`
        return True
    if tensor.source is None:  # a backward would see the new data of a tensor that it has saved
        return False
    data = operate(tx, getattr, value.new_data or value, "data")
    tx.write_to(tensor)
    tx.effects.append((_SET_DATA, (tensor, data)))
    tensor.new_data = data
    return True


@handles(TensorBase.data_ptr)
def _address(tx: Tracer, tensor: Value, /) -> Value | None:
    """The guards read an input's. Of a tensor that the graph makes, it is only known which others share it."""
    graph = tx.graph
    if not isinstance(tensor, TensorValue) or tensor.new_data is not None or graph.derivatives.levels.kinds:
        return None
    if tensor.source is not None:
        return tx.query(TensorBase.data_ptr, tensor, template="{}.data_ptr()")
    example = graph.example(tensor)
    owner = graph.input_holding(example)
    start = 0 if owner is None else graph.example(owner).storage_offset() * graph.example(owner).itemsize
    offset = example.storage_offset() * example.itemsize - start
    if type(offset) is not int or not scalars.truth(tx, call_operator(tx, TensorBase.numel, [tensor], {})):
        return None
    if owner is None:
        return tx.addresses.setdefault((storage_key(example), offset), tx.new(Address()))
    address = _address(tx, owner)
    return address and scalars.compute(tx, operator.add, address, Constant(offset))


@handles(torch.Tensor.__deepcopy__)
def _deep_copy(tx: Tracer, tensor: Value, memo: Value, /) -> Value | None:
    """Eager copies the storage, once for all the tensors that share it. That is a clone if no other does."""
    graph, tx.journal = tx.graph, None
    if not (isinstance(tensor, TensorValue) and isinstance(memo, DictValue) and memo.source is None):
        return None
    example, own = graph.example(tensor), attributes.instance_dict(tx, tensor)
    if example.requires_grad or graph.derivatives.levels.kinds or tx.sees_modes or (own and storage.entries(tx, own)):
        return None
    if not has_no_gaps(example.shape, example.stride(), sorted(range(example.dim()), key=example.stride, reverse=True)):
        return None
    has_gradient = (tensor.source is not None) and attributes.get_attribute(tx, tensor, "grad") is not NONE
    if has_gradient or str(example.storage_offset()) != "0" or example.is_conj() or example.is_neg():
        return None
    memory: Any = storage_key(example)
    if (owner := graph.input_holding(example)) is not None:
        if constants.unwrap(tx, tx.query(TensorBase.storage_offset, owner)):
            return None
        memory = tx.query(TensorBase.untyped_storage, owner)
        tx.compared[memory] = None
    if (name := f"copied {id(memory)}") in memo.fields:
        return None
    memo.fields[name] = tensor
    return call_operator(tx, torch.clone, [tensor], {})


@handles_each(*(getattr(math, name) for name in _MATH.split()))
def _on_floats(function: Any, tx: Tracer, /, *args: Value) -> Value | None:
    if not any(isinstance(arg, TensorValue) for arg in args):
        return None
    numbers = [calls.call_method(tx, arg, "__float__") if isinstance(arg, TensorValue) else arg for arg in args]
    return calls.call(tx, Constant(function), numbers)
