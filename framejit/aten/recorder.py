"""The dispatch mode that puts each operator on the tape, in functional form.

It sits below autocast and autograd, so those act on the examples exactly as they do on real tensors.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.aten import layouts, mutations
from framejit.aten.decompositions import decomposition_of
from framejit.aten.graphs import Consumer
from framejit.aten.memory import IDENTITIES, Memory
from framejit.aten.rewrites import rewrite_of
from framejit.aten.tape import Tape
from framejit.aten.values import Unrecordable, Value, leaves, map_nested
from framejit.shapes import CannotInfer, Example, ShapeContext, written_arguments
from framejit.shapes.dispatch import active, decompose, without_saved_tensor_hooks
from framejit.shapes.examples import tensors_in
from framejit.shapes.operators import traits
from framejit.shapes.quiet import refusing

aten = torch.ops.aten


class Recorder:
    supports_higher_order_operators = False

    def __init__(self, shapes: ShapeContext, consumer: Consumer) -> None:
        self.shapes = shapes
        self.consumer = consumer
        self.tape = Tape(shapes)
        self.memory = Memory(self.tape)
        self._bug: Exception | None = None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Raises CannotInfer where torch refuses a call on examples, but a bug of the recorder's as it is."""
        try:
            with refusing(), without_saved_tensor_hooks(), active(self):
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
            if type(error).__name__ == "GuardOnDataDependentSymNode":
                raise Unrecordable("a decision depends on data") from error
            self._bug = error
            raise

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        torch._C._pop_torch_dispatch_stack(None)
        try:
            yield
        finally:
            torch._C._push_on_torch_dispatch_stack(self)  # type: ignore[arg-type]

    def input(self, example: torch.Tensor) -> torch.Tensor:
        """Make a new example an input of the program."""
        return self.memory.allocate(example, self.tape.input(example), is_input=True)

    def value_of(self, item: Any) -> Any:
        return self.memory.read(self.memory.alias(item)) if isinstance(item, torch.Tensor) else item

    def allocate_results(self, value: Value) -> Any:
        """Give each tensor in a call's result a storage, and return the result."""
        example = value.example
        if isinstance(example, torch.Tensor):
            self.memory.allocate(example, value)
        elif isinstance(example, list | tuple):
            for index, part in enumerate(example):
                if part is not None:
                    self.allocate_results(self.tape.item(value, index))
        return example

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if traits(op).is_composite:
            with active(self):
                return decompose(op, *args, **kwargs or {})
        with self.own_code():
            return self.call(op, *map_nested(self._as_example, args), **map_nested(self._as_example, kwargs or {}))

    def call(self, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        """Record an operator on examples."""
        known = traits(op)
        if known.is_composite:
            return self.__torch_dispatch__(op, (), args, kwargs)
        if known.is_irreversible or (
            known.is_seeded and any(isinstance(item, torch.Generator) for item in (*args, *kwargs.values()))
        ):
            raise Unrecordable(f"{op} has an effect that cannot be undone")
        if (rewrite := rewrite_of(op)) and (result := rewrite(self, op, *args, **kwargs)) is not NotImplemented:
            return result
        if known.is_view:
            return self.memory.view(
                self.shapes.run_operator(op, args, kwargs),
                self.memory.alias(args[0]),
                op,
                _positional(op, args, kwargs),
            )
        if (result := self._decomposed(op, args, kwargs)) is not NotImplemented:
            return result
        if written := written_arguments(op, args, kwargs):
            return self._mutate(op, args, kwargs, written)
        example = self.shapes.run_operator(op, args, kwargs)
        if any(result is argument for result in tensors_in(example) for argument in args):
            raise Unrecordable(f"{op} returns its argument")
        value = self.tape.record(op, *map_nested(self.value_of, (args, kwargs)), example)
        return self.allocate_results(value)

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Record a Python function in the place of an operator."""
        with active(self):
            return function(*args, **kwargs)

    def assign(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        self.memory.write(self.memory.alias(target), self.value_of(source))
        return target

    def require_apart(self, written: torch.Tensor, others: Any, may_coincide: bool) -> None:
        """Where eager reads what it is writing, it raises, or its result depends on the order of its loops."""
        storage = self.memory.alias(written).storage
        for other in tensors_in(others):
            if self.memory.alias(other).storage is storage:
                coincide = may_coincide and layouts.same_layout(written, other)
                if not (coincide or layouts.are_disjoint(written, other)):
                    raise Unrecordable("an operator writes to memory that it also reads")

    def _as_example(self, item: Any) -> Any:
        is_real = type(item) is not Example and isinstance(item, torch.Tensor)
        return self.memory.alias(item).tensor if is_real else item

    def _decomposed(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Record the operator as simpler ones, if code is generated for all of those but not for it."""
        generates_code, tape = self.consumer.generates_code, self.tape
        if generates_code is None or tape.origin.should_fallback or traits(op).name in self.consumer.fallbacks:
            return NotImplemented
        if (decomposition := decomposition_of(op)) is None or generates_code(op):
            return NotImplemented
        if not all(tensor.dtype in _GENERATED_DTYPES for tensor in tensors_in(args)):
            return NotImplemented
        expected = self.shapes.run_operator(op, args, kwargs)
        start, effects = len(tape.values), len(tape.effects)
        before = {
            (storage := self.memory.alias(tensor).storage): storage.value
            for tensor in written_arguments(op, args, kwargs)
        }
        try:
            with refusing():
                results = self.run(decomposition, *args, **kwargs)
        except CannotInfer as refusal:
            if isinstance(refusal.__cause__, _MISTAKES):
                raise refusal.__cause__ from None
            results = NotImplemented
        operators = {
            value.target for value in tape.values[start:] if isinstance(value.target, OpOverload) and not value.is_view
        }
        if results is NotImplemented or not all(map(generates_code, operators - _NUMBER_READERS)):
            del tape.effects[effects:]
            for storage, value in before.items():
                storage.value = value
            return NotImplemented
        for result, example in zip(leaves(results), leaves(expected), strict=True):
            if example is not None:
                self.memory.allocate(example, tape.conform(self.value_of(result), example))
        return expected

    def _mutate(self, op: OpOverload, args: Any, kwargs: Any, written: list[torch.Tensor]) -> Any:
        functional, outs = mutations.functional_form(op), mutations.out_names(op)
        others = leaves((args, kwargs))
        for tensor in written:
            index = next(index for index, item in enumerate(others) if item is tensor)
            self.require_apart(tensor, others[:index] + others[index + 1 :], torch.Tag.pointwise in op.tags)
        if functional is None:
            return self._mutate_copies(op, args, kwargs, written)
        results = leaves(self.call(functional, *args, **{key: item for key, item in kwargs.items() if key not in outs}))
        if outs and any(result.dtype is not tensor.dtype for tensor, result in zip(written, results, strict=True)):
            raise Unrecordable(f"{op} computes in the dtype of its out argument")
        if outs and (empty := [tensor for tensor in written if layouts.same([tensor.numel()], [0])]):
            self.reallocate(empty, op, args, kwargs)
        for tensor, result in zip(written, results, strict=True):
            if tensor.shape != result.shape or not torch.can_cast(result.dtype, tensor.dtype):
                raise Unrecordable(f"the result of {op} does not fit the tensor that it writes to")
            self.assign(tensor, result)
        return written[0] if len(written) == 1 else tuple(written)

    def reallocate(self, tensors: Sequence[torch.Tensor], op: OpOverload, args: Any, kwargs: Any) -> None:
        """Record that a call gives tensors without elements new sizes, and so new memory."""
        for tensor in tensors:
            if any(view.op not in IDENTITIES for view in self.memory.retire(tensor).lineage()[1:]):
                raise Unrecordable("a view is resized")
        self.shapes.run_operator(op, args, kwargs)
        for tensor in tensors:
            self.memory.allocate(tensor, self.tape.empty(tensor))

    def _mutate_copies(self, op: OpOverload, args: Any, kwargs: Any, written: list[torch.Tensor]) -> Any:
        values = map_nested(self.value_of, (args, kwargs))
        examples = [layouts.dense_like(self.shapes, tensor) for tensor in written]
        result = self.shapes.run_operator(op, args, kwargs)
        if not all(layouts.same(tensor.shape, old.shape) for tensor, old in zip(written, examples, strict=True)):
            raise Unrecordable(f"{op} resizes an argument")
        positions = [
            index for index, item in enumerate(leaves((args, kwargs))) if any(item is tensor for tensor in written)
        ]
        examples += mutations.other_results(result, written)
        value = self.tape.add(mutations.OnCopies(op, positions), *values, tuple(examples), effect=True)
        for tensor, new in zip(written, self.allocate_results(value), strict=False):
            self.assign(tensor, new)
        return result


_GENERATED_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
_NUMBER_READERS = {aten.sym_size.int, aten.sym_stride.int}
_MISTAKES = (AttributeError, NameError, TypeError)


def _positional(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """A view's arguments after the first. The one that `expand` takes by keyword means nothing to its result."""
    assert not kwargs.keys() - {"implicit"}, op
    return args[1:]
