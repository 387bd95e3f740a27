"""The steps around a compiled graph, which give its results eager's aliasing, version counters and history."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from framejit.aten.record.functionalization import Alias, Memory, TapeStorage, covers
from framejit.aten.record.graphs import Consumer, compile_values
from framejit.aten.record.values import TapeValue, Unrecordable
from framejit.aten.run.steps import HOLE, Step, ViewStep, join_steps
from framejit.shapes.contract import Symbolic
from framejit.support.backend_contract import CompiledGraph
from framejit.support.nested import leaves, map_leaves
from framejit.torch_internals import autograd_state
from framejit.torch_internals.wrappers import take_apart


class Planner:
    """Builds a program of steps over numbered slots, the inputs first. Asking for a slot adds what fills it."""

    def __init__(self, memory: Memory, inputs: Sequence[TapeValue | None], storages: Iterable[TapeStorage]) -> None:
        """The graph does not take the inputs that are None. `storages` are those of inputs that outputs may share."""
        self.memory = memory
        self.inputs = {value: slot for slot, value in enumerate(inputs) if value is not None}
        self.input_count = len(inputs)
        self._input_storages = set(storages)
        self._new_slots = itertools.count(len(inputs))
        self._constants: dict[int, Any] = {}
        self._steps: list[Step] = []
        self._graph_step = 0
        self._results: dict[tuple[TapeValue, object], int] = {}
        self._tensors: dict[Alias, int] = {}

    def constant(self, value: Any) -> int:
        slot = next(self._new_slots)
        self._constants[slot] = value
        return slot

    def step(self, function: Callable[..., Sequence[Any]], reads: Sequence[int], count: int = 1) -> list[int]:
        writes = [next(self._new_slots) for _ in range(count)]
        self._steps.append(Step(function, reads, writes))
        return writes

    def give(self, alias: Alias, slot: int) -> None:
        self._tensors[alias] = slot

    @property
    def results(self) -> list[TapeValue]:
        return [value for value, _ in self._results]

    def run_graph_here(self) -> None:
        """The compiled graph runs after the steps so far, rather than first."""
        self._graph_step = len(self._steps)

    def result(self, value: TapeValue, owner: object = None) -> int:
        """An output of the graph. Each owner gets memory of its own."""
        if (value, owner) not in self._results:
            self._results[value, owner] = next(self._new_slots)
        return self._results[value, owner]

    def number(self, number: Any) -> int:
        if isinstance(number, Symbolic):
            number = self.memory.tape.numbers.operand(number)
        if not isinstance(number, TapeValue):
            return self.constant(number)
        return self.inputs[number] if number in self.inputs else self.result(number)

    def take_lone_views(self, aliases: Collection[Alias], shared: Collection[TapeStorage] = ()) -> None:
        """A view that shows all of a new storage, which nothing else shows, can come straight from the graph."""
        counts = Counter(alias.storage for alias in aliases)
        for alias in aliases:
            storage = alias.storage
            is_lone = counts[storage] == 1 and storage not in shared and storage not in self._input_storages
            if is_lone and alias.parent is not None and covers(alias.tensor, alias.root.tensor):
                self._tensors[alias] = self.result(self.memory.as_computed(alias), storage)

    def tensor(self, alias: Alias) -> int:
        """The tensor, with no history but what it gets by being a view of an input."""
        root = alias.root
        if alias.parts and alias not in self._tensors:
            (self._tensors[alias],) = self.step(take_apart(alias.tensor)[0], [*map(self.tensor, alias.parts)])
        if alias not in self._tensors and root not in self._tensors:
            self._tensors[root] = self._storage(root)
        return self.view(alias, self._tensors)

    def view(self, alias: Alias, slots: dict[Alias, int]) -> int:
        """Take a view again, from its nearest ancestor in `slots`."""
        parent, *views = alias.lineage(slots.__contains__)
        for view in views:
            numbers = [self.number(item) for item in leaves(view.args) if isinstance(item, Symbolic)]
            (slots[view],) = self.step(_view_step(view), [slots[parent], *numbers])
            parent = view
        return slots[alias]

    def finish(
        self,
        consumer: Consumer,
        outputs: Sequence[int],
        effects: Collection[TapeValue],
        writes: dict[TapeValue, TapeValue],
    ) -> CompiledGraph:
        slots = list(self._results.values())
        compiled = compile_values(self.memory.tape, consumer, list(self.inputs), self.results, effects, writes)
        if not self._steps and slots == list(outputs) and len(self.inputs) == self.input_count:
            return compiled
        steps = list(self._steps)
        steps.insert(self._graph_step, Step(compiled, list(self.inputs.values()), slots))
        return join_steps(self.input_count, self._constants, steps, outputs)

    def _storage(self, root: Alias) -> int:
        storage = root.storage
        if storage in self._input_storages:
            return self.inputs[storage.initial]
        if not root.has_own_layout:
            raise Unrecordable("an output has gaps between its elements")
        return self.result(self.memory.as_computed(root), storage)


def _view_step(view: Alias) -> ViewStep:
    args = map_leaves(lambda item: HOLE if isinstance(item, Symbolic) else item, tuple(view.args))
    return ViewStep(view.op, view.is_data, args, view.grad_enabled, autograd_state.view_restriction(view.tensor))
