"""Lets repeated layers take over what their operators gave on examples, instead of inferring it again.

Most of a layer's tensors are gone when it returns, and all that it asks of them is their metadata. Such a tensor passes
its very example on to the next layer's, which therefore knows nothing true about the memory that it shares.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from framejit.shapes.contract import Inferred
from framejit.shapes.examples import Example, make_example, storage_key
from framejit.support.nested import leaves, tensors_in
from framejit.torch_internals.autograd_state import view_base
from framejit.variables import Object, TensorValue, Value


class OtherOperands(Exception):
    """An operator's arguments are not like those of the layer whose inference it was to take over."""


class Inference:
    """Of one operator that gives one tensor, and has no effect."""

    shared: Example | None = None  # the example of its result, if that serves all layers

    def __init__(self, key: Hashable, arguments: Any, inferred: Inferred) -> None:
        self._key, self._inferred = key, inferred
        tensors = tensors_in(arguments)
        self._returned = next((at for at, tensor in enumerate(tensors) if tensor is inferred.value), None)
        is_alias = any(storage_key(tensor) is storage_key(inferred.value) for tensor in tensors)
        self._is_view = is_alias or view_base(inferred.value) is not inferred.value

    def serves(self, is_exposed: bool) -> bool:
        """Whether it can stand for the real call. A view that is exposed has to be a real one."""
        if self._returned is None and not is_exposed:
            self.shared = self._inferred.value
        return self._returned is not None or not (is_exposed and self._is_view)

    def again(self, key: Hashable, arguments: Any) -> Inferred:
        if key != self._key:
            raise OtherOperands
        example: Example = self._inferred.value
        if self._returned is not None:
            return self._inferred._replace(value=tensors_in(arguments)[self._returned])
        if self.shared is not None:
            return self._inferred
        return self._inferred._replace(value=make_example(example._shapes, example._metadata, example._offset))


class Inferences:
    """What a journal finds out about its steps' tensors."""

    def __init__(self) -> None:
        self.current: Inference | None = None  # of the step under way
        self.examined: list[Value] = []  # the tensors whose examples that step has used, for more than metadata
        self._operators: list[tuple[int, Inference, list[Value], Value]] = []
        self._exposed: set[Value] = set()  # the tensors that need examples of their own

    def note_step(self, number: int, args: Sequence[Any], result: Any, has_written: bool) -> None:
        if self.current is not None:
            self._operators.append((number, self.current, self.examined, result))
        else:
            self._exposed.update(self.examined, _tensors(args) if has_written else ())
        self.current, self.examined = None, []

    def finish(self, result: Value) -> dict[int, Inference]:
        """Those that later layers take over, by the number of the step."""
        self._exposed.update(_tensors(result))
        taken_over = {}
        for number, inference, operands, made in reversed(self._operators):
            if inference.serves(made in self._exposed):
                taken_over[number] = inference
            else:
                self._exposed.update(operands)
        return taken_over


def _tensors(operands: Any) -> Iterator[Value]:
    """Those that can be reached through the objects that the trace has made."""
    pending, seen = leaves(operands), set()
    for value in pending:
        if isinstance(value, TensorValue):
            yield value
        elif isinstance(value, Object) and value.source is None and value not in seen:
            seen.add(value)
            pending += leaves([*vars(value).values()])
