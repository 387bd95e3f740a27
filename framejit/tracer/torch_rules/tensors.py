"""A tensor's attributes, and the methods that are more than operators."""

from __future__ import annotations

import operator
from typing import Any

import torch

from framejit.torch_internals.tensors import TensorBase
from framejit.tracer import breaks, constants, scalars
from framejit.tracer.handlers import breaking, handles, handles_each
from framejit.tracer.journal import step
from framejit.tracer.protocols import assignment, attributes
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules.derivatives import is_leaf, require_certain_history, set_requires_grad
from framejit.tracer.torch_rules.operators import call_operator
from framejit.tracer.torch_rules.tensor_data import set_data
from framejit.variables import ABSENT, FALSE, NONE, Constant, ScalarValue, TensorValue, Value

_VIEWS = ("T", "mT", "H", "mH", "real", "imag", "data")
_METADATA = ("dtype", "device", "layout", "ndim", "requires_grad", "itemsize")
_HISTORY = ("grad", "grad_fn", "is_leaf", "retains_grad")


def _measured(tx: Tracer, tensor: TensorValue) -> torch.Tensor:
    """The example, for a step that needs only its metadata."""
    example = tx.graph.example(tensor)
    if tx.journal is not None:
        tx.journal.inferences.examined.pop()
    return example


def _size(tx: Tracer, tensor: TensorValue, dim: int, size: Any) -> Value:
    if isinstance(size, int):
        return Constant(size)
    tx.graph.integers.note_size(size)
    return tx.graph.number(size, recipe=(TensorBase.size, (tensor, Constant(dim))))


def shape_of(tx: Tracer, tensor: TensorValue) -> Value:
    return tx.new_tuple([_size(tx, tensor, *pair) for pair in enumerate(_measured(tx, tensor).shape)], torch.Size)


@step
def get_attribute(tx: Tracer, tensor: TensorValue, descriptor: Any) -> Value:
    name = descriptor.__name__
    if name == "shape":
        return shape_of(tx, tensor)
    if name == "nbytes":
        count = call_operator(tx, TensorBase.numel, [tensor], {})
        return scalars.compute(tx, operator.mul, count, Constant(tx.graph.example(tensor).itemsize))
    if name in _VIEWS and not (name == "data" and tx.graph.derivatives.levels.kinds):
        return call_operator(tx, getattr, [(name == "data" and tensor.new_data) or tensor, Constant(name)], {})
    if name == "requires_grad" and tensor.source is not None and _may_have_gained_history(tx, tensor):
        raise breaks.Cut(tx.step, runs_instruction=False)
    if name == "requires_grad" or name in _HISTORY:
        require_certain_history(tx, tensor)
    if name in _METADATA or (name.startswith("is_") and name != "is_leaf"):
        return Constant(getattr(_measured(tx, tensor), name))
    if name in _HISTORY and tensor.source is not None and (name == "grad" or not tx.graph.written_inputs):
        return attributes.read_field(tx, tensor, descriptor)
    if name in _HISTORY and tensor.source is None and is_leaf(tx, tensor):
        return constants.wrap(tx, getattr(torch.empty(()), name))
    if name == "is_leaf" and tensor.source is None:
        return FALSE
    raise breaks.TENSOR_INTERNALS(f"Tensor.{name}")


def _may_have_gained_history(tx: Tracer, tensor: TensorValue) -> bool:
    """A write that gives one input a history gives it to its views too, which the trace takes for strangers."""
    graph = tx.graph
    return not graph.example(tensor).requires_grad and any(
        graph.example(written).requires_grad and not written.real.requires_grad for written in graph.written_inputs
    )


