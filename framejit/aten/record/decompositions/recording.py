"""Decides whether to decompose a call, by trying."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch._ops import OpOverload

from framejit.aten.record.builder import Builder
from framejit.aten.record.decompositions.table import Decomposition, decomposition_of
from framejit.aten.record.values import TapeValue
from framejit.operators import traits, written_arguments
from framejit.shapes import CannotInfer
from framejit.shapes.torch_messages import refusing
from framejit.support.dtypes import DTYPES
from framejit.support.nested import leaves, tensors_in

_MISTAKES = (AttributeError, NameError, TypeError)  # in a decomposition, unlike torch's refusal of a symbolic size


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
