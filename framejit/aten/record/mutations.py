"""Records an operator that writes to its arguments as one that returns their new values."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.aten.record import layouts
from framejit.aten.record.builder import Builder
from framejit.aten.record.functionalization import IDENTITIES, Memory
from framejit.aten.record.values import Unrecordable
from framejit.operators import traits, written_arguments
from framejit.support.nested import leaves, map_leaves, tensors_in


def record_mutation(recorder: Builder, op: OpOverload, args: Any, kwargs: Any, written: list[torch.Tensor]) -> Any:
    require_apart(recorder.memory, written, tensors_in((args, kwargs)), traits(op).is_pointwise)
    if (functional := _functional_form(op)) is None:
        return _record_on_copies(recorder, op, args, kwargs, written)
    outs = out_names(op)
    results = leaves(recorder.call(functional, *args, **{key: kwargs[key] for key in kwargs if key not in outs}))
    if outs and any(result.dtype is not tensor.dtype for tensor, result in zip(written, results, strict=True)):
        raise Unrecordable(f"{op} computes in the dtype of its out argument")
    if outs and (empty := [tensor for tensor in written if layouts.same([tensor.numel()], [0])]):
        reallocate(recorder.memory, empty, op, args, kwargs)
    for tensor, result in zip(written, results, strict=True):
        if tensor.shape != result.shape or not torch.can_cast(result.dtype, tensor.dtype):
            raise Unrecordable(f"the result of {op} does not fit the tensor that it writes to")
        recorder.assign(tensor, result)
    return written[0] if len(written) == 1 else tuple(written)


def require_apart(
    memory: Memory, written: Sequence[torch.Tensor], arguments: Sequence[torch.Tensor], may_coincide: bool
) -> None:
    """Where eager reads what it is writing, it raises, or its result depends on the order of its loops."""
    by_storage = defaultdict(list)
    for tensor in arguments:
        by_storage[memory.alias(tensor).storage].append(tensor)
    for tensor in written:
        others = by_storage[memory.alias(tensor).storage]
        del others[[other is tensor for other in others].index(True)]
        for other in others:
            if not ((may_coincide and layouts.same_layout(tensor, other)) or layouts.are_disjoint(tensor, other)):
                raise Unrecordable("an operator writes to memory that it also reads")


def reallocate(memory: Memory, tensors: Sequence[torch.Tensor], op: OpOverload, args: Any, kwargs: Any) -> None:
    """Record that a call gives tensors without elements new sizes, and so new memory."""
    for tensor in tensors:
        if any(view.op not in IDENTITIES for view in memory.retire(tensor).lineage()[1:]):
            raise Unrecordable("a view is resized")
    memory.tape.shapes.run_operator(op, args, kwargs)
    for tensor in tensors:
        memory.allocate(tensor, memory.tape.empty(tensor))


def _record_on_copies(recorder: Builder, op: OpOverload, args: Any, kwargs: Any, written: list[torch.Tensor]) -> Any:
    value_args, value_kwargs = map_leaves(recorder.value_of, (args, kwargs))
    copies = [layouts.dense_like(recorder.shapes, tensor) for tensor in written]
    result = recorder.shapes.run_operator(op, args, kwargs)
    if not all(layouts.same(tensor.shape, old.shape) for tensor, old in zip(written, copies, strict=True)):
        raise Unrecordable(f"{op} resizes an argument")
    examples = (*copies, *_other_results(result, written))
    value = recorder.tape.add(_OnCopies(op), value_args, value_kwargs, examples, effect=True)
    for tensor, new in zip(written, recorder.allocate_results(value), strict=False):
        recorder.assign(tensor, new)
    return result


@functools.cache
def _functional_form(op: OpOverload) -> OpOverload | None:
    """The operator that returns what `op` writes: `add` for `add_` and for `add(..., out=)`."""
    name = traits(op).name
    if op.namespace != "aten" or traits(op).is_seeded:
        return None
    is_in_place = name.endswith("_") and not name.endswith("__")
    written = [argument for argument in op._schema.arguments if argument.is_write]
    if not (len(written) == 1 if is_in_place else all(argument.is_out for argument in written)):
        return None
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None)
    candidates = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    functional = (candidate for candidate in candidates if not candidate._schema.is_mutable)
    alike = (candidate for candidate in functional if _parameters(candidate) == _parameters(op))
    matches = (candidate for candidate in alike if len(candidate._schema.returns) == len(written))
    return next(matches, None)


def out_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def _parameters(op: OpOverload) -> list[Hashable]:
    given = [argument for argument in op._schema.arguments if not argument.is_out]
    return [(str(each.type), each.kwarg_only and each.name, repr(each.default_value)) for each in given]


class _OnCopies:
    """Calls an operator on copies of the arguments that it writes to. Returns those, then its other results."""

    def __init__(self, op: OpOverload) -> None:
        self._op = op
        self.__name__ = traits(op).name

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        known = traits(self._op)
        written_positions = {known.positions[name] for name in known.written}
        args = tuple(_cloned(item) if at in written_positions else item for at, item in enumerate(args))
        kwargs = {name: _cloned(item) if name in known.written else item for name, item in kwargs.items()}
        written = written_arguments(self._op, args, kwargs)
        return (*written, *_other_results(self._op(*args, **kwargs), written))


def _cloned(tensors: Any) -> Any:
    return map_leaves(lambda tensor: None if tensor is None else tensor.clone(), tensors)


def _other_results(result: Any, written: Sequence[torch.Tensor]) -> list[Any]:
    return [item for item in leaves(result) if item is not None and not any(item is tensor for tensor in written)]
