"""The dispatch mode that puts each operator on the tape, in functional form.

It sits below autocast and autograd, so those act on the examples exactly as they do on real tensors.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.aten.record.builder import Builder
from framejit.aten.record.decompositions import record_decomposed
from framejit.aten.record.graphs import Consumer
from framejit.aten.record.mutations import record_mutation
from framejit.aten.record.rewrites import rewrite_of
from framejit.aten.record.values import Unrecordable
from framejit.operators import argument, call_meets, traits, written_arguments
from framejit.shapes import CannotInfer, Example, ShapeContext
from framejit.shapes.contract import Symbolic
from framejit.shapes.examples import is_for_others, passed_on
from framejit.shapes.torch_messages import refusing
from framejit.support.nested import map_leaves, tensors_in
from framejit.torch_internals.dispatch import active, decompose, paused
from framejit.torch_internals.sym_nodes import is_decision_on_data

aten = torch.ops.aten

_COPIES = (aten._to_copy.default, aten.clone.default)


class Recorder(Builder):
    supports_higher_order_operators = False

    def __init__(self, shapes: ShapeContext, consumer: Consumer) -> None:
        super().__init__(shapes, consumer)
        self.spent: set[Any] = set()  # autograd's nodes that a derivative inside the graph has run without retaining
        self._bug: Exception | None = None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Raises CannotInfer where torch refuses a call on examples, but a bug of the recorder's as it is."""
        try:
            with refusing(), active(self):
                yield
        finally:
            if self._bug is not None:
                raise self._bug

    @contextlib.contextmanager
    def own_code(self) -> Iterator[None]:
        """On its way out through torch, a bug of ours would be taken for eager's own error."""
        try:
            yield
        except CannotInfer:
            raise
        except Exception as error:
            if is_decision_on_data(error):
                raise Unrecordable("a decision depends on data") from error
            self._bug = error
            raise

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return paused(self)

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_for_others(types):
            return passed_on(op, types, args, kwargs)
        if traits(op).is_composite:
            with active(self):
                return decompose(op, *args, **kwargs or {})
        with self.own_code():
            return self.call(op, *map_leaves(self._as_example, args), **map_leaves(self._as_example, kwargs or {}))

    def call(self, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        known = traits(op)
        if known.is_composite:
            return self.__torch_dispatch__(op, (), args, kwargs)
        if known.facts.irreversible or (known.is_seeded and argument(op, args, kwargs, "generator") is not None):
            raise Unrecordable(f"{op} has an effect that cannot be undone")
        if call_meets(known.facts.checks_phase, op, args, kwargs) and args[0].requires_grad:
            raise Unrecordable(f"the backward of {op} leaves out a check when it runs on examples")
        if args and not isinstance(args[0], torch.Tensor) and _takes_only_wrapped_numbers(op, args):
            args = (self._unwrapped(op, args[0]), *args[1:])
        if (rewrite := rewrite_of(op)) and (result := rewrite(self, op, *args, **kwargs)) is not NotImplemented:
            return result
        if known.is_view:
            view = self.shapes.run_operator(op, args, kwargs)
            return self.memory.view(view, self.memory.alias(args[0]), op, args[1:])
        if (result := record_decomposed(self, op, args, kwargs)) is not NotImplemented:
            return result
        if written := written_arguments(op, args, kwargs):
            return record_mutation(self, op, args, kwargs, written)
        example = self.shapes.run_operator(op, args, kwargs)
        if any(result is given for result in tensors_in(example) for given in args):
            raise Unrecordable(f"{op} returns its argument")
        args, kwargs = map_leaves(self.value_of, (args, kwargs))
        return self.allocate_results(self.tape.record(op, args, kwargs, example))

    def _as_example(self, item: Any) -> Any:
        is_real = type(item) is not Example and isinstance(item, torch.Tensor)
        return self.memory.alias(item).tensor if is_real else item

    def _unwrapped(self, op: OpOverload, number: Any) -> Any:
        """A number that C++ had wrapped as a tensor. Arithmetic on it gives the default dtype; a copy keeps its own."""
        dtype = torch.bool if isinstance(number, bool | torch.SymBool) else torch.int64
        if isinstance(number, float | torch.SymFloat):
            dtype = torch.float64 if traits(op).is_view or op in _COPIES else torch.get_default_dtype()
        if isinstance(number, complex):
            dtype = torch.complex128 if traits(op).is_view or op in _COPIES else torch.get_default_dtype().to_complex()
        return self.call(aten.scalar_tensor.default, number, dtype=dtype, device=torch.device("cpu"))


def _takes_only_wrapped_numbers(op: OpOverload, args: Sequence[Any]) -> bool:
    is_number = isinstance(args[0], int | float | complex | Symbolic)
    return is_number and str(op._schema.arguments[0].type) == "Tensor" and not tensors_in(args)
