"""The steps around a compiled graph, which give its results eager's aliasing, version counters and history."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from framejit.aten.graphs import Consumer, compile_values
from framejit.aten.memory import Alias, Memory, Storage, covers
from framejit.aten.values import Unrecordable, Value, leaves, map_nested
from framejit.backends.contract import CompiledGraph
from framejit.shapes.contract import Symbolic


class Step(NamedTuple):
    function: Callable[..., Sequence[Any]]
    reads: Sequence[int]
    writes: Sequence[int]


class Program:
    """Steps over a list of slots, which starts with the inputs."""

    def __init__(self, later_slots: Sequence[Any], steps: Sequence[Step], outputs: Sequence[int]) -> None:
        self._later_slots, self._steps, self._outputs = later_slots, steps, outputs

    def __call__(self, *inputs: Any) -> list[Any]:
        slots = [*inputs, *self._later_slots]
        for function, reads, writes in self._steps:
            for slot, value in zip(writes, function(*[slots[slot] for slot in reads]), strict=True):
                slots[slot] = value
        return [slots[slot] for slot in self._outputs]


class Planner:
    """Builds a Program. Asking for a slot adds whatever graph outputs and steps fill it."""

    def __init__(self, memory: Memory, inputs: Sequence[Value], storages: Iterable[Storage]) -> None:
        """`storages` are those of the inputs that outputs may share."""
        self.memory = memory
        self.inputs = {value: slot for slot, value in enumerate(inputs)}
        self._input_storages = set(storages)
        self._later_slots: list[Any] = []
        self._steps: list[Step] = []
        self._graph_step = 0
        self._results: dict[tuple[Value, object], int] = {}
        self._tensors: dict[Alias, int] = {}

    def constant(self, value: Any) -> int:
        self._later_slots.append(value)
        return len(self.inputs) + len(self._later_slots) - 1

    def step(self, function: Callable[..., Sequence[Any]], reads: Sequence[int], count: int = 1) -> list[int]:
        writes = [self.constant(None) for _ in range(count)]
        self._steps.append(Step(function, reads, writes))
        return writes

    def run_graph_here(self) -> None:
        """The compiled graph runs after the steps so far, rather than first."""
        self._graph_step = len(self._steps)

    def result(self, value: Value, owner: object = None) -> int:
        """An output of the graph. Each owner gets memory of its own."""
        if (value, owner) not in self._results:
            self._results[value, owner] = self.constant(None)
        return self._results[value, owner]

    def number(self, number: Any) -> int:
        if isinstance(number, Symbolic):
            number = self.memory.tape.numbers.operand(number)
        if not isinstance(number, Value):
            return self.constant(number)
        return self.inputs[number] if number in self.inputs else self.result(number)

    def take_lone_views(self, aliases: Collection[Alias], shared: Collection[Storage] = ()) -> None:
        """A view that shows all of a new storage, which nothing else shows, can come straight from the graph."""
        counts = Counter(alias.storage for alias in aliases)
        for alias in aliases:
            storage = alias.storage
            is_lone = counts[storage] == 1 and storage not in shared and storage not in self._input_storages
            if is_lone and alias.parent is not None and covers(alias.tensor, alias.root.tensor):
                self._tensors[alias] = self.result(self.memory.read(alias), storage)

    def tensor(self, alias: Alias) -> int:
        """The tensor, with no history but what it gets by being a view of an input."""
        root = alias.root
        if alias not in self._tensors and root not in self._tensors:
            self._tensors[root] = self._storage(root)
        return self.view(alias, self._tensors)

    def view(self, alias: Alias, slots: dict[Alias, int]) -> int:
        """Take a view again, from its nearest ancestor in `slots`."""
        parent, *views = alias.lineage(slots.__contains__)
        for view in views:
            numbers = [self.number(item) for item in leaves(view.args) if isinstance(item, Symbolic)]
            (slots[view],) = self.step(_View(view), [slots[parent], *numbers])
            parent = view
        return slots[alias]

    def finish(
        self, consumer: Consumer, outputs: Sequence[int], effects: Collection[Value], writes: dict[Value, Value]
    ) -> CompiledGraph:
        values, slots = [value for value, _ in self._results], list(self._results.values())
        compiled = compile_values(self.memory.tape, consumer, list(self.inputs), values, effects, writes)
        if not self._steps and slots == list(outputs):
            return compiled
        steps = list(self._steps)
        steps.insert(self._graph_step, Step(compiled, range(len(self.inputs)), slots))
        return Program(self._later_slots, steps, outputs)

    def _storage(self, root: Alias) -> int:
        storage = root.storage
        if storage in self._input_storages:
            return self.inputs[storage.initial]
        if not root.has_own_layout:
            raise Unrecordable("an output has gaps between its elements")
        return self.result(storage.value, storage)


class _Hole:
    """Where a view's arguments take a number at run time."""


class _View:
    def __init__(self, view: Alias) -> None:
        self._op = (lambda tensor: tensor.data) if view.is_data else view.op
        self._args = map_nested(lambda item: _Hole if isinstance(item, Symbolic) else item, tuple(view.args))
        self._grad_enabled = view.grad_enabled

    def __call__(self, parent: torch.Tensor, *numbers: int) -> tuple[torch.Tensor]:
        args = self._args
        if numbers:
            remaining = iter(numbers)
            args = map_nested(lambda item: next(remaining) if item is _Hole else item, args)
        if self._grad_enabled == torch.is_grad_enabled():
            return (self._op(parent, *args),)
        with torch.set_grad_enabled(self._grad_enabled):
            return (self._op(parent, *args),)