@step
def set_attribute(tx: Tracer, tensor: TensorValue, descriptor: Any, value: Value) -> None:
    name, graph = descriptor.__name__, tx.graph
    if name == "requires_grad" and is_leaf(tx, tensor) and set_requires_grad(tx, tensor, value):
        return
    if name == "data" and set_data(tx, tensor, value):
        return
    if name == "grad" and tensor.source is not None and (value is NONE or isinstance(value, TensorValue)):
        pair = [graph.example(t) for t in (tensor, value) if isinstance(t, TensorValue)]
        if value is not tensor and len({(str(t.shape), t.dtype, t.device) for t in pair}) == 1:
            assignment.set_field(tx, tensor, descriptor, value)
            return
    raise breaks.TENSOR_INTERNALS(f"Tensor.{name} = ...")


@handles(TensorBase.size)
def _size_method(tx: Tracer, tensor: Value, /, dim: Value = ABSENT) -> Value | None:
    if not isinstance(tensor, TensorValue):
        return None
    if dim is ABSENT:
        return shape_of(tx, tensor)
    rank = len(sizes := _measured(tx, tensor).shape)
    position = constants.unwrap(tx, dim) if dim.type is int else rank
    return _size(tx, tensor, position % rank, sizes[position]) if -rank <= position < rank else None


@handles(TensorBase.dim, TensorBase.ndimension)
def _dim(tx: Tracer, tensor: Value, /) -> Value | None:
    return Constant(_measured(tx, tensor).dim()) if isinstance(tensor, TensorValue) else None


handles(TensorBase.__bool__)(breaking(breaks.TENSOR_BRANCH, ""))


@handles_each(TensorBase.__int__, TensorBase.__float__, TensorBase.__index__)
def _to_number(method: Any, tx: Tracer, tensor: Value, /) -> Value | None:
    if not isinstance(tensor, TensorValue):
        return None
    example, name = tx.graph.example(tensor), method.__name__.strip("_")
    # Eager warns of a number taken from a tensor that needs gradients.
    warns = example.requires_grad and tx.graph.modes.grad
    if example.is_complex() or warns or (name == "index" and example.is_floating_point()):
        raise breaks.TENSOR_DATA(f"`{name}()` of this tensor")
    item, kind = call_operator(tx, TensorBase.item, [tensor], {}), float if name == "float" else int
    return item if item.type is kind else scalars.compute(tx, kind, item)


@handles(torch._check)
def _check(tx: Tracer, condition: Value, /, message: Value = NONE) -> Value | None:
    if isinstance(condition, ScalarValue) and condition.depends_on_data:
        return call_operator(tx, torch._check, [condition], {})
    return NONE if condition.type is bool and scalars.truth(tx, condition) else None


def require(tx: Tracer, condition: Value, expected: bool) -> bool:
    """Put a check into the graph, if it is one of data. When it fails, the replay in CPython raises the real error."""
    if not tx.policy.symbolic_sizes or tx.graph.scope.private_from is not None:  # a backward is never replayed
        return False
    if isinstance(condition, TensorValue) and not tx.graph.example(condition).is_complex():
        condition = call_operator(tx, TensorBase.item, [condition], {})
    if not (isinstance(condition, ScalarValue) and condition.depends_on_data):
        return False
    if condition.type is not bool or not expected:
        condition = scalars.compute(tx, operator.ne if expected else operator.eq, condition, Constant(0))
    call_operator(tx, torch._check, [condition], {})
    listing = tx.frame.listing
    raises = (instruction.line for instruction in listing.instructions if instruction.op == "RAISE_VARARGS")
    tx.graph.exits.raising_lines.update((listing.code.co_filename, line) for line in raises)
    return True


for _name in ("__repr__", "__format__", "__array__"):
    handles(vars(torch.Tensor)[_name])(breaking(breaks.TENSOR_DATA, f"`Tensor.{_name}`"))
for _function in (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook):
    handles(_function)(breaking(breaks.TENSOR_INTERNALS, _function.__qualname__))
for _function in (torch.Tensor.backward, torch.autograd.backward):
    handles(_function)(breaking(breaks.AUTOGRAD, _function.__qualname__))
