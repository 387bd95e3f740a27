"""The table of decompositions, and the choice whether to use one for a call, which is made by trying it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.aten.record.builder import Builder
from framejit.aten.record.values import TapeValue
from framejit.operators import traits, written_arguments
from framejit.shapes import CannotInfer
from framejit.shapes.torch_messages import refusing
from framejit.support.dtypes import DTYPES, HALVES
from framejit.support.nested import leaves, map_leaves, tensors_in
from framejit.torch_internals.functions import borrowed_decomposition

Decomposition = Callable[..., Any]
_decompositions: dict[OpOverload, Decomposition] = {}

# Those of torch's decompositions that give eager's values.
_BORROWED = (
    "_prelu_kernel_backward glu glu_backward huber_loss huber_loss_backward log_sigmoid_backward "
    "logit_backward mish_backward native_dropout_backward smooth_l1_loss softplus_backward"
)
_MISTAKES = (AttributeError, NameError, TypeError)  # in a decomposition, unlike torch's refusal of a symbolic size


@functools.cache
def decomposition_of(op: OpOverload) -> Decomposition | None:
    if op.namespace == "aten" and op._overloadname == "default" and op.overloadpacket.__name__ in _BORROWED.split():
        return borrowed_decomposition(op)
    return _decompositions.get(op)


def widened(item: Any) -> Any:
    return item.float() if isinstance(item, torch.Tensor) and item.dtype in HALVES else item


def decomposes(*ops: OpOverload, widen: bool = True) -> Callable[[Decomposition], Decomposition]:
    """Like eager's kernels, the function computes half precision in float32, and its result is rounded once."""

    def register(function: Decomposition) -> Decomposition:
        def in_float32(*args: Any, **kwargs: Any) -> Any:
            return function(*map_leaves(widened, args), **kwargs)

        _decompositions.update(dict.fromkeys(ops, in_float32 if widen else function))
        return function

    return register


def record_decomposed(recorder: Builder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Record an operator as simpler ones, if code is generated for all of those but not for it."""
    tape, memory, generates_code = recorder.tape, recorder.memory, recorder.consumer.generates_code
    if generates_code is None or (decomposition := decomposition_of(op)) is None or generates_code(op):
        return NotImplemented
    must_call_aten = tape.origin.should_fallback or traits(op).name in recorder.consumer.fallbacks
    if must_call_aten or not all(tensor.dtype in DTYPES for tensor in tensors_in(args)):
        return NotImplemented
    expected = recorder.shapes.run_operator(op, args, kwargs)
    written = [memory.alias(tensor).storage for tensor in written_arguments(op, args, kwargs)]
    value_count, effect_count, before = len(tape.values), len(tape.effects), [storage.value for storage in written]
    results = _attempt(recorder, decomposition, args, kwargs)
    if results is NotImplemented or not _are_generated(tape.values[value_count:], generates_code):
        del tape.effects[effect_count:]
        for storage, value in zip(written, before, strict=True):
            storage.value = value
        return NotImplemented
    for result, example in zip(leaves(results), leaves(expected), strict=True):
        if example is not None:
            memory.allocate(example, tape.conform(recorder.value_of(result), example))
    return expected


def _attempt(recorder: Builder, decomposition: Decomposition, args: Any, kwargs: Any) -> Any:
    try:
        with refusing():
            return recorder.run(decomposition, *args, **kwargs)
    except CannotInfer as refusal:
        if isinstance(refusal.__cause__, _MISTAKES):
            raise refusal.__cause__ from None
        return NotImplemented


def _are_generated(values: Sequence[TapeValue], generates_code: Callable[[OpOverload], bool]) -> bool:
    operators = {value.target for value in values if tensors_in(value.example) and not value.is_view}
    return all(generates_code(op) for op in operators if isinstance(op, OpOverload))
